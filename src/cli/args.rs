//! The command line. These comments are the help text.

use crate::time::parse_duration;
use clap::{Parser, Subcommand, ValueEnum};
use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

/// Distributed cron: every tick runs once in the cluster, under a lease, with a fencing token
#[derive(Parser)]
#[command(name = "solocron", version)]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The job list: a TOML file, or a folder of them (default: solocron.toml)
    #[arg(short, long, global = true, env = "SOLOCRON_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The store, in place of the job list's
    #[arg(long, global = true, env = "SOLOCRON_STORE", hide_env_values = true, value_name = "URL")]
    pub store: Option<String>,
    /// The namespace, in place of the job list's
    #[arg(long, global = true, env = "SOLOCRON_NAMESPACE", value_name = "NAME")]
    pub namespace: Option<String>,
    /// Print data, or a node's log, as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Be a node: run the jobs, each tick once in the cluster
    Run(Run),
    /// Check the job list and show each job's next run, without a store
    Check {
        #[command(flatten)]
        crontabs: Crontabs,
    },
    /// Explain a schedule and list its next times
    Next(Next),
    /// Print a crontab as a TOML job list
    Import {
        /// A crontab, or a folder of them
        path: PathBuf,
        /// Lines name a user after the schedule (implied for /etc/crontab and cron.d)
        #[arg(long)]
        system: bool,
    },
    /// Show how every job stands, or one job in detail
    Status {
        /// The job to show in detail
        job: Option<String>,
    },
    /// List the nodes
    Nodes,
    /// List a job's outcomes, newest first
    History {
        #[command(flatten)]
        job: JobName,
        /// How many entries to show (default: 20, or with --json all that are kept)
        #[arg(short = 'n', long, value_name = "N")]
        limit: Option<u64>,
    },
    /// Show what a job's last attempt printed
    Logs(Logs),
    /// Run a job now, as a tick of its own
    Trigger {
        #[command(flatten)]
        job: JobName,
        /// Wait for the outcome, and exit with 0 only if it succeeded
        #[arg(long)]
        wait: bool,
    },
    /// Run a past tick again, under its original idempotency key
    Rerun {
        #[command(flatten)]
        job: JobName,
        /// The tick: a time, a date in the job's zone, or `last`
        #[arg(long, value_name = "TIME")]
        tick: String,
        /// Wait for the outcome, and exit with 0 only if it succeeded
        #[arg(long)]
        wait: bool,
    },
    /// Run every past tick in a range, in order
    Backfill(Backfill),
    /// Stop a job's ticks from starting
    Pause {
        #[command(flatten)]
        jobs: OneOrAll,
        /// Why, for whoever finds it paused
        #[arg(long)]
        reason: Option<String>,
    },
    /// Let a paused job run again
    Resume {
        #[command(flatten)]
        jobs: OneOrAll,
    },
    /// Stop a job's running attempt
    Cancel {
        #[command(flatten)]
        job: JobName,
        /// Also withdraw the attempts that are waiting: retries, queued ticks, backfills
        #[arg(long)]
        all: bool,
    },
    /// Run a command under a cluster-wide lock; exits with its code, or 75 if the lock was not had
    Lock(Lock),
    /// Say whether the store's set-up can keep the promises
    Doctor,
    /// Serve the dashboard, without being a node
    Ui {
        /// Where to serve it
        #[arg(long, default_value = "127.0.0.1:0", value_name = "ADDRESS")]
        listen: SocketAddr,
    },
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Print the manual page
    Man,
}

#[derive(Clone, Default, clap::Args)]
pub struct Crontabs {
    /// Take jobs from a crontab, or a folder of them; may be repeated
    #[arg(long, value_name = "PATH")]
    pub crontab: Vec<PathBuf>,
    /// Crontab lines name a user after the schedule (implied for /etc/crontab and cron.d)
    #[arg(long, requires = "crontab")]
    pub system: bool,
}

