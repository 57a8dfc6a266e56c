//! Redis alone, behind Sentinel, and as a cluster. `REDIS_SERVER` names another build to test.

use super::{Process, eventually, folder, free_port, until};
use redis::{FromRedisValue, RedisResult};
use std::process::Command;
use std::time::Duration;
use tempfile::TempDir;

pub struct Redis {
    pub port: u16,
    pub folder: TempDir,
    pub process: Process,
    is_sentinel: bool,
}

fn launch(folder: &TempDir, is_sentinel: bool) -> Process {
    let mut command = Command::new(std::env::var("REDIS_SERVER").unwrap_or("redis-server".into()));
    command
        .arg(folder.path().join("redis.conf"))
        .args(is_sentinel.then_some("--sentinel"))
        .current_dir(folder.path());
    Process::start(&mut command, &folder.path().join("redis.log"))
}

impl Redis {
    pub fn start() -> Redis {
        Redis::with("")
    }

    /// `settings` are lines of `redis.conf`.
    pub fn with(settings: &str) -> Redis {
        Redis::configure(&format!("save \"\"\nrepl-diskless-sync-delay 0\n{settings}"), false)
    }

    fn configure(settings: &str, is_sentinel: bool) -> Redis {
        let (port, folder) = (free_port(), folder());
        std::fs::write(
            folder.path().join("redis.conf"),
            format!("bind 127.0.0.1\nport {port}\n{settings}\n"),
        )
        .unwrap();
        let redis = Redis { port, process: launch(&folder, is_sentinel), folder, is_sentinel };
        redis.await_answer();
        redis
    }

    fn await_answer(&self) {
        until("redis to answer", || {
            self.try_call::<String>("PING")
                .map_or_else(|error| error.code() == Some("NOAUTH"), |_| true)
        });
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn try_call<T: FromRedisValue>(&self, line: &str) -> RedisResult<T> {
        let mut connection =
            redis::Client::open(self.url())?.get_connection_with_timeout(Duration::from_secs(5))?;
        connection.set_read_timeout(Some(Duration::from_secs(10)))?;
        let words: Vec<&str> = line.split(' ').collect();
        redis::cmd(words[0]).arg(&words[1..]).query(&mut connection)
    }

    #[track_caller]
    pub fn call<T: FromRedisValue>(&self, line: &str) -> T {
        self.try_call(line).unwrap_or_else(|error| panic!("{line}: {error}"))
    }

    #[track_caller]
    pub fn order(&self, line: &str) {
        self.call(line)
    }

    pub fn info_has(&self, text: &str) -> bool {
        let has = |command| self.try_call::<String>(command).is_ok_and(|info| info.contains(text));
        has("INFO") || has("INFO everything")
    }

    /// Kills it if it still runs, and starts it on whatever it has on disk.
    pub fn restart(&mut self) {
        self.process.kill();
        self.process = launch(&self.folder, self.is_sentinel);
        self.await_answer();
    }

    pub fn replica(&self, settings: &str) -> Redis {
        let replica = Redis::with(&format!("replicaof 127.0.0.1 {}\n{settings}", self.port));
        until("the replica to sync", || replica.info_has("master_link_status:up"));
        replica
    }
}

fn endpoints(servers: &[Redis]) -> String {
    servers.iter().map(|server| format!("127.0.0.1:{}", server.port)).collect::<Vec<_>>().join(",")
}

pub struct Sentinels {
    /// The first primary, and its replica.
    pub servers: Vec<Redis>,
    pub sentinels: Vec<Redis>,
}

impl Sentinels {
    pub fn start() -> Sentinels {
        let primary = Redis::start();
        let replica = primary.replica("");
        let settings = format!(
            "sentinel monitor main 127.0.0.1 {} 2\nsentinel down-after-milliseconds main 1000\nsentinel failover-timeout main 3000",
            primary.port
        );
        let group = Sentinels {
            servers: vec![primary, replica],
            sentinels: (0..3).map(|_| Redis::configure(&settings, true)).collect(),
        };
        group.await_health();
        group
    }

    pub fn url(&self) -> String {
        format!("redis+sentinel://{}/main", endpoints(&self.sentinels))
    }

    /// Its index in `servers`.
    pub fn primary(&self) -> usize {
        let (_, port): (String, u16) =
            self.sentinels[0].call("SENTINEL get-master-addr-by-name main");
        self.servers.iter().position(|server| server.port == port).unwrap()
    }

    pub fn is_healthy(&self) -> bool {
        let expected = format!(
            "status=ok,address=127.0.0.1:{},slaves=1,sentinels=3",
            self.servers[self.primary()].port
        );
        self.sentinels.iter().all(|sentinel| sentinel.info_has(&expected))
            && self.servers[1 - self.primary()].info_has("master_link_status:up")
    }

    pub fn await_health(&self) {
        until("the Sentinels to agree", || self.is_healthy());
    }

    /// Promotes the replica while the old primary goes on accepting writes.
    pub fn force_failover(&self) {
        let old = self.primary();
        // Sentinel may refuse, or give up half way.
        until("the new primary", || {
            if self.primary() == old {
                let _ = self.sentinels[0].try_call::<()>("SENTINEL failover main");
            }
            self.primary() != old
        });
    }
}

/// Three primaries, and a replica of the first, which holds all slots but two.
pub struct Cluster {
    pub servers: Vec<Redis>,
}

impl Cluster {
    pub fn start() -> Cluster {
        let settings = "cluster-enabled yes\ncluster-node-timeout 1500\ncluster-replica-validity-factor 0\n\
                        cluster-allow-replica-migration no\nappendonly yes\nappendfsync no\nrepl-ping-replica-period 1";
        let servers: Vec<Redis> = (0..4).map(|_| Redis::with(settings)).collect();
        let most: Vec<String> = (2..16_384).map(|slot| slot.to_string()).collect();
        for (index, slots) in [most.join(" "), "0".into(), "1".into()].iter().enumerate() {
            servers[index].order(&format!("CLUSTER ADDSLOTS {slots}"));
            servers[index].order(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
        }
        for (index, server) in servers.iter().enumerate() {
            servers[..index]
                .iter()
                .for_each(|other| server.order(&format!("CLUSTER MEET 127.0.0.1 {}", other.port)));
        }
        let cluster = Cluster { servers };
        until("the replica to attach", || {
            cluster.servers[3]
                .try_call::<()>(&format!("CLUSTER REPLICATE {}", cluster.id(0)))
                .is_ok()
        });
        until("the cluster to form", || cluster.is_healthy());
        cluster
    }

    pub fn url(&self) -> String {
        format!("redis+cluster://{}", endpoints(&self.servers))
    }

    pub fn id(&self, index: usize) -> String {
        self.servers[index].call("CLUSTER MYID")
    }

    pub fn is_healthy(&self) -> bool {
        let ask = |server: &Redis, what| server.try_call::<String>(what).unwrap_or_default();
        let is_well = |server: &Redis| {
            let nodes = ask(server, "CLUSTER NODES");
            ask(server, "CLUSTER INFO").contains("cluster_state:ok")
                && nodes.contains("slave")
                && !nodes.contains("fail")
        };
        self.servers.iter().all(is_well)
            && [0, 3].iter().any(|&index| self.servers[index].info_has("master_link_status:up"))
    }

    /// The indexes of the first shard's primary and replica.
    pub fn shard(&self) -> (usize, usize) {
        eventually("the shard to have one primary", || {
            match [0, 3].map(|index| self.servers[index].info_has("role:master")) {
                [true, false] => Some((0, 3)),
                [false, true] => Some((3, 0)),
                _ => None,
            }
        })
    }
}
