//! Redis and Valkey: alone, behind Sentinel, or as a cluster.
//!
//! A namespace is three keys with one hash tag and no TTL. A command is sent again only after the
//! server has said that it did not run it.

mod link;
mod servers;
mod topology;
mod wire;

use super::address::{Endpoint, Server};
use super::on_failure::OnFailure;
use super::{Change, Facts, Lane, Look, Reply, Request, Row, Sight, Store, StoreError, Write};
use crate::model::{FORMAT, Key};
use crate::time::{MICROS_PER_SECOND, Time};
use bytes::Buf;
use futures_util::future::BoxFuture;
use link::Dialer;
use redis::aio::MultiplexedConnection;
use redis::{Cmd, Value, cmd};
use servers::Servers;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use topology::Topology;

const SCRIPT: &str = include_str!("../../../lua/exchange.lua");
const LONGEST_WAIT: Duration = Duration::from_millis(250);
/// `WAIT` stalls its connection, so after one falls short it is left alone for this long.
const WAIT_REST: Duration = Duration::from_secs(1);
const LOOK_BATCH: usize = 2_000;
/// Fewer are not worth a second round trip.
const MANY_CHECKS: usize = 32;

pub struct RedisStore {
    servers: Arc<Servers>,
    /// Records, notes, announcements.
    keys: [String; 3],
    script_hash: String,
    replica_acks: Option<i64>,
    wait_rests_until: Mutex<Instant>,
}

impl RedisStore {
    pub fn new(server: &Server, namespace: &str) -> Result<RedisStore, String> {
        let keys = ["records", "notes", "announced"]
            .map(|name| format!("solocron:{{{namespace}}}:{name}"));
        let skipped = usize::from(server.scheme.ends_with("+sentinel"));
        let database =
            server.path.get(skipped).and_then(|database| database.parse().ok()).unwrap_or(0);
        let password = server.password.as_ref().map(|password| password.expose());
        let dialer = Dialer::new(server, server.user.as_deref(), password, database)?;
        Ok(RedisStore {
            servers: Servers::new(dialer, Topology::new(server, &keys[0])?),
            keys,
            script_hash: redis::Script::new(SCRIPT).get_hash().into(),
            replica_acks: server.option("replica_acks").and_then(|acks| acks.parse().ok()),
            wait_rests_until: Mutex::new(Instant::now()),
        })
    }

    /// Reads cost Redis a quarter outside the script. That follows on the same connection, to show
    /// that they were made in the request's epoch. `None` leaves the request to the script.
    async fn check_versions(&self, request: &Request) -> Result<Option<Reply>, StoreError> {
        let read =
            wire::read_records(&self.keys[0], request.changes.iter().map(|change| &change.key));
        let mut sent = self.servers.send(request.lane, read).await?;
        let bare = Request { changes: Vec::new(), ..*request };
        let script = wire::command("EVALSHA", &self.script_hash, &self.keys, &bare);
        let failure = OnFailure(Some(|| self.servers.forget(&sent.endpoint)));
        let value = sent.connection.send_packed_command(&script).await;
        failure.disarm();
        let answer = value.ok().and_then(|value| wire::answer(value, request.tag));
        Ok(answer.zip(wire::rows(sent.value)).map(|(wire::Answer { reply, .. }, rows)| {
            let conflicts = rows.enumerate().zip(&request.changes).filter(|((_, row), change)| {
                reply.accepted && row.as_ref().map_or(0, |row| row.version) != change.expect
            });
            Reply { conflicts: conflicts.map(|(conflict, _)| conflict).collect(), ..reply }
        }))
    }

    async fn run_script(&self, request: Request) -> Result<Reply, StoreError> {
        let only_checks = |change: &Change| {
            change.write == Write::Nothing && change.notes.is_empty() && !change.linked
        };
        if request.changes.len() >= MANY_CHECKS
            && request.changes.iter().all(only_checks)
            && let Some(reply) = self.check_versions(&request).await?
        {
            return Ok(reply);
        }
        let command = |verb, script| wire::command(verb, script, &self.keys, &request);
        let mut sent =
            self.servers.send(request.lane, command("EVALSHA", &self.script_hash)).await?;
        if matches!(&sent.value, Value::ServerError(error) if error.code() == "NOSCRIPT") {
            sent = self.servers.send(request.lane, command("EVAL", SCRIPT)).await?;
        }
        let failure = OnFailure(Some(|| {
            self.servers.forget(&sent.endpoint);
            self.servers.forget(&sent.primary);
        }));
        let answer = wire::answer(sent.value, request.tag).ok_or_else(StoreError::out_of_step)?;
        if answer.reply.accepted && request.needs_confirmation() {
            self.confirm(&answer, &mut sent.connection, &sent.primary, request.patience).await?;
        }
        failure.disarm();
        Ok(answer.reply)
    }

    async fn confirm(
        &self,
        answer: &wire::Answer,
        connection: &mut MultiplexedConnection,
        endpoint: &Endpoint,
        patience: Duration,
    ) -> Result<(), StoreError> {
        if let Some(wanted) = self.replica_acks {
            let acks = if wanted > 0 && answer.replicas >= wanted {
                wait(connection, wanted, patience / 2).await
            } else {
                0
            };
            let shortfall =
                || format!("{acks} replicas acknowledged the write, and replica_acks is {wanted}");
            return if acks >= wanted { Ok(()) } else { Err(StoreError::Unknown(shortfall())) };
        }
        if !answer.replicated {
            return Ok(());
        }
        if answer.replicas > 0 && Instant::now() >= *self.wait_rests_until.lock().unwrap() {
            if wait(connection, 1, LONGEST_WAIT.min(patience / 4)).await > 0 {
                return Ok(());
            }
            *self.wait_rests_until.lock().unwrap() = Instant::now() + WAIT_REST;
        }
        match self.servers.topology.confirm(&self.servers.dialer, endpoint, &answer.server_id).await
        {
            true => Ok(()),
            false => Err(StoreError::Unknown(
                "no replica acknowledged the write, and this server may no longer be the primary"
                    .into(),
            )),
        }
    }

