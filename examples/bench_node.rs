//! A node for the benchmark: `JOBS` jobs on the schedule `CRON`, whose handlers only note when
//! they start. Default settings, with history and metrics on. With `VARIED`, names are long, and
//! each job has a zone and a spelling of its own for the seconds of `CRON`.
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

fn varied(number: u32, schedule: &str) -> Job {
    let seconds = schedule.split(' ').next().unwrap_or_default();
    let (minute, hour, day) = (number % 60, number / 60 % 24, 1 + number / 1_440 % 28);
    let zone = ["Europe/Berlin", "America/New_York", "Asia/Kolkata"]
        [(number + number / 40_320) as usize % 3];
    let name = format!("tenants/{number:06}/nightly-reconciliation-of-the-general-ledger");
    Job::new(name, format!("{seconds} 0-59,{minute} 0-23,{hour} 1-31,{day} * *")).timezone(zone)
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
    let is_varied = setting("VARIED").is_ok();
    let mut config = Config::new(&store).namespace("bench").listen("127.0.0.1:0");
    for number in 0..setting("JOBS")?.parse::<u32>()? {
        let job = if is_varied {
            varied(number, &schedule)
        } else {
            Job::new(format!("job{number}"), &schedule)
        };
        config = config.job(job.lease(lease).run(move |context| async move {
            let start = now_micros();
            writeln!(out.lock().unwrap(), "{number} {} {start}", context.tick().as_millisecond())?;
            if !work.is_zero() {
                tokio::time::sleep(work).await;
            }
            Ok(())
        }));
    }
    let node = Node::start(config)?;
    let stopped = node.run_until_signalled();
    node.ready().await?;
    println!("ready {}", now_micros());
    stopped.await?;
    Ok(out.lock().unwrap().flush()?)
}
