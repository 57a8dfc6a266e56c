//! Debian cron's dialect on top of `croner`, which parses the fields and searches civil time.

use crate::time::parse_duration;
use croner::Cron;
use croner::parser::CronParser;
use std::time::Duration;

const LONGEST_EXPRESSION: usize = 1_000;

const MACROS: [(&str, &str); 9] = [
    ("@yearly", "0 0 1 1 *"),
    ("@annually", "0 0 1 1 *"),
    ("@monthly", "0 0 1 * *"),
    ("@weekly", "0 0 * * 0"),
    ("@daily", "0 0 * * *"),
    ("@midnight", "0 0 * * *"),
    ("@hourly", "0 * * * *"),
    ("@minutely", "* * * * *"),
    ("@secondly", "* * * * * *"),
];

const FULL_NAMES: &str = "monday tuesday wednesday thursday friday saturday sunday january february march \
                          april june july august september october november december";

/// Each field's name and what it takes, seconds first.
const FIELDS: [(&str, &str); 7] = [
    ("second", "0-59"),
    ("minute", "0-59"),
    ("hour", "0-23"),
    ("day of month", "1-31, L, LW or 15W"),
    ("month", "1-12 or jan-dec"),
    ("day of week", "0-7, sun-sat, 5L or 5#2"),
    ("year", "1970-5000"),
];

pub enum Expression {
    Calendar(Box<Rule>),
    Every(Duration),
    Reboot,
}

pub struct Rule {
    pub cron: Cron,
    /// Neither the minute nor the hour starts with `*`: the rule names a time of day, which is
    /// kept when daylight saving skips or repeats it.
    pub fixed_time: bool,
}

pub fn parse(text: &str) -> Result<Expression, String> {
    if text.len() > LONGEST_EXPRESSION {
        return Err(format!("a schedule may have at most {LONGEST_EXPRESSION} characters"));
    }
    let text = text.trim().to_lowercase();
    if text == "@reboot" {
        return Ok(Expression::Reboot);
    }
    if let Some(period) = text.strip_prefix("@every") {
        let period = parse_duration(period)?;
        if period.is_zero() || period.subsec_nanos() != 0 {
            return Err("`@every` takes a whole number of seconds, from 1s up".into());
        }
        return Ok(Expression::Every(period));
    }
    let fields = match MACROS.iter().find(|(name, _)| *name == text) {
        Some((_, fields)) => fields,
        None if text.starts_with('@') => {
            let names = MACROS.map(|(name, _)| name).join(", ");
            return Err(format!("`{text}` is none of {names}, @reboot and @every"));
        }
        None => text.as_str(),
    };
    parse_fields(fields).map(|rule| Expression::Calendar(Box::new(rule)))
}

fn parse_fields(text: &str) -> Result<Rule, String> {
    let shorten = |text: String, name: &str| {
        if text.contains(name) { text.replace(name, &name[..3]) } else { text }
    };
    let names = FULL_NAMES.split(' ').filter(|_| text.contains(char::is_alphabetic));
    let text = names.fold(text.to_owned(), shorten);
    let mut fields: Vec<&str> = text.split_whitespace().collect();
    match fields.len() {
        5 => fields.insert(0, "0"),
        6 | 7 => {}
        count => {
            return Err(format!(
                "found {count} fields, but a schedule has five (minute, hour, day of month, \
                 month, day of week), or six with seconds first"
            ));
        }
    }
    let starred = |index: usize| fields[index].starts_with('*');
    let parser =
        CronParser::builder().sloppy_ranges(true).dom_and_dow(starred(3) || starred(5)).build();
    let has_bare_step = |field: &str| field.split(',').any(|item| item.starts_with('/'));
    let read = |fields: &[&str]| match fields.iter().any(|field| has_bare_step(field)) {
        true => None,
        false => parser.parse(&fields.join(" ")).ok(),
    };
    match read(&fields) {
        Some(cron) => Ok(Rule { cron, fixed_time: !starred(1) && !starred(2) }),
        None => {
            let fails_alone = |&index: &usize| {
                let mut alone = ["*"; 7];
                alone[index] = fields[index];
                read(&alone).is_none()
            };
            let index = (0..fields.len()).find(fails_alone).unwrap_or_default();
            Err(explain_bad_field(index, fields[index]))
        }
    }
}

fn explain_bad_field(index: usize, field: &str) -> String {
    let (name, allowed) = FIELDS[index];
    let fix = if field.contains('~') || field == "h" || field.starts_with("h/") {
        "random values (cronie's `a~b`, Jenkins's `H`) would differ between nodes; write the \
         first value and set `jitter` on the job"
            .into()
    } else if let Some((from, to)) = field.split(',').find_map(reversed_range) {
        let (least, most) =
            [(0, 59), (0, 59), (0, 23), (1, 31), (1, 12), (0, 6), (1970, 5000)][index];
        format!("a range cannot run backwards; write `{from}-{most},{least}-{to}`")
    } else {
        format!("it takes {allowed}, in lists (a,b), rising ranges (a-b) and steps (*/n)")
    };
    format!("`{field}` is not a valid {name}: {fix}")
}

fn reversed_range(item: &str) -> Option<(u32, u32)> {
    let (from, to) = item.split('/').next()?.split_once('-')?;
    Some((from.parse().ok()?, to.parse().ok()?)).filter(|(from, to)| from > to)
}
