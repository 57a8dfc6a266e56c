//! One grant of locks: its renewal, its cancellation and its release.

use super::{Client, Release};
use crate::config::DEFAULT_KILL_AFTER;
use crate::host::Host;
use crate::lease::{Lease, Session};
use crate::plan::{Draft, Settled, lock};
use crate::time::Moment;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use metrics::{counter, histogram};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

const LONGEST_RELEASE: Duration = Duration::from_secs(10);
/// Most holds are over sooner, and never need a task. The shortest lease is renewed far later.
const YOUTH: Duration = Duration::from_millis(50);

/// Shared by the guards that re-entered it. Dropping it releases.
pub(super) struct Hold {
    pub names: Vec<String>,
    pub token: i64,
    pub trust: Arc<Trust>,
}

pub(super) type Holds = smallvec::SmallVec<[Arc<Hold>; 1]>;

pub(super) struct Trust {
    pub session: Arc<Session>,
    /// When to stop work, and when trust ends.
    pub limits: Mutex<(Moment, Moment)>,
    pub changed: Notify,
    pub cancellation: CancellationToken,
    /// The tokens of guards that span several holds.
    followers: Mutex<Vec<CancellationToken>>,
    since: Moment,
    ends_at: Moment,
    keeping: Mutex<Option<Keeping>>,
}

enum Keeping {
    Young(Lease),
    /// Asks the task that has the lease to release it, as dropping this does.
    Kept(oneshot::Sender<oneshot::Sender<Release>>),
}

impl Hold {
    pub fn new(
        client: &Arc<Client>,
        names: Vec<String>,
        lease: Lease,
        since: Moment,
        max_hold: Duration,
    ) -> Arc<Hold> {
        let (host, token) = (&client.session.host, lease.token);

        let ends_at = since + max_hold;
        let trust = Arc::new(Trust {
            session: client.session.clone(),
            limits: Mutex::new(limits(&lease, ends_at)),
            changed: Notify::new(),
            cancellation: CancellationToken::new(),
            followers: Mutex::default(),
            since,
            ends_at,
            keeping: Mutex::new(Some(Keeping::Young(lease))),
        });
        let mut young = client.young.lock().unwrap();
        if young.is_empty() {
            let client = client.clone();
            host.spawn(Box::pin(async move {
                client.session.host.sleep_until(since + YOUTH).await;
                let grown = std::mem::take(&mut *client.young.lock().unwrap());
                grown
                    .iter()
                    .filter_map(|trust| trust.upgrade())
                    .for_each(|trust| drop(trust.keep()));
            }));
        }
        young.push_back(Arc::downgrade(&trust));
        // Freed now, their memory is still in the cache.
        while young.pop_front_if(|trust| trust.strong_count() == 0).is_some() {}
        Arc::new(Hold { names, token, trust })
    }

    pub fn is_lost(&self) -> bool {
        self.trust.cancellation.is_cancelled()
    }

    pub fn also_cancel(&self, token: &CancellationToken) {
        let mut followers = self.trust.followers.lock().unwrap();
        followers.retain(|follower| !follower.is_cancelled());
        if self.is_lost() { token.cancel() } else { followers.push(token.clone()) }
    }

