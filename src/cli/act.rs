//! The commands that change what runs.

use super::args::{Backfill, Global, JobName, OneOrAll};
use super::look::{POLL_PERIOD, history_table};
use super::{Done, Failure, print};
use crate::model::{ALERT_CHANNEL, Outcome};
use crate::ops::{self, Found, HistoryRow, Operator, PastTick};
use crate::time::Time;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use std::io::{self, IsTerminal, Write};

/// Who is asking, as far as this machine can tell.
fn asker() -> String {
    let account =
        || nix::unistd::User::from_uid(nix::unistd::geteuid()).ok().flatten().map(|user| user.name);
    let user = std::env::var("SUDO_USER")
        .ok()
        .or_else(account)
        .unwrap_or_else(|| nix::unistd::geteuid().to_string());
    format!("{user}@{}", crate::os::hostname())
}

/// Says if the action cannot take effect yet, and returns whether it can.
async fn warn_if_stuck(operator: &Operator, job: &str) -> Result<bool, Failure> {
    Ok(operator.obstacle(job).await?.inspect(|obstacle| print::warn(obstacle)).is_none())
}

pub async fn trigger(global: &Global, job: &JobName, wait: bool) -> Done {
    let (operator, jobs) = global.find(job).await?;
    let mut asked = Vec::new();
    for job in operator.carried(jobs).await? {
        let tick = operator.trigger(&job, &asker()).await?;
        print::say(format!(
            "Triggered `{}`{} as tick {tick}.",
            job.name(),
            job.host().map(|host| format!(" on {host}")).unwrap_or_default()
        ));
        asked.push((job, tick));
    }
    conclude(global, &operator, asked, wait).await
}

pub async fn rerun(global: &Global, job: &JobName, tick: &str, wait: bool) -> Done {
    let (operator, jobs) = global.find(job).await?;
    let job = ops::only(&jobs)?;
    let is_named = !tick.eq_ignore_ascii_case("last");
    let PastTick { tick, has_succeeded } = operator.resolve_tick(job, tick).await?;
    if has_succeeded {
        // Somebody else may have answered the same alert a minute ago.
        let news = format!("the tick at {tick} has already succeeded");
        if !is_named {
            return Err(Failure::Failed(format!("{news}; to run it again, pass --tick {tick}")));
        }
        print::warn(news);
        confirm("Run it again?")?;
    }
    let attempt = operator.rerun(job, tick, &asker()).await?;
    print::say(format!(
        "Asked for attempt {attempt} of `{}`, tick {tick}, under its original idempotency key.",
        job.name()
    ));
    conclude(global, &operator, vec![(job.clone(), tick)], wait).await
}

async fn conclude(
    global: &Global,
    operator: &Operator,
    asked: Vec<(Found, Time)>,
    wait: bool,
) -> Done {
    let (first, tick) = &asked[0];
    let can_start = warn_if_stuck(operator, first.name()).await?;
    if !wait {
        return global.answer(&json!({ "job": first.name(), "tick": tick.timestamp() }));
    } else if !can_start {
        return Err(Failure::Failed(
            "not waiting, since nothing can run it now; it stays queued".into(),
        ));
    }
    let mut rows = Vec::new();
    for (job, tick) in &asked {
        rows.extend(await_outcomes(operator, job, &[(*tick, *tick)], |_| {}).await?);
    }
    match &rows[..] {
        [row] if global.json => print::json(row)?,
        rows if global.json => print::json(&rows)?,
        rows => history_table(rows)?,
    }
    match rows.iter().find(|row| row.outcome != Outcome::Succeeded) {
        None if rows.len() == asked.len() => Ok(()),
        failed => Err(Failure::Silent(
            failed
                .and_then(|row| u8::try_from(row.exit_code?).ok())
                .filter(|&code| code != 0)
                .unwrap_or(1),
        )),
    }
}

/// Waits until none of these ticks is running or owed, and returns their final entries. `job` was
/// read before they were asked for.
async fn await_outcomes(
    operator: &Operator,
    job: &Found,
    runs: &[(Time, Time)],
    progress: impl Fn(u64),
) -> Result<Vec<HistoryRow>, Failure> {
    let touches =
        |first: Time, last: Time| runs.iter().any(|&(from, to)| from <= last && first <= to);
    let (mut rows, mut next_entry) = (Vec::new(), job.record.history.end);
    let began = std::time::Instant::now();
    loop {
        let job = operator.reread(job).await?;
        let new = operator.history_from(&job, next_entry).await?.into_iter().rev();
        rows.extend(new.filter(|row| {
            !row.owed_again && touches(row.tick.into(), row.last_tick.unwrap_or(row.tick).into())
        }));
        next_entry = job.record.history.end;
        let withdrawn = job.record.withdrawn.iter().map(|(owed, _)| (&owed.work, owed.last_tick()));
        let pending = job.record.pending().chain(withdrawn).map(|(work, last)| (work.tick, last));
        let pending: Vec<_> = pending.filter(|&(first, last)| touches(first, last)).collect();
        let schedule = job.schedule().ok();
        progress(
            pending
                .iter()
                .map(|&(first, last)| {
                    1 + schedule.as_ref().map_or(0, |schedule| schedule.count(first, last))
                })
                .sum(),
        );
        if pending.is_empty() {
            return Ok(rows);
        }
        tokio::time::sleep((began.elapsed() / 10).min(POLL_PERIOD)).await;
    }
}

