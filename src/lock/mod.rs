//! The lease on its own: named locks, shared with the `locks` setting of jobs.
//!
//! No lock can stop a holder that ignores its cancellation token, or a request that is already on
//! its way. Pass the fencing token to the resource, and let that refuse late writes.

mod acquire;
mod guard;
mod hold;

pub use guard::{Guard, Release};

use crate::config::{Config, ConfigError, DEFAULT_LEASE, MOST_LOCKS, SHORTEST_LEASE};
use crate::host::Machine;
use crate::lease::Session;
use crate::model::key;
use crate::store::StoreError;

use hold::{Hold, Holds};
use std::collections::{HashMap, VecDeque};
use std::sync::atomic::AtomicI64;
use std::sync::{Arc, Mutex, Weak};
use std::task::Poll;
use std::time::Duration;
use tokio_util::sync::CancellationToken;

const DEFAULT_MAX_HOLD: Duration = Duration::from_secs(86_400);

/// A client for the locks of one namespace. Clones share its connections.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// # let store = format!("sqlite:{}/locks.db", folder.path().display());
/// use solocron::{LockError, Locks, Release};
///
/// let locks = Locks::open(&store, "shop")?;
/// let guard = locks.lock("order-17").acquire().await?;
/// println!("writing under token {}", guard.fencing_token());
///
/// let second = locks.lock("order-17").acquire().await;
/// assert!(matches!(second, Err(LockError::Held { .. })));
/// assert_eq!(guard.release().await, Release::Released);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Locks(Arc<Client>);

struct Client {
    session: Arc<Session>,
    name: String,
    /// How often each name was found held, roughly: counts are halved when there are too many names.
    contention: Mutex<HashMap<String, u64>>,
    /// A `Moment`.
    sweep_at: AtomicI64,
    /// Holds that have no task yet to renew them.
    young: Mutex<VecDeque<Weak<hold::Trust>>>,
}

/// One party that may take a lock again while it holds it. Clones are the same party.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// # let locks = solocron::Locks::open(&format!("sqlite:{}/locks.db", folder.path().display()), "shop")?;
/// let holder = locks.holder();
/// let outer = holder.lock("stock").acquire().await?;
/// let inner = holder.lock("stock").acquire().await?;
/// assert_eq!((inner.count(), inner.fencing_token()), (2, outer.fencing_token()));
/// assert_eq!(inner.release().await, solocron::Release::StillHeld);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Holder {
    client: Arc<Client>,
    holdings: Arc<Mutex<Holdings>>,
}

#[derive(Default)]
struct Holdings {
    holds: Vec<Weak<Hold>>,
    /// Names that are being asked for, and a token that fires when that has ended.
    asked: Vec<(Vec<String>, CancellationToken)>,
}

/// Which locks to take, and on what terms.
#[must_use]
pub struct LockRequest {
    client: Arc<Client>,
    holder: Option<Holder>,
    terms: Wanted,
}

struct Wanted {
    names: Vec<String>,
    lease: Duration,
    wait: Duration,
    max_hold: Duration,
}

/// Why a lock was not had, or not kept.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LockError {
    /// The store answered that another has the lock.
    #[error("the lock `{name}` is {}", holder.as_ref().map_or("promised to an earlier waiter".into(), |holder| format!("held by {holder}")))]
    Held {
        /// The first of the names that was not free.
        name: String,
        /// `None` if it is free but another has waited longer.
        holder: Option<String>,
    },
    /// The store gave no usable answer. If it granted the lock, that is being undone.
    #[error("it is unknown who has the lock: {0}")]
    Unknown(StoreError),
    /// The lock was lost, or held for its maximum, before [`LockRequest::run`]'s future finished.
    #[error("the lock was lost before the work finished")]
    Lost,
    /// A name or a duration is not allowed.
    #[error("{0}")]
    Invalid(String),
}

impl Locks {
    /// Prepares a client for the store at this URL. It connects when it is first used.
    pub fn open(store: &str, namespace: &str) -> Result<Locks, ConfigError> {
        Locks::from_config(&Config::new(store).namespace(namespace))
    }

