//! History and output.

use super::{Found, Operator, OpsError, Result};
use crate::model::{self, Entry, Key, Outcome, Output, Stamp, key};
use crate::store::{Look, StoreError};
use jiff::Timestamp;
use serde::Serialize;
use std::collections::HashMap;
use std::ops::Range;

#[derive(Clone, Debug, Serialize)]
pub struct HistoryRow {
    pub job: String,
    pub tick: Timestamp,
    pub attempt: Option<u32>,
    pub outcome: Outcome,
    pub node: Option<String>,
    pub fencing_token: Option<Stamp>,
    pub started_at: Option<Timestamp>,
    pub finished_at: Timestamp,
    pub exit_code: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_tick: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requested_by: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<uuid::Uuid>,
    /// Another attempt of the tick was owed when this one ended.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub owed_again: bool,
}

impl HistoryRow {
    fn new(job: &str, entry: Entry) -> HistoryRow {
        let attempt = entry.attempt.as_ref();
        HistoryRow {
            job: job.into(),
            tick: entry.tick.timestamp(),
            attempt: attempt.map(|attempt| attempt.attempt),
            outcome: entry.outcome,
            node: attempt.map(|attempt| attempt.node.clone()),
            fencing_token: attempt.map(|attempt| attempt.token),
            started_at: attempt.map(|attempt| attempt.started_at.timestamp()),
            finished_at: entry.finished_at.timestamp(),
            exit_code: attempt.and_then(|attempt| attempt.exit_code),
            count: entry.run_of.map(|(count, _)| count),
            last_tick: entry.run_of.map(|(_, last)| last.timestamp()),
            requested_by: attempt.and_then(|attempt| attempt.requested_by.clone()),
            owner: attempt.map(|attempt| attempt.owner),
            owed_again: !entry.is_final(),
            reason: entry.reason,
        }
    }
}

impl Operator {
    /// The last `limit` entries of each record, newest first.
    pub async fn history(&self, jobs: &[Found], limit: u64) -> Result<Vec<HistoryRow>> {
        let last = |job: &Found| {
            job.record.history.start.max(job.record.history.end.saturating_sub(limit))
                ..job.record.history.end
        };
        let mut rows = self.entries(jobs.iter().map(|job| (job, last(job)))).await?;
        if jobs.len() > 1 {
            rows.sort_by_key(|row| std::cmp::Reverse(row.finished_at));
        }
        Ok(rows)
    }

    /// The entries from number `from` on, newest first.
    pub async fn history_from(&self, job: &Found, from: u64) -> Result<Vec<HistoryRow>> {
        self.entries(
            [(job, job.record.history.start.max(from)..job.record.history.end)].into_iter(),
        )
        .await
    }

    async fn entries(
        &self,
        wanted: impl Iterator<Item = (&Found, Range<u64>)>,
    ) -> Result<Vec<HistoryRow>> {
        let mut keys: Vec<(&str, Key)> = Vec::new();
        for (job, numbers) in wanted {
            keys.extend(
                numbers.rev().map(|number| (job.name(), key::entry(&job.known.key, number).into())),
            );
        }
        let sight =
            self.look(Look::Notes(keys.iter().map(|(_, key)| key.clone()).collect())).await?;
        let notes: HashMap<_, _> = sight.rows.into_iter().collect();
        // An entry is absent if it was withdrawn, or if the store lost it.
        let row = |(job, key): &(&str, Key)| {
            let entry = model::decode(&notes.get(key)?.body)
                .ok_or_else(|| OpsError::from(StoreError::Unreadable(key.to_string())));
            Some(entry.map(|entry| HistoryRow::new(job, entry)))
        };
        keys.iter().filter_map(row).collect()
    }

    /// What the attempt with this token has printed, if that is anything and is still kept.
    pub async fn output(&self, job: &Found, token: Stamp) -> Result<Option<Output>> {
        let newest = job.record.attempts;
        let attempts =
            if token == job.record.token { newest..newest + 1 } else { 0..key::OUTPUTS_KEPT };
        let sight = self
            .look(Look::Notes(
                attempts.map(|attempt| key::output(&job.known.key, attempt).into()).collect(),
            ))
            .await?;
        Ok(sight
            .rows
            .iter()
            .filter_map(|(_, row)| model::decode::<Output>(&row.body))
            .find(|output| output.token == token))
    }
}
