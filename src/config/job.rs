//! A job as it is written down, before it is checked.

use super::expand::escape;
use super::source::Place;
use super::value::{Setting, Settings, Value};
use crate::model::{CatchUp, Context, Function, HandlerResult, Overlap, Scope};
use std::sync::Arc;
use std::time::Duration;

pub const JOB_KEYS: &[&str] = &[
    "name",
    "schedule",
    "after",
    "timezone",
    "skip_dates",
    "jitter",
    "command",
    "http",
    "handler",
    "env",
    "workdir",
    "shell",
    "user",
    "stdin",
    "lease",
    "min_remaining",
    "timeout",
    "kill_after",
    "retries",
    "backoff",
    "idempotent",
    "idempotency_key",
    "overlap",
    "catch_up",
    "catch_up_window",
    "history",
    "quiet",
    "scope",
    "locks",
    "requires",
    "alerts",
    "ping",
    "mailto",
    "mail_only_on_failure",
];

/// A job defined in code. Its settings have the names, defaults and checks of those in a job list;
/// mistakes are reported when the node starts.
///
/// ```
/// use solocron::{CatchUp, Job};
///
/// let job = Job::new("settlement", "30 2 * * mon-fri")
///     .timezone("Europe/Berlin")
///     .idempotent(true)
///     .catch_up(CatchUp::All)
///     .run(|context| async move {
///         println!("settling {} under token {}", context.date(), context.fencing_token());
///         Ok(())
///     });
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Job {
    pub(crate) settings: Settings,
    pub(crate) place: Place,
    pub(crate) function: Option<Function>,
}

