//! Checks what a job does: `command`, `http` or `handler`.

use super::expand::{expand, expand_secret, sounds_secret};
use super::job::Layered;
use super::value::{Checked, Setting, Settings, Value};
use crate::model::{Action, Command, Function, HttpRequest, Redactor, Secret};
use std::collections::HashMap;
use std::sync::Arc;

const ACTIONS: &[&str] = &["command", "http", "handler"];
const FOR_COMMANDS: [&str; 5] = ["env", "workdir", "shell", "user", "stdin"];
pub const HTTP_KEYS: &[&str] = &["url", "method", "headers", "body", "accept_status", "ca"];

/// `store_secrets` are masked in whatever a job prints.
pub fn action(
    job: Layered,
    handlers: &HashMap<String, Function>,
    store_secrets: &Redactor,
) -> Checked<Action> {
    let action = match (&job.job.function, &job.among(ACTIONS)[..]) {
        (Some(function), _) if ACTIONS.iter().all(|name| job.job.settings.get(name).is_none()) => {
            Action::Function(function.clone())
        }
        (None, [setting]) if setting.name == "command" => {
            return Ok(Action::Command(Arc::new(command(job, setting, store_secrets)?)));
        }
        (None, [setting]) if setting.name == "http" => {
            Action::Http(Arc::new(http(setting, store_secrets)?))
        }
        (None, [setting]) => {
            let name = setting.name()?;
            handlers.get(name).map_or_else(
                || Action::Missing(name.into()),
                |function| Action::Function(function.clone()),
            )
        }
        (_, [.., last]) => {
            return Err(last.problem("a job takes only one of `command`, `http` and `handler`"));
        }
        (_, []) => {
            return Err(job.job.place.problem("it needs one of `command`, `http` and `handler`"));
        }
    };
    match FOR_COMMANDS.iter().find_map(|name| job.job.settings.get(name)) {
        Some(setting) => Err(setting.problem("only a job with a `command` takes this")),
        None => Ok(action),
    }
}

fn words(setting: &Setting) -> Checked<Vec<String>> {
    let words: Vec<String> =
        setting.items().iter().map(|word| Ok(word.scalar()?.into())).collect::<Checked<_>>()?;
    match words.first() {
        Some(first) if !first.trim().is_empty() => Ok(words),
        _ => Err(setting.problem("it is empty")),
    }
}

fn command(job: Layered, setting: &Setting, store_secrets: &Redactor) -> Checked<Command> {
    let mut argv = words(setting)?;
    if !matches!(setting.value, Value::List(_)) {
        setting.text()?;
        let mut shell = job.read("shell", words)?.unwrap_or_else(|| vec!["/bin/sh".into()]);
        shell.extend((shell.len() == 1).then(|| "-c".into()));
        argv.splice(..0, shell);
    } else if let Some(shell) = job.job.settings.get("shell") {
        return Err(shell
            .problem("a `command` that is a list runs without a shell; write it as one string"));
    }
    let workdir = match job.get("workdir") {
        Some(workdir) if workdir.text()?.trim() == "~" => None,
        Some(workdir) => Some(workdir.place.folder().join(expand(workdir)?.text.expose())),
        None => Some(setting.place.folder()),
    };
    let mut redactor = store_secrets.clone();
    let tables =
        [job.defaults.read("env", Setting::table)?, job.job.settings.read("env", Setting::table)?];
    let mut env: Vec<(String, Secret)> = Vec::new();
    for variable in tables.into_iter().flatten().flatten() {
        if variable.name.is_empty() || variable.name.contains(['=', '\0']) {
            return Err(variable
                .name_place
                .problem("env: a variable's name cannot be empty or hold `=`"));
        }
        let value = expand(variable)?;
        let secret_parts =
            value.parts.iter().filter(|(source, _)| sounds_secret(source)).map(|(_, part)| part);
        secret_parts
            .chain(sounds_secret(&variable.name).then_some(&value.text))
            .for_each(|secret| redactor.add(secret.expose()));
        if let Some(password) =
            url::Url::parse(value.text.expose()).ok().as_ref().and_then(url::Url::password)
        {
            redactor.add(password);
        }
        env.push((variable.name.to_string(), value.text));
    }
    Ok(Command {
        argv,
        env,
        workdir,
        user: job.read("user", |user| Ok(user.scalar()?.trim().into()))?,
        stdin: job.read("stdin", |stdin| stdin.text().map(String::from))?,
        redactor,
    })
}

