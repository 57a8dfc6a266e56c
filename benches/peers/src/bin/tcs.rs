//! tokio-cron-scheduler, with a Redis lock for each tick. The library does not tell a handler its
//! tick, so that is derived from the clock on entry.

use cron_baselines::{Node, block_on, env, now_us, number};
use std::time::Duration;
use tokio_cron_scheduler::{Job, JobScheduler};

async fn fire(node: &Node, job: u64) {
    let tick = node.current_tick();
    if node.set_nx(&format!("job{job}:{tick}"), "1", 2 * node.period_ms).await {
        node.record(job, tick);
    }
}

fn main() {
    block_on(async {
        let node = Node::from_env().await;
        let cron = env("CRON");
        // Activations go through a lossy broadcast channel (default 200), so size it for a burst.
        let channel = node.jobs.max(200);
        let scheduler = JobScheduler::new_with_channel_size(channel as usize).await.unwrap();
        for job in 0..node.jobs {
            let job = Job::new_async(&cron, move |_, _| Box::pin(fire(node, job)));
            scheduler.add(job.unwrap()).await.unwrap();
        }
        // The library polls every 500 ms from start(). Real nodes start at unrelated times, so
        // spread the three polls evenly (83, 250 and 416 ms after a tick) for repeatable results.
        let poll_phase = (2 * number("NODE") + 1) * 250 / number("NODES");
        let wait = (poll_phase + 500 - now_us() / 1000 % 500) % 500;
        tokio::time::sleep(Duration::from_millis(wait)).await;
        scheduler.start().await.unwrap();
        node.serve().await;
    });
}
