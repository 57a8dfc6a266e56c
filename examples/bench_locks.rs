//! For the benchmark: `TASKS` tasks on `THREADS` threads take and release locks of their own for
//! three seconds, on the Redis at `PORT`. Prints the pairs a second.

use solocron::{LockError, Locks};
use std::time::{Duration, Instant};
use tokio::runtime::Builder;

type Error = Box<dyn std::error::Error>;

fn main() -> Result<(), Error> {
    let mut runtime = match std::env::var("THREADS")?.parse()? {
        1 => Builder::new_current_thread(),
        threads => {
            let mut runtime = Builder::new_multi_thread();
            runtime.worker_threads(threads);
            runtime
        }
    };
    runtime.enable_all().build()?.block_on(measure())
}

async fn measure() -> Result<(), Error> {
    let locks = Locks::open(&format!("redis://127.0.0.1:{}", std::env::var("PORT")?), "locks")?;
    // A new Redis is waited out for one lease, which is not what is being timed.
    locks.lock("first").acquire().await?.release().await;
    let began = Instant::now();
    let mut tasks = tokio::task::JoinSet::new();
    for task in 0..std::env::var("TASKS")?.parse::<u32>()? {
        let (locks, name) = (locks.clone(), format!("name{task}"));
        tasks.spawn(async move {
            let mut pairs = 0;
            while began.elapsed() < Duration::from_secs(3) {
                locks.lock(&name).acquire().await?.release().await;
                pairs += 1;
            }
            Ok::<u32, LockError>(pairs)
        });
    }
    let pairs = tasks.join_all().await.into_iter().sum::<Result<u32, _>>()?;
    println!("{}", f64::from(pairs) / began.elapsed().as_secs_f64());
    Ok(())
}
