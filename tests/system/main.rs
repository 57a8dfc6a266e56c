//! The real binary, as real processes, against real servers.

mod alerts;
mod command_line;
mod crontab;
mod dashboard;
mod guardian;
mod http_jobs;
mod leases;
mod locks;
mod operate;
mod postgres;
mod redis_setups;
#[path = "../support/rig.rs"]
mod rig;
#[path = "../support/mod.rs"]
mod support;
