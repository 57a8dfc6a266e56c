//! One line of a crontab, as Debian cron reads it, with what cronie and supercronic add.

use crate::schedule::Schedule;
use jiff::tz::TimeZone;
use xxhash_rust::xxh3::xxh3_64_with_seed;

const BLANKS: [char; 3] = [' ', '\t', '\u{a0}'];

#[derive(Debug, PartialEq)]
pub enum Line<'a> {
    Blank,
    Comment(&'a str),
    Variable(&'a str, &'a str),
    Job(JobLine<'a>),
}

#[derive(Debug, PartialEq)]
pub struct JobLine<'a> {
    /// In the job list's order of fields.
    pub schedule: String,
    pub user: Option<&'a str>,
    pub command: String,
    pub stdin: Option<String>,
    /// cronie's leading `-`.
    pub quiet: bool,
    /// cronie's `-n`.
    pub mail_only_on_failure: bool,
}

pub fn parse(line: &str, has_user: bool) -> Result<Line<'_>, String> {
    let line = line.trim_start_matches(BLANKS);
    match line.chars().next() {
        None => Ok(Line::Blank),
        Some('#') => Ok(Line::Comment(line.trim_end())),
        Some('0'..='9' | '*' | '@' | '-' | '~' | '?' | 'H') if variable(line).is_none() => {
            job(line, has_user).map(Line::Job)
        }
        _ => variable(line).ok_or_else(|| {
            let hint = if line.starts_with("export ") { "; leave out `export`" } else { "" };
            format!("this line is neither `NAME=value` nor a schedule and a command{hint}")
        }),
    }
}

fn variable(line: &str) -> Option<Line<'_>> {
    let (name, value) = line.split_once('=')?;
    let name = unquote(name.trim_matches(BLANKS));
    (!name.is_empty() && !name.contains(BLANKS))
        .then(|| Line::Variable(name, unquote(value.trim_matches(BLANKS))))
}

fn unquote(text: &str) -> &str {
    ['"', '\'']
        .iter()
        .find_map(|&quote| text.strip_prefix(quote)?.strip_suffix(quote))
        .unwrap_or(text)
}

/// The first `count` words, and what follows them.
fn take_words(mut text: &str, count: usize) -> (Vec<&str>, &str) {
    let mut words = Vec::new();
    while words.len() < count && !text.is_empty() {
        let (word, rest) = text.split_once(BLANKS).unwrap_or((text, ""));
        words.push(word);
        text = rest.trim_start_matches(BLANKS);
    }
    (words, text)
}

fn is_numeric_field(word: &str) -> bool {
    word.chars().all(|c| c.is_ascii_digit() || "*,-/?#".contains(c))
        && word.contains(|c: char| c == '*' || c == '?' || c.is_ascii_digit())
}

fn is_year(word: &str) -> bool {
    is_numeric_field(word)
        && (word.starts_with('*') || word.bytes().take_while(u8::is_ascii_digit).count() == 4)
}

/// How many words the schedule takes.
fn count_fields(line: &str, has_user: bool) -> Result<usize, String> {
    let (words, rest) = take_words(line, 7);
    let is_schedule =
        |words: &[&str]| Schedule::new(&[words.join(" ")], TimeZone::UTC, Vec::new()).is_ok();
    Ok(match words[..] {
        [first, ..] if first.eq_ignore_ascii_case("@every") => {
            (3..words.len()).rfind(|&count| is_schedule(&words[..count])).unwrap_or(2)
        }
        [first, ..] if first.starts_with('@') => 1,
        [_, _, _, _, _, user, ..] if has_user && user.bytes().all(|byte| byte.is_ascii_digit()) => {
            5
        }
        [.., sixth, year]
            if words.len() == 7
                && !rest.is_empty()
                && is_year(year)
                && (is_numeric_field(sixth) || is_schedule(&words)) =>
        {
            7
        }
        [_, _, _, _, _, year, ..] if is_year(year) => 6,
        [_, _, _, _, _, "-" | ",", ..] => return Err("a range or list cannot hold spaces".into()),
        [_, _, _, _, _, sixth, ..]
            if is_numeric_field(sixth)
                || (words.len() == 7
                    && !has_user
                    && sixth.len() >= 3
                    && !sixth.starts_with(['/', '.'])
                    && is_schedule(&["* * * *", sixth])) =>
        {
            return Err(
                "in a crontab a sixth field is a year, as supercronic reads it; for seconds, \
                        write seven fields: the second first, and `*` for the year last"
                    .into(),
            );
        }
        _ => 5,
    })
}

