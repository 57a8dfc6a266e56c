//! The `solocron` command. Data goes to stdout and messages to stderr. It exits with 0 for success,
//! 1 for an operation that failed, and 2 for bad input.

mod act;
mod args;
mod lock;
mod log;
mod look;
mod offline;
mod print;
mod run;

use crate::config::crontab::Crontab;
use crate::config::{Config, ConfigError};
use crate::model::Scope;
use crate::ops::{Found, Operator, OpsError};
use args::{Args, Command, Crontabs, Global, JobName};
use clap::Parser;
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

const DEFAULT_FILE: &str = "solocron.toml";

enum Failure {
    BadInput(String),
    Failed(String),
    /// Everything has been said.
    Silent(u8),
}

type Done = Result<(), Failure>;

impl From<ConfigError> for Failure {
    fn from(error: ConfigError) -> Failure {
        Failure::BadInput(error.to_string())
    }
}

impl From<crate::Error> for Failure {
    fn from(error: crate::Error) -> Failure {
        match error {
            crate::Error::Config(error) => error.into(),
            error => Failure::Failed(error.to_string()),
        }
    }
}

impl From<OpsError> for Failure {
    fn from(error: OpsError) -> Failure {
        match error {
            OpsError::NoSuchJob(message) | OpsError::Invalid(message) => Failure::BadInput(message),
            error => Failure::Failed(error.to_string()),
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Failure {
        // The reader has seen enough, as `head` does.
        if error.kind() == io::ErrorKind::BrokenPipe {
            Failure::Silent(0)
        } else {
            Failure::Failed(error.to_string())
        }
    }
}

pub fn main() -> ExitCode {
    let Args { global, command } = Args::parse();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .expect("a runtime starts");
    let done = runtime.block_on(dispatch(command, &global));
    runtime.shutdown_background();
    log::flush();
    let (code, message) = match done {
        Ok(()) => (0, String::new()),
        Err(Failure::Silent(code)) => (code, String::new()),
        Err(Failure::Failed(message)) => (1, message),
        Err(Failure::BadInput(message)) => (2, message),
    };
    message.lines().for_each(|line| print::message(print::BAD, "error", line));
    ExitCode::from(code)
}

async fn dispatch(command: Command, global: &Global) -> Done {
    match command {
        Command::Run(options) => run::node(global, options).await,
        Command::Ui { listen } => run::ui(global, listen).await,
        Command::Check { crontabs } => offline::check(global, &crontabs),
        Command::Next(options) => offline::next(global, &options),
        Command::Import { path, system } => offline::import(&path, system),
        Command::Completions { shell } => offline::completions(shell),
        Command::Man => offline::man(),
        Command::Status { job } => look::status(global, job).await,
        Command::Nodes => look::nodes(global).await,
        Command::History { job, limit } => look::history(global, &job, limit).await,
        Command::Logs(options) => look::logs(global, &options).await,
        Command::Doctor => look::doctor(global).await,
        Command::Trigger { job, wait } => act::trigger(global, &job, wait).await,
        Command::Rerun { job, tick, wait } => act::rerun(global, &job, &tick, wait).await,
        Command::Backfill(options) => act::backfill(global, &options).await,
        Command::Pause { jobs, reason } => act::pause(global, jobs, Some(reason.as_deref())).await,
        Command::Resume { jobs } => act::pause(global, jobs, None).await,
        Command::Cancel { job, all } => act::cancel(global, &job, all).await,
        Command::Lock(options) => lock::run(global, options).await,
    }
}

impl Global {
    /// The job list that `run` and `check` read. With crontabs, only one that is named.
    fn job_list(&self, crontabs: &Crontabs) -> Option<&Path> {
        self.config.as_deref().or(crontabs.crontab.is_empty().then_some(Path::new(DEFAULT_FILE)))
    }

    fn jobs(&self, crontabs: &Crontabs) -> Result<Config, ConfigError> {
        let mut crontab = Crontab::default();
        crontabs.crontab.iter().try_for_each(|path| crontab.read(path, crontabs.system))?;
        Ok(self.load(self.job_list(crontabs))?.with_crontab(crontab))
    }

    /// For commands that need only the store. The job list is read if it must name that.
    fn settings(&self) -> Result<Config, ConfigError> {
        let default = Some(PathBuf::from(DEFAULT_FILE)).filter(|path| path.exists());
        let is_named = self.store.is_some() && self.namespace.is_some();
        self.load(self.config.clone().or(default.filter(|_| !is_named)).as_deref())
    }

    fn load(&self, path: Option<&Path>) -> Result<Config, ConfigError> {
        let mut config = path.map(Config::load).transpose()?.unwrap_or_default();
        if let Some(store) = &self.store {
            config = config.store(store);
        }
        Ok(self.namespace.iter().fold(config, |config, namespace| config.namespace(namespace)))
    }

    /// An action says what it did on stderr, and prints data only if asked.
    fn answer(&self, data: &impl serde::Serialize) -> Done {
        if self.json { Ok(print::json(data)?) } else { Ok(()) }
    }

    fn operator(&self) -> Result<Operator, ConfigError> {
        Operator::open(self.settings()?.target()?)
    }

    /// A job's records. One that is in the job list may be acted on before any node has stored it.
    async fn find(&self, wanted: &JobName) -> Result<(Operator, Vec<Found>), Failure> {
        let config = self.settings()?;
        let operator = Operator::open(config.target()?)?;
        let is_listed = || {
            let jobs = config.setup().map(|setup| setup.workload.jobs).unwrap_or_default();
            jobs.iter().any(|job| *job.name == wanted.job && job.policy.scope == Scope::Cluster)
        };
        let mut jobs = match operator.find(&wanted.job).await {
            Err(OpsError::NoSuchJob(_)) if is_listed() => vec![Found::unstored(&wanted.job)],
            found => found?,
        };
        if let Some(node) = &wanted.node {
            jobs.retain(|job| job.host() == Some(node));
            if jobs.is_empty() {
                return Err(Failure::BadInput(format!(
                    "`{}` is not a job with scope = \"node\" that `{node}` has carried",
                    wanted.job
                )));
            }
        }
        Ok((operator, jobs))
    }
}
