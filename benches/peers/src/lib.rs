//! The node side of the harness protocol (described in ../cluster.py), shared by the Rust peers.

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, IntoConnectionInfo, io::tcp::TcpSettings};
use std::fs::File;
use std::io::{BufWriter, Write};
use std::sync::Mutex;
use std::time::{SystemTime, UNIX_EPOCH};
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};

pub fn env(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set"))
}

pub fn number(name: &str) -> u64 {
    env(name).parse().unwrap_or_else(|_| panic!("{name} is not a number"))
}

pub fn now_us() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_micros() as u64
}

/// Runs `main` on THREADS threads; 1 selects tokio's current-thread runtime.
pub fn block_on(main: impl Future<Output = ()>) {
    let mut builder = match number("THREADS") {
        1 => Builder::new_current_thread(),
        threads => {
            let mut builder = Builder::new_multi_thread();
            builder.worker_threads(threads as usize);
            builder
        }
    };
    builder.enable_all().build().unwrap().block_on(main);
}

pub struct Node {
    pub jobs: u64,
    pub period_ms: u64,

    redis: MultiplexedConnection,
    out: Mutex<BufWriter<File>>,
}

impl Node {
    pub async fn from_env() -> &'static Node {
        let info = ("127.0.0.1", number("PORT") as u16)
            .into_connection_info()
            .unwrap()
            .set_tcp_settings(TcpSettings::default().set_nodelay(true));
        // The default 500 ms response timeout is shorter than a large burst.
        let config = AsyncConnectionConfig::new()
            .set_response_timeout(None)
            .set_pipeline_buffer_size(number("PIPELINE") as usize);
        let client = redis::Client::open(info).unwrap();
        Box::leak(Box::new(Node {
            jobs: number("JOBS"),
            period_ms: number("PERIOD_MS"),

            redis: client.get_multiplexed_async_connection_with_config(&config).await.unwrap(),
            out: Mutex::new(BufWriter::with_capacity(1 << 16, File::create(env("OUT")).unwrap())),
        }))
    }

    pub fn redis(&self) -> MultiplexedConnection {
        self.redis.clone()
    }

    /// The latest tick that is not in the future, in Unix milliseconds.
    pub fn current_tick(&self) -> u64 {
        let now = now_us() / 1000;
        now - now % self.period_ms
    }

    pub async fn set_nx(&self, key: &str, value: &str, ttl_ms: u64) -> bool {
        let mut set = redis::cmd("SET");
        set.arg(key).arg(value).arg("NX").arg("PX").arg(ttl_ms);
        set.query_async(&mut self.redis()).await.unwrap()
    }

    /// The no-op handler.
    pub fn record(&self, job: u64, tick: u64) {
        let start = now_us();
        writeln!(self.out.lock().unwrap(), "{job} {tick} {start}").unwrap();
    }

    /// Reports readiness, then flushes and exits on SIGTERM.
    pub async fn serve(&self) {
        let mut term = signal(SignalKind::terminate()).unwrap();
        println!("ready {}", now_us());
        term.recv().await;
        let mut out = self.out.lock().unwrap();
        out.flush().unwrap();
        std::process::exit(0);
    }
}
