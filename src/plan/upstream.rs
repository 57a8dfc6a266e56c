//! Turns signals from other jobs into owed attempts: `after`, and alerts to deliver.

use super::draft::Ticks;
use super::{Draft, MOST_OWED, View};
use crate::model::{Entry, JobDef, Outcome, Owed, Record, Signal, Upstream, UpstreamTick, Work};
use crate::time::Time;
use std::time::Duration;

/// A dependant remembers what it did about this many ticks.
const TICKS_REMEMBERED: usize = 400;

pub(super) fn read_inbox(draft: &mut Draft, job: &JobDef, view: &View) {
    let room = MOST_OWED.saturating_sub(draft.record.owed.len()).min(draft.record.inbox.len());
    for signal in draft.record.inbox.drain(..room).collect::<Vec<_>>() {
        match signal {
            Signal::Alert { message, at } => {
                // Ticks tell a channel's alerts apart, so each needs its own.
                draft.record.cursor = at.max(Time(draft.record.cursor.0 + 1));
                let work = Work { message: Some(message), ..Work::first(draft.record.cursor) };
                owe(draft, work, at);
            }
            Signal::Ended { job: from, entry } if job.after().contains(&from) => {
                hear(draft, job, from, &entry, view)
            }
            Signal::Ended { .. } => {}
        }
    }
}

/// When the dependant could first have been released. If the store lost data since the tick, an
/// idempotent job may have succeeded twice, and its dependant may have run after the first time.
fn releasable_since(entry: &Entry, doubt_until: Time) -> Time {
    // A second run would have had to wait out the first one's lease.
    let was_punctual = |started_at| started_at < entry.tick + Duration::from_secs(1);
    let is_first_success = entry
        .attempt
        .as_ref()
        .is_some_and(|attempt| attempt.requested_by.is_some() || was_punctual(attempt.started_at));
    if entry.tick <= doubt_until && !is_first_success { entry.tick } else { entry.finished_at }
}

fn hear(draft: &mut Draft, job: &JobDef, from: String, entry: &Entry, view: &View) {
    let (outcome, at) = (entry.outcome, view.now);
    let ticks = Ticks { first: entry.tick, last: entry.last_tick(), count: entry.count() };
    let roots = job.links.as_ref().map_or(&[][..], |links| &links.roots);
    let shared = |tick| roots.len() < 2 || roots.iter().all(|root| root.has_tick(tick));
    let reason = format!("`{from}` ended as {outcome}");
    if ticks.count > 1 {
        return draft.pass(job, ticks, Outcome::Skipped, &reason, at);
    }
    let tick = ticks.first;
    if !shared(tick) {
        return;
    }
    let upstream = draft.record.upstream.get_or_insert_default();
    if upstream.forgotten >= Some(tick) {
        let reason = "too old to tell whether it already ran; rerun it by hand if it should";
        return draft.pass(job, ticks, Outcome::Skipped, reason, at);
    }
    let known = remember(upstream, tick);
    let (mut release, mut skip) = (false, false);
    if known.released {
        // It runs once, however often the jobs before it are rerun.
    } else if outcome == Outcome::Succeeded {
        known.succeeded.push(from);
        release = job.after().iter().all(|name| known.succeeded.contains(name));
        if release {
            *known = UpstreamTick { tick, released: true, ..UpstreamTick::default() };
        }
    } else {
        skip = !std::mem::replace(&mut known.skipped, true);
    }
    if upstream.ticks.len() > TICKS_REMEMBERED {
        upstream.forgotten = Some(upstream.ticks.remove(0).tick);
    }
    let is_pending = draft.record.pending().any(|(work, _)| work.tick == tick);
    if release && !is_pending {
        let since = releasable_since(entry, super::recovery::doubt_of(&draft.record, view));
        owe(draft, Work::first(tick), since.min(at));
    } else if skip {
        draft.pass(job, ticks, Outcome::Skipped, &reason, at);
    }
}

fn remember(upstream: &mut Upstream, tick: Time) -> &mut UpstreamTick {
    let index =
        upstream.ticks.binary_search_by_key(&tick, |known| known.tick).unwrap_or_else(|index| {
            upstream.ticks.insert(index, UpstreamTick { tick, ..UpstreamTick::default() });
            index
        });
    &mut upstream.ticks[index]
}

/// Takes over what another copy of the record had released, unless this one has too.
pub(super) fn release_once(record: &mut Record, owed: &Owed) {
    let upstream = record.upstream.get_or_insert_default();
    if upstream.forgotten < Some(owed.work.tick)
        && !std::mem::replace(&mut remember(upstream, owed.work.tick).released, true)
    {
        record.owed.push(owed.clone());
    }
}

/// A tick that an operator has run by hand is not run again when the jobs before it succeed.
pub(super) fn note_success(draft: &mut Draft, tick: Time) {
    let ticks = draft.record.upstream.iter_mut().flat_map(|upstream| &mut upstream.ticks);
    ticks.filter(|known| known.tick == tick).for_each(|known| known.released = true);
}

fn owe(draft: &mut Draft, work: Work, not_before: Time) {
    draft.record.owed.push(Owed { work, not_before, through: None });
}
