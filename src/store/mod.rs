//! What nodes share. A store keeps versioned records and makes atomic, batched, conditional changes
//! to them on its own clock. It does not know what a record means.
//!
//! Beside records it keeps *notes* (history and output), which have no version and are written
//! together with a record.

mod address;
#[cfg(any(feature = "redis", feature = "postgres"))]
mod on_failure;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "redis")]
mod redis;
pub mod rules;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod sql;
#[cfg(feature = "sqlite")]
mod sqlite;

pub use address::Address;

use crate::model::{Epoch, FORMAT, Key, Stamp};
use crate::time::Time;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use std::collections::BTreeMap;
use std::time::Duration;

/// A request holds about this many changes, so that none keeps the store busy for long.
pub const BATCH: usize = 512;

pub trait Store: Send + Sync {
    /// Applies a request in one atomic step. It is sent at most once.
    fn exchange(&self, request: Request) -> BoxFuture<'_, Result<Reply, StoreError>>;

    /// Reads without writing anything, even to a store that was never used.
    fn look<'a>(&'a self, look: &'a Look) -> BoxFuture<'a, Result<Sight, StoreError>>;

    /// The server's settings and state, by the names that the server gives them.
    fn facts(&self) -> BoxFuture<'_, Result<Facts, StoreError>>;
}

pub type Facts = BTreeMap<String, String>;

/// Requests in one lane never wait for those in another, where the store allows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lane {
    Claim,
    Renew,
    Finish,
    Other,
}

impl Lane {
    pub const ALL: [Lane; 4] = [Lane::Claim, Lane::Renew, Lane::Finish, Lane::Other];
}

#[derive(Clone, Debug)]
pub struct Request {
    pub lane: Lane,
    /// The highest stamp that the sender has seen. A store that is behind it has forgotten.
    pub seen: Stamp,
    /// Nothing is done unless this is the current epoch and the store's clock is within
    /// `not_before..=not_after`. So a request that arrives late is void.
    pub epoch: Stamp,
    pub not_before: Time,
    pub not_after: Time,
    /// How long the sender waits for the reply.
    pub patience: Duration,
    /// A server echoes it. If a proxy swallows one reply, the next would else pass for that one.
    pub tag: i64,
    /// All are judged by the records as they were before the request, so no two may write one key.
    pub changes: Vec<Change>,
    /// Asks for the records announced after this stamp.
    pub announced_after: Option<Stamp>,
}

impl Request {
    /// Grants and renewals count only if they would survive the loss of this server.
    pub fn needs_confirmation(&self) -> bool {
        self.changes.iter().any(|change| change.confirm)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Change {
    pub key: Key,
    /// The version that the record must have, or 0 if it must not exist.
    pub expect: Stamp,
    pub write: Write,
    /// With [`Write::Delete`]: the record may have been announced.
    pub announce: bool,
    pub confirm: bool,
    /// This change and the next are made together or not at all.
    pub linked: bool,
    /// An empty body deletes the note.
    pub notes: Vec<(String, Vec<u8>)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Write {
    /// Only checks the version, which reads the record if it has changed.
    #[default]
    Nothing,
    Put(Bytes),
    Delete,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub version: Stamp,
    pub body: Bytes,
}

#[derive(Clone, Debug, Default)]
pub struct Reply {
    pub now: Time,
    /// The namespace's last stamp, which is the version of whatever this request put.
    pub stamp: Stamp,
    pub epoch: Epoch,
    /// The epoch and the time were as the request demanded.
    pub accepted: bool,
    /// The changes whose record had another version, by index, in order.
    pub conflicts: Vec<(usize, Option<Row>)>,
    pub announced: Vec<(Key, Row)>,
}

#[derive(Clone, Debug)]
pub enum Look {
    Records(Vec<Key>),
    RecordsStartingWith(String),
    Notes(Vec<Key>),
}

/// What exists of what was asked for, in no order.
#[derive(Clone, Debug, Default)]
pub struct Sight {
    pub now: Time,
    pub rows: Vec<(Key, Row)>,
}

/// Why a store did not answer a request.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// The request certainly changed nothing.
    #[error("{0}")]
    Unavailable(String),
    /// The request came too early or too late, or in a new epoch, and changed nothing.
    #[error("the store's clock or data had moved on when the request arrived")]
    Void,
    /// The request may or may not have been applied.
    #[error("{0}")]
    Unknown(String),
    /// A later release of solocron wrote the store.
    #[error(
        "the store has format {0}, but this release reads only up to {FORMAT}; upgrade solocron"
    )]
    NewerFormat(i64),
    /// Something other than solocron wrote the record with this key.
    #[error("the record {0:?} in the store is unreadable")]
    Unreadable(String),
}
