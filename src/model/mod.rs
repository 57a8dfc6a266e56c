//! The nouns: jobs as a node carries them, and what the store keeps about them. No I/O.

mod entry;
mod job;
pub mod key;
mod key_template;
mod output;
mod presence;
mod record;
mod secret;

pub use entry::{Attempted, Entry, Outcome};
pub use job::*;
pub use key::Key;
pub use key_template::KeyTemplate;
pub use output::Output;
pub use presence::*;
pub use record::*;
pub use secret::{Redactor, Secret};

/// The version of everything that is stored. A store written by a newer format is refused.
pub const FORMAT: u32 = 2;

/// Numbers the writes of one namespace: the greater of the last stamp plus one and the store's
/// time in microseconds. A record's version is the stamp of its last write, and a fencing token is
/// the stamp of the write that granted the lease.
pub type Stamp = i64;

/// A stretch of time in which the store has forgotten nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Epoch {
    /// The stamp with which it began.
    pub id: Stamp,
    /// The last stamp that survived from before it: 0 if the store was empty, and `None` if
    /// nothing can have been lost.
    pub kept: Option<Stamp>,
}

pub fn encode(value: &impl serde::Serialize) -> Vec<u8> {
    encode_after(&[], value)
}

/// The result has no spare room, since a node keeps one for each job.
pub fn encode_after(prefix: &[u8], value: &impl serde::Serialize) -> Vec<u8> {
    thread_local!(static SCRATCH: std::cell::Cell<Vec<u8>> = const { std::cell::Cell::new(Vec::new()) });
    let mut bytes = SCRATCH.take();
    bytes.clear();
    bytes.extend_from_slice(prefix);
    postcard::to_io(value, &mut bytes).expect("stored types have no unsized parts");
    let exact = bytes.to_vec();
    SCRATCH.set(bytes);
    exact
}

pub fn decode<'a, T: serde::Deserialize<'a>>(bytes: &'a [u8]) -> Option<T> {
    postcard::from_bytes(bytes).ok()
}
