//! Acquiring, renewing and releasing leases, for jobs and locks alike.
//!
//! Every step reads a record, edits it by [`crate::plan`], and writes it back only if its version
//! is unchanged. A holder trusts its lease from the time that it *sent* the request, less a margin,
//! on its own clock; nothing here can make a process that ignores its deadline stop.

mod batch;
mod hold;
mod known;
mod session;
mod store_clock;
pub mod sweep;

pub use hold::{Lease, Records, claim_patience};
pub use known::Known;
pub use session::{PATIENCE, Receipt, Sense, Session, Terms};
