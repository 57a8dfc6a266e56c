//! `[[alert]]`: each becomes a job that delivers what other jobs signal.

use super::job::Job;
use super::value::{Checked, Setting, Settings};
use crate::model::{ALERT_CHANNEL, CatchUp, Function, Overlap};
use std::time::Duration;

pub const ALERT_KEYS: &[&str] = &["webhook", "slack", "smtp", "headers", "ca", "from", "to"];
const KINDS: [&str; 3] = ["webhook", "slack", "smtp"];

#[derive(Default)]
pub struct Channels {
    pub jobs: Vec<Job>,
    pub for_alerts: Vec<String>,
    /// The channel that serves `mailto`.
    pub for_output: Option<String>,
}

impl Channels {
    pub fn add(&mut self, table: &Setting) -> Checked<()> {
        let settings = Settings::of(table, ALERT_KEYS)?;
        let [address] = KINDS.iter().filter_map(|kind| settings.get(kind)).collect::<Vec<_>>()[..]
        else {
            return Err(table.problem("it needs exactly one of `webhook`, `slack` and `smtp`"));
        };
        let is_mail = address.name == "smtp";
        let foreign = if is_mail { ["headers", "ca"] } else { ["from", "to"] };
        if let Some(setting) = foreign.iter().find_map(|name| settings.get(name)) {
            return Err(
                setting.problem(format!("an alert by `{}` does not take this", address.name))
            );
        }
        let function =
            if is_mail { mail(address, &settings)? } else { webhook(address, &settings)? };
        let name = format!("{ALERT_CHANNEL}{}", address.name);
        let earlier = self.jobs.iter().filter(|job| {
            job.settings
                .get("name")
                .is_some_and(|other| other.text().is_ok_and(|other| other.starts_with(&name)))
        });
        let name = match earlier.count() {
            0 => name,
            earlier => format!("{name}-{}", earlier + 1),
        };
        if is_mail {
            self.for_output.get_or_insert(name.clone());
        }
        if !is_mail || settings.get("to").is_some() {
            self.for_alerts.push(name.clone());
        }
        // About a day of retries. A short lease lets another node send soon after a crash.
        let job = Job::default()
            .text("name", name)
            .idempotent(true)
            .lease(Duration::from_secs(5))
            .timeout(Duration::from_secs(20))
            .kill_after(Duration::ZERO)
            .retries(150)
            .backoff(Duration::from_secs(1))
            .overlap(Overlap::Skip)
            .catch_up(CatchUp::Latest);
        self.jobs.push(Job { function: Some(function), ..job });
        Ok(())
    }
}

#[cfg(feature = "http")]
fn webhook(address: &Setting, settings: &Settings) -> Checked<Function> {
    use super::action::{ca_pem, headers, web_address};
    let redactor = &mut crate::model::Redactor::default();
    let (url, headers, slack) =
        (web_address(address, redactor)?, headers(settings, redactor)?, address.name == "slack");
    Ok(crate::alert::webhook::Webhook { url, slack, headers, ca_pem: ca_pem(settings)? }
        .into_handler())
}

#[cfg(not(feature = "http"))]
fn webhook(address: &Setting, _: &Settings) -> Checked<Function> {
    Err(address.problem("solocron was built without its `http` feature"))
}

#[cfg(feature = "mail")]
fn mail(address: &Setting, settings: &Settings) -> Checked<Function> {
    use super::expand::expand;
    use crate::alert::mail::{Mailer, mailbox};
    let read = |setting: &Setting| setting.check(mailbox(expand(setting)?.text.expose()));
    let from = settings
        .read("from", read)?
        .ok_or_else(|| address.problem("an alert by mail needs `from`"))?;
    let to = settings.read("to", |to| to.items().iter().map(read).collect())?.unwrap_or_default();
    Ok(address.check(Mailer::new(&expand(address)?.text, from, to))?.into_handler())
}

#[cfg(not(feature = "mail"))]
fn mail(address: &Setting, _: &Settings) -> Checked<Function> {
    Err(address.problem("solocron was built without its `mail` feature"))
}
