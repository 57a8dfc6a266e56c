//! Running one attempt's work: a command, an HTTP request, or a Rust function.
//!
//! All three obey the same [`Limits`]. For a command, the guardian enforces them even when this
//! process cannot. A future is never polled after its limit, but one that blocks cannot be stopped.

pub mod command;
pub mod future;
pub mod guardian;
#[cfg(feature = "http")]
pub mod http;
mod lines;

use crate::model::{Command, Context, Output};
use crate::time::Moment;
use serde::{Deserialize, Serialize};
use std::sync::{Arc, Mutex};
use std::task::{self, Poll};
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    /// Work that has not begun by then must not begin.
    pub start_by: Moment,
    /// SIGTERM, or the cancellation token.
    pub stop_at: Moment,
    /// SIGKILL, or dropping the future.
    pub kill_at: Moment,
}

pub trait Running: Send {
    /// Replaces the limits. It is also called whenever one of them passes.
    fn limit(&mut self, limits: Limits);

    /// Ready once nothing of the work is left running.
    fn poll_exit(&mut self, cx: &mut task::Context) -> Poll<Exit>;

    /// If it is known better than by when `poll_exit` was called.
    fn ended_at(&self) -> Option<Moment> {
        None
    }

    fn output(&self) -> Option<&SharedOutput> {
        None
    }
}

/// Running work of either kind. A future is not boxed, since many may start at one tick.
pub enum Underway {
    Future(Arc<future::Leash>),
    Command(Box<dyn Running>),
}

impl std::ops::Deref for Underway {
    type Target = dyn Running;

    fn deref(&self) -> &Self::Target {
        match self {
            Underway::Future(leash) => leash,
            Underway::Command(command) => &**command,
        }
    }
}

impl std::ops::DerefMut for Underway {
    fn deref_mut(&mut self) -> &mut Self::Target {
        match self {
            Underway::Future(leash) => leash,
            Underway::Command(command) => &mut **command,
        }
    }
}

pub type SharedOutput = Arc<Mutex<Output>>;

/// Starts commands. A simulation supplies its own.
pub trait Launcher: Send + Sync {
    fn launch(&self, command: &Command, context: &Context, limits: Limits) -> Box<dyn Running>;

    /// How many launched commands are still waiting to be spawned.
    fn backlog(&self) -> usize;
}

#[derive(Clone, Debug, PartialEq)]
pub enum Exit {
    /// Nothing of the work was done.
    NotStarted,
    /// It was asked to stop, so whatever it reported, it may not be done.
    Stopped {
        exit_code: Option<i32>,
    },
    Succeeded {
        exit_code: Option<i32>,
    },
    Failed {
        exit_code: Option<i32>,
        reason: Option<String>,
        retry_after: Duration,
    },
    /// Its resource refused the fencing token.
    Fenced,
    /// It may or may not be done.
    Unanswered {
        reason: String,
    },
}

impl Exit {
    pub fn failed(reason: impl Into<String>) -> Exit {
        Exit::Failed { exit_code: None, reason: Some(reason.into()), retry_after: Duration::ZERO }
    }
}
