//! Whether the store, as it is set up, can keep the promises.

use super::{Operator, PATIENCE, Result};
use crate::store::{Address, Facts, Look, StoreError};
use crate::time::{Time, format_duration};
use serde::Serialize;
use std::time::{Duration, Instant};

const PROBES: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    Warning,
    Error,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub promise: &'static str,
    pub found: String,
    pub change: Option<&'static str>,
}

type Verdict = (Level, String, Option<&'static str>);

fn ok(found: impl Into<String>) -> Verdict {
    (Level::Ok, found.into(), None)
}

fn warning(found: impl Into<String>, change: &'static str) -> Verdict {
    (Level::Warning, found.into(), Some(change))
}

fn error(found: impl Into<String>, change: &'static str) -> Verdict {
    (Level::Error, found.into(), Some(change))
}

impl Operator {
    pub async fn doctor(&self, shortest_lease: Duration) -> Result<Vec<Finding>> {
        let facts = tokio::time::timeout(PATIENCE, self.session.store.facts()).await;
        let facts = facts
            .unwrap_or_else(|_| Err(StoreError::Unavailable("the store did not answer".into())))?;
        let mut checks = match &self.target.address {
            Address::Redis(server) => {
                redis(&facts, server.option("replica_acks").and_then(|acks| acks.parse().ok()))
            }
            Address::Postgres(_) => postgres(&facts),
            Address::Sqlite(_) => vec![("persistence", "Once", sqlite(&facts))],
        };
        let (mut slowest, mut offset) = (Duration::ZERO, 0);
        for _ in 0..PROBES {
            let began = Instant::now();
            let now = self.look(Look::Records(Vec::new())).await?.now;
            slowest = slowest.max(began.elapsed());
            offset = Time::from(jiff::Timestamp::now()).0 - now.0;
        }
        checks.extend([
            ("latency", "Alone", latency(slowest, shortest_lease)),
            ("clock", "One clock", clock(offset)),
        ]);
        Ok(checks
            .into_iter()
            .map(|(check, promise, (level, found, change))| Finding {
                check,
                level,
                promise,
                found,
                change,
            })
            .collect())
    }
}

fn redis(facts: &Facts, replica_acks: Option<u32>) -> Vec<(&'static str, &'static str, Verdict)> {
    let fact = |name: &str| facts.get(name).map(String::as_str);
    let name = if fact("valkey_version").is_some() { "Valkey" } else { "Redis" };
    let release =
        fact("valkey_version").or(fact("redis_version")).unwrap_or("of an unknown version");
    let version = match release.split('.').map_while(|part| part.parse().ok()).collect::<Vec<u32>>()
    {
        numbers if numbers.is_empty() => {
            warning(format!("{name} {release}"), "make sure that it is 6.2 or later")
        }
        numbers if numbers[..] < [6, 2][..] => {
            error(format!("{name} {release}"), "upgrade to 6.2 or later")
        }
        _ => ok(format!("{name} {release}")),
    };
    let keep_keys = "set maxmemory-policy to noeviction, or to a volatile-* policy";
    let eviction = match fact("maxmemory_policy") {
        Some(policy) if policy.starts_with("allkeys") => {
            error(format!("the policy {policy} may evict solocron's records"), keep_keys)
        }
        Some(policy) => ok(format!("the policy {policy} never evicts keys without a TTL")),
        None => warning("the server does not tell its eviction policy", keep_keys),
    };
    let use_aof = "set appendonly yes, or use PostgreSQL where a lost record costs money";
    let persistence = match (fact("aof_enabled"), fact("appendfsync"), fact("save")) {
        (Some("1"), Some("no"), _) => {
            warning("the append-only file is never synced", "set appendfsync to everysec or always")
        }
        (Some("1"), sync, _) => {
            ok(format!("the append-only file is on (appendfsync {})", sync.unwrap_or("not shown")))
        }
        (Some(_), _, Some("")) => {
            warning("nothing is saved, so a restart loses all history", use_aof)
        }
        (Some(_), ..) => {
            warning("there is no append-only file, so a restart loses recent history", use_aof)
        }
        (None, ..) => warning("the server does not tell whether it persists data", use_aof),
    };
    let count: u32 = fact("connected_slaves").and_then(|count| count.parse().ok()).unwrap_or(0);
    let can_wait = fact("wait_allowed") == Some("true");
    let replicas = match replica_acks {
        _ if fact("role").is_some_and(|role| role != "master") => {
            error("this server is a replica", "point the URL at the primary")
        }
        Some(wanted) if wanted > count || (wanted > 0 && !can_wait) => error(
            format!(
                "replica_acks is {wanted}, and the server cannot confirm that many, so no job can start"
            ),
            "add replicas and allow WAIT, or remove replica_acks",
        ),
        _ if count == 0 => warning(
            "there is no replica, so no job starts while this server is down",
            "add a replica and Sentinel, if that matters",
        ),
        Some(0) => warning(
            "with replica_acks = 0, a deposed primary can go on granting leases",
            "remove replica_acks",
        ),
        _ if !can_wait => warning(
            "WAIT is blocked, so each grant is confirmed by asking who the primary is",
            "allow WAIT for solocron's user",
        ),
        _ => ok(format!("{count} connected; a grant counts once one has it")),
    };
    vec![
        ("version", "all", version),
        ("eviction", "Once, Accounted", eviction),
        ("persistence", "Accounted", persistence),
        ("replicas", "Once, Alone", replicas),
    ]
}

fn postgres(facts: &Facts) -> Vec<(&'static str, &'static str, Verdict)> {
    let fact = |name: &str| facts.get(name).map_or("", String::as_str);
    let release = format!("PostgreSQL {}", fact("server_version"));
    let version = match fact("server_version")
        .split('.')
        .next()
        .and_then(|major| major.parse::<u32>().ok())
    {
        Some(..14) => error(release, "upgrade to 14 or later"),
        _ => ok(release),
    };
    let persistence = match fact("fsync") {
        "on" => ok("every grant is on disk before it counts"),
        _ => error("fsync is off, so a crash of the machine can undo a grant", "set fsync = on"),
    };
    let replicas = match (fact("in_recovery"), fact("standbys"), fact("synchronous_standby_names"))
    {
        ("true", ..) => error("this server is a standby", "point the URL at the primary"),
        (_, "0", "") => ok("there is no standby to fail over to"),
        (.., "") => warning(
            "standbys are asynchronous, so a failover can lose recent grants",
            "set synchronous_standby_names",
        ),
        _ => ok("standbys are synchronous"),
    };
    vec![
        ("version", "all", version),
        ("persistence", "Once, Accounted", persistence),
        ("replicas", "Once, Alone", replicas),
    ]
}

fn sqlite(facts: &Facts) -> Verdict {
    match facts.get("journal_mode").map(String::as_str) {
        Some("wal") => {
            ok("every grant is on disk before it counts; all nodes must be on this machine")
        }
        _ => error(
            "the file system does not support SQLite's write-ahead log",
            "keep the file on a local disk",
        ),
    }
}

fn latency(slowest: Duration, lease: Duration) -> Verdict {
    let found = format!(
        "the slowest of {PROBES} reads took {:.1}ms, and the shortest lease is {}",
        slowest.as_secs_f64() * 1e3,
        format_duration(lease)
    );
    let change = "raise `lease`, or move the store closer";
    match slowest {
        _ if slowest > lease / 3 => error(found, change),
        _ if slowest > lease / 10 => warning(found, change),
        _ => ok(found),
    }
}

fn clock(offset_micros: i64) -> Verdict {
    let offset = Duration::from_micros(offset_micros.unsigned_abs());
    let found = format!(
        "this machine is {} {} the store",
        format_duration(offset),
        if offset_micros > 0 { "ahead of" } else { "behind" }
    );
    match offset > Duration::from_secs(1) {
        true => warning(
            found,
            "check time synchronisation on the store's machine first: jobs follow its clock",
        ),
        false => ok("this machine's clock is within a second of the store's"),
    }
}
