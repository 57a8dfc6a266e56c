//! A node's place among the others: who is alive, and whether it may claim.
//!
//! A few times a second the node sends a *pulse*, which rewrites its presence when that is due and
//! reads what has been announced. That is all that an idle node asks of the store.

use crate::lease::{PATIENCE, Receipt, Sense};
use crate::model::{
    self, Cohort, Epoch, Key, NodeState, PRESENCE_LIFE, Presence, Stamp, Testimony, Verdict, key,
};
use crate::plan::recovery;
use crate::store::{Change, Reply, Row, Write};
use crate::time::{Moment, Time, format_duration};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use uuid::Uuid;

const PRESENCE_PERIOD: Duration = Duration::from_secs(1);
/// Known nodes get this long to report in a new epoch, however short the leases.
const REPORT_PATIENCE: Duration = Duration::from_secs(5);
/// The presence of a node that is gone stays listed for this long.
const GONE_LISTED: Duration = Duration::from_secs(600);

/// What claims are decided on.
#[derive(Debug, Default, PartialEq)]
pub struct Standing {
    pub epoch: Stamp,
    pub doubt_until: Time,
    pub vouching: Option<Vec<Cohort>>,
    pub carried_since: Time,
    pub id: Uuid,
    pub cohort: Cohort,
    /// The live nodes that are not draining, this one included.
    pub claimers: Vec<(Uuid, Cohort)>,
    pub live_cohorts: Vec<Cohort>,
}

pub struct Membership {
    pub me: Presence,
    /// What the store has of `me`, its version, and when that was sent.
    written: (Presence, Stamp, Moment),
    /// What the pulse in flight would make it.
    sending: Option<Presence>,
    /// The version and the moment of the first presence of an unbroken series.
    joined: (Stamp, Moment),
    carried_since: Option<Time>,
    peers: BTreeMap<Uuid, (Stamp, Presence)>,
    live: BTreeSet<Uuid>,
    /// After an outage or a jump of the clock, nobody is taken for dead until then.
    grace_until: Moment,
    heard_at: Moment,
    steady_since: Time,
    epoch: Epoch,
    verdict: (Stamp, Verdict),
    opened: Stamp,
    doubt_until: Time,
    departed_until: Stamp,
    standing: Option<Arc<Standing>>,
}

impl Membership {
    pub fn new(me: Presence) -> Membership {
        Membership {
            me,
            written: Default::default(),
            sending: None,
            joined: Default::default(),
            carried_since: None,
            peers: BTreeMap::new(),
            live: BTreeSet::new(),
            grace_until: Moment::default(),
            heard_at: Moment::default(),
            steady_since: Time::default(),
            epoch: Epoch::default(),
            verdict: Default::default(),
            opened: 0,
            doubt_until: Time::default(),
            departed_until: 0,
            standing: None,
        }
    }

    pub fn opened(&self) -> Stamp {
        self.opened
    }

    /// The node now has another job list.
    pub fn carry(&mut self, job_list: u64) {
        if self.me.job_list != job_list {
            (self.me.job_list, self.me.cohort, self.carried_since, self.standing) =
                (job_list, 0, None, None);
            // Copies of the jobs that it has dropped will not be written back.
            self.me.testimony.iter_mut().for_each(|testimony| testimony.cohort = 0);
        }
    }

    /// `None` while the node must not claim.
    pub fn standing(&self, sense: &Sense) -> Option<&Arc<Standing>> {
        let is_present = sense.moment < self.written.2 + (PRESENCE_LIFE - PRESENCE_PERIOD / 2);
        let is_running = self.me.state == NodeState::Running;
        self.standing
            .as_ref()
            .filter(|standing| is_present && is_running && standing.epoch == sense.epoch.id)
    }

    /// Notices a new epoch, and says whether there was one.
    pub fn follow(&mut self, sense: &Sense) -> bool {
        if sense.epoch == self.epoch {
            return false;
        }
        if self.opened != 0 {
            let testimony = self.me.testimony.get_or_insert_with(|| Testimony {
                heard: self.me.heard,
                cohort: self.me.cohort,
                ..Testimony::default()
            });
            let new: Vec<Uuid> =
                self.live.iter().copied().filter(|id| !testimony.live.contains(id)).collect();
            testimony.live.extend(new);
            let leases = self
                .live
                .iter()
                .filter_map(|id| self.peers.get(id))
                .map(|(_, peer)| peer.longest_lease);
            testimony.longest_lease = leases.fold(testimony.longest_lease, Duration::max);
            testimony.departed_until = self.departed_until;
            testimony.doubt_until = self.doubt_until.max(self.verdict.1.doubt_until);
        }
        (self.epoch, self.verdict, self.standing, self.me.heard) =
            (sense.epoch, Default::default(), None, 0);
        self.written.2 = Moment::default();
        self.peers.clear();
        self.live.clear();
        true
    }

