//! Names for crontab lines: the program that a line runs, and a hash of its user, command and input.
//! Nothing else goes in, so other lines and the schedule can change freely. Arguments may hold
//! secrets, so they are never spelt out.

use super::line::JobLine;

/// Commands that only prepare or guard the real one.
const GUARDS: &[&str] = &[
    "[", "[[", "test", "cd", "if", "fi", "done", "command", "sleep", "export", "source", ".",
    "true", "exit", "}", ")",
];
/// Words that stand before the real program.
const WRAPPERS: &[&str] = &[
    "then", "else", "do", "{", "(", "!", "exec", "env", "nice", "ionice", "nohup", "timeout",
    "chronic", "sudo",
];
/// Programs whose first argument says more than their own name.
const INTERPRETERS: &[&str] =
    &["sh", "bash", "php", "python", "python3", "node", "ruby", "perl", "run-parts"];
const LONGEST_PROGRAM: usize = 40;

pub fn name(line: &JobLine, user: Option<&str>) -> String {
    let identity = [
        user.unwrap_or_default(),
        &line.command,
        line.stdin.as_deref().unwrap_or_default().trim_end(),
    ]
    .join("\0");
    let digits = digits(&identity);
    // `@reboot x` often stands beside `*/5 * * * * x`, and cannot share its job.
    let reboot = if line.schedule.eq_ignore_ascii_case("@reboot") { "-reboot" } else { "" };
    format!("{}{reboot}-{digits}", program(&line.command).unwrap_or("job".into()))
}

pub fn digits(identity: &str) -> String {
    let hash = xxhash_rust::xxh3::xxh3_64(identity.as_bytes());
    (0..8).filter_map(|place| char::from_digit((hash >> (place * 5) & 31) as u32, 32)).collect()
}

fn program(command: &str) -> Option<String> {
    let unquoted: Vec<&str> = command.split(['"', '\'', '`']).step_by(2).collect();
    let unquoted = unquoted.join(" ").replace("&&", ";").replace("||", ";");
    unquoted.split(';').find_map(|step| {
        let is_prefix = |word: &&str| {
            WRAPPERS.contains(word)
                || word.contains('=')
                || word.starts_with(|c: char| c == '-' || c.is_ascii_digit())
        };
        let mut words = step.split_whitespace().skip_while(is_prefix);
        let mut program = file_name(words.next().filter(|word| !GUARDS.contains(word))?);
        if INTERPRETERS.contains(&program) {
            program = file_name(words.find(|word| !word.starts_with('-'))?);
        }
        let is_plain = program.chars().all(|c| c.is_alphanumeric() || "._-".contains(c));
        Some(program.chars().take(LONGEST_PROGRAM).collect::<String>())
            .filter(|name| is_plain && name.starts_with(char::is_alphanumeric))
    })
}

fn file_name(path: &str) -> &str {
    path.trim_end_matches('&').rsplit('/').next().unwrap_or_default()
}