#[derive(Clone, clap::Args)]
pub struct Run {
    /// This node's name in logs and history (default: HOST:PID)
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    /// A label of this node, for jobs with `requires`; may be repeated
    #[arg(long, env = "SOLOCRON_LABELS", value_delimiter = ',')]
    pub label: Vec<String>,
    /// Serve metrics, health checks and the dashboard here, in place of the job list's `listen`
    #[arg(long, env = "SOLOCRON_LISTEN", value_name = "ADDRESS")]
    pub listen: Option<String>,
    /// After SIGTERM, cancel attempts that run longer, in place of the job list's `shutdown_timeout`
    #[arg(long, value_parser = parse_duration, value_name = "DURATION")]
    pub shutdown_timeout: Option<Duration>,
    /// How the log is written; SOLOCRON_LOG sets its level
    #[arg(
        long,
        env = "SOLOCRON_LOG_FORMAT",
        default_value = "text",
        ignore_case = true,
        value_name = "FORMAT"
    )]
    pub log_format: LogFormat,
    #[command(flatten)]
    pub crontabs: Crontabs,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(clap::Args)]
pub struct Next {
    /// The schedule, in quotes
    #[arg(allow_hyphen_values = true)]
    pub schedule: String,
    /// Its IANA time zone
    #[arg(long, default_value = "UTC", value_name = "ZONE")]
    pub timezone: String,
    /// List times after this one, not after now
    #[arg(long, value_name = "TIME")]
    pub after: Option<String>,
    /// How many times to list
    #[arg(short = 'n', long, default_value_t = 5, value_name = "N", value_parser = clap::value_parser!(u32).range(..=100_000))]
    pub count: u32,
}

#[derive(clap::Args)]
pub struct JobName {
    /// The job's name
    pub job: String,
    /// For a job that runs on each node: only this one
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct OneOrAll {
    /// The job's name
    pub job: Option<String>,
    /// Every job in the namespace
    #[arg(long)]
    pub all: bool,
}

#[derive(clap::Args)]
pub struct Logs {
    #[command(flatten)]
    pub job: JobName,
    /// That of this tick instead: a time, or a date in the job's zone
    #[arg(long, value_name = "TIME")]
    pub tick: Option<String>,
    /// That of this attempt of the tick, not of its last
    #[arg(long, value_name = "N")]
    pub attempt: Option<u32>,
    /// Go on printing until the attempt ends
    #[arg(short, long)]
    pub follow: bool,
}

#[derive(clap::Args)]
pub struct Backfill {
    #[command(flatten)]
    pub job: JobName,
    /// The first time or date, in the job's zone unless it has an offset
    #[arg(long, value_name = "TIME")]
    pub from: String,
    /// The last time or date, which is included
    #[arg(long, value_name = "TIME")]
    pub to: String,
    /// Also run the ticks that the history shows as succeeded
    #[arg(long)]
    pub repeat_succeeded: bool,
    /// Only show what would run
    #[arg(long)]
    pub dry_run: bool,
    /// Do not ask, even in a terminal
    #[arg(short, long)]
    pub yes: bool,
    /// Return once the ticks are queued
    #[arg(long)]
    pub no_wait: bool,
}

#[derive(clap::Args)]
pub struct Lock {
    /// The lock's name
    pub name: String,
    /// Wait this long for the lock (default: try once)
    #[arg(long, value_parser = parse_duration, value_name = "DURATION")]
    pub wait: Option<Duration>,
    /// How long the lock outlives a holder that dies; it is renewed while the command runs
    #[arg(long, value_parser = parse_duration, default_value = "30s", value_name = "DURATION")]
    pub lease: Duration,
    /// Stop the command after this long
    #[arg(long, value_parser = parse_duration, default_value = "24h", value_name = "DURATION")]
    pub max_hold: Duration,
    /// The command and its arguments
    #[arg(last = true, required = true)]
    pub command: Vec<OsString>,
}
