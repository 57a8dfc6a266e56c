//! The store contract as plain functions, for stores that run in this process. `lua/exchange.lua`
//! and `postgres.sql` say the same inside their servers, and one conformance suite checks all.

use super::{Change, Reply, Request, Row, Write};
use crate::model::{Epoch, Stamp};
use crate::time::Time;

/// What a store keeps about a namespace.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Meta {
    pub stamp: Stamp,
    pub epoch: Epoch,
}

/// Decides a request. Returns the reply, still without announcements, and the changes to make under
/// `reply.stamp`. `meta` is updated in place.
pub fn decide<'a, E>(
    meta: &mut Meta,
    request: &'a Request,
    now: Time,
    restored: bool,
    mut read: impl FnMut(&str) -> Result<Option<Row>, E>,
) -> Result<(Reply, Vec<&'a Change>), E> {
    let next_stamp = now.0.max(meta.stamp + 1).max(request.seen + 1);
    let forgot = restored || meta.stamp < request.seen || meta.epoch.id < request.epoch;
    if forgot || meta.epoch.id == 0 {
        *meta = Meta {
            stamp: next_stamp,
            epoch: Epoch { id: next_stamp, kept: forgot.then_some(meta.stamp) },
        };
    }
    let accepted =
        meta.epoch.id == request.epoch && (request.not_before..=request.not_after).contains(&now);
    let (mut conflicts, mut to_make) = (Vec::new(), Vec::new());
    let mut index = 0;
    for group in request.changes.split_inclusive(|change| !change.linked).filter(|_| accepted) {
        let conflicts_before = conflicts.len();
        for change in group {
            let row = read(&change.key)?;
            if row.as_ref().map_or(0, |row| row.version) != change.expect {
                conflicts.push((index, row));
            }
            index += 1;
        }
        if conflicts.len() == conflicts_before {
            to_make.extend(
                group
                    .iter()
                    .filter(|change| change.write != Write::Nothing || !change.notes.is_empty()),
            );
        }
    }
    if !to_make.is_empty() {
        meta.stamp = next_stamp;
    }
    let reply = Reply {
        now,
        stamp: meta.stamp,
        epoch: meta.epoch,
        accepted,
        conflicts,
        announced: Vec::new(),
    };
    Ok((reply, to_make))
}
