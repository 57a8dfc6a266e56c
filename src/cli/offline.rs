//! The commands that need no store.

use super::args::{Args, Crontabs, Global, Next};
use super::print::{self, FAINT, ODD, optional, plain};
use super::{Done, Failure};
use crate::config::crontab::{self, Crontab};
use crate::model::{ALERT_CHANNEL, JobDef};
use crate::schedule::{Schedule, Shift, find_zone};
use crate::time::{Time, parse_time};
use clap::CommandFactory;
use jiff::Timestamp;
use serde::Serialize;
use std::path::Path;

pub fn check(global: &Global, crontabs: &Crontabs) -> Done {
    #[derive(Serialize)]
    struct Row<'a> {
        name: &'a str,
        schedule: String,
        timezone: &'a str,
        next: Option<Timestamp>,
    }
    // Freeing a large list takes a fifth as long as reading it, and the process is about to end.
    let config = std::mem::ManuallyDrop::new(global.jobs(crontabs)?);
    let setup = std::mem::ManuallyDrop::new(config.setup()?);
    setup.warnings.iter().for_each(print::warn);
    if setup.target.is_none() && crontabs.crontab.is_empty() {
        print::warn("no store is named; `run` will need `store` in the job list, or --store");
    }
    let now = Time::from(Timestamp::now());
    let jobs: Vec<&JobDef> = setup
        .workload
        .jobs
        .iter()
        .map(|job| &**job)
        .filter(|job| !job.name.starts_with(ALERT_CHANNEL))
        .collect();
    let next = |job: &JobDef| {
        job.schedule.next_after(job.horizon(now)).map(|tick| (tick + job.delay).timestamp())
    };
    if global.json {
        let rows = jobs.iter().map(|job| Row {
            name: &job.name,
            schedule: job.schedule.expression(),
            timezone: job.schedule.zone_name(),
            next: next(job),
        });
        return Ok(print::json(&rows.collect::<Vec<_>>())?);
    }
    let row = |job: &&JobDef| {
        let (next, zone) = (next(job), job.schedule.zone());
        let left = next.map(|next| print::relative(next, now)).unwrap_or_default();
        vec![
            plain(&job.name),
            plain(job.schedule.expression()),
            plain(job.schedule.zone_name()),
            optional(next.map(|next| print::local(next, zone))),
            (FAINT, left),
        ]
    };
    print::table(&["JOB", "SCHEDULE", "ZONE", "NEXT"], jobs.iter().map(row))?;
    print::say(format!("{}, no errors.", print::count(jobs.len() as u64, "job")));
    Ok(())
}

pub fn next(global: &Global, options: &Next) -> Done {
    let zone = find_zone(&options.timezone).map_err(Failure::BadInput)?;
    let schedule =
        Schedule::new(&[&options.schedule], zone.clone(), Vec::new()).map_err(Failure::BadInput)?;
    let after = options
        .after
        .as_ref()
        .map(|after| parse_time(after, &zone))
        .transpose()
        .map_err(Failure::BadInput)?;
    let after = after.map_or_else(|| Timestamp::now().into(), |(first, _)| first);
    let ticks: Vec<Time> = schedule.ticks_after(after).take(options.count as usize).collect();
    if global.json {
        return Ok(print::json(&ticks.iter().map(|tick| tick.timestamp()).collect::<Vec<_>>())?);
    }
    print::text(&format!("{}\n\n", schedule.describe()))?;
    let row = |&tick: &Time| {
        let note = match schedule.shift_of(tick) {
            Some(Shift::AfterGap) => "moved: daylight saving skips the scheduled time",
            Some(Shift::FirstPass) => "daylight saving repeats this time: first pass",
            Some(Shift::SecondPass) => "daylight saving repeats this time: second pass",
            None => "",
        };
        vec![plain(print::local(tick.timestamp(), &zone)), plain(tick), (ODD, note.into())]
    };
    Ok(print::table(&[schedule.zone_name(), "UTC"], ticks.iter().map(row))?)
}

pub fn import(path: &Path, system: bool) -> Done {
    let mut crontab = Crontab::default();
    crontab.read(path, system)?;
    crontab.warnings.iter().for_each(print::warn);
    Ok(print::text(&crontab::to_toml(crontab)?)?)
}

pub fn completions(shell: clap_complete::Shell) -> Done {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Args::command(), "solocron", &mut script);
    Ok(print::text(&String::from_utf8_lossy(&script))?)
}

/// One page, with a section for each command's options.
pub fn man() -> Done {
    let (command, mut page) = (Args::command(), Vec::new());
    let manual = clap_mangen::Man::new(command.clone());
    manual.render_title(&mut page)?;
    manual.render_name_section(&mut page)?;
    manual.render_synopsis_section(&mut page)?;
    let mut text = String::from_utf8_lossy(&page).into_owned();
    for subcommand in command.get_subcommands() {
        let (manual, mut section) = (clap_mangen::Man::new(subcommand.clone()), Vec::new());
        manual.render_synopsis_section(&mut section)?;
        manual.render_description_section(&mut section)?;
        manual.render_options_section(&mut section)?;
        let title = format!(".SH \"SOLOCRON {}\"", subcommand.get_name().to_uppercase());
        text += &String::from_utf8_lossy(&section)
            .replace(".SH SYNOPSIS", &title)
            .replace(".SH DESCRIPTION", ".PP")
            .replace(".SH OPTIONS\n", "");
    }
    page.clear();
    manual.render_options_section(&mut page)?;
    Ok(print::text(&(text + &String::from_utf8_lossy(&page)))?)
}
