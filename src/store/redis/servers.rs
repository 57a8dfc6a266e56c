//! Gets a command to the primary. After any failure, the primary is looked for again and all
//! connections to it are new.

use super::super::address::Endpoint;
use super::super::on_failure::OnFailure;
use super::super::{Lane, StoreError};
use super::link::Dialer;
use super::topology::Topology;
use redis::aio::MultiplexedConnection;
use redis::{Cmd, Value};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// A primary that Sentinel has deposed goes on accepting writes, so Sentinel is asked this often.
const WATCH_PERIOD: Duration = Duration::from_millis(500);

pub struct Servers {
    pub dialer: Dialer,
    pub topology: Topology,
    primary: Mutex<Option<Endpoint>>,
    watched_at: Mutex<Instant>,
}

/// A reply, and where it came from.
pub struct Sent {
    pub value: Value,
    pub connection: MultiplexedConnection,
    pub endpoint: Endpoint,
    /// The primary that was asked. While a cluster slot moves, it sends the command on to another.
    pub primary: Endpoint,
}

impl Servers {
    pub fn new(dialer: Dialer, topology: Topology) -> Arc<Servers> {
        Arc::new(Servers {
            dialer,
            topology,
            primary: Mutex::default(),
            watched_at: Mutex::new(Instant::now()),
        })
    }

    async fn primary(self: &Arc<Self>) -> Result<Endpoint, StoreError> {
        let known = self.primary.lock().unwrap().clone();
        if let Some(primary) = known {
            self.watch(&primary);
            return Ok(primary);
        }
        // In a task of its own, so that a caller in a hurry leaves the answer to the next.
        let servers = self.clone();
        let search = tokio::spawn(async move {
            let primary = servers.topology.find_primary(&servers.dialer).await?.primary;
            Ok(servers.primary.lock().unwrap().insert(primary).clone())
        });
        search.await.unwrap_or_else(|error| Err(StoreError::Unavailable(error.to_string())))
    }

    fn watch(self: &Arc<Self>, primary: &Endpoint) {
        let mut watched_at = self.watched_at.lock().unwrap();
        if matches!(self.topology, Topology::Single(_)) || watched_at.elapsed() < WATCH_PERIOD {
            return;
        }
        *watched_at = Instant::now();
        let (servers, primary) = (self.clone(), primary.clone());
        tokio::spawn(async move {
            let vote = servers.topology.find_primary(&servers.dialer).await;
            if vote.is_ok_and(|vote| vote.by_majority && vote.primary != primary) {
                servers.forget(&primary);
            }
        });
    }

    pub fn forget(&self, endpoint: &Endpoint) {
        self.dialer.hang_up(endpoint);
        self.primary.lock().unwrap().take_if(|primary| primary == endpoint);
    }

    /// Sends one command to the primary. Of all errors, only `NOSCRIPT` comes back as a value.
    pub async fn send(self: &Arc<Self>, lane: Lane, command: Cmd) -> Result<Sent, StoreError> {
        let primary = self.primary().await?;
        let mut endpoint = primary.clone();
        let mut redirected_by_ask = false;
        loop {
            let connection = self.dialer.connection(&endpoint, lane).await;
            let failure = OnFailure(Some(|| self.forget(&endpoint)));
            let mut connection = connection?;
            let value = if redirected_by_ask {
                let asking = redis::pipe().cmd("ASKING").add_command(command.clone()).clone();
                connection
                    .send_packed_commands(&asking, 1, 1)
                    .await
                    .map(|mut values| values.remove(0))
            } else {
                connection.send_packed_command(&command).await
            };
            let value = value.map_err(|error| StoreError::Unknown(error.to_string()))?;
            let target = match &value {
                Value::ServerError(error) if error.code() == "ASK" && !redirected_by_ask => Some(
                    redirect_target(error.details(), &endpoint).ok_or_else(|| refusal(error))?,
                ),
                Value::ServerError(error) if error.code() != "NOSCRIPT" => {
                    return Err(refusal(error));
                }
                _ => None,
            };
            failure.disarm();
            match target {
                Some(target) => (endpoint, redirected_by_ask) = (target, true),
                None => return Ok(Sent { value, connection, endpoint, primary }),
            }
        }
    }
}

/// Reads `SLOT HOST:PORT`, where no host means the one that answered.
fn redirect_target(details: Option<&str>, from: &Endpoint) -> Option<Endpoint> {
    let (host, port) = details?.split_once(' ')?.1.rsplit_once(':')?;
    Some((if host.is_empty() { from.0.clone() } else { host.into() }, port.parse().ok()?))
}

fn refusal(error: &redis::ServerError) -> StoreError {
    let (code, details) = (error.code(), error.details().unwrap_or_default());
    match code {
        "FORMAT" => StoreError::NewerFormat(details.trim().parse().unwrap_or(i64::MAX)),
        "MOVED" => StoreError::Unavailable(format!(
            "MOVED {details} (a Redis Cluster is addressed as redis+cluster://)"
        )),
        "ASK" | "TRYAGAIN" | "CLUSTERDOWN" | "MASTERDOWN" | "LOADING" | "BUSY" | "READONLY"
        | "NOAUTH" => StoreError::Unavailable(format!("{code} {details}")),
        // A script that fails keeps its earlier writes.
        _ => StoreError::Unknown(format!("{code} {details}")),
    }
}