    /// Whether a pulse now would move things on, rather than only at its usual time.
    pub fn has_news(&self) -> bool {
        let stored = &self.written.0;
        self.me.heard == 0
            || self.me.cohort == 0
            || (stored.cohort, stored.state, stored.reported, stored.is_ready)
                != (self.me.cohort, self.me.state, self.me.reported, self.me.is_ready)
    }

    /// The changes that the next pulse makes.
    pub fn pulse(&mut self, sense: &Sense) -> Vec<Change> {
        let mut changes = Vec::new();
        self.sending = None;
        if self.me.heard == 0 || self.me.cohort == 0 {
            return changes;
        }
        let put = |key: Key, expect, body: Vec<u8>| Change {
            key,
            expect,
            write: Write::Put(body.into()),
            announce: true,
            ..Change::default()
        };
        let (stored, version, sent) = &self.written;
        let has_newcomer = self.live_peers().any(|peer| peer.started_at > stored.written_at);
        if self.has_news()
            || has_newcomer
            || sense.moment >= *sent + PRESENCE_PERIOD
            || !stored.is_live(sense.now)
        {
            self.me.written_at = sense.now;
            changes.push(put(key::node(self.me.id), *version, model::encode(&self.me)));
            self.sending = Some(self.me.clone());
        }
        if let Some(verdict) = self.judge(sense) {
            changes.push(put(key::VERDICT.into(), self.verdict.0, model::encode(&verdict)));
        }
        let long_gone =
            self.peers.iter().filter(|(_, (_, peer))| sense.now > peer.written_at + GONE_LISTED);
        let to_delete: Vec<_> =
            long_gone.map(|(&id, &(version, _))| (id, version)).take(100).collect();
        for (id, expect) in to_delete
            .into_iter()
            .filter(|(id, _)| self.opened == self.epoch.id && !self.live.contains(id))
        {
            self.peers.remove(&id);
            changes.push(Change {
                key: key::node(id),
                expect,
                write: Write::Delete,
                announce: true,
                ..Change::default()
            });
        }
        changes
    }

    /// How long claims wait in this epoch, if nobody has opened it yet.
    fn wait(&self) -> Duration {
        let nodes = self
            .peers
            .values()
            .map(|(_, peer)| peer)
            .filter(|peer| peer.state != NodeState::Left)
            .chain([&self.me]);
        let leases = nodes.map(|node| {
            node.longest_lease.max(
                node.testimony.as_ref().map_or(Duration::ZERO, |testimony| testimony.longest_lease),
            )
        });
        leases.max().filter(|_| self.epoch.kept.is_some()).unwrap_or_default()
    }

    fn judge(&self, sense: &Sense) -> Option<Verdict> {
        if self.verdict.1.epoch == self.epoch.id || self.written.0.reported != self.epoch.id {
            return None;
        }
        let peers = self.peers.values().map(|(version, peer)| (*version, peer));
        let roster: Vec<_> = peers.chain([(self.written.1, &self.me)]).collect();
        let expects_reports =
            recovery::silent_nodes(self.epoch, &roster).is_some_and(|silent| !silent.is_empty());
        let wait = if expects_reports { self.wait().max(REPORT_PATIENCE) } else { self.wait() };
        let doubt_until =
            recovery::doubt_until(self.epoch, &roster).max(self.verdict.1.doubt_until);
        (sense.moment >= sense.epoch_sighted + wait).then(|| Verdict {
            epoch: self.epoch.id,
            doubt_until,
            vouching: recovery::vouching(self.epoch, &roster),
        })
    }

    /// Takes a pulse's reply, and returns the announced records of jobs.
    pub fn hear(
        &mut self,
        receipt: &Receipt,
        reply: Reply,
        sense: &Sense,
        new_cohort: Cohort,
    ) -> Vec<(Key, Row)> {
        let is_first_of_epoch = self.me.heard == 0;
        if let Some(sent) = self.sending.take() {
            match reply.conflicts.first() {
                Some((0, row)) => self.written.1 = row.as_ref().map_or(0, |row| row.version),
                _ => {
                    if receipt.sent >= self.written.2 + (PRESENCE_LIFE - PRESENCE_PERIOD)
                        || self.written.0.cohort == 0
                    {
                        self.joined = (receipt.stamp, sense.moment);
                    }
                    self.written = (sent, receipt.stamp, receipt.sent);
                }
            }
        }
        let mut jobs = Vec::new();
        for (key, row) in reply.announced {
            if key.starts_with(key::JOB) {
                jobs.push((key, row));
            } else if &*key == key::VERDICT {
                self.verdict = (row.version, model::decode(&row.body).unwrap_or_default());
            } else if let Some(peer) =
                model::decode::<Presence>(&row.body).filter(|peer| peer.id != self.me.id)
            {
                self.peers.insert(peer.id, (row.version, peer));
            }
        }
        self.me.heard = reply.stamp;
        self.count_the_living(sense);
        if self.me.started_at == Time::default() {
            self.me.started_at = receipt.now;
        }
        if self.me.cohort == 0 {
            self.me.cohort = self.cohort_to_join().unwrap_or(new_cohort);
            self.carried_since = Some(receipt.now);
        } else if self.opened == 0 {
            // Nodes that start together each found one. No record names them yet, so they can merge.
            self.me.cohort = self.cohort_to_join().unwrap_or(self.me.cohort);
        }
        if self.verdict.1.epoch != self.epoch.id && is_first_of_epoch {
            self.explain_wait();
        }
        self.open_if_allowed(sense);
        jobs
    }

