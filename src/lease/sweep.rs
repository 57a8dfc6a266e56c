//! Deletes what nobody else will: locks whose holders died, and jobs that no node lists any more.

use super::{Known, PATIENCE, Sense, Session};
use crate::model::{Cohort, Record, key};
use crate::plan::{self, Draft};
use crate::store::{BATCH, Lane, Look, StoreError};
use futures_util::StreamExt;
use std::sync::Arc;
use std::time::Duration;

/// A job's record and history outlive its last listing by this long.
pub const REMOVED_JOB_LIFE: Duration = Duration::from_secs(30 * 86_400);
const UNLISTED_LEASE_LIFE: Duration = Duration::from_secs(3_600);
const ENTRIES_AT_ONCE: u64 = 200;

pub async fn locks(session: &Arc<Session>) -> Result<(), StoreError> {
    sweep(session, key::LOCK, |draft, sense| {
        if plan::lock::is_abandoned(&draft.record, sense.now, sense.steady_since) {
            draft.record = Record::default();
        }
    })
    .await
}

pub async fn jobs(session: &Arc<Session>, live: &[Cohort]) -> Result<(), StoreError> {
    sweep(session, key::JOB, |draft, sense| {
        let record = &mut draft.record;
        if *record == Record::default()
            || record.carriers.iter().any(|carrier| live.contains(&carrier.cohort))
        {
            return;
        }
        // Sooner, its nodes may only be restarting, and they know whether it is to run again.
        if record.lease.as_ref().is_some_and(|lease| {
            sense.now > plan::expiry(lease, sense.steady_since) + UNLISTED_LEASE_LIFE
        }) {
            plan::reap_unlisted(draft, sense.now);
        }
        let record = &mut draft.record;
        if sense.now < *record.unlisted_since.get_or_insert(sense.now) + REMOVED_JOB_LIFE {
            return;
        }
        let end = record.history.end.min(record.history.start + ENTRIES_AT_ONCE);
        draft.entries.extend((record.history.start..end).map(|number| (number, None)));
        record.history.start = end;
        if record.history.is_empty() {
            draft.outputs.extend((0..key::OUTPUTS_KEPT).map(|attempt| (attempt, Vec::new())));
            *record = Record::default();
        }
    })
    .await
}

async fn sweep(
    session: &Arc<Session>,
    prefix: &str,
    edit: impl Fn(&mut Draft, &Sense) + Sync,
) -> Result<(), StoreError> {
    let sight = session.store.look(&Look::RecordsStartingWith(prefix.into())).await?;
    let sense = session.sense();
    let needs_edit = |known: &Known| {
        let Ok(mut draft) = known.draft() else { return false };
        let before = draft.record.clone();
        edit(&mut draft, &sense);
        draft.record != before
    };
    let stale: Vec<Known> = sight
        .rows
        .into_iter()
        .map(|(key, row)| Known::from_row(key, row))
        .filter(needs_edit)
        .collect();
    let edit = &edit;
    let edits = futures_util::stream::iter(stale).for_each_concurrent(BATCH, |known| async move {
        // What fails is found again by the next sweep.
        let deadline = session.host.now() + PATIENCE;
        let _ = session
            .update(Lane::Other, &mut [known], deadline, |drafts, sense| {
                edit(&mut drafts[0], sense)
            })
            .await;
    });
    edits.await;
    Ok(())
}
