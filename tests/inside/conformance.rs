//! One suite for every store: the contract in `src/store/mod.rs`, and leases on top of it.

use super::support::postgres::Postgres;
use super::support::redis::{Cluster, Redis, Sentinels};
use crate::host::Machine;
use crate::lease::{Known, Lease, PATIENCE, Session, sweep};
use crate::model::{Held, Key, Stamp, Work, key};
use crate::plan::Settled;
use crate::plan::lock::{self, Turn};
use crate::store::{Address, Change, Lane, Look, Reply, Request, Row, Store, StoreError, Write};
use crate::time::Time;
use std::sync::Arc;
use std::time::Duration;

/// A client of one namespace, which has learnt its epoch.
struct Client {
    store: Arc<dyn Store>,
    first: Reply,
}

fn open(url: &str, namespace: &str) -> Arc<dyn Store> {
    Address::parse(url, "".as_ref()).unwrap().open(namespace).unwrap()
}

fn hello() -> Request {
    let (not_before, not_after) = (Time(0), Time::NEVER);
    Request {
        tag: 7,
        lane: Lane::Other,
        seen: 0,
        epoch: 0,
        not_before,
        not_after,
        patience: PATIENCE,
        changes: vec![],
        announced_after: None,
    }
}

fn put(key: &str, expect: Stamp, body: &[u8]) -> Change {
    Change {
        key: key.into(),
        expect,
        write: Write::Put(body.to_vec().into()),
        confirm: true,
        ..Change::default()
    }
}

fn row(version: Stamp, body: &[u8]) -> Row {
    Row { version, body: body.to_vec().into() }
}

impl Client {
    async fn new(url: &str, namespace: &str) -> Client {
        let store = open(url, namespace);
        Client { first: store.exchange(hello()).await.unwrap(), store }
    }

    fn request(&self, changes: Vec<Change>) -> Request {
        Request { epoch: self.first.epoch.id, changes, ..hello() }
    }

    async fn send(&self, changes: Vec<Change>) -> Reply {
        self.store.exchange(self.request(changes)).await.unwrap()
    }

    async fn look(&self, look: Look) -> Vec<(Key, Row)> {
        let mut rows = self.store.look(&look).await.unwrap().rows;
        rows.sort_by(|(a, _), (b, _)| a.cmp(b));
        rows
    }

    async fn keys(&self) -> Vec<String> {
        self.look(Look::RecordsStartingWith(String::new()))
            .await
            .iter()
            .map(|(key, _)| key.to_string())
            .collect()
    }
}

async fn looking_at_an_unused_store_finds_nothing(url: &str) {
    let sight = open(url, "unused").look(&Look::RecordsStartingWith(String::new())).await.unwrap();
    assert!(sight.rows.is_empty());
    assert!(sight.now.timestamp().duration_since(jiff::Timestamp::now()).abs().as_secs() < 60);
}

async fn a_write_needs_the_current_version(url: &str) {
    let client = Client::new(url, "versions").await;
    assert!(!client.first.accepted && client.first.epoch.id > 0);
    let body = [0, 255, b'\r', b'\n', 0];
    let first = client.send(vec![put("a", 0, &body)]).await;
    assert!(
        first.accepted
            && first.conflicts.is_empty()
            && first.stamp >= first.now.0
            && first.stamp > client.first.stamp
    );
    let refused = client.send(vec![put("b", 7, b"x"), put("a", 0, b"y")]).await;
    assert_eq!(refused.conflicts, [(0, None), (1, Some(row(first.stamp, &body)))]);
    assert_eq!(refused.stamp, first.stamp);
    let deleted =
        client.send(vec![Change { write: Write::Delete, ..put("a", first.stamp, b"") }]).await;
    assert!(deleted.conflicts.is_empty() && deleted.stamp > first.stamp);
    assert!(client.keys().await.is_empty());
}