    fn cohort_to_join(&self) -> Option<Cohort> {
        let nodes = self.live_peers().chain([&self.me]).filter(|node| node.cohort != 0);
        let alike = nodes
            .filter(|node| node.job_list == self.me.job_list && node.state == NodeState::Running);
        alike.min_by_key(|node| (!node.is_ready, node.cohort)).map(|node| node.cohort)
    }

    fn live_peers(&self) -> impl Iterator<Item = &Presence> {
        self.live.iter().filter_map(|id| self.peers.get(id)).map(|(_, peer)| peer)
    }

    fn count_the_living(&mut self, sense: &Sense) {
        let was_away = sense.moment > self.heard_at + PRESENCE_LIFE / 2;
        if was_away || sense.steady_since != self.steady_since {
            self.grace_until = sense.moment + PRESENCE_LIFE;
        }
        (self.heard_at, self.steady_since) = (sense.moment, sense.steady_since);
        for (&id, (version, peer)) in &self.peers {
            let has_left = peer.state == NodeState::Left;
            if peer.is_live(sense.now) {
                self.live.insert(id);
            } else if has_left || sense.moment >= self.grace_until || !self.live.contains(&id) {
                self.live.remove(&id);
                let until = if has_left {
                    Time(*version)
                } else {
                    Time(*version) + PRESENCE_LIFE + PATIENCE
                };
                // What a node did before this one started is in the records that this one read.
                if self.me.started_at != Time::default() && until > self.me.started_at {
                    self.departed_until = self.departed_until.max(until.0);
                }
            }
        }
    }

    fn explain_wait(&self) {
        let cause = match self.epoch.kept {
            None => return,
            Some(0) => "the store is empty: it is new, or has lost its data",
            Some(_) => "the store has restarted or failed over, and may have lost data",
        };
        let wait = format_duration(self.wait());
        tracing::warn!(
            "{cause}; claims wait {wait}, the longest lease, so that no earlier holder is still running"
        );
    }

    fn open_if_allowed(&mut self, sense: &Sense) {
        let (_, verdict) = &self.verdict;
        let stored = &self.written.0;
        if verdict.epoch != self.epoch.id
            || stored.reported != self.epoch.id
            || stored.cohort != self.me.cohort
        {
            return;
        }
        if self.opened != self.epoch.id {
            if self.opened != 0 {
                let doubt = if verdict.doubt_until > self.doubt_until {
                    "ticks that a silent node may have run are in doubt"
                } else {
                    "nothing is in doubt"
                };
                tracing::info!("claims go on; {doubt}");
            }
            self.doubt_until = self.doubt_until.max(verdict.doubt_until);
            (self.opened, self.me.testimony) = (self.epoch.id, None);
        }
        let (joined, joined_at) = self.joined;
        // If a newcomer dies with the store, those who saw it know that its ticks are in doubt. They
        // may be dead themselves, so it waits no longer than a takeover from them would.
        let patience = self.me.longest_lease.min(PRESENCE_LIFE);
        let is_witnessed = self.epoch.kept.is_none()
            || self.live.is_empty()
            || self.live_peers().any(|peer| peer.heard >= joined)
            || sense.moment >= joined_at + patience;
        let peers = self.live_peers().filter(|peer| peer.state == NodeState::Running);
        let claimers: Vec<_> = peers.chain([&self.me]).map(|node| (node.id, node.cohort)).collect();
        let standing = Standing {
            epoch: self.epoch.id,
            doubt_until: self.doubt_until,
            vouching: verdict.vouching.clone(),
            carried_since: self.carried_since.unwrap_or(sense.now),
            id: self.me.id,
            cohort: self.me.cohort,
            live_cohorts: claimers
                .iter()
                .map(|&(_, cohort)| cohort)
                .collect::<BTreeSet<_>>()
                .into_iter()
                .collect(),
            claimers,
        };
        if !is_witnessed {
            self.standing = None;
        } else if self.standing.as_deref() != Some(&standing) {
            self.standing = Some(Arc::new(standing));
        }
    }
}
