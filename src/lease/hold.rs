//! A lease from its claim to its release.

use super::session::LEAST_PATIENCE;
use super::{Known, PATIENCE, Receipt, Sense, Session};
use crate::model::Stamp;
use crate::plan::{Draft, Settled};
use crate::store::{Lane, StoreError};
use crate::time::{Moment, Time};
use metrics::counter;
use std::sync::Arc;
use std::time::Duration;
use uuid::Uuid;

const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// The part of a lease that its holder trusts. The last tenth covers clock drift and the time that
/// killing takes.
fn trusted_length(lease: Duration) -> Duration {
    lease - lease / 10
}

/// How long a claim waits for its reply: a later one would be of no use.
pub fn claim_patience(lease: Duration) -> Duration {
    trusted_length(lease).min(PATIENCE)
}

/// Most leases cover one record.
pub type Records = smallvec::SmallVec<[Known; 1]>;

/// The record names another owner, or none.
#[derive(Clone, Copy, Debug)]
pub struct Lost;

pub struct Lease {
    session: Arc<Session>,
    pub owner: Uuid,
    pub length: Duration,
    /// All that the lease covers: a job's record first, if there is one, then locks.
    pub records: Records,
    pub token: Stamp,
    pub trusted_until: Moment,
    pub renew_at: Moment,
    /// Until then, a claim that got no reply may still arrive at the store.
    claim_void_at: Moment,
    /// A release got no reply, and may have been made.
    release_unanswered: bool,
}

impl Lease {
    /// A claim that the store confirmed, for a lease that `expires` then.
    pub fn granted(
        session: &Arc<Session>,
        owner: Uuid,
        length: Duration,
        records: Records,
        expires: Time,
        receipt: &Receipt,
    ) -> Lease {
        let mut lease = Lease::unknown(session, owner, length, records, Moment::default());
        lease.token = receipt.stamp;
        lease.trust(expires, receipt);
        lease
    }

    /// A claim with this deadline that may or may not have been granted. It is trusted for no time,
    /// and can only be released.
    pub fn unknown(
        session: &Arc<Session>,
        owner: Uuid,
        length: Duration,
        records: Records,
        deadline: Moment,
    ) -> Lease {
        Lease {
            session: session.clone(),
            owner,
            length,
            records,
            token: 0,
            trusted_until: Moment::default(),
            renew_at: Moment::NEVER,
            claim_void_at: deadline + LEAST_PATIENCE,
            release_unanswered: false,
        }
    }

    fn trust(&mut self, expires: Time, receipt: &Receipt) {
        let granted = expires.since(receipt.now).min(self.length);
        self.trusted_until = receipt.sent + granted - (self.length - trusted_length(self.length));
        self.renew_at = receipt.sent + granted / 3;
    }

    /// When to ask the work to stop, so that it has some of `grace` before trust ends.
    pub fn stop_at(&self, grace: Duration) -> Moment {
        self.trusted_until - grace.min(self.length / 6)
    }

    /// Tries to renew for as long as the lease is trusted, and after that never returns. It may be
    /// dropped at any point.
    pub async fn renew(&mut self) -> Result<(), Lost> {
        let (session, owner, length) = (self.session.clone(), self.owner, self.length);
        let extend = |drafts: &mut [Draft], sense: &Sense| {
            let mut held: Vec<_> = drafts
                .iter_mut()
                .map(|draft| draft.record.lease.as_mut().filter(|held| held.owner == owner))
                .collect::<Option<_>>()?;
            // Never the same as before: only a write can be acknowledged by a replica.
            let expires =
                Time(sense.now.0 + i64::from(held[0].expires == sense.now + length)) + length;
            held.iter_mut().for_each(|held| held.expires = expires);
            Some(expires)
        };
        loop {
            let now = session.host.now();
            if now >= self.trusted_until {
                return std::future::pending().await;
            }
            // Half of what is left, so that a request that is lost leaves time for another.
            let patience =
                (self.stop_at(length).since(now) / 2).clamp(LEAST_PATIENCE * 2, PATIENCE);
            let deadline = self.trusted_until.min(now + patience);
            match session.update(Lane::Renew, &mut self.records, deadline, extend).await {
                Ok((Some(expires), receipt)) => {
                    counter!("solocron_renewals_total", "result" => "renewed").increment(1);
                    self.trust(expires, &receipt);
                    return Ok(());
                }
                Ok((None, _)) => {
                    counter!("solocron_renewals_total", "result" => "not_owner").increment(1);
                    self.trusted_until = Moment::default();
                    return Err(Lost);
                }
                Err(error) => {
                    counter!("solocron_renewals_total", "result" => "unknown").increment(1);
                    tracing::debug!(%error, "a renewal was not confirmed");
                    session.host.sleep_until(now + LONGEST_PAUSE.min(length / 20)).await;
                }
            }
        }
    }

    /// Stores `free`, which must compare the owner id. `None` if it has to be tried again.
    pub async fn try_release(
        &mut self,
        now: Moment,
        free: impl FnMut(&mut [Draft], &Sense) -> Settled,
    ) -> Option<Settled> {
        let host = &self.session.host;
        let deadline = now + claim_patience(self.length) / 2;
        match self.session.update(Lane::Finish, &mut self.records, deadline, free).await {
            Ok((Settled::NotOwner, receipt)) if receipt.sent < self.claim_void_at => None,
            // While the lease was trusted, only an earlier try can have freed it.
            Ok((Settled::NotOwner, _))
                if self.release_unanswered && host.now() < self.trusted_until =>
            {
                Some(Settled::Released)
            }
            Ok((settled, _)) => Some(settled),
            Err(error) => {
                self.release_unanswered |= matches!(error, StoreError::Unknown(_));
                None
            }
        }
    }

    /// Tries until the store confirms it or `give_up` completes. `None` is unconfirmed, and the
    /// lease is then left to expire.
    pub async fn release(
        &mut self,
        mut free: impl FnMut(&mut [Draft], &Sense) -> Settled,
        give_up: impl Future<Output = ()>,
    ) -> Option<Settled> {
        let host = self.session.host.clone();
        let (expired_at, mut counted) = (self.claim_void_at.max(host.now() + self.length), false);
        let mut count_unconfirmed = || {
            if !std::mem::replace(&mut counted, true) {
                counter!("solocron_releases_unconfirmed_total").increment(1);
            }
        };
        let tries = async {
            loop {
                let now = host.now();
                if let Some(settled) = self.try_release(now, &mut free).await {
                    return settled;
                }
                if now > expired_at {
                    count_unconfirmed();
                }
                host.sleep_until(now + LONGEST_PAUSE.min(self.length / 10)).await;
            }
        };
        let settled = tokio::select! {
            biased;
            settled = tries => Some(settled),
            () = give_up => None,
        };
        if settled.is_none() {
            count_unconfirmed();
        }
        settled
    }
}
