//! Holding locks: renewal, cancellation and release.

use crate::config::DEFAULT_KILL_AFTER;
use crate::lease::{Lease, Session};
use crate::plan::{Settled, lock};
use crate::time::Moment;
use metrics::{counter, histogram};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;

const LONGEST_RELEASE: Duration = Duration::from_secs(10);

/// Proof of holding one or more locks. It renews itself, and dropping it releases them.
#[must_use = "dropping the guard releases the lock"]
pub struct Guard {
    holds: Vec<Arc<Hold>>,
    cancellation: CancellationToken,
}

/// What [`Guard::release`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Release {
    /// The lock is free.
    Released,
    /// The same [`Holder`](crate::Holder) has another guard for it.
    StillHeld,
    /// The store did not confirm the release. The lock is free when its lease expires.
    Unconfirmed,
    /// The lease had run out, so another may have held the lock meanwhile.
    AlreadyLost,
}

/// One grant, shared by the guards that re-entered it.
pub(super) struct Hold {
    pub names: Vec<String>,
    token: i64,
    trust: Arc<Trust>,
    /// Asks the keeper to release, as dropping it does.
    release: oneshot::Sender<oneshot::Sender<Release>>,
}

struct Trust {
    session: Arc<Session>,
    /// When to stop work, and when trust ends.
    limits: Mutex<(Moment, Moment)>,
    changed: Notify,
    cancellation: CancellationToken,
    /// The tokens of guards that span several holds.
    followers: Mutex<Vec<CancellationToken>>,
}

/// Returns the hold, and the future that keeps its lease until it is dropped.
pub(super) fn hold(
    session: Arc<Session>,
    names: Vec<String>,
    lease: Lease,
    max_hold: Duration,
) -> (Arc<Hold>, impl Future<Output = ()>) {
    let (release, asked) = oneshot::channel();
    let ends_at = session.host.now() + max_hold;
    let limits = Mutex::new((lease.stop_at(DEFAULT_KILL_AFTER).min(ends_at), lease.trusted_until));
    let trust = Arc::new(Trust {
        session,
        limits,
        changed: Notify::new(),
        cancellation: CancellationToken::new(),
        followers: Mutex::default(),
    });
    (
        Arc::new(Hold { names, token: lease.token, trust: trust.clone(), release }),
        keep(lease, trust, ends_at, asked),
    )
}

async fn keep(
    mut lease: Lease,
    trust: Arc<Trust>,
    ends_at: Moment,
    mut asked: oneshot::Receiver<oneshot::Sender<Release>>,
) {
    let host = &trust.session.host;
    let held_since = host.now();
    let mut answer = loop {
        let (now, stop_at) = (host.now(), lease.stop_at(DEFAULT_KILL_AFTER).min(ends_at));
        *trust.limits.lock().unwrap() = (stop_at, lease.trusted_until);
        trust.changed.notify_one();
        if now >= stop_at {
            trust.cancellation.cancel();
            trust.followers.lock().unwrap().drain(..).for_each(|follower| follower.cancel());
        }
        let is_renewing = lease.renew_at <= now && now < ends_at;
        let wake_at = [stop_at, lease.renew_at].into_iter().filter(|&moment| moment > now).min();
        tokio::select! {
            biased;
            answer = &mut asked => break answer.ok(),
            () = host.sleep_until(wake_at.unwrap_or(Moment::NEVER)) => {}
            _ = async { Box::pin(lease.renew()).await }, if is_renewing => {}
        }
    };
    histogram!("solocron_lock_hold_seconds").record(host.now().since(held_since));
    let mut report = |result: Release, label: &'static str| {
        counter!("solocron_lock_releases_total", "result" => label).increment(1);
        let _ = answer.take().map(|answer| answer.send(result));
    };
    if host.now() >= lease.trusted_until {
        // The caller need not wait for a store that is gone to learn that the lock is too.
        report(Release::AlreadyLost, "already_lost");
        Box::pin(release(lease)).await;
        return;
    }
    match Box::pin(release(lease)).await {
        Some(Settled::NotOwner) => report(Release::AlreadyLost, "already_lost"),
        Some(_) => report(Release::Released, "released"),
        None => report(Release::Unconfirmed, "unconfirmed"),
    }
}

/// Under a deadline of its own, whatever became of the caller.
pub(super) async fn release(mut lease: Lease) -> Option<Settled> {
    let (owner, give_up) = (lease.owner, tokio::time::sleep(lease.length.min(LONGEST_RELEASE)));
    lease
        .release(
            |drafts, _| {
                if lock::release(drafts, owner) { Settled::Released } else { Settled::NotOwner }
            },
            give_up,
        )
        .await
}

impl Hold {
    pub fn is_lost(&self) -> bool {
        self.trust.cancellation.is_cancelled()
    }
}

impl Guard {
    pub(super) fn new(holds: Vec<Arc<Hold>>) -> Guard {
        let cancellation = holds[0].trust.cancellation.child_token();
        for hold in &holds[1..] {
            let mut followers = hold.trust.followers.lock().unwrap();
            followers.retain(|follower| !follower.is_cancelled());
            if hold.is_lost() {
                cancellation.cancel()
            } else {
                followers.push(cancellation.clone())
            }
        }
        Guard { holds, cancellation }
    }

    /// Greater than the token of every earlier holder of these names.
    pub fn fencing_token(&self) -> i64 {
        self.holds.iter().map(|hold| hold.token).max().unwrap_or_default()
    }

    /// How long the lock is certain to be held, even if no renewal gets through.
    pub fn remaining(&self) -> Duration {
        self.limits().1.since(self.holds[0].trust.session.host.now())
    }

    /// Fires before the lock can be lost, and when it has been held for its maximum.
    pub fn cancellation(&self) -> &CancellationToken {
        &self.cancellation
    }

    /// How many guards of one [`Holder`](crate::Holder) share the lock, this one included.
    pub fn count(&self) -> usize {
        self.holds.iter().map(Arc::strong_count).min().unwrap_or_default()
    }

    /// Releases, and waits to learn what came of it.
    pub async fn release(self) -> Release {
        let ask = |hold: Arc<Hold>| {
            let (answer, answered) = oneshot::channel();
            let is_lost = hold.is_lost();
            match Arc::into_inner(hold) {
                Some(hold) => _ = hold.release.send(answer),
                None => {
                    _ = answer.send(if is_lost { Release::AlreadyLost } else { Release::StillHeld })
                }
            }
            answered
        };
        self.cancellation.cancel();
        let mut worst = Release::Released;
        for answered in self.holds.into_iter().map(ask).collect::<Vec<_>>() {
            worst = worst.max(answered.await.unwrap_or(Release::Unconfirmed));
        }
        worst
    }

    /// When work should stop, and when it must have.
    pub(crate) fn limits(&self) -> (Moment, Moment) {
        let limits = self.holds.iter().map(|hold| *hold.trust.limits.lock().unwrap());
        limits.fold((Moment::NEVER, Moment::NEVER), |(stop_at, kill_at), hold| {
            (stop_at.min(hold.0), kill_at.min(hold.1))
        })
    }

    /// Completes when the limits may have changed.
    #[cfg(feature = "cli")]
    pub(crate) async fn changed(&self) {
        self.holds[0].trust.changed.notified().await;
    }
}

impl std::fmt::Debug for Guard {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Guard")
            .field("fencing_token", &self.fencing_token())
            .finish_non_exhaustive()
    }
}
