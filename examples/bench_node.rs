//! A node for the benchmark: `JOBS` jobs on the schedule `CRON`, whose handlers only note when
//! they start. Default settings, with history and metrics on.
//!
//! It prints `ready <unix µs>` once it can claim, and on SIGTERM writes one line of
//! `<job> <tick ms> <start µs>` for each start to the file `OUT`.

use solocron::{Config, Job, Node};
use std::fs::File;
use std::io::{BufWriter, Write};
use std::sync::Mutex;
use std::time::Duration;

type Error = Box<dyn std::error::Error>;

fn setting(name: &str) -> Result<String, Error> {
    Ok(std::env::var(name).map_err(|_| format!("{name} is not set"))?)
}

fn now_micros() -> i64 {
    jiff::Timestamp::now().as_microsecond()
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let out: &Mutex<_> = Box::leak(Box::new(Mutex::new(BufWriter::with_capacity(
        1 << 16,
        File::create(setting("OUT")?)?,
    ))));
    let store = setting("STORE")
        .or_else(|_| setting("PORT").map(|port| format!("redis://127.0.0.1:{port}")))?;
    let (schedule, lease) =
        (setting("CRON")?, Duration::from_millis(setting("LEASE_MS")?.parse()?));
    let work = Duration::from_millis(setting("WORK_MS").map_or(Ok(0), |millis| millis.parse())?);
    let mut config = Config::new(&store).namespace("bench").listen("127.0.0.1:0");
    for number in 0..setting("JOBS")?.parse::<u32>()? {
        config = config.job(Job::new(format!("job{number}"), &schedule).lease(lease).run(
            move |context| async move {
                let start = now_micros();
                writeln!(
                    out.lock().unwrap(),
                    "{number} {} {start}",
                    context.tick().as_millisecond()
                )?;
                if !work.is_zero() {
                    tokio::time::sleep(work).await;
                }
                Ok(())
            },
        ));
    }
    let node = Node::start(config)?;
    let stopped = node.run_until_signalled();
    node.ready().await?;
    println!("ready {}", now_micros());
    stopped.await?;
    Ok(out.lock().unwrap().flush()?)
}