fn job(line: &str, has_user: bool) -> Result<JobLine<'_>, String> {
    let (quiet, line) = line
        .strip_prefix('-')
        .map_or((false, line), |line| (true, line.trim_start_matches(BLANKS)));
    let count = count_fields(line, has_user)?;
    let (fields, rest) = take_words(line, count);
    let (user, rest) = take_words(rest, has_user.into());
    let (flag, after_flag) = take_words(rest, 1);
    let mail_only_on_failure = flag == ["-n"];
    let (command, stdin) = split_at_percent(if mail_only_on_failure { after_flag } else { rest });
    if command.trim().is_empty() {
        let wanted = if has_user {
            "a schedule, a user and a command"
        } else {
            "a schedule of five fields and a command"
        };
        return Err(format!("this line is too short: it needs {wanted}"));
    }
    let draw = |(index, field): (usize, &str)| {
        pick_random(field, index, &command).unwrap_or_else(|| field.to_owned())
    };
    let schedule = match count {
        5 => fields.into_iter().enumerate().map(draw).collect::<Vec<_>>().join(" "),
        6 => format!("0 {}", fields.join(" ")),
        _ => fields.join(" "),
    };
    Ok(JobLine {
        schedule,
        user: user.first().copied(),
        command,
        stdin,
        quiet,
        mail_only_on_failure,
    })
}

/// cronie's `a~b`, drawn from the command so that all nodes draw the same.
fn pick_random(field: &str, index: usize, command: &str) -> Option<String> {
    let (least, most) = [(0, 59), (0, 23), (1, 28), (1, 12), (0, 6)][index];
    let pick = |item: &str| {
        let Some((from, to)) = item.split_once('~') else { return Some(item.to_owned()) };
        let bound = |text: &str, default: u8| {
            if text.is_empty() { Some(default) } else { text.parse().ok() }
        };
        let (from, to) = (u64::from(bound(from, least)?), u64::from(bound(to, most)?));
        Some(
            (from
                + xxh3_64_with_seed(command.as_bytes(), index as u64)
                    % (to.checked_sub(from)? + 1))
                .to_string(),
        )
    };
    Some(field.split(',').map(pick).collect::<Option<Vec<_>>>()?.join(","))
}

/// The first `%` without a backslash ends the command. The rest is its input, where `%` ends a line.
fn split_at_percent(text: &str) -> (String, Option<String>) {
    let (mut command, mut characters) = (String::new(), text.chars().peekable());
    while let Some(character) = characters.next() {
        match character {
            '\\' => {
                command.push(characters.next_if(|next| ['%', '\\'].contains(next)).unwrap_or('\\'))
            }
            '%' => {
                let input: String = characters.collect();
                let mut input = input
                    .split("\\%")
                    .map(|part| part.replace('%', "\n"))
                    .collect::<Vec<_>>()
                    .join("%");
                if !input.is_empty() && !input.ends_with('\n') {
                    input.push('\n');
                }
                return (command, Some(input));
            }
            _ => command.push(character),
        }
    }
    // Blanks at the end mean nothing to the shell, unless one is escaped.
    let trimmed = command.trim_end_matches(BLANKS);
    (if trimmed.ends_with('\\') { command } else { trimmed.into() }, None)
}
