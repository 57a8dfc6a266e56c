//! `solocron lock`: `flock` for a cluster.

use super::args::{Global, Lock};
use super::{Done, Failure, log, print};
use crate::config::DEFAULT_KILL_AFTER;
use crate::handler::Limits;
use crate::handler::command::exit_code;
use crate::handler::guardian::{End, Guardian, Spawn};
use crate::{Guard, LockError, Locks, Release};
use std::os::unix::process::CommandExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::task::Poll;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing_subscriber::filter::LevelFilter;

/// `EX_TEMPFAIL`: worth trying again later.
const NOT_HAD: u8 = 75;
/// The tokens of the locks that the enclosing commands hold.
const HELD: &str = "SOLOCRON_LOCK_TOKENS";
const TOKEN: &str = "SOLOCRON_FENCING_TOKEN";
const FORWARDED: [i32; 7] = [
    libc::SIGTERM,
    libc::SIGINT,
    libc::SIGHUP,
    libc::SIGQUIT,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGWINCH,
];

const LEAVING: std::time::Duration = std::time::Duration::from_millis(100);

/// Those of [`FORWARDED`] that the caller has not chosen to ignore.
struct Signals(Vec<(i32, Signal)>);

impl Signals {
    fn catch() -> std::io::Result<Signals> {
        let heeded = FORWARDED.into_iter().filter(|&number| !crate::os::is_ignored(number));
        heeded
            .map(|number| Ok((number, signal(SignalKind::from_raw(number))?)))
            .collect::<Result<_, _>>()
            .map(Signals)
    }

    async fn next(&mut self) -> i32 {
        std::future::poll_fn(|cx| {
            let came = self
                .0
                .iter_mut()
                .find_map(|(number, signal)| signal.poll_recv(cx).is_ready().then_some(*number));
            came.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    async fn next_fatal(&mut self) -> i32 {
        loop {
            match self.next().await {
                libc::SIGWINCH => {}
                number => return number,
            }
        }
    }
}

pub async fn run(global: &Global, options: Lock) -> Done {
    log::start(global.json, LevelFilter::WARN).map_err(Failure::BadInput)?;
    let locks = Locks::from_config(&global.settings()?)?;
    // Inside a job, the job's own token is that of its `locks`.
    let enclosing = [HELD, TOKEN].map(|name| std::env::var(name).unwrap_or_default()).join(" ");
    if !enclosing.trim().is_empty()
        && let Ok(Ok(Some(token))) =
            tokio::time::timeout(crate::lease::PATIENCE, locks.current_token(&options.name)).await
        && enclosing.split(' ').any(|held| held == token.to_string())
    {
        // The holder's guardian already watches this process.
        let error = std::process::Command::new(&options.command[0])
            .args(&options.command[1..])
            .env(TOKEN, token.to_string())
            .exec();
        return fail(
            if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 },
            &format!("cannot run the command: {error}"),
        );
    }
    let guardian = Guardian::new(Vec::new(), true);
    guardian.warm_up()?;
    let request = locks
        .lock(&options.name)
        .lease(options.lease)
        .wait(options.wait.unwrap_or_default())
        .max_hold(options.max_hold);
    let mut signals = Signals::catch()?;
    let acquired = tokio::select! {
      acquired = request.acquire() => acquired,
      number = signals.next_fatal() => {
        // The dropped request is giving up its place in the line.
        tokio::time::sleep(LEAVING).await;
        crate::os::die_of(number);
        return Err(Failure::Silent(NOT_HAD));
      }
    };
    let guard = match acquired {
        Ok(guard) => guard,
        Err(LockError::Invalid(message)) => return Err(Failure::BadInput(message)),
        Err(error) => {
            // A grant that was never confirmed is being undone; give that a moment.
            matches!(error, LockError::Unknown(crate::StoreError::Unknown(_)))
                .then(|| std::thread::sleep(options.lease.min(DEFAULT_KILL_AFTER) / 10));
            return fail(NOT_HAD, &error.to_string());
        }
    };
    let token = guard.fencing_token().to_string();
    let env =
        vec![(HELD.into(), format!("{enclosing} {token}").trim().into()), (TOKEN.into(), token)];
    let spawn = Spawn {
        argv: options.command,
        env,
        workdir: Some(".".into()),
        inherit_stdio: true,
        ..Spawn::default()
    };
    let end = attend(&guardian, spawn, &guard, &mut signals).await;
    if guard.release().await == Release::Unconfirmed {
        print::warn("the release was not confirmed; the lock is free when its lease expires");
    }
    match end {
        End::Exited { status, stopped: false } => {
            // A shell stops its script after Ctrl-C only if the command died of it.
            (ExitStatus::from_raw(status).signal() == Some(libc::SIGINT))
                .then(|| crate::os::die_of(libc::SIGINT));
            Err(Failure::Silent(exit_code(status) as u8))
        }
        End::Exited { status, stopped: true } => fail(
            (exit_code(status) as u8).max(1),
            "the command was stopped: the lock could not be renewed, or --max-hold had passed",
        ),
        End::CannotStart(code, reason) => fail(code as u8, &reason),
        End::TooLateToStart => {
            fail(NOT_HAD, "too little of the lease was left to start the command")
        }
        End::GuardianDied => fail(1, "the command was killed, because its guardian died"),
    }
}

fn fail(code: u8, message: &str) -> Done {
    log::flush();
    print::message(print::BAD, "error", message);
    Err(Failure::Silent(code))
}

/// Keeps the guardian's deadlines in step with the lease, and passes signals on.
async fn attend(guardian: &Guardian, spawn: Spawn, guard: &Guard, signals: &mut Signals) -> End {
    let limits = || {
        let (stop_at, trusted_until) = guard.limits();
        Limits {
            start_by: stop_at,
            stop_at,
            kill_at: trusted_until.min(stop_at + DEFAULT_KILL_AFTER),
        }
    };
    let (mut command, _) = guardian.spawn(spawn, limits());
    loop {
        tokio::select! {
            end = std::future::poll_fn(|cx| command.poll_end(cx)) => return end,
            () = guard.changed() => command.limit(limits()),
            number = signals.next() => command.signal(number),
        }
    }
}
