//! From job lists, crontabs and code to a checked [`Setup`].

mod action;
mod alerts;
pub mod crontab;
mod expand;
mod job;
mod jobs;
mod policy;
mod setup;
mod source;
mod value;

pub use job::Job;
pub use policy::{DEFAULT_KILL_AFTER, DEFAULT_LEASE, MOST_LOCKS, SHORTEST_LEASE};
pub use setup::{Access, Setup, Target};
pub use source::{ConfigError, files_at, suggest};

use crate::model::{Context, Function, HandlerResult};
use job::JOB_KEYS;
use source::{Place, Problem, Source};
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use value::{Checked, Setting, Settings, Value};

const TOP_KEYS: &[&str] = &[
    "store",
    "namespace",
    "replica_acks",
    "listen",
    "token",
    "read_token",
    "labels",
    "max_concurrent",
    "shutdown_timeout",
    "defaults",
    "job",
    "alert",
];

/// A node's settings and jobs, from a file, from code, or from both.
///
/// ```
/// use solocron::{Config, Job};
///
/// let config = Config::new("redis://127.0.0.1:6379")
///     .namespace("billing")
///     .job(Job::new("report", "@hourly").shell("./report.sh"));
/// config.check()?;
/// # Ok::<(), solocron::ConfigError>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Config {
    top: Settings,
    defaults: Settings,
    jobs: Vec<Job>,
    alerts: Vec<Setting>,
    handlers: HashMap<String, Function>,
    node: Option<String>,
    extra_labels: Vec<String>,
    /// Mistakes below the top level. They do not keep an operator from reaching the store.
    problems: Vec<Problem>,
    warnings: Vec<String>,
}

impl Config {
    /// An empty job list for the store at this URL.
    pub fn new(store: &str) -> Config {
        Config::default().store(store)
    }

    /// Reads a TOML job list, or all `*.toml` files in a folder.
    pub fn load(path: impl AsRef<Path>) -> Result<Config, ConfigError> {
        let (path, mut config) = (path.as_ref(), Config::default());
        let files = Config::files(path)?;
        if files.is_empty() {
            return Err(ConfigError::new(format!("there is no .toml file in {}", path.display())));
        }
        files.iter().try_for_each(|file| config.read(&Source::read(file)?))?;
        Ok(config)
    }

    pub(crate) fn files(path: &Path) -> Checked<Vec<PathBuf>> {
        let is_toml = |file: &PathBuf| {
            file == path
                || file.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("toml"))
        };
        Ok(files_at(path)?.into_iter().filter(is_toml).collect())
    }

    /// Reads a job list from text. Relative paths in it count from the current folder.
    pub fn from_toml(text: &str) -> Result<Config, ConfigError> {
        let mut config = Config::default();
        config.read(&Source::new(Path::new("job list"), text))?;
        Ok(config)
    }

    fn read(&mut self, source: &Arc<Source>) -> Checked<()> {
        for setting in value::read_toml(source)? {
            let name = setting.name.to_lowercase();
            if !["job", "alert", "defaults"].contains(&&*name) {
                let hint = |problem: Problem| match JOB_KEYS.contains(&&*name) {
                    true => problem.place.problem(format!(
                        "`{name}` is a job's setting; put it under [defaults] or [[job]]"
                    )),
                    false => problem,
                };
                self.top.add(setting, TOP_KEYS, "the job list").map_err(hint)?;
                continue;
            }
            let tables = match setting.value {
                Value::List(tables) => tables,
                _ => vec![setting],
            };
            for table in tables {
                match &*name {
                    "alert" => self.alerts.push(table),
                    "job" => {
                        let mut job = Job { place: table.place.clone(), ..Job::default() };
                        read_job_settings(table, &mut job.settings, "[[job]]", &mut self.problems);
                        self.jobs.push(job);
                    }
                    _ => read_job_settings(
                        table,
                        &mut self.defaults,
                        "[defaults]",
                        &mut self.problems,
                    ),
                }
            }
        }
        Ok(())
    }

    /// Sets the store's URL, in place of any that a file names.
    pub fn store(self, url: &str) -> Config {
        self.set("store", Value::Text(expand::escape(url)))
    }

    /// Sets the name that this application's jobs share in the store. Only SQLite needs none.
    pub fn namespace(self, name: &str) -> Config {
        self.set("namespace", Value::Text(expand::escape(name)))
    }

    /// Names this node in logs and history. The default is the host's name and the process id.
    pub fn node(self, name: impl Into<String>) -> Config {
        Config { node: Some(name.into()), ..self }
    }

    /// Gives this node a label, for jobs with [`Job::requires`].
    pub fn label(mut self, label: impl Into<String>) -> Config {
        self.extra_labels.push(label.into());
        self
    }

    /// Bounds this node's attempts. When it is full, ticks are left to other nodes, or wait.
    pub fn max_concurrent(self, attempts: u32) -> Config {
        self.set("max_concurrent", Value::Number(attempts.into()))
    }

    /// Cancels attempts that are still running this long after a shutdown began.
    pub fn shutdown_timeout(self, timeout: Duration) -> Config {
        self.set("shutdown_timeout", job::duration_value(timeout))
    }

    /// Serves metrics, health checks and the dashboard on this address, as `"127.0.0.1:9464"`.
    pub fn listen(self, address: &str) -> Config {
        self.set("listen", Value::Text(address.into()))
    }

    /// Adds a job.
    pub fn job(mut self, job: Job) -> Config {
        self.jobs.push(job);
        self
    }

    /// Registers the function that jobs name with `handler = "NAME"`. A node never claims a job
    /// whose handler it lacks.
    pub fn handler<F>(
        mut self,
        name: impl Into<String>,
        function: impl Fn(Context) -> F + Send + Sync + 'static,
    ) -> Config
    where
        F: Future<Output = HandlerResult> + Send + 'static,
    {
        self.handlers.insert(name.into(), job::boxed(function));
        self
    }

    /// Finds every mistake that starting a node would, without reaching the store.
    pub fn check(&self) -> Result<(), ConfigError> {
        self.target()?;
        self.setup().map(drop)
    }

    fn set(mut self, name: &'static str, value: Value) -> Config {
        self.top.set(Setting::new(name, value, &Place::default()));
        self
    }
}

fn read_job_settings(table: Setting, into: &mut Settings, of: &str, problems: &mut Vec<Problem>) {
    let Value::Table(settings) = table.value else {
        return problems.push(table.problem(format!("write it as a table that starts with {of}")));
    };
    for setting in settings {
        let (name, place) = (setting.name.to_lowercase(), setting.name_place.clone());
        let result = if ConfigError::is_full(problems) {
            return;
        } else if TOP_KEYS.contains(&&*name) && name != "alert" {
            Err(place.problem(format!("`{name}` belongs at the top of the file, before {of}")))
        } else if name == "name" && of == "[defaults]" {
            Err(place.problem("`name` cannot have a default"))
        } else {
            into.add(setting, JOB_KEYS, of)
        };
        problems.extend(result.err());
    }
}

#[cfg(test)]
mod tests;
