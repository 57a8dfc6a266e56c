//! The `idempotency_key` setting.

use super::JobDef;
use crate::time::Time;
use std::fmt::Write;

#[derive(Clone, Debug, PartialEq)]
enum Part {
    Text(String),
    Namespace,
    Job,
    Tick,
    Date,
    Host,
}

#[derive(Clone, Debug, PartialEq)]
pub struct KeyTemplate(Vec<Part>);

impl KeyTemplate {
    pub fn parse(template: &str) -> Result<KeyTemplate, String> {
        if template.chars().any(char::is_control) {
            return Err("an idempotency key cannot hold control characters".into());
        }
        let mut parts = Vec::new();
        let mut rest = template;
        while let Some((text, tail)) = rest.split_once('{') {
            let (name, tail) = tail.split_once('}').ok_or("a `{` is never closed")?;
            let part = match name {
                "namespace" => Part::Namespace,
                "job" => Part::Job,
                "tick" => Part::Tick,
                "date" => Part::Date,
                "host" => Part::Host,
                _ => {
                    return Err(format!(
                        "`{{{name}}}` is none of {{namespace}}, {{job}}, {{tick}}, {{date}} and {{host}}"
                    ));
                }
            };
            parts.extend([Part::Text(text.into()), part]);
            rest = tail;
        }
        parts.push(Part::Text(rest.into()));
        if !parts.iter().any(|part| matches!(part, Part::Tick | Part::Date)) {
            return Err(
                "without {tick} or {date}, every run would look like a repeat of the first".into(),
            );
        }
        Ok(KeyTemplate(parts))
    }

    pub fn names_host(&self) -> bool {
        self.0.contains(&Part::Host)
    }

    pub fn render(&self, namespace: &str, host: &str, job: &JobDef, tick: Time) -> String {
        let mut key = String::new();
        for part in &self.0 {
            let _ = match part {
                Part::Text(text) => key.write_str(text),
                Part::Namespace => key.write_str(namespace),
                Part::Job => key.write_str(&job.name),
                Part::Host => key.write_str(host),
                Part::Tick => write!(key, "{tick}"),
                Part::Date => write!(key, "{}", job.schedule.date_of(tick)),
            };
        }
        key
    }
}
