//! The commands that only read the store.

use super::args::{Global, JobName, Logs};
use super::print::{self, BAD, BUSY, Cell, FAINT, GOOD, ODD, STRONG, optional, plain};
use super::{Done, Failure};
use crate::config::DEFAULT_LEASE;
use crate::model::{Stamp, key};
use crate::ops::doctor::Level;
use crate::ops::{Found, HistoryRow, JobStatus, NodeStatus, Operator, State};
use crate::schedule::find_zone;
use crate::time::Time;
use jiff::tz::TimeZone;
use serde_json::json;
use std::io::{self, IsTerminal};
use std::time::Duration;

pub const POLL_PERIOD: Duration = Duration::from_millis(100);

pub async fn status(global: &Global, job: Option<String>) -> Done {
    if let Some(job) = job {
        return detail(global, JobName { job, node: None }).await;
    }
    let operator = global.operator()?;
    let status = operator.status(&operator.all().await?).await?;
    if global.json {
        print::json(&status.jobs)?;
    } else {
        status_table(&status.jobs, status.now)?;
    }
    let alive: Vec<&NodeStatus> = status.nodes.iter().filter(|node| node.alive).collect();
    if alive.is_empty() {
        print::warn(format!("no node is alive in the namespace `{}`", operator.target.namespace));
    }
    Ok(())
}

fn status_table(jobs: &[JobStatus], now: Time) -> io::Result<()> {
    let row = |job: &JobStatus| {
        let zone = find_zone(&job.timezone).unwrap_or(TimeZone::UTC);
        let style = match job.state {
            State::Ok => GOOD,
            State::Running => BUSY,
            State::Paused | State::Waiting => ODD,
            State::Removed => FAINT,
            State::NoNode | State::Overdue | State::Failing => BAD,
        };
        let notes = [
            job.running.as_ref().map(|run| {
                format!("on {} for {}", run.node, print::roughly(now.since(run.started_at.into())))
            }),
            job.paused.as_ref().map(|pause| {
                format!(
                    "paused by {}{}",
                    pause.by,
                    pause.reason.as_ref().map(|why| format!(": {why}")).unwrap_or_default()
                )
            }),
            (job.overdue && job.state != State::Overdue).then(|| "overdue".into()),
            (job.waiting > 0).then(|| format!("{} waiting", job.waiting)),
            job.nodes_disagree.then(|| "nodes disagree on its schedule".into()),
        ];
        vec![
            plain(
                job.host
                    .as_ref()
                    .map_or(job.name.clone(), |host| format!("{} on {host}", job.name)),
            ),
            (style, job.state.label().into()),
            job.last_outcome.map_or(optional(None::<&str>), print::outcome),
            optional(job.last_finished_at.map(|at| print::relative(at, now))),
            optional(job.next.map(|next| print::local(next, &zone))),
            optional(job.next.map(|next| print::relative(next, now))),
            plain(notes.into_iter().flatten().collect::<Vec<_>>().join("; ")),
        ]
    };
    print::table(&["JOB", "STATE", "LAST", "ENDED", "NEXT", "LEFT", "NOTES"], jobs.iter().map(row))
}

async fn detail(global: &Global, job: JobName) -> Done {
    let (operator, jobs) = global.find(&job).await?;
    let detail = operator.detail(&jobs, 5).await?;
    if global.json {
        return Ok(print::json(&detail)?);
    }
    status_table(&detail.records, detail.now.into())?;
    let first = &detail.records[0];
    print::text("\n")?;
    print::table(
        &[],
        [vec![
            (STRONG, "SCHEDULE".into()),
            plain(format!("{} ({})", first.schedule, first.timezone)),
            plain(&detail.description),
        ]],
    )?;
    print::text("\n")?;
    history_table(&detail.history)?;
    if !detail.actions.is_empty() {
        print::text("\n")?;
        let rows = detail.actions.iter().map(|action| {
            vec![plain(format!("{:.0}", action.at)), plain(&action.by), plain(&action.what)]
        });
        print::table(&["ASKED AT", "BY", "ACTION"], rows)?;
    }
    Ok(())
}

pub async fn nodes(global: &Global) -> Done {
    let (now, nodes) = global.operator()?.nodes().await?;
    if global.json {
        return Ok(print::json(&nodes)?);
    }
    let row = |node: &NodeStatus| {
        vec![
            plain(&node.name),
            (
                if node.alive {
                    GOOD
                } else if node.state == "left" {
                    FAINT
                } else {
                    BAD
                },
                node.state.into(),
            ),
            optional(node.alive.then_some(node.running)),
            plain(node.jobs),
            plain(&node.job_list),
            plain(&node.version),
            plain(print::relative(node.started_at, now)),
            plain(print::relative(node.last_seen_at, now)),
            plain(node.labels.join(",")),
        ]
    };
    Ok(print::table(
        &["NODE", "STATE", "RUNNING", "JOBS", "JOB LIST", "VERSION", "STARTED", "SEEN", "LABELS"],
        nodes.iter().map(row),
    )?)
}

pub async fn history(global: &Global, job: &JobName, limit: Option<u64>) -> Done {
    let (operator, jobs) = global.find(job).await?;
    let limit = limit.unwrap_or(if global.json { u64::MAX } else { 20 });
    let mut rows = operator.history(&jobs, limit).await?;
    rows.truncate(limit.try_into().unwrap_or(usize::MAX));
    Ok(if global.json { print::json(&rows) } else { history_table(&rows) }?)
}