async fn a_rewritten_record_is_read_whole_and_deleted_whole(url: &str) {
    let client = Client::new(url, "rewrites").await;
    let mut version = 0;
    for body in [&b"first"[..], b"second, and longer", b"", b"last"] {
        version = client.send(vec![put("a", version, body)]).await.stamp;
        assert_eq!(
            client.send(vec![put("a", 1, b"stale")]).await.conflicts,
            [(0, Some(row(version, body)))]
        );
        assert_eq!(
            client.look(Look::RecordsStartingWith(String::new())).await,
            [("a".into(), row(version, body))]
        );
    }
    client.send(vec![Change { write: Write::Delete, ..put("a", version, b"") }]).await;
    let anew = client.send(vec![put("a", 0, b"")]).await.stamp;
    assert_eq!(client.look(Look::Records(vec!["a".into()])).await, [("a".into(), row(anew, b""))]);
}

async fn linked_changes_and_their_notes_are_made_together_or_not_at_all(url: &str) {
    let client = Client::new(url, "groups").await;
    let noted = |key: &str, expect, linked| Change {
        linked,
        notes: vec![(format!("{key}-note"), b"n".to_vec())],
        ..put(key, expect, b"x")
    };
    let reply = client
        .send(vec![
            noted("a", 0, true),
            noted("b", 1, false),
            noted("c", 0, true),
            noted("d", 0, false),
        ])
        .await;
    assert_eq!(reply.conflicts, [(1, None)]);
    assert_eq!(client.keys().await, ["c", "d"]);
    let erase = Change {
        key: "c".into(),
        expect: reply.stamp,
        notes: vec![("c-note".into(), vec![])],
        ..Change::default()
    };
    client.send(vec![erase]).await;
    let notes = client
        .look(Look::Notes(["a-note", "b-note", "c-note", "d-note"].map(Key::from).into()))
        .await;
    assert_eq!(notes, [("d-note".into(), row(0, b"n"))]);
}

async fn a_request_outside_its_window_or_epoch_is_void(url: &str) {
    let client = Client::new(url, "windows").await;
    let (request, now) = (client.request(vec![put("a", 0, b"x")]), client.first.now);
    for void in [
        Request { not_before: now + Duration::from_secs(3_600), ..request.clone() },
        Request { not_after: now.just_before(), ..request.clone() },
        Request { epoch: request.epoch - 1, ..request.clone() },
    ] {
        let reply = client.store.exchange(void).await.unwrap();
        assert!(!reply.accepted && reply.epoch == client.first.epoch);
    }
    assert!(client.keys().await.is_empty());
}

async fn a_store_that_is_behind_a_client_begins_an_epoch_above_it(url: &str) {
    let client = Client::new(url, "forgetful").await;
    let seen = client.first.stamp + 3_600_000_000;
    let reply = client
        .store
        .exchange(Request { seen, ..client.request(vec![put("a", 0, b"x")]) })
        .await
        .unwrap();
    assert!(!reply.accepted && reply.epoch.id > seen);
    assert_eq!(reply.epoch.kept, Some(client.first.stamp));
    let client = Client { first: reply, ..client };
    assert_eq!(client.send(vec![put("a", 0, b"x")]).await.stamp, seen + 2);
}

async fn announcements_are_read_from_a_stamp_on(url: &str) {
    let client = Client::new(url, "feed").await;
    let announced = |key| Change { announce: true, ..put(key, 0, b"x") };
    let first = client.send(vec![announced("early"), announced("deleted")]).await.stamp;
    let second = client.send(vec![announced("late"), put("quiet", 0, b"x")]).await.stamp;
    let third = client
        .send(vec![
            put("late", second, b"y"),
            Change { write: Write::Delete, ..put("deleted", first, b"") },
        ])
        .await
        .stamp;
    let after = async |stamp| {
        client
            .store
            .exchange(Request { announced_after: Some(stamp), ..client.request(vec![]) })
            .await
            .unwrap()
            .announced
    };
    assert_eq!(after(0).await.len(), 2);
    assert_eq!(after(first).await, [("late".into(), row(third, b"y"))]);
    assert_eq!(after(second).await, []);
}

