//! Which server is the primary: the one in the URL, the one that Sentinels name, or the one that
//! holds the namespace's cluster slot.

use super::super::address::{Endpoint, Server};
use super::super::on_failure::OnFailure;
use super::super::{Lane, StoreError};
use super::link::Dialer;
use super::parse_info;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use redis::{Cmd, Value, cmd};
use std::sync::Mutex;
use std::time::Duration;

/// Voters that have not answered by then are left out.
const VOTE_TIMEOUT: Duration = Duration::from_secs(1);

pub enum Topology {
    Single(Endpoint),
    Sentinel { sentinels: Vec<Endpoint>, service: String, dialer: Box<Dialer> },
    Cluster { seeds: Vec<Endpoint>, key: String, primaries: Mutex<Vec<Endpoint>> },
}

pub struct Vote {
    pub primary: Endpoint,
    pub by_majority: bool,
}

impl Topology {
    pub fn new(server: &Server, key: &str) -> Result<Topology, String> {
        let endpoints = server.endpoints.clone();
        Ok(if server.scheme.ends_with("+sentinel") {
            let dialer = Dialer::new(
                server,
                server.option("sentinel_user"),
                server.option("sentinel_password"),
                0,
            )?;
            Topology::Sentinel {
                sentinels: endpoints,
                service: server.path[0].clone(),
                dialer: Box::new(dialer),
            }
        } else if server.scheme.ends_with("+cluster") {
            Topology::Cluster { seeds: endpoints, key: key.into(), primaries: Mutex::default() }
        } else {
            Topology::Single(endpoints[0].clone())
        })
    }

    pub async fn find_primary(&self, servers: &Dialer) -> Result<Vote, StoreError> {
        match self {
            Topology::Single(endpoint) => Ok(Vote { primary: endpoint.clone(), by_majority: true }),
            Topology::Sentinel { sentinels, service, dialer } => {
                vote(sentinels, |sentinel| async move {
                    let command =
                        cmd("SENTINEL").arg("get-master-addr-by-name").arg(service).clone();
                    let named: Option<Endpoint> = ask(dialer, sentinel, &command).await?;
                    named.ok_or_else(|| {
                        StoreError::Unavailable(format!("Sentinel knows no service `{service}`"))
                    })
                })
                .await
            }
            Topology::Cluster { seeds, key, primaries } => {
                let owner = |node| slot_owner(servers, node, key, primaries);
                let voters = primaries.lock().unwrap().clone();
                match vote(&voters, owner).await {
                    Ok(vote) if vote.by_majority => Ok(vote),
                    // The seeds may be replicas or a load balancer, so they elect nobody.
                    _ => Ok(Vote { by_majority: false, ..vote(seeds, owner).await? }),
                }
            }
        }
    }

    /// Asks afresh whether the server that answered as `server_id` is still the primary.
    pub async fn confirm(&self, servers: &Dialer, endpoint: &Endpoint, server_id: &str) -> bool {
        if let Topology::Single(_) = self {
            let Ok(mut connection) = servers.dial(endpoint).await else { return false };
            let info =
                redis::pipe().cmd("INFO").arg("server").cmd("INFO").arg("replication").clone();
            let sections: Vec<String> = info.query_async(&mut connection).await.unwrap_or_default();
            let facts = parse_info(&sections.concat());
            return facts.get("role").is_some_and(|role| role == "master")
                && server_id.starts_with(facts.get("run_id").map_or("", String::as_str));
        }
        self.find_primary(servers)
            .await
            .is_ok_and(|vote| vote.by_majority && vote.primary == *endpoint)
    }
}

async fn ask<T: redis::FromRedisValue>(
    dialer: &Dialer,
    endpoint: &Endpoint,
    command: &Cmd,
) -> Result<T, StoreError> {
    let mut connection = dialer.connection(endpoint, Lane::Other).await?;
    let failure = OnFailure(Some(|| dialer.hang_up(endpoint)));
    let answer = command.query_async(&mut connection).await;
    let (host, port) = endpoint;
    let answer =
        answer.map_err(|error| StoreError::Unavailable(format!("{host}:{port}: {error}")))?;
    failure.disarm();
    Ok(answer)
}

/// The most named endpoint. Ends as soon as a majority of all voters agrees.
async fn vote<'a, F: Future<Output = Result<Endpoint, StoreError>>>(
    voters: &'a [Endpoint],
    ask: impl Fn(&'a Endpoint) -> F,
) -> Result<Vote, StoreError> {
    let mut pending: FuturesUnordered<_> = voters.iter().map(ask).collect();
    let mut failure = StoreError::Unavailable("no server said which one is the primary".into());
    let mut named = Vec::new();
    let votes = |named: &[Endpoint], primary: &Endpoint| {
        named.iter().filter(|other| *other == primary).count()
    };
    let deadline = tokio::time::Instant::now() + VOTE_TIMEOUT;
    while let Ok(Some(answer)) = tokio::time::timeout_at(deadline, pending.next()).await {
        match answer {
            Ok(primary) if votes(&named, &primary) + 1 > voters.len() / 2 => {
                return Ok(Vote { primary, by_majority: true });
            }
            Ok(primary) => named.push(primary),
            Err(error) => failure = error,
        }
    }
    let primary = named.iter().max_by_key(|primary| votes(&named, primary)).ok_or(failure)?;
    Ok(Vote { primary: primary.clone(), by_majority: false })
}

/// Who holds `key` in the view of `node`, which also says who the primaries are.
async fn slot_owner(
    servers: &Dialer,
    node: &Endpoint,
    key: &str,
    primaries: &Mutex<Vec<Endpoint>>,
) -> Result<Endpoint, StoreError> {
    let slot: u16 = ask(servers, node, cmd("CLUSTER").arg("KEYSLOT").arg(key)).await?;
    let ranges: Vec<Vec<Value>> = ask(servers, node, cmd("CLUSTER").arg("SLOTS")).await?;
    let read = |range: &Vec<Value>| match &range[..] {
        [Value::Int(first), Value::Int(last), Value::Array(primary), ..] => match &primary[..] {
            [host, Value::Int(port), ..] => {
                let host = redis::from_redis_value_ref::<String>(host)
                    .ok()
                    .filter(|host| !host.is_empty());
                Some((*first..=*last, (host.unwrap_or_else(|| node.0.clone()), *port as u16)))
            }
            _ => None,
        },
        _ => None,
    };
    let ranges: Vec<_> = ranges.iter().filter_map(read).collect();
    let owner = ranges
        .iter()
        .find(|(slots, _)| slots.contains(&slot.into()))
        .map(|(_, owner)| owner.clone());
    let owner = owner
        .ok_or_else(|| StoreError::Unavailable(format!("no cluster node serves slot {slot}")))?;
    let mut all: Vec<Endpoint> = ranges.into_iter().map(|(_, primary)| primary).collect();
    all.sort();
    all.dedup();
    *primaries.lock().unwrap() = all;
    Ok(owner)
}