pub fn history_table(rows: &[HistoryRow]) -> io::Result<()> {
    let row = |row: &HistoryRow| -> Vec<Cell> {
        let notes = [
            row.count.zip(row.last_tick).map(|(count, last)| format!("{count} ticks, to {last}")),
            row.reason.clone(),
            row.requested_by.as_ref().map(|by| format!("asked for by {by}")),
        ];
        vec![
            plain(row.tick),
            optional(row.attempt),
            print::outcome(row.outcome),
            optional(row.node.as_ref()),
            optional(row.started_at.map(|at| format!("{at:.0}"))),
            optional(
                row.started_at
                    .map(|at| print::roughly(Time::from(row.finished_at).since(at.into()))),
            ),
            optional(row.exit_code),
            plain(notes.into_iter().flatten().collect::<Vec<_>>().join("; ")),
        ]
    };
    print::table(
        &["TICK", "ATTEMPT", "OUTCOME", "NODE", "STARTED", "TOOK", "EXIT", "NOTES"],
        rows.iter().map(row),
    )
}

/// One attempt, running or past.
struct Chosen {
    tick: Time,
    attempt: u32,
    node: String,
    token: Stamp,
}

async fn choose_attempt(
    operator: &Operator,
    job: &Found,
    options: &Logs,
) -> Result<Chosen, Failure> {
    let tick = match &options.tick {
        Some(text) => Some(operator.resolve_tick(job, text).await?.tick),
        None => None,
    };
    let running = job.record.lease.iter().map(|held| Chosen {
        tick: held.work.tick,
        attempt: held.work.attempt,
        node: held.node.clone(),
        token: job.record.token,
    });
    let past = operator.history_from(job, 0).await?.into_iter();
    let past = past.filter_map(|row| {
        Some(Chosen {
            tick: row.tick.into(),
            attempt: row.attempt?,
            node: row.node?,
            token: row.fencing_token?,
        })
    });
    let is_wanted = |chosen: &Chosen| {
        tick.is_none_or(|tick| tick == chosen.tick)
            && options.attempt.is_none_or(|attempt| attempt == chosen.attempt)
    };
    running.chain(past).find(is_wanted).ok_or_else(|| {
        Failure::Failed(format!("the history of `{}` has no such attempt", job.name()))
    })
}

pub async fn logs(global: &Global, options: &Logs) -> Done {
    let (operator, jobs) = global.find(&options.job).await?;
    let mut job = jobs.into_iter().max_by_key(|job| job.record.token).expect("a job has a record");
    // What is to be followed is the attempt that was just asked for, not the one before it.
    let before = job.record.token;
    while options.follow
        && job.record.token == before
        && job.record.lease.is_none()
        && !job.record.owed.is_empty()
    {
        tokio::time::sleep(POLL_PERIOD).await;
        job = operator.reread(&job).await?;
    }
    let Chosen { tick, attempt, node, token } = choose_attempt(&operator, &job, options).await?;
    if !global.json {
        print::say(format!("{}, tick {tick}, attempt {attempt}, on {node}:", job.name()));
    }
    let mut printed = 0;
    loop {
        let is_running = job.record.token == token
            && job.record.lease.as_ref().is_some_and(|held| job.read_at < held.expires);
        let is_last_look = !(options.follow && is_running);
        let output = operator.output(&job, token).await?;
        let text = output.as_ref().map(|output| output.text_from(printed)).unwrap_or_default();
        if global.json && is_last_look {
            let row = json!({ "job": job.name(), "tick": tick.timestamp(), "attempt": attempt, "node": node, "fencing_token": token, "running": is_running, "output": text });
            return Ok(print::json(&row)?);
        } else if !global.json {
            let for_terminal = || {
                text.lines()
                    .map(|line| {
                        format!(
                            "{}\n",
                            print::harmless(&anstream::adapter::strip_str(line).to_string())
                        )
                    })
                    .collect()
            };
            print::text(&if io::stdout().is_terminal() { for_terminal() } else { text })?;
            printed = output.map_or(printed, |output| output.size().max(printed));
        }
        if is_last_look {
            (printed == 0).then(|| {
                print::say(format!(
                    "(no output; it is kept for a job's last {} attempts)",
                    key::OUTPUTS_KEPT
                ))
            });
            return Ok(());
        }
        tokio::time::sleep(POLL_PERIOD * 2).await;
        job = operator.reread(&job).await?;
    }
}

pub async fn doctor(global: &Global) -> Done {
    let config = global.settings()?;
    let jobs = config.setup().map(|setup| setup.workload.jobs).unwrap_or_default();
    let shortest_lease = jobs.iter().map(|job| job.policy.lease).min().unwrap_or(DEFAULT_LEASE);
    let findings = Operator::open(config.target()?)?.doctor(shortest_lease).await?;
    if global.json {
        print::json(&findings)?;
    } else {
        let rows = findings.iter().flat_map(|finding| {
            let level = [(GOOD, "ok"), (ODD, "warning"), (BAD, "error")][finding.level as usize];
            let found = vec![
                (level.0, level.1.into()),
                plain(finding.check),
                plain(finding.promise),
                plain(&finding.found),
            ];
            [
                Some(found),
                finding.change.map(|change| {
                    vec![plain(""), plain(""), plain(""), (STRONG, format!("→ {change}"))]
                }),
            ]
        });
        print::table(&["RESULT", "CHECK", "PROMISE", "FOUND"], rows.flatten())?;
    }
    if findings.iter().any(|finding| finding.level == Level::Error) {
        Err(Failure::Silent(1))
    } else {
        Ok(())
    }
}