/// An `http` or `https` URL. The error does not repeat it.
pub fn web_address(setting: &Setting, redactor: &mut Redactor) -> Checked<Secret> {
    if !cfg!(feature = "http") {
        return Err(setting.problem("solocron was built without its `http` feature"));
    }
    let address = expand_secret(setting, redactor)?;
    match url::Url::parse(address.expose()) {
        Ok(url) if ["http", "https"].contains(&url.scheme()) => {
            redactor.add(url.password().unwrap_or_default());
            // A server that echoes the URL shows it as it was sent.
            for (_, part) in expand(setting)?.parts {
                let mut sent = url.clone();
                sent.set_path(part.expose());
                sent.set_query(Some(part.expose()));
                [&sent.path()[1..], sent.query().unwrap_or_default()]
                    .into_iter()
                    .for_each(|form| redactor.add(form));
            }
            Ok(address)
        }
        _ => Err(setting.problem("expected a URL that starts with http:// or https://")),
    }
}

fn is_token(text: &str) -> bool {
    !text.is_empty()
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte))
}

pub fn headers(settings: &Settings, redactor: &mut Redactor) -> Checked<Vec<(String, Secret)>> {
    let header = |header: &Setting| {
        let name = header.name.to_lowercase();
        if !is_token(&name) {
            return Err(header
                .name_place
                .problem("headers: a name takes only letters, digits and dashes"));
        }
        if name == "idempotency-key" || name.starts_with("solocron-") {
            return Err(header.problem("solocron sets this header itself; see `idempotency_key`"));
        }
        let value = expand_secret(header, redactor)?;
        if value.expose().trim().chars().any(|c| c.is_control() && c != '\t') {
            return Err(
                header.problem("a header cannot hold line breaks or other control characters")
            );
        }
        if sounds_secret(&name) {
            redactor.add(value.expose().split_whitespace().last().unwrap_or_default());
        }
        Ok((name, value.expose().trim().into()))
    };
    settings.read("headers", Setting::table)?.unwrap_or_default().iter().map(header).collect()
}

pub fn ca_pem(settings: &Settings) -> Checked<Option<Vec<u8>>> {
    settings.read("ca", |ca| {
        let path = ca.place.folder().join(expand(ca)?.text.expose());
        let pem = std::fs::read(&path)
            .map_err(|error| ca.problem(format!("cannot read {}: {error}", path.display())))?;
        #[cfg(feature = "tls")]
        ca.check(crate::tls::certificates(&pem))?;
        Ok(pem)
    })
}

fn http(setting: &Setting, store_secrets: &Redactor) -> Checked<HttpRequest> {
    let settings = match setting.value {
        Value::Text(_) => {
            Settings(smallvec::smallvec![Setting { name: "url".into(), ..setting.clone() }])
        }
        _ => Settings::of(setting, HTTP_KEYS)?,
    };
    let mut redactor = store_secrets.clone();
    let method = |method: &Setting| {
        let name = method.text()?.trim().to_uppercase();
        if is_token(&name) {
            Ok(name)
        } else {
            Err(method.problem("expected a method, like \"POST\""))
        }
    };
    let statuses = |statuses: &Setting| {
        statuses.items().iter().map(|status| Ok(status.number(100..=599)? as u16)).collect()
    };
    Ok(HttpRequest {
        url: web_address(
            settings.get("url").ok_or_else(|| setting.problem("it needs a `url`"))?,
            &mut redactor,
        )?,
        method: settings.read("method", method)?.unwrap_or("POST".into()),
        headers: headers(&settings, &mut redactor)?,
        body: settings.read("body", |body| expand_secret(body, &mut redactor))?,
        accept_status: settings.read("accept_status", statuses)?.unwrap_or_default(),
        ca_pem: ca_pem(&settings)?,
        redactor,
    })
}
