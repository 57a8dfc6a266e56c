//! Distributed cron. Every node reads the same job list and races for each tick; the winner runs
//! it under a lease, with an idempotency key and a fencing token.
//!
//! ```no_run
//! use solocron::{Config, Job};
//!
//! #[tokio::main]
//! async fn main() -> Result<(), solocron::Error> {
//!     let report = Job::new("report", "*/5 * * * *").run(|context| async move {
//!         println!("reporting for {}", context.tick());
//!         Ok(())
//!     });
//!     solocron::run(Config::new("redis://127.0.0.1").namespace("shop").job(report)).await
//! }
//! ```
//!
//! No lease can stop a machine that is frozen as a whole, a handler that never yields, or a request
//! that is already on its way. Give [`Context::fencing_token`] and [`Context::idempotency_key`] to
//! whatever the job writes to, so that it can refuse late work.
//!
//! - [`Config`] and [`Job`] describe jobs, from a TOML file, a crontab or code.
//! - [`run`] and [`Node`] run them.
//! - [`Locks`] gives the same lease without a schedule.
//!
//! Logs go to `tracing` and counters to `metrics`.
//!
//! # Features
//!
//! `redis`, `sqlite` and `postgres` are the stores. `http` adds HTTP jobs, webhooks and pings,
//! `mail` adds alerts by SMTP, `dashboard` adds `listen`, and `cli` builds the binary. All are on
//! by default.

#![warn(missing_docs)]
// Parts of the lower layers serve only the binary.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

#[cfg(any(feature = "http", feature = "mail"))]
mod alert;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod config;
mod handler;
mod host;
mod lease;
mod lock;
mod model;
mod node;
#[cfg(feature = "dashboard")]
mod ops;
mod os;
mod plan;
mod schedule;
mod service;
mod store;
mod time;
#[cfg(feature = "tls")]
mod tls;
#[cfg(feature = "dashboard")]
mod web;

pub use config::{Config, ConfigError, Job};
pub use lock::{Guard, Holder, LockError, LockRequest, Locks, Release};
pub use model::{CatchUp, Context, Fenced, HandlerResult, Overlap, Scope};
pub use service::{Error, Node, run};
pub use store::StoreError;
pub use tokio_util::sync::CancellationToken;

/// The conformance suite and the simulation, which drive parts that are not public.
#[cfg(test)]
#[path = "../tests/inside/mod.rs"]
mod inside;
