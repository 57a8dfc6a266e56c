//! The names under which things are stored. Users' names hold no control characters, so a tab
//! separates the parts.

use std::sync::Arc;
use uuid::Uuid;

pub type Key = Arc<str>;

pub const JOB: &str = "j\t";
pub const LOCK: &str = "l\t";
pub const NODE: &str = "n\t";
pub const VERDICT: &str = "verdict";

pub const LONGEST_NAME: usize = 200;

/// Says what is wrong with the name of a job, lock, node or namespace.
pub fn check_name(name: &str) -> Result<(), String> {
    if name.trim().is_empty() {
        Err("a name cannot be empty".into())
    } else if name.len() > LONGEST_NAME {
        Err(format!("a name may have at most {LONGEST_NAME} bytes"))
    } else if name.chars().any(char::is_control) {
        Err("a name cannot hold tabs, line breaks or other control characters".into())
    } else {
        Ok(())
    }
}

/// A job that runs on each node has one record for each `host`.
pub fn job(name: &str, host: Option<&str>) -> Key {
    match host {
        Some(host) => format!("{JOB}{name}\t{host}").into(),
        None => [JOB, name].concat().into(),
    }
}

/// The inverse of [`job`].
pub fn job_parts(key: &str) -> Option<(&str, Option<&str>)> {
    let rest = key.strip_prefix(JOB)?;
    Some(rest.split_once('\t').map_or((rest, None), |(name, host)| (name, Some(host))))
}

pub fn lock(name: &str) -> Key {
    [LOCK, name].concat().into()
}

pub fn node(id: Uuid) -> Key {
    format!("{NODE}{id}").into()
}

pub fn entry(record: &str, number: u64) -> String {
    format!("{record}\n{number}")
}

/// Output is kept for this many of a job's attempts.
pub const OUTPUTS_KEPT: u64 = 20;

pub fn output(record: &str, attempt_number: u64) -> String {
    format!("{record}\no{}", attempt_number % OUTPUTS_KEPT)
}