async fn names_are_only_text(url: &str) {
    let (client, other) = (Client::new(url, "it's \"ünï\"").await, Client::new(url, "other").await);
    client
        .send(["a*[b]\\'", "a*[b]\\'; --", "ax[b]", "日本\t語"].map(|key| put(key, 0, b"x")).into())
        .await;
    assert_eq!(client.look(Look::RecordsStartingWith("a*[b]\\".into())).await.len(), 2);
    assert_eq!(client.look(Look::RecordsStartingWith("日本\t".into())).await.len(), 1);
    assert!(other.keys().await.is_empty());
}

async fn the_largest_batch_fits(url: &str) {
    let client = Client::new(url, "large").await;
    let change = |number: usize| Change {
        notes: (0..20).map(|note| (format!("{number}-{note}"), vec![1])).collect(),
        ..put(&number.to_string(), 0, &[7; 500])
    };
    assert!(client.send((0..512).map(change).collect()).await.conflicts.is_empty());
    assert_eq!(client.keys().await.len(), 512);
    assert_eq!(client.look(Look::Notes(vec!["511-19".into()])).await.len(), 1);
}

async fn many_checks_read_what_has_changed(url: &str) {
    let client = Client::new(url, "checks").await;
    let stamp = client.send(vec![put("1", 0, b"same"), put("2", 0, b"new")]).await.stamp;
    let check = |number: usize| Change {
        key: number.to_string().into(),
        expect: if number % 98 == 1 { stamp } else { 0 },
        ..Change::default()
    };
    let request = client.request((0..100).map(check).collect());
    let reply = client.store.exchange(request.clone()).await.unwrap();
    assert_eq!(reply.conflicts, [(2, Some(row(stamp, b"new"))), (99, None)]);
    let void = client.store.exchange(Request { not_after: Time(1), ..request }).await.unwrap();
    assert!(!void.accepted && void.conflicts.is_empty());
}

async fn of_many_racers_one_wins(url: &str) {
    let racers = futures_util::future::join_all((0..10).map(|_| Client::new(url, "race"))).await;
    let replies = futures_util::future::join_all(
        racers.iter().map(|racer| racer.send(vec![put("a", 0, b"x")])),
    )
    .await;
    assert_eq!(
        replies.iter().filter(|reply| reply.accepted && reply.conflicts.is_empty()).count(),
        1
    );
}

fn session(url: &str, namespace: &str) -> Arc<Session> {
    Session::new(open(url, namespace), Arc::new(Machine::new(tokio::runtime::Handle::current())))
}

/// Takes the lock `name` whoever holds it, as a successor does once the lease has expired.
async fn seize(session: &Arc<Session>, name: &str, length: Duration) -> Lease {
    let (owner, mut records) = (session.host.new_id(), vec![Known::absent(key::lock(name))]);
    let taken = session.update(
        Lane::Claim,
        &mut records,
        session.host.now() + PATIENCE * 6,
        |drafts, sense| {
            let (since, expires) = (sense.now, sense.now + length);
            let held = Held {
                owner,
                node: "test".into(),
                since,
                expires,
                length,
                work: Work::default(),
                cancelled_by: None,
            };
            lock::take(drafts, Turn { since, id: 0 }, &held);
            expires
        },
    );
    let (expires, receipt) = taken.await.unwrap();
    Lease::granted(session, owner, length, records.into(), expires, &receipt)
}

async fn release(lease: &mut Lease) -> Option<Settled> {
    let owner = lease.owner;
    lease
        .release(
            |drafts, _| {
                if lock::release(drafts, owner) { Settled::Released } else { Settled::NotOwner }
            },
            std::future::pending(),
        )
        .await
}