    pub async fn release(self) -> Release {
        let (trust, keeping) = (self.trust.clone(), self.trust.keeping.lock().unwrap().take());
        match keeping.expect("only a release or a drop takes it") {
            Keeping::Young(lease) => {
                finish_anyway(&self.trust.session.host, trust.release_young(lease)).await
            }
            Keeping::Kept(ask) => {
                let (answer, answered) = oneshot::channel();
                let _ = ask.send(answer);
                answered.await.unwrap_or(Release::Unconfirmed)
            }
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.trust.keep().take();
    }
}

fn limits(lease: &Lease, ends_at: Moment) -> (Moment, Moment) {
    (lease.stop_at(DEFAULT_KILL_AFTER).min(ends_at), lease.trusted_until)
}

impl Trust {
    /// Gives a young lease its task.
    fn keep<'a>(self: &'a Arc<Self>) -> std::sync::MutexGuard<'a, Option<Keeping>> {
        let mut keeping = self.keeping.lock().unwrap();
        if let Some(Keeping::Young(lease)) =
            keeping.take_if(|keeping| matches!(keeping, Keeping::Young(_)))
        {
            let (ask, asked) = oneshot::channel();
            *keeping = Some(Keeping::Kept(ask));
            self.session.host.spawn(Box::pin(self.clone().renew(lease, asked)));
        }
        keeping
    }

    async fn renew(
        self: Arc<Self>,
        mut lease: Lease,
        mut asked: oneshot::Receiver<oneshot::Sender<Release>>,
    ) {
        let host = &self.session.host;
        let answer = loop {
            let (now, (stop_at, trusted_until)) = (host.now(), limits(&lease, self.ends_at));
            *self.limits.lock().unwrap() = (stop_at, trusted_until);
            self.changed.notify_one();
            if now >= stop_at {
                self.cancellation.cancel();
                self.followers.lock().unwrap().drain(..).for_each(|follower| follower.cancel());
            }
            let is_renewing = lease.renew_at <= now && now < self.ends_at;
            let wake_at =
                [stop_at, lease.renew_at].into_iter().filter(|&moment| moment > now).min();
            tokio::select! {
                biased;
                answer = &mut asked => break answer.ok(),
                () = host.sleep_until(wake_at.unwrap_or(Moment::NEVER)) => {}
                _ = async { Box::pin(lease.renew()).await }, if is_renewing => {}
            }
        };
        let result = self.release(lease).await;
        let _ = answer.map(|answer| answer.send(result));
    }

    /// One try in the caller's task, which has no timer to rely on. Repeats are the keeper's.
    async fn release_young(self: Arc<Self>, mut lease: Lease) -> Release {
        let (owner, now) = (lease.owner, self.session.host.now());
        if now < lease.trusted_until
            && let Some(settled) = lease.try_release(now, |drafts, _| free(drafts, owner)).await
        {
            return self.count(now, Some(settled));
        }
        let (answer, answered) = oneshot::channel();
        let host = self.session.host.clone();
        host.spawn(Box::pin(async move { _ = answer.send(self.release(lease).await) }));
        answered.await.unwrap_or(Release::Unconfirmed)
    }

    async fn release(&self, lease: Lease) -> Release {
        let now = self.session.host.now();
        if now >= lease.trusted_until {
            // The caller need not wait for a store that is gone to learn that the lock is too.
            self.session.host.spawn(Box::pin(release(lease).map(drop)));
            return self.count(now, Some(Settled::NotOwner));
        }
        self.count(now, Box::pin(release(lease)).await)
    }

    fn count(&self, asked_at: Moment, settled: Option<Settled>) -> Release {
        let (result, count) = match settled {
            Some(Settled::NotOwner) => (
                Release::AlreadyLost,
                counter!("solocron_lock_releases_total", "result" => "already_lost"),
            ),
            Some(_) => (
                Release::Released,
                counter!("solocron_lock_releases_total", "result" => "released"),
            ),
            None => (
                Release::Unconfirmed,
                counter!("solocron_lock_releases_total", "result" => "unconfirmed"),
            ),
        };
        histogram!("solocron_lock_hold_seconds").record(asked_at.since(self.since));
        count.increment(1);
        result
    }
}

fn free(drafts: &mut [Draft], owner: Uuid) -> Settled {
    if lock::release(drafts, owner) { Settled::Released } else { Settled::NotOwner }
}

/// Under a deadline of its own, whatever became of the caller.
pub(super) async fn release(mut lease: Lease) -> Option<Settled> {
    let (owner, give_up) = (lease.owner, tokio::time::sleep(lease.length.min(LONGEST_RELEASE)));
    lease.release(|drafts, _| free(drafts, owner), give_up).await
}

/// Runs `work` in the calling task. If that drops it half done, it goes on on `host`.
pub(super) fn finish_anyway<T: 'static>(
    host: &Arc<dyn Host>,
    work: impl Future<Output = T> + Send + 'static,
) -> impl Future<Output = T> {
    struct Unfinished<'a, T: 'static>(&'a Arc<dyn Host>, Option<BoxFuture<'static, T>>);
    impl<T> Drop for Unfinished<'_, T> {
        fn drop(&mut self) {
            self.1.take().into_iter().for_each(|work| self.0.spawn(Box::pin(work.map(drop))));
        }
    }
    let mut unfinished = Unfinished(host, Some(Box::pin(work)));
    std::future::poll_fn(move |cx| {
        let work = &mut unfinished.1;
        let value = std::task::ready!(work.as_mut().expect("it has not ended").poll_unpin(cx));
        *work = None;
        value.into()
    })
}
