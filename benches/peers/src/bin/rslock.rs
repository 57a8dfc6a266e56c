//! `TASKS` tasks take and release locks of their own for three seconds. Prints the pairs a second.

use cron_baselines::{block_on, env, number};
use std::time::{Duration, Instant};

fn main() {
    block_on(async {
        let locks = rslock::LockManager::new(vec![format!("redis://127.0.0.1:{}", env("PORT"))]);
        let began = Instant::now();
        let mut tasks = tokio::task::JoinSet::new();
        for task in 0..number("TASKS") {
            let (locks, name) = (locks.clone(), format!("name{task}"));
            tasks.spawn(async move {
                let mut pairs = 0;
                while began.elapsed() < Duration::from_secs(3) {
                    let lock = locks.lock(name.as_bytes(), Duration::from_secs(30)).await.unwrap();
                    locks.unlock(&lock).await;
                    pairs += 1;
                }
                pairs
            });
        }
        let pairs: u32 = tasks.join_all().await.iter().sum();
        println!("{}", f64::from(pairs) / began.elapsed().as_secs_f64());
    });
}