    /// Uses the store and namespace of a job list, and so the same locks as its jobs.
    pub fn from_config(config: &Config) -> Result<Locks, ConfigError> {
        let session = config.target()?.open(Machine::keeper())?;
        // Short-lived clients must sweep too, but not each of them.
        let sweep_at = session.host.now()
            + acquire::SWEEP_PERIOD * u32::from(!session.host.random().is_multiple_of(100));
        let (name, sweep_at) = (crate::os::process_name(), AtomicI64::new(sweep_at.0));
        Ok(Locks(Arc::new(Client {
            session,
            name,
            contention: Mutex::default(),
            sweep_at,
            young: Mutex::default(),
        })))
    }

    /// Asks for one lock, as a party of its own.
    pub fn lock(&self, name: impl Into<String>) -> LockRequest {
        self.lock_all([name])
    }

    /// Asks for several locks, all or none.
    pub fn lock_all(&self, names: impl IntoIterator<Item = impl Into<String>>) -> LockRequest {
        let mut names: Vec<String> = names.into_iter().map(Into::into).collect();
        names.sort();
        names.dedup();
        let terms = Wanted {
            names,
            lease: DEFAULT_LEASE,
            wait: Duration::ZERO,
            max_hold: DEFAULT_MAX_HOLD,
        };
        LockRequest { client: self.0.clone(), holder: None, terms }
    }

    /// A new party whose requests are re-entrant.
    pub fn holder(&self) -> Holder {
        Holder { client: self.0.clone(), holdings: Arc::default() }
    }

    /// The names that this client most often found held, with how often, most contended first.
    pub fn most_contended(&self, limit: usize) -> Vec<(String, u64)> {
        let mut names: Vec<_> = self.0.contention.lock().unwrap().clone().into_iter().collect();
        names.sort_by(|(a_name, a), (b_name, b)| (b, a_name).cmp(&(a, b_name)));
        names.truncate(limit);
        names
    }

    /// The token under which `name` is held now, if it is.
    #[cfg(feature = "cli")]
    pub(crate) async fn current_token(&self, name: &str) -> Result<Option<i64>, StoreError> {
        let sight =
            self.0.session.store.look(&crate::store::Look::Records(vec![key::lock(name)])).await?;
        let record = sight
            .rows
            .into_iter()
            .next()
            .map(|(key, row)| crate::lease::Known::from_row(key, row).record());
        let is_live = |record: &crate::model::Record| {
            record.lease.as_ref().is_some_and(|lease| sight.now < lease.expires)
        };
        Ok(record.transpose()?.filter(is_live).map(|record| record.token))
    }
}

impl Holder {
    /// Asks for one lock. If this holder has it, the request succeeds at once, on the first one's terms.
    pub fn lock(&self, name: impl Into<String>) -> LockRequest {
        self.lock_all([name])
    }

    /// Asks for several locks, of which this holder may already have some.
    pub fn lock_all(&self, names: impl IntoIterator<Item = impl Into<String>>) -> LockRequest {
        LockRequest { holder: Some(self.clone()), ..Locks(self.client.clone()).lock_all(names) }
    }

    /// What it has of `names`, or another request of its own for one of them that must end first.
    fn enter(
        &self,
        names: &[String],
        asking: &CancellationToken,
    ) -> Result<Holds, CancellationToken> {
        let Holdings { holds, asked } = &mut *self.holdings.lock().unwrap();
        holds.retain(|hold| hold.strong_count() > 0);
        asked.retain(|(_, ended)| !ended.is_cancelled());
        let is_wanted = |hold: &Arc<Hold>| hold.names.iter().any(|name| names.contains(name));
        let holds: Holds = holds.iter().filter_map(Weak::upgrade).filter(is_wanted).collect();
        let is_missing = |name: &&String| !holds.iter().any(|hold| hold.names.contains(name));
        let missing: Vec<String> = names.iter().filter(is_missing).cloned().collect();
        if let Some((_, ended)) =
            asked.iter().find(|(names, _)| names.iter().any(|name| missing.contains(name)))
        {
            return Err(ended.clone());
        }
        asked.push((missing, asking.clone()));
        Ok(holds)
    }
}