async fn a_stale_owner_can_neither_renew_nor_release(url: &str) {
    let (session, length) = (session(url, "stale"), Duration::from_secs(600));
    let mut stale = seize(&session, "a", length).await;
    let mut successor = seize(&session, "a", length).await;
    assert!(successor.token > stale.token);
    assert!(stale.renew().await.is_err());
    assert_eq!(release(&mut stale).await, Some(Settled::NotOwner));
    assert!(successor.renew().await.is_ok());
    assert_eq!(successor.records[0].record().unwrap().token, successor.token);
    assert_eq!(release(&mut successor).await, Some(Settled::Released));
    assert!(seize(&session, "a", length).await.token > successor.token);
}

async fn a_sweep_deletes_only_abandoned_locks(url: &str) {
    let session = session(url, "sweep");
    seize(&session, "abandoned", Duration::from_micros(10)).await;
    seize(&session, "held", Duration::from_secs(600)).await;
    sweep::locks(&session).await.unwrap();
    assert_eq!(Client::new(url, "sweep").await.keys().await, ["l\theld"]);
}

/// `raise_format` makes the store look as if a later release had written the namespace `format`.
async fn conforms(url: &str, raise_format: impl FnOnce()) {
    looking_at_an_unused_store_finds_nothing(url).await;
    of_many_racers_one_wins(url).await;
    a_write_needs_the_current_version(url).await;
    a_rewritten_record_is_read_whole_and_deleted_whole(url).await;
    linked_changes_and_their_notes_are_made_together_or_not_at_all(url).await;
    a_request_outside_its_window_or_epoch_is_void(url).await;
    a_store_that_is_behind_a_client_begins_an_epoch_above_it(url).await;
    announcements_are_read_from_a_stamp_on(url).await;
    names_are_only_text(url).await;
    the_largest_batch_fits(url).await;
    many_checks_read_what_has_changed(url).await;
    a_stale_owner_can_neither_renew_nor_release(url).await;
    a_sweep_deletes_only_abandoned_locks(url).await;

    let client = Client::new(url, "format").await;
    raise_format();
    assert_eq!(
        client.store.exchange(client.request(vec![put("a", 0, b"x")])).await.unwrap_err(),
        StoreError::NewerFormat(3)
    );
    assert_eq!(
        client.store.look(&Look::Records(vec![])).await.unwrap_err(),
        StoreError::NewerFormat(3)
    );
}

const RAISE_SQL_FORMAT: &str = "UPDATE solocron_format SET version = 3";

fn raise_redis_format(redis: &Redis) {
    redis.order("HSET solocron:{format}:records meta \0\0\0\0\0\0\0\x03");
}

#[tokio::test]
async fn sqlite_conforms() {
    let folder = super::support::folder();
    let path = folder.path().join("new folder/jobs.db");
    let raise =
        || _ = rusqlite::Connection::open(&path).unwrap().execute(RAISE_SQL_FORMAT, []).unwrap();
    conforms(&format!("sqlite:{}", path.display()), raise).await;
}

#[tokio::test]
async fn redis_conforms() {
    let redis = Redis::start();
    conforms(&redis.url(), || raise_redis_format(&redis)).await;
    assert!(redis.info_has("expires=0,"), "nothing has a TTL, so nothing can be evicted");
}

#[tokio::test]
async fn redis_behind_sentinel_conforms() {
    let group = Sentinels::start();
    conforms(&group.url(), || raise_redis_format(&group.servers[0])).await;
}

#[tokio::test]
async fn redis_cluster_conforms() {
    let cluster = Cluster::start();
    conforms(&cluster.url(), || raise_redis_format(&cluster.servers[0])).await;
}

#[tokio::test]
async fn postgres_conforms() {
    let postgres = Postgres::start();
    conforms(&postgres.url(), || _ = postgres.query(RAISE_SQL_FORMAT)).await;
}

#[tokio::test]
async fn postgres_behind_pgbouncer_conforms() {
    let postgres = Postgres::start();
    let (_pooler, port) = postgres.pgbouncer();
    conforms(&Postgres::url_at(port), || _ = postgres.query(RAISE_SQL_FORMAT)).await;
}
