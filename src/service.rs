//! A node for a program to embed: the job list, the store, the guardian and the web server, wired up.

use crate::config::{Access, Config, ConfigError, Setup, Target};
use crate::handler::command::Commands;
use crate::handler::guardian::find_user;
use crate::host::Machine;
use crate::model::{Action, Identity};
use crate::node::{self, Control, Parts};
use crate::os;
use crate::store::StoreError;
use futures_util::FutureExt;
use futures_util::future::Shared;
use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::runtime::Handle;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

const MOST_JOBS_NAMED: usize = 5;

/// Why a node did not start, or stopped by itself.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The job list or the settings are wrong.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The store cannot be used by this release. A store that is only down is waited for.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The system refused a port, a process or a signal handler.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// As `Display`, since this is what `main` prints when it returns an error.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

/// A running node. Dropping it cancels its attempts; [`Node::shutdown`] lets them finish.
///
/// Leases are kept on a thread of solocron's own. Rust handlers run on the runtime that started
/// the node.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// # let store = format!("sqlite:{}/jobs.db", folder.path().display());
/// use solocron::{Config, Job, Node};
///
/// let (ticks, mut ticked) = tokio::sync::mpsc::unbounded_channel();
/// let job = Job::new("pulse", "@every 1s").run(move |context| {
///     let ticks = ticks.clone();
///     async move { Ok(ticks.send(context.tick())?) }
/// });
/// let node = Node::start(Config::new(&store).job(job))?;
/// assert!(ticked.recv().await.is_some());
/// node.shutdown().await?;
/// # Ok(()) }
/// ```
pub struct Node {
    control: Control,
    stopped: Shared<oneshot::Receiver<Result<(), StoreError>>>,
    commands: Arc<Commands>,
    target: Target,
    access: Access,
    shutdown_timeout: Mutex<Option<Duration>>,
    #[cfg(feature = "dashboard")]
    web: Option<crate::web::Server>,
}

/// Runs a node until SIGTERM or Ctrl-C, and then until its attempts have ended. A second signal
/// cancels them.
pub async fn run(config: Config) -> Result<(), Error> {
    Node::start(config)?.run_until_signalled().await
}

impl Node {
    /// Checks the job list and starts. It returns at once, even if the store is down.
    ///
    /// # Panics
    /// Outside a Tokio runtime.
    pub fn start(config: Config) -> Result<Node, Error> {
        let (target, setup) = (config.target()?, config.setup()?);
        drop(config);
        os::return_free_memory();
        let session = target.open(Machine::keeper())?;
        let commands = Arc::new(Commands::new(setup.hidden_env.clone()));
        prepare(&setup, &commands)?;
        let identity = Arc::new(Identity {
            namespace: target.namespace.clone(),
            node: setup.node.clone().unwrap_or_else(os::process_name),
            host: setup.node.clone().unwrap_or_else(os::hostname),
        });
        let parts = Parts {
            session: session.clone(),
            handler_host: Arc::new(Machine::new(Handle::current())),
            launcher: commands.clone(),
            identity: identity.clone(),
            boot: xxhash_rust::xxh3::xxh3_64(os::boot_id().as_bytes()).max(1),
        };
        let (control, scheduler) = node::new(parts, setup.workload.clone());
        #[cfg(feature = "dashboard")]
        let web = setup.access.listen.map(|address| {
            let server = crate::web::Server::start(
                address,
                crate::ops::Operator::open(target.clone())?,
                setup.access.clone(),
                Some((control.clone(), identity.host.clone())),
            )?;
            server.watch(&setup.workload.jobs);
            tracing::info!("listening on http://{}", server.address);
            Ok::<_, Error>(server)
        });
        #[cfg(feature = "dashboard")]
        let web = web.transpose()?;
        tracing::info!(node = identity.node, store = %target.address, namespace = target.namespace, "starting");
        let (report, stopped) = oneshot::channel();
        session.host.spawn(Box::pin(async move { _ = report.send(scheduler.await) }));
        Ok(Node {
            control,
            stopped: stopped.shared(),
            commands,
            target,
            access: setup.access,
            shutdown_timeout: Mutex::new(setup.shutdown_timeout),
            #[cfg(feature = "dashboard")]
            web,
        })
    }

