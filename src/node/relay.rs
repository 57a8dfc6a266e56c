//! Carries signals from the job that raised them to the job that they are for. Both records change
//! in one step, so a signal arrives once, whichever nodes try and whichever crash.

use super::Shared;
use crate::lease::{Known, PATIENCE};
use crate::model::{Key, key};
use crate::store::{Lane, StoreError};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

/// Relays what the jobs with these keys have in their outboxes.
pub async fn relay(shared: &Arc<Shared>, senders: &[Key]) -> Result<(), StoreError> {
    let session = &shared.parts.session;
    let deadline = || session.host.now() + PATIENCE;
    let mut senders: Vec<Known> = senders.iter().cloned().map(Known::absent).collect();
    session.update(Lane::Other, &mut senders, deadline(), |_, _| ()).await?;
    let mut by_receiver: BTreeMap<String, Vec<Known>> = BTreeMap::new();
    for sender in senders {
        for (to, _) in sender.record()?.outbox {
            let group = by_receiver
                .entry(to.clone())
                .or_insert_with(|| vec![Known::absent(key::job(&to, None))]);
            if group.iter().all(|member| member.key != sender.key) {
                group.push(sender.clone());
            }
        }
    }
    for (to, mut group) in by_receiver {
        let moved = session.update(Lane::Other, &mut group, deadline(), |drafts, sense| {
            // Until an epoch is open, a record may be about to be replaced by a survivor's copy.
            let is_open = shared.opened.load(Ordering::Relaxed) == sense.epoch.id;
            let (receiver, senders) = drafts.split_first_mut().expect("the receiver is first");
            senders.iter_mut().filter(|_| is_open).for_each(|sender| sender.relay(&to, receiver));
            is_open
        });
        if !moved.await?.0 {
            return Err(StoreError::Void);
        }
    }
    Ok(())
}
