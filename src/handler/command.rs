//! Command jobs: their environment, their output, and what their end means.

use super::guardian::{End, Guardian, Spawn, Watched};
use super::lines::Lines;
use super::{Exit, Launcher, Limits, Running, SharedOutput};
use crate::model::{Command, Context, Redactor};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::{Arc, LazyLock, Mutex};
use std::task::{self, Poll, ready};
use std::time::Duration;
use tokio::net::unix::pipe;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

/// The thread that logs what jobs print. A log that blocks it slows those jobs, and nothing else.
pub const OUTPUT_THREAD: &str = "solocron-output";
/// The `tracing` target of what jobs print.
pub const OUTPUT_TARGET: &str = "solocron::output";
/// An attempt's outcome waits this long at most for the last of its output.
const LONGEST_DRAIN: Duration = Duration::from_secs(2);
const PIPE_SIZE: usize = 64 * 1024;

static OUTPUT_RUNTIME: LazyLock<Handle> =
    LazyLock::new(|| crate::host::runtime_on_thread(OUTPUT_THREAD));

pub struct Commands {
    guardian: Guardian,
    hidden: Mutex<Vec<OsString>>,
}

struct RunningCommand {
    watched: Watched,
    output: SharedOutput,
    /// Tells the reader that the attempt is over. It answers when it has read what was left.
    over: Option<oneshot::Sender<oneshot::Sender<()>>>,
    draining: Option<BoxFuture<'static, Exit>>,
}

impl Commands {
    /// `hidden` names the variables that commands do not inherit.
    pub fn new(hidden: Vec<OsString>) -> Commands {
        Commands { guardian: Guardian::new(hidden.clone(), false), hidden: Mutex::new(hidden) }
    }

    pub fn hide(&self, names: &[OsString]) {
        let mut hidden = self.hidden.lock().unwrap();
        hidden.retain(|name| !names.contains(name));
        hidden.extend_from_slice(names);
    }

    pub fn warm_up(&self) -> io::Result<()> {
        self.guardian.warm_up()
    }
}

impl Launcher for Commands {
    fn launch(&self, command: &Command, context: &Context, limits: Limits) -> Box<dyn Running> {
        let about_attempt = [
            ("SOLOCRON_JOB", context.job().to_owned()),
            ("SOLOCRON_TICK", context.tick().to_string()),
            ("SOLOCRON_DATE", context.date().to_string()),
            ("SOLOCRON_ATTEMPT", context.attempt().to_string()),
            ("SOLOCRON_IDEMPOTENCY_KEY", context.idempotency_key()),
            ("SOLOCRON_FENCING_TOKEN", context.fencing_token().to_string()),
            ("SOLOCRON_NODE", context.node().to_owned()),
        ];
        let env = command.env.iter().map(|(name, value)| (name.clone(), value.expose().to_owned()));
        let spawn = Spawn {
            argv: command.argv.iter().map(OsString::from).collect(),
            unset: self.hidden.lock().unwrap().clone(),
            env: env.chain(about_attempt.map(|(name, value)| (name.to_owned(), value))).collect(),
            workdir: command.workdir.clone().map(OsString::from),
            user: command.user.clone(),
            stdin: command.stdin.clone(),
            inherit_stdio: false,
        };
        let (watched, pipe) = self.guardian.spawn(spawn, limits);
        let (output, (over, is_over)) = (SharedOutput::default(), oneshot::channel());
        OUTPUT_RUNTIME.spawn(read_output(
            context.grant.job.name.clone(),
            command.redactor.clone(),
            pipe,
            output.clone(),
            is_over,
        ));
        Box::new(RunningCommand { watched, output, over: Some(over), draining: None })
    }

    fn backlog(&self) -> usize {
        self.guardian.backlog()
    }
}

/// Logs a line of a job's output and keeps it for `solocron logs`.
pub(super) fn emitter(job: Arc<str>, output: SharedOutput) -> impl FnMut(&str) {
    move |line| {
        output.lock().unwrap().push_line(line);
        tracing::info!(target: OUTPUT_TARGET, job = &*job, "{line}");
    }
}

/// Reads until the pipe closes, which a daemon that the job started may put off for ever.
async fn read_output(
    job: Arc<str>,
    redactor: Redactor,
    pipe: oneshot::Receiver<OwnedFd>,
    output: SharedOutput,
    is_over: oneshot::Receiver<oneshot::Sender<()>>,
) {
    let Some(pipe) = pipe.await.ok().and_then(|pipe| pipe::Receiver::from_owned_fd(pipe).ok())
    else {
        return;
    };
    let (mut lines, mut emit, mut is_over) =
        (Lines::new(redactor), emitter(job, output), is_over.fuse());
    loop {
        let drained = tokio::select! {
            biased;
            answer = &mut is_over => answer.ok(),
            _ = pipe.readable() => None,
        };
        let mut buffer = Vec::with_capacity(PIPE_SIZE);
        let read = match drained {
            // Past tokio, which may not have heard yet that there is more.
            Some(_) => rustix::io::read(&pipe, rustix::buffer::spare_capacity(&mut buffer))
                .map_err(io::Error::from),
            None => pipe.try_read_buf(&mut buffer),
        };
        lines.feed(&buffer, &mut emit);
        let is_closed =
            read.map_or_else(|error| error.kind() != io::ErrorKind::WouldBlock, |size| size == 0);
        if is_closed || drained.is_some() {
            lines.flush(&mut emit);
        }
        if is_closed {
            return;
        }
        drop((buffer, drained));
        tokio::task::yield_now().await;
    }
}

impl Running for RunningCommand {
    fn limit(&mut self, limits: Limits) {
        self.watched.limit(limits);
    }

    fn poll_exit(&mut self, cx: &mut task::Context) -> Poll<Exit> {
        if self.draining.is_none() {
            let exit = exit_of(ready!(self.watched.poll_end(cx)));
            let (answer, drained) = oneshot::channel();
            let _ = self.over.take().map(|over| over.send(answer));
            self.draining =
                Some(tokio::time::timeout(LONGEST_DRAIN, drained).map(|_| exit).boxed());
        }
        self.draining.as_mut().map_or(Poll::Pending, |draining| draining.poll_unpin(cx))
    }

    fn output(&self) -> Option<&SharedOutput> {
        Some(&self.output)
    }
}

/// As a shell reports it: 128 plus the signal for a process that one killed.
pub fn exit_code(status: i32) -> i32 {
    let status = ExitStatus::from_raw(status);
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1)
}

fn exit_of(end: End) -> Exit {
    let failed =
        |code, reason| Exit::Failed { exit_code: Some(code), reason, retry_after: Duration::ZERO };
    match end {
        End::TooLateToStart => Exit::NotStarted,
        End::CannotStart(code, reason) => failed(code, Some(reason)),
        End::GuardianDied => Exit::Unanswered { reason: "the job guardian died".into() },
        End::Exited { status, stopped: true } => {
            Exit::Stopped { exit_code: Some(exit_code(status)) }
        }
        End::Exited { status: 0, .. } => Exit::Succeeded { exit_code: Some(0) },
        End::Exited { status, .. } => failed(
            exit_code(status),
            ExitStatus::from_raw(status)
                .signal()
                .map(|signal| format!("killed by signal {signal}")),
        ),
    }
}