    /// Completes when the node can claim. On a Redis that is new or has lost data, that takes one
    /// longest lease.
    pub async fn ready(&self) -> Result<(), Error> {
        tokio::select! {
            () = self.control.ready() => Ok(()),
            stopped = self.stopped() => stopped,
        }
    }

    /// Replaces the job list. Running attempts go on. On an error, the old list stays in force.
    pub fn reload(&self, config: Config) -> Result<(), Error> {
        let setup = config.setup()?;
        if setup.target.as_ref() != Some(&self.target) {
            return Err(
                ConfigError::new("`store` and `namespace` change only with a restart").into()
            );
        }
        if setup.access != self.access {
            tracing::warn!("`listen` and the tokens change only with a restart");
        }
        self.commands.hide(&setup.hidden_env);
        prepare(&setup, &self.commands)?;
        #[cfg(feature = "dashboard")]
        self.web.iter().for_each(|web| web.watch(&setup.workload.jobs));
        *self.shutdown_timeout.lock().unwrap() = setup.shutdown_timeout;
        self.control.reload(setup.workload);
        drop(config);
        os::return_free_memory();
        Ok(())
    }

    /// Stops claiming, and waits for running attempts, whose leases are still renewed. After
    /// `shutdown_timeout`, if one is set, it cancels them.
    pub async fn shutdown(&self) -> Result<(), Error> {
        self.control.drain();
        let timeout = self.shutdown_timeout.lock().unwrap().unwrap_or(Duration::MAX);
        if tokio::time::timeout(timeout, self.stopped()).await.is_err() {
            tracing::warn!("shutdown_timeout has passed; cancelling the running attempts");
            self.cancel();
        }
        self.stopped().await
    }

    /// Stops claiming and cancels running attempts, which are recorded as interrupted.
    pub fn cancel(&self) {
        self.control.abort();
    }

    /// Completes when the node has stopped.
    pub async fn stopped(&self) -> Result<(), Error> {
        Ok(self.stopped.clone().await.map_err(|_| io::Error::other("the scheduler panicked"))??)
    }

    /// What [`run`] does, for a node that has been started.
    pub fn run_until_signalled(&self) -> impl Future<Output = Result<(), Error>> {
        // Before the first poll, so that no signal falls between this call and then.
        let signals = signal(SignalKind::terminate())
            .and_then(|term| Ok((term, signal(SignalKind::interrupt())?)));
        async move {
            let (mut terminate, mut interrupt) = signals?;
            let mut signalled =
                async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
            tokio::select! {
                stopped = self.stopped() => return stopped,
                () = signalled() => {}
            }
            tokio::select! {
                stopped = self.shutdown() => return stopped,
                () = signalled() => tracing::warn!("a second signal; cancelling the running attempts"),
            }
            self.cancel();
            self.stopped().await
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.cancel();
    }
}

/// What only this machine can tell about a job list.
fn prepare(setup: &Setup, commands: &Commands) -> Result<(), Error> {
    let (mut users, mut has_commands, mut unable) = (BTreeSet::new(), false, 0);
    for job in &setup.workload.jobs {
        if let Some(obstacle) = job.obstacle(&setup.workload.labels) {
            unable += 1;
            if unable <= MOST_JOBS_NAMED {
                tracing::warn!(job = &*job.name, "left to other nodes: {obstacle}");
            }
        } else if let Action::Command(command) = &job.action {
            has_commands = true;
            if let Some(user) = command.user.as_ref().filter(|&user| users.insert(user)) {
                find_user(user)
                    .map_err(|cause| ConfigError::new(format!("job `{}`: {cause}", job.name)))?;
            }
        }
    }
    if unable > MOST_JOBS_NAMED {
        tracing::warn!("{} more jobs are left to other nodes", unable - MOST_JOBS_NAMED);
    }
    if setup.workload.jobs.is_empty() {
        tracing::warn!("the job list is empty");
    }
    setup.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    if has_commands {
        commands.warm_up()?;
    }
    Ok(())
}