pub(super) fn boxed<F>(function: impl Fn(Context) -> F + Send + Sync + 'static) -> Function
where
    F: Future<Output = HandlerResult> + Send + 'static,
{
    Arc::new(move |context| Box::pin(function(context)))
}

pub(super) fn duration_value(duration: Duration) -> Value {
    Value::Text(crate::time::format_duration(duration))
}

impl Job {
    /// A job that fires on a cron schedule, such as `"*/5 * * * *"` or `"@every 90s"`.
    pub fn new(name: impl Into<String>, schedule: impl Into<String>) -> Job {
        Job::default().text("name", name).text("schedule", schedule)
    }

    /// A job that runs for a tick once all of `jobs` have succeeded for it.
    pub fn after(
        name: impl Into<String>,
        jobs: impl IntoIterator<Item = impl Into<String>>,
    ) -> Job {
        Job::default().text("name", name).list("after", jobs)
    }

    /// Runs an async function. It must not block its thread, or it cannot be cancelled.
    pub fn run<F>(self, function: impl Fn(Context) -> F + Send + Sync + 'static) -> Job
    where
        F: Future<Output = HandlerResult> + Send + 'static,
    {
        Job { function: Some(boxed(function)), ..self }
    }

    /// Runs a line under `/bin/sh`.
    pub fn shell(self, line: impl Into<String>) -> Job {
        self.text("command", line)
    }

    /// Runs a program with these arguments, and no shell.
    pub fn command(self, argv: impl IntoIterator<Item = impl Into<String>>) -> Job {
        self.list("command", argv)
    }

    /// Sets a variable for the command. The value is taken as it is.
    pub fn env(mut self, name: impl Into<String>, value: &str) -> Job {
        let mut pairs =
            self.settings.get("env").and_then(|env| env.table().ok()).unwrap_or_default().to_vec();
        pairs.push(Setting::new(name.into(), Value::Text(escape(value)), &self.place));
        self.settings.set(Setting::new("env", Value::Table(pairs), &self.place));
        self
    }

    /// The command's working folder.
    pub fn workdir(self, folder: impl Into<String>) -> Job {
        self.text("workdir", folder)
    }

    /// The user that the command runs as.
    pub fn user(self, user: impl Into<String>) -> Job {
        self.text("user", user)
    }

    /// The schedule's IANA zone. The default is UTC.
    pub fn timezone(self, zone: impl Into<String>) -> Job {
        self.text("timezone", zone)
    }

    /// Dates, as `2027-12-25`, on which the job does not fire.
    pub fn skip_dates(self, dates: impl IntoIterator<Item = impl Into<String>>) -> Job {
        self.list("skip_dates", dates)
    }

    /// Delays every start by a fixed amount below `most`, derived from the job's name.
    pub fn jitter(self, most: Duration) -> Job {
        self.set("jitter", duration_value(most))
    }

    /// How long a dead holder blocks the job. The default is 30 seconds.
    pub fn lease(self, lease: Duration) -> Job {
        self.set("lease", duration_value(lease))
    }

    /// The least trusted time needed to start. The default is half the lease.
    pub fn min_remaining(self, least: Duration) -> Job {
        self.set("min_remaining", duration_value(least))
    }

    /// Bounds one attempt. The default is 24 hours; `None` lifts it.
    pub fn timeout(self, timeout: impl Into<Option<Duration>>) -> Job {
        self.set("timeout", timeout.into().map_or(Value::Text("none".into()), duration_value))
    }

    /// The time between asking an attempt to stop and ending it. The default is 10 seconds.
    pub fn kill_after(self, grace: Duration) -> Job {
        self.set("kill_after", duration_value(grace))
    }

    /// Further attempts after a failure or timeout. The default is none.
    pub fn retries(self, retries: u32) -> Job {
        self.set("retries", Value::Number(retries.into()))
    }

    /// The wait before the first retry, which then doubles. The default is 10 seconds.
    pub fn backoff(self, first: Duration) -> Job {
        self.set("backoff", duration_value(first))
    }

    /// Lets an interrupted tick run again, on any node, under the same idempotency key.
    pub fn idempotent(self, idempotent: bool) -> Job {
        self.set("idempotent", Value::Flag(idempotent))
    }

    /// A template with `{namespace}`, `{job}`, `{tick}`, `{date}` and `{host}`.
    pub fn idempotency_key(self, template: impl Into<String>) -> Job {
        self.text("idempotency_key", template)
    }

    /// What happens to a tick that comes during an attempt.
    pub fn overlap(self, overlap: Overlap) -> Job {
        self.text("overlap", format!("{overlap:?}"))
    }

    /// What happens to ticks that no node started in time.
    pub fn catch_up(self, catch_up: CatchUp) -> Job {
        self.text("catch_up", format!("{catch_up:?}"))
    }

    /// Older ticks are recorded as missed. The default is an hour, or a week with [`CatchUp::All`].
    pub fn catch_up_window(self, window: Duration) -> Job {
        self.set("catch_up_window", duration_value(window))
    }

    /// How many history entries are kept. The default is 100.
    pub fn history(self, entries: u32) -> Job {
        self.set("history", Value::Number(entries.into()))
    }

    /// Whether a tick runs once in the cluster or once on each node.
    pub fn scope(self, scope: Scope) -> Job {
        self.text("scope", format!("{scope:?}"))
    }

    /// Locks that the job holds while it runs, all or none.
    pub fn locks(self, names: impl IntoIterator<Item = impl Into<String>>) -> Job {
        self.list("locks", names)
    }

    /// Labels that a node needs to run the job.
    pub fn requires(self, labels: impl IntoIterator<Item = impl Into<String>>) -> Job {
        self.list("requires", labels)
    }

    pub(super) fn set(mut self, name: &'static str, value: Value) -> Job {
        self.settings.set(Setting::new(name, value, &self.place));
        self
    }

    pub(super) fn text(self, name: &'static str, text: impl Into<String>) -> Job {
        self.set(name, Value::Text(text.into()))
    }

    pub(super) fn list(
        mut self,
        name: &'static str,
        items: impl IntoIterator<Item = impl Into<String>>,
    ) -> Job {
        self.settings.set(Setting::list(name, items, &self.place));
        self
    }
}

/// A job's own settings, over `[defaults]`.
#[derive(Clone, Copy)]
pub(super) struct Layered<'a> {
    pub job: &'a Job,
    pub defaults: &'a Settings,
}

impl<'a> Layered<'a> {
    pub fn get(&self, name: &str) -> Option<&'a Setting> {
        self.job.settings.get(name).or_else(|| self.defaults.get(name))
    }

    pub fn read<T>(
        &self,
        name: &str,
        read: impl FnOnce(&'a Setting) -> super::value::Checked<T>,
    ) -> super::value::Checked<Option<T>> {
        self.get(name).map(read).transpose()
    }

    /// Of settings that exclude each other: those that the job sets, or else those in the defaults.
    pub fn among(&self, names: &[&str]) -> Vec<&'a Setting> {
        let set_in = |settings: &'a Settings| {
            names.iter().filter_map(|name| settings.get(name)).collect::<Vec<_>>()
        };
        Some(set_in(&self.job.settings))
            .filter(|own| !own.is_empty())
            .unwrap_or_else(|| set_in(self.defaults))
    }
}
