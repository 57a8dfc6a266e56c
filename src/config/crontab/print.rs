//! A crontab as a TOML job list.

use super::super::value::{Setting, Value};
use super::super::{Config, ConfigError};
use super::Crontab;
use std::fmt::Write;
use std::mem::ManuallyDrop;
use toml_writer::{ToTomlKey, ToTomlValue};

const PREAMBLE: &str = r#"# Imported from a crontab. Where solocron differs from cron:
# - Each tick runs once in the whole cluster. For a job that belongs on every host, such as
#   logrotate, add `scope = "node"`.
# - A job never overlaps itself: a tick that comes while it runs is skipped. See `overlap`.
# - An attempt is stopped after 24 hours. `timeout = "none"` lifts that.
# - After downtime, the latest missed tick runs if it is less than an hour old.
#   `catch_up = "none"` drops it, as cron does.
# - Jobs inherit the node's environment, and their output goes to its log.

# Name the store here, or with --store and --namespace:
# store = "redis://127.0.0.1:6379"
# namespace = "my-app"
"#;

pub fn to_toml(crontab: Crontab) -> Result<String, ConfigError> {
    let (comments, jobs): (Vec<_>, _) = crontab.jobs.into_iter().unzip();
    // Freeing a large list takes a fifth as long as reading it, and the process is about to end.
    let config = ManuallyDrop::new(Config { jobs, ..Config::default() });
    let _checked = ManuallyDrop::new(config.setup()?);
    let mut text = String::from(PREAMBLE);
    let write_comments = |text: &mut String, comments: &[String]| {
        text.push('\n');
        for comment in comments {
            let _ =
                writeln!(text, "{}", comment.replace(|c: char| c.is_control() && c != '\t', " "));
        }
    };
    for (comments, job) in comments.iter().zip(&config.jobs) {
        write_comments(&mut text, comments);
        text.push_str("[[job]]\n");
        job.settings.0.iter().for_each(|setting| text.extend([pair(setting), "\n".into()]));
    }
    if !crontab.comments.is_empty() {
        write_comments(&mut text, &crontab.comments);
    }
    Ok(text)
}

pub(super) fn pair(setting: &Setting) -> String {
    format!("{} = {}", (*setting.name).to_toml_key(), value(setting))
}

fn value(setting: &Setting) -> String {
    let join = |settings: &[Setting], write: fn(&Setting) -> String| {
        settings.iter().map(write).collect::<Vec<_>>().join(", ")
    };
    match &setting.value {
        Value::Text(text) => text.to_toml_value(),
        Value::Flag(flag) => flag.to_string(),
        Value::Number(number) => number.to_string(),
        Value::List(items) => format!("[{}]", join(items, value)),
        Value::Table(pairs) => format!("{{ {} }}", join(pairs, pair)),
    }
}