impl LockRequest {
    /// How long the lock outlives a holder that dies: 30 seconds by default, and at least one. It is
    /// renewed whatever its length. All users of a name should ask for the same.
    pub fn lease(mut self, lease: Duration) -> LockRequest {
        self.terms.lease = lease;
        self
    }

    /// Waits this long for the lock, in turn with other waiters. By default there is one try.
    pub fn wait(mut self, wait: Duration) -> LockRequest {
        self.terms.wait = wait;
        self
    }

    /// After this long the guard is cancelled and no longer renewed. The default is 24 hours.
    pub fn max_hold(mut self, max_hold: Duration) -> LockRequest {
        self.terms.max_hold = max_hold;
        self
    }

    /// Takes the locks. On a Redis that is new or has lost data, it first waits one lease.
    ///
    /// Dropping the future is safe: whatever was granted is released.
    pub async fn acquire(self) -> Result<Guard, LockError> {
        let LockRequest { client, holder, mut terms } = self;
        terms
            .names
            .iter()
            .try_for_each(|name| key::check_name(name))
            .map_err(LockError::Invalid)?;
        if !(1..=MOST_LOCKS).contains(&terms.names.len()) {
            return Err(LockError::Invalid(format!("a request takes 1 to {MOST_LOCKS} names")));
        }
        if !(SHORTEST_LEASE..=crate::time::LONGEST_DURATION).contains(&terms.lease) {
            return Err(LockError::Invalid("a lease lasts from 1s to 100 years".into()));
        }
        let Some(holder) = holder else {
            return Ok(Guard::new(smallvec::smallvec![acquire::acquire(client, terms).await?]));
        };
        let (asking, began) = (CancellationToken::new(), std::time::Instant::now());
        let _ends_asking = asking.clone().drop_guard();
        let mut holds = loop {
            let sibling = match holder.enter(&terms.names, &asking) {
                Ok(holds) => break holds,
                Err(sibling) => sibling,
            };
            let patience = terms.wait.max(crate::lease::PATIENCE).saturating_sub(began.elapsed());
            if tokio::time::timeout(patience, sibling.cancelled()).await.is_err() {
                return Err(LockError::Held { name: terms.names.remove(0), holder: None });
            }
        };
        terms.wait = terms.wait.saturating_sub(began.elapsed());
        if holds.iter().any(|hold| hold.is_lost()) {
            return Err(LockError::Lost);
        }
        terms.names.retain(|name| !holds.iter().any(|hold| hold.names.contains(name)));
        if !terms.names.is_empty() {
            holds.push(acquire::acquire(client, terms).await?);
            holder.holdings.lock().unwrap().holds.extend(holds.last().map(Arc::downgrade));
        }
        Ok(Guard::new(holds))
    }

    /// Runs `work` under the locks and releases them. If they are about to be lost, its future is
    /// dropped, and the result is [`LockError::Lost`].
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let folder = tempfile::tempdir()?;
    /// # let locks = solocron::Locks::open(&format!("sqlite:{}/locks.db", folder.path().display()), "shop")?;
    /// let request = locks.lock("prices").wait(std::time::Duration::from_secs(5));
    /// let token = request.run(async |guard| guard.fencing_token()).await?;
    /// assert!(token > 0);
    /// # Ok(()) }
    /// ```
    pub async fn run<T>(self, work: impl AsyncFnOnce(&Guard) -> T) -> Result<T, LockError> {
        let guard = self.acquire().await?;
        let result = {
            let mut work = std::pin::pin!(work(&guard));
            let mut cancelled = std::pin::pin!(guard.cancellation().cancelled());
            // The clock is read too: after a freeze, the token may not have fired yet.
            std::future::poll_fn(|cx| {
                match cancelled.as_mut().poll(cx).is_ready() || guard.remaining().is_zero() {
                    true => Poll::Ready(Err(LockError::Lost)),
                    false => work.as_mut().poll(cx).map(Ok),
                }
            })
            .await
        };
        guard.release().await;
        result
    }
}