pub async fn backfill(global: &Global, options: &Backfill) -> Done {
    let (operator, jobs) = global.find(&options.job).await?;
    let job = ops::only(&jobs)?;
    let plan =
        operator.plan_backfill(job, &options.from, &options.to, options.repeat_succeeded).await?;
    let range = plan
        .runs
        .first()
        .zip(plan.runs.last())
        .map(|(first, last)| (first.0.timestamp(), last.1.timestamp()));
    let mut report = json!({ "job": job.name(), "ticks": plan.count, "first": range.map(|range| range.0), "last": range.map(|range| range.1), "already_succeeded": plan.succeeded });
    print::say(range.map_or("No tick is left to run.".into(), |(first, last)| {
        format!("{} of `{}`, from {first} to {last}.", print::count(plan.count, "tick"), job.name())
    }));
    match (plan.succeeded, options.repeat_succeeded) {
        (0, _) => {}
        (count, true) => {
            print::warn(format!("{count} of them have already succeeded, and will run again"))
        }
        (count, false) => print::say(format!(
            "{count} that have already succeeded are left out; --repeat-succeeded runs them too."
        )),
    }
    if plan.outlasts_history {
        print::warn(
            "the history does not go back that far, so some of these may have succeeded before",
        );
    }
    let (mut failed, mut unseen) = (0, 0);
    if !options.dry_run && plan.count > 0 {
        if !options.yes {
            confirm("Run them?")?;
        }
        operator.backfill(job, &plan, &asker()).await?;
        if warn_if_stuck(&operator, job.name()).await? && !options.no_wait {
            let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} ticks, {eta} left")
                .expect("the template is valid");
            let bar = ProgressBar::new(plan.count).with_style(style);
            print::say(
                "Queued. Ctrl-C stops only the waiting; `solocron cancel JOB --all` stops the backfill.",
            );
            let rows = await_outcomes(&operator, job, &plan.runs, |pending| {
                bar.set_position(plan.count.saturating_sub(pending))
            })
            .await?;
            bar.finish_and_clear();
            failed = rows
                .iter()
                .filter(|row| row.outcome != Outcome::Succeeded)
                .map(|row| row.count.unwrap_or(1))
                .sum();
            unseen = plan.count.saturating_sub(rows.iter().map(|row| row.count.unwrap_or(1)).sum());
            report["failed"] = failed.into();
            print::say("Done.");
        }
    }
    if global.json {
        print::json(&report)?;
    }
    match (failed, unseen) {
        (0, 0) => Ok(()),
        (_, 0) => Err(Failure::Failed(format!(
            "{} did not succeed; see `solocron history`",
            print::count(failed, "tick")
        ))),
        _ => Err(Failure::Failed(format!(
            "{failed} did not succeed, and {unseen} left the history before they were read; raise `history`"
        ))),
    }
}

/// Asks only in a terminal.
fn confirm(question: &str) -> Done {
    if !io::stdin().is_terminal() {
        return Ok(());
    }
    write!(io::stderr(), "{question} [y/N] ")?;
    let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
    match answer.trim().to_lowercase().starts_with('y') {
        true => Ok(()),
        false => Err(Failure::Failed("nothing was run".into())),
    }
}

/// Pauses with a reason, if there is one; `None` resumes.
pub async fn pause(global: &Global, which: OneOrAll, pause: Option<Option<&str>>) -> Done {
    let (operator, mut jobs) = match which.job.clone() {
        Some(job) => global.find(&JobName { job, node: None }).await?,
        None => {
            let operator = global.operator()?;
            let jobs = operator
                .all()
                .await?
                .into_iter()
                .filter(|job| !job.name().starts_with(ALERT_CHANNEL))
                .collect();
            (operator, jobs)
        }
    };
    let first = jobs.first().map(|job| job.name().to_owned());
    // A job that was paused for a reason of its own is left as it is by `--all`.
    let is_apart = |job: &mut Found| {
        which.all && job.record.paused.as_ref().is_some_and(|pause| !pause.with_all)
    };
    for job in jobs.extract_if(.., is_apart).filter(|_| pause.is_none()) {
        print::warn(format!("`{}` was paused by itself, and stays paused", job.name()));
    }
    jobs.retain(|job| pause.is_some() || job.record.paused.is_some());
    match pause {
        Some(reason) => operator.pause(&jobs, reason, which.all, &asker()).await?,
        None => operator.resume(&jobs, &asker()).await?,
    }
    let verb = if pause.is_some() { "Paused" } else { "Resumed" };
    print::say(match which.job {
        Some(job) if jobs.is_empty() => format!("`{job}` was not paused."),
        Some(job) => format!("{verb} `{job}`."),
        None => format!("{verb} {}.", print::count(jobs.len() as u64, "job")),
    });
    if let Some(name) = first {
        warn_if_stuck(&operator, &name).await?;
    }
    global.answer(&jobs.iter().map(Found::name).collect::<Vec<_>>())
}

pub async fn cancel(global: &Global, job: &JobName, all: bool) -> Done {
    let (operator, jobs) = global.find(job).await?;
    operator.cancel(&jobs, all, &asker()).await?;
    print::say(format!("Asked `{}` to stop.", job.job));
    warn_if_stuck(&operator, &job.job).await?;
    global.answer(&json!({ "job": job.job }))
}
