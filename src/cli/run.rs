//! `run` and `ui`: the commands that last.

use super::args::{Global, LogFormat, Run};
use super::{Done, Failure, log, print};
use crate::config::{Config, ConfigError, files_at};
use crate::{Node, web};
use metrics::gauge;
use rustix::process::{WaitOptions, wait};
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing_subscriber::filter::LevelFilter;

/// A change must last for one more look, so that a file is not read half written.
const WATCH_PERIOD: Duration = Duration::from_millis(400);
/// A broken job list is complained about again after this many looks.
const LOOKS_TO_REMIND: u32 = 150;

pub async fn node(global: &Global, options: Run) -> Done {
    log::start(global.json || options.log_format == LogFormat::Json, LevelFilter::INFO)
        .map_err(Failure::BadInput)?;
    let hangup = signal(SignalKind::hangup())?;
    if std::process::id() == 1 {
        tokio::spawn(reap_orphans(signal(SignalKind::child())?));
    }
    let files = Arc::new(Files { global: global.clone(), options });
    let version = files.version();
    let node = Arc::new(Node::start(files.load()?)?);
    gauge!("solocron_config_ok").set(1);
    tokio::spawn(files.watch(node.clone(), version, hangup));
    Ok(node.run_until_signalled().await?)
}

/// The guardian reaps what jobs leave behind. As a container's first process, the node also
/// inherits the orphans of `exec` sessions, and of a guardian that died.
async fn reap_orphans(mut child_ended: Signal) {
    while child_ended.recv().await.is_some() {
        while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
    }
}

struct Files {
    global: Global,
    options: Run,
}

/// Each file's name and, through any links, its inode, size and time of change.
type Version = Vec<(PathBuf, Option<[i64; 4]>)>;

impl Files {
    fn load(&self) -> Result<Config, ConfigError> {
        let options = &self.options;
        let mut config = self.global.jobs(&options.crontabs)?;
        config = options.node.iter().fold(config, Config::node);
        config = options.label.iter().filter(|label| !label.is_empty()).fold(config, Config::label);
        config = options.listen.iter().fold(config, |config, address| config.listen(address));
        Ok(options.shutdown_timeout.into_iter().fold(config, Config::shutdown_timeout))
    }

    fn version(&self) -> Version {
        let stamp = |path: &Path| {
            path.metadata().ok().map(|file| {
                [file.ino() as i64, file.size() as i64, file.ctime(), file.ctime_nsec()]
            })
        };
        let job_lists = self
            .global
            .job_list(&self.options.crontabs)
            .into_iter()
            .flat_map(|path| Config::files(path).unwrap_or_default());
        let crontabs = self
            .options
            .crontabs
            .crontab
            .iter()
            .flat_map(|path| files_at(path).unwrap_or_default());
        // A pipe has been read to its end, and would read as an empty list.
        job_lists
            .chain(crontabs)
            .filter(|path| !path.exists() || path.is_file())
            .map(|path| (path.clone(), stamp(&path)))
            .collect()
    }

    async fn watch(self: Arc<Self>, node: Arc<Node>, mut loaded: Version, mut hangup: Signal) {
        let (mut seen, mut broken_for) = (loaded.clone(), None);
        loop {
            let is_asked = tokio::time::timeout(WATCH_PERIOD, hangup.recv()).await.is_ok();
            let files = self.clone();
            let Ok(version) = tokio::task::spawn_blocking(move || files.version()).await else {
                return;
            };
            let has_settled = std::mem::replace(&mut seen, version) == seen;
            broken_for = broken_for.map(|looks| looks + 1);
            if !(is_asked || (has_settled && seen != loaded) || broken_for == Some(LOOKS_TO_REMIND))
            {
                continue;
            }
            loaded = seen.clone();
            let (files, node) = (self.clone(), node.clone());
            let Ok(reloaded) =
                tokio::task::spawn_blocking(move || node.reload(files.load()?)).await
            else {
                return;
            };
            gauge!("solocron_config_ok").set(f64::from(reloaded.is_ok()));
            broken_for = reloaded.is_err().then_some(0);
            match reloaded {
                Ok(()) => tracing::info!("reloaded the job list"),
                Err(error) => {
                    error.to_string().lines().for_each(|line| tracing::error!("{line}"));
                    tracing::error!(
                        "the job list was not reloaded; the last good one stays in force"
                    );
                }
            }
        }
    }
}

pub async fn ui(global: &Global, listen: SocketAddr) -> Done {
    let config = global.settings()?;
    let mut access = config.access().map_err(ConfigError::from)?;
    let made = (access.token.is_none() && access.read_token.is_none())
        .then(|| uuid::Uuid::new_v4().simple().to_string());
    access.token = access.token.or(made.as_ref().map(Into::into));
    let server =
        web::Server::start(listen, crate::ops::Operator::open(config.target()?)?, access, None)?;
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    print::text(&format!(
        "http://{}/{}\n",
        server.address,
        made.map(|token| format!("#token={token}")).unwrap_or_default()
    ))?;
    print::say("Serving the dashboard until Ctrl-C.");
    tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    Ok(())
}