    async fn query(&self, command: &Cmd) -> Result<Value, StoreError> {
        Ok(self.servers.send(Lane::Other, command.clone()).await?.value)
    }

    async fn read(&self, look: &Look) -> Result<Sight, StoreError> {
        let meta = wire::bytes(self.query(cmd("HGET").arg(&self.keys[0]).arg("meta")).await?);
        if let Some(format) = meta
            .and_then(|mut meta| meta.try_get_i64().ok())
            .filter(|&format| format > FORMAT.into())
        {
            return Err(StoreError::NewerFormat(format));
        }
        let rows = match look {
            Look::Records(keys) => self.read_records(keys).await?,
            Look::Notes(keys) => self.read_notes(keys).await?,
            Look::RecordsStartingWith(prefix) => {
                self.read_records(&self.scan(prefix).await?).await?
            }
        };
        let time = redis::from_redis_value(self.query(&cmd("TIME")).await?);
        let (seconds, micros): (i64, i64) =
            time.map_err(|error| StoreError::Unavailable(error.to_string()))?;
        Ok(Sight { now: Time(seconds * MICROS_PER_SECOND + micros), rows })
    }

    async fn read_records(&self, keys: &[Key]) -> Result<Vec<(Key, Row)>, StoreError> {
        let mut found = Vec::new();
        for keys in keys.chunks(LOOK_BATCH) {
            let rows =
                wire::rows(self.query(&wire::read_records(&self.keys[0], keys.iter())).await?);
            found.extend(
                keys.iter()
                    .zip(rows.into_iter().flatten())
                    .filter_map(|(key, row)| Some((key.clone(), row?))),
            );
        }
        Ok(found)
    }

    async fn read_notes(&self, keys: &[Key]) -> Result<Vec<(Key, Row)>, StoreError> {
        let mut found = Vec::new();
        for keys in keys.chunks(LOOK_BATCH) {
            let fields: Vec<&str> = keys.iter().map(|key| &**key).collect();
            let bodies =
                wire::array(self.query(cmd("HMGET").arg(&self.keys[1]).arg(fields)).await?);
            let note = |(key, body): (&Key, _)| {
                Some((key.clone(), Row { version: 0, body: wire::bytes(body)? }))
            };
            found.extend(keys.iter().zip(bodies.unwrap_or_default()).filter_map(note));
        }
        Ok(found)
    }

    async fn scan(&self, prefix: &str) -> Result<Vec<Key>, StoreError> {
        let pattern: String = prefix
            .chars()
            .flat_map(|c| c.is_ascii_punctuation().then_some('\\').into_iter().chain([c]))
            .chain(['*'])
            .collect();
        let (mut cursor, mut keys) = (bytes::Bytes::from("0"), Vec::new());
        loop {
            let mut command = cmd("HSCAN");
            command
                .arg(&self.keys[0])
                .arg(&cursor[..])
                .arg("MATCH")
                .arg(&pattern)
                .arg("COUNT")
                .arg(LOOK_BATCH);
            let page = wire::page(self.query(&command).await?);
            let (next, found) = page.ok_or_else(|| StoreError::Unreadable(prefix.into()))?;
            keys.extend(found);
            cursor = next;
            if cursor == "0" {
                // A scan may return a field twice.
                keys.sort_unstable();
                keys.dedup();
                return Ok(keys);
            }
        }
    }

    async fn inspect(&self) -> Result<Facts, StoreError> {
        let mut sent = self.servers.send(Lane::Other, cmd("INFO")).await?;
        let mut facts =
            parse_info(&redis::from_redis_value::<String>(sent.value).unwrap_or_default());
        let wait = cmd("WAIT").arg(0).arg(1).query_async::<i64>(&mut sent.connection).await;
        facts.insert("wait_allowed".into(), wait.is_ok().to_string());
        for setting in ["appendfsync", "save"] {
            let value =
                cmd("CONFIG").arg("GET").arg(setting).query_async(&mut sent.connection).await;
            facts.extend(value.unwrap_or_else(|_| Facts::new()));
        }
        Ok(facts)
    }
}

/// How many replicas have this connection's writes. A server that blocks `WAIT` shows none.
async fn wait(connection: &mut MultiplexedConnection, replicas: i64, patience: Duration) -> i64 {
    let millis = patience.as_millis().max(1) as u64;
    cmd("WAIT").arg(replicas).arg(millis).query_async(connection).await.unwrap_or(0)
}

fn parse_info(info: &str) -> Facts {
    let facts = info.lines().filter_map(|line| line.trim_end().split_once(':'));
    facts.map(|(name, value)| (name.into(), value.into())).collect()
}

impl Store for RedisStore {
    fn exchange(&self, request: Request) -> BoxFuture<'_, Result<Reply, StoreError>> {
        Box::pin(self.run_script(request))
    }

    fn look<'a>(&'a self, look: &'a Look) -> BoxFuture<'a, Result<Sight, StoreError>> {
        Box::pin(self.read(look))
    }

    fn facts(&self) -> BoxFuture<'_, Result<Facts, StoreError>> {
        Box::pin(self.inspect())
    }
}
