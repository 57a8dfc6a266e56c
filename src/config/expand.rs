//! `${VAR}`, `${VAR:-default}` and `${file:PATH}`. `$${` is a literal `${`.

use super::value::{Checked, Setting};
use crate::model::{Redactor, Secret};
use std::io::Read;

const LARGEST_SECRET: u64 = 1 << 20;

pub struct Expanded {
    pub text: Secret,
    /// What was put in, by the name between the braces.
    pub parts: Vec<(String, Secret)>,
}

pub fn escape(literal: &str) -> String {
    literal.replace("${", "$${")
}

pub fn expand(setting: &Setting) -> Checked<Expanded> {
    let template = setting.scalar()?;
    let (mut text, mut parts, mut rest) = (String::new(), Vec::new(), &*template);
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            text.extend([before, "${"]);
            rest = after;
            continue;
        }
        let unclosed = || setting.problem("a `${` is never closed; write `$${` for a literal one");
        let (name, after) = after.split_once('}').ok_or_else(unclosed)?;
        let value = setting.check(look_up(name, setting))?;
        text.extend([before, &value]);
        parts.push((name.split(":-").next().unwrap_or_default().into(), value.into()));
        rest = after;
    }
    Ok(Expanded { text: (text + rest).into(), parts })
}

/// Expands, and takes whatever was put in for a secret.
pub fn expand_secret(setting: &Setting, redactor: &mut Redactor) -> Checked<Secret> {
    let Expanded { text, parts } = expand(setting)?;
    parts.iter().for_each(|(_, part)| redactor.add(part.expose()));
    Ok(text)
}

fn look_up(name: &str, setting: &Setting) -> Result<String, String> {
    if let Some(path) = name.strip_prefix("file:") {
        let (path, mut text) = (setting.place.folder().join(path), String::new());
        let size = std::fs::File::open(&path)
            .and_then(|file| file.take(LARGEST_SECRET + 1).read_to_string(&mut text));
        return match size.map_err(|error| format!("cannot read {}: {error}", path.display()))?
            as u64
        {
            0..=LARGEST_SECRET => {
                Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into())
            }
            _ => Err(format!("{} is larger than the limit of 1 MiB", path.display())),
        };
    }
    let (name, default) =
        name.split_once(":-").map_or((name, None), |(name, default)| (name, Some(default)));
    if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
        return Err(
            "write `${NAME}`, `${NAME:-default}` or `${file:PATH}`, or `$${` for a literal `${`"
                .into(),
        );
    }
    let value = std::env::var(name).ok().filter(|value| !value.is_empty() || default.is_none());
    value
        .or(default.map(String::from))
        .ok_or_else(|| format!("the environment variable {name} is not set"))
}

/// Whether a variable or header of this name usually holds a credential.
pub fn sounds_secret(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    ["pass", "secret", "token", "key", "auth", "cred", "cookie", "dsn", "file:"]
        .iter()
        .any(|word| name.contains(word))
}
