//! Many requests find a stale cache, and one of them rebuilds it: `cargo run --example cache_rebuild`.

use solocron::{LockError, Locks};
use std::sync::Mutex;
use std::time::Duration;

/// Stands for a cache that all replicas share.
struct Cached {
    prices: &'static str,
    is_stale: bool,
    token: i64,
}

async fn prices(cache: &Mutex<Cached>, locks: &Locks) -> Result<&'static str, LockError> {
    let is_stale = || cache.lock().unwrap().is_stale;
    if is_stale() {
        let rebuild = locks.lock("prices").run(async |guard| {
            // Another may have rebuilt it between the first check and the lock.
            if is_stale() {
                println!("rebuilding");
                tokio::time::sleep(Duration::from_millis(300)).await;
                let mut cache = cache.lock().unwrap();
                if guard.fencing_token() > cache.token {
                    *cache = Cached {
                        prices: "new prices",
                        is_stale: false,
                        token: guard.fencing_token(),
                    };
                }
            }
        });
        match rebuild.await {
            // Whoever does not get the lock serves the stale value.
            Ok(()) | Err(LockError::Held { .. } | LockError::Unknown(_) | LockError::Lost) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(cache.lock().unwrap().prices)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let locks =
        Locks::open(&std::env::var("STORE").unwrap_or("sqlite:target/shop.db".into()), "shop")?;
    let cache = Mutex::new(Cached { prices: "old prices", is_stale: true, token: 0 });
    for wave in 1..=2 {
        let served =
            futures_util::future::try_join_all((0..5).map(|_| prices(&cache, &locks))).await?;
        println!("wave {wave}: {served:?}");
    }
    Ok(())
}
