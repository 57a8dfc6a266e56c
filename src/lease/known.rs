//! This process's copy of one record. If the store forgets, the copy is what puts it right.

use super::Receipt;
use crate::model::{self, Key, Record, Stamp, key};
use crate::plan::{Draft, merge};
use crate::store::{Change, Row, StoreError, Write};
use crate::time::Time;
use bytes::{Buf, Bytes};

/// A body starts with the last token and a count of edits.
const HEADER: usize = 16;
/// In place of a token: it is the version of this very write.
const JUST_GRANTED: Stamp = -1;

#[derive(Clone, Debug)]
pub struct Known {
    pub key: Key,
    /// The version that the store is thought to have.
    version: Stamp,
    /// The newest version that has gone into this copy.
    written: Stamp,
    token: Stamp,
    edits: u64,
    /// The encoded record, or nothing if there is none.
    record: Bytes,
    /// The epoch in which the store last confirmed `version`.
    epoch: Stamp,
    /// The store has an older state than this one, and the next change writes this one back.
    restoring: bool,
}

impl Known {
    /// A guess that the record does not exist. A wrong guess costs one round trip.
    pub fn absent(key: Key) -> Known {
        Known {
            key,
            version: 0,
            written: 0,
            token: 0,
            edits: 0,
            record: Bytes::new(),
            epoch: 0,
            restoring: false,
        }
    }

    pub fn from_row(key: Key, row: Row) -> Known {
        let mut known = Known::absent(key);
        known.adopt(Some(row));
        known
    }

    pub fn version(&self) -> Stamp {
        self.version
    }

    pub fn exists(&self) -> bool {
        !self.record.is_empty()
    }

    /// Whether the store, in this epoch, has had all that this copy knows.
    pub fn is_reconciled(&self, epoch: Stamp) -> bool {
        self.epoch == epoch && !self.restoring
    }

    pub fn record(&self) -> Result<Record, StoreError> {
        if !self.exists() {
            return Ok(Record::default());
        }
        let record = match self.is_lock() {
            true => model::decode(&self.record).map(|(lease, waiters)| Record {
                lease,
                waiters,
                ..Record::default()
            }),
            false => model::decode(&self.record),
        };
        let mut record = record.ok_or_else(|| StoreError::Unreadable(self.key.to_string()))?;
        record.token = self.token;
        Ok(record)
    }

    fn is_lock(&self) -> bool {
        self.key.starts_with(key::LOCK)
    }

    /// Of a lock, only what a lock uses is stored.
    fn encode(&self, header: &[u8], record: &Record) -> Vec<u8> {
        match self.is_lock() {
            true => model::encode_after(header, &(&record.lease, &record.waiters)),
            false => model::encode_after(header, record),
        }
    }

    pub fn draft(&self) -> Result<Draft, StoreError> {
        self.record().map(Draft::of)
    }

    /// Asks only whether the record has changed, unless there is something to write back.
    pub fn check(&self) -> Change {
        let mut change =
            Change { key: self.key.clone(), expect: self.version, ..Change::default() };
        if self.restoring {
            change.write =
                Write::Put([&header(self.token, self.edits)[..], &self.record].concat().into());
        }
        change
    }

    /// The conditional write of an edited draft.
    pub fn change(&self, draft: &Draft) -> Change {
        let &Draft { ref record, ref entries, ref outputs, announce, grants, news: _ } = draft;
        let mut change = self.check();
        // A free lock needs no record, and an empty record is none.
        let is_empty = match self.is_lock() {
            true => record.lease.is_none() && record.waiters.is_empty(),
            false => record.schedule.is_empty() && *record == Record::default(),
        };
        if is_empty {
            change.write = if self.version == 0 { Write::Nothing } else { Write::Delete };
            change.announce = !self.is_lock();
        } else {
            let header = header(if grants { JUST_GRANTED } else { self.token }, self.edits + 1);
            let body = self.encode(&header, record);
            if body[HEADER..] != self.record {
                (change.write, change.announce, change.confirm) =
                    (Write::Put(body.into()), announce, grants);
            }
        }
        let encode = |entry: &Option<_>| entry.as_ref().map(model::encode).unwrap_or_default();
        change.notes.extend(
            entries.iter().map(|(number, entry)| (key::entry(&self.key, *number), encode(entry))),
        );
        change.notes.extend(
            outputs
                .iter()
                .map(|(attempt, output)| (key::output(&self.key, *attempt), output.clone())),
        );
        change
    }

    /// The store made this write, or found the version as expected.
    pub fn applied(&mut self, write: Write, receipt: &Receipt) {
        match write {
            Write::Nothing => {}
            Write::Put(body) => self.adopt(Some(Row { version: receipt.stamp, body })),
            Write::Delete => self.adopt(None),
        }
        self.epoch = receipt.epoch;
    }

    /// The store had this instead.
    ///
    /// Within an epoch the store is right. Across epochs, the state with the later grant knows of
    /// every claim that the other does; with the same grant, the one with more edits.
    pub fn learn(&mut self, row: Option<Row>, epoch: Stamp) {
        let may_be_ahead = self.exists() && !self.is_reconciled(epoch) && self.epoch != 0;
        let mine = may_be_ahead.then(|| self.clone());
        self.adopt(row);
        self.epoch = epoch;
        let Some(mine) = mine else { return };
        let (Ok(my_record), Ok(stored)) = (mine.record(), self.record()) else { return };
        let is_ahead = (mine.token, mine.edits) > (self.token, self.edits);
        let lost = merge::lost_outcomes(&my_record, &stored);
        let mut merged = match is_ahead {
            true => merge::restore(my_record, Time(mine.written), &stored),
            false => merge::merge(stored.clone(), &my_record),
        };
        merged.lost = merge::span([merged.lost, lost]);
        if is_ahead {
            (self.token, self.edits) = (mine.token, mine.edits);
            self.written = self.written.max(mine.written);
        }
        self.restoring = is_ahead || merged != stored;
        self.record = self.encode(&[], &merged).into();
    }

    fn adopt(&mut self, row: Option<Row>) {
        let Row { version, mut body } = row.unwrap_or(Row { version: 0, body: Bytes::new() });
        let (token, edits) = (body.try_get_i64().unwrap_or(0), body.try_get_u64().unwrap_or(0));
        self.token = if token == JUST_GRANTED { version } else { token };
        self.written = version;
        (self.version, self.edits, self.record, self.restoring) = (version, edits, body, false);
    }
}

fn header(token: Stamp, edits: u64) -> [u8; HEADER] {
    (u128::from(token as u64) << 64 | u128::from(edits)).to_be_bytes()
}
