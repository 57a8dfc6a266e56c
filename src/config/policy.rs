//! Checks how a job runs, and holds every default.

use super::action::web_address;
use super::alerts::Channels;
use super::job::Layered;
use super::value::{Checked, Setting};
use crate::model::{CatchUp, KeyTemplate, Overlap, Policy, Redactor, Scope};
use crate::time::format_duration;
use std::time::Duration;

pub const DEFAULT_LEASE: Duration = Duration::from_secs(30);
pub const SHORTEST_LEASE: Duration = Duration::from_secs(1);
pub const DEFAULT_KILL_AFTER: Duration = Duration::from_secs(10);
pub const MOST_LOCKS: usize = 64;
const HOUR: Duration = Duration::from_secs(3_600);

pub fn policy(job: Layered, is_reboot: bool, channels: &Channels) -> Checked<Policy> {
    let lease = job.read("lease", |setting| match setting.duration()? {
        lease if lease < SHORTEST_LEASE => Err(setting.problem("the shortest lease is 1s")),
        lease => Ok(lease),
    })?;
    let lease = lease.unwrap_or(DEFAULT_LEASE);
    let min_remaining = job.read("min_remaining", |setting| match (setting.duration()?, lease * 4 / 5) {
        (least, most) if least > most => {
            let (lease, most) = (format_duration(lease), format_duration(most));
            Err(setting.problem(format!("a lease of {lease} could hardly ever leave this much; use at most {most}, or raise `lease`")))
        }
        (least, _) => Ok(least),
    })?;
    let timeout = job.read("timeout", |setting| match setting.limit()? {
        Some(Duration::ZERO) => {
            Err(setting.problem("no attempt could finish in no time; write \"none\" for no limit"))
        }
        timeout => Ok(timeout),
    })?;
    let catch_ups = [("latest", CatchUp::Latest), ("all", CatchUp::All), ("none", CatchUp::None)];
    let catch_up =
        job.read("catch_up", |setting| setting.choice(&catch_ups))?.unwrap_or(CatchUp::Latest);
    let (overlap, window) = if catch_up == CatchUp::All {
        (Overlap::Queue, HOUR * 24 * 7)
    } else {
        (Overlap::Skip, HOUR)
    };
    let overlaps =
        [("skip", Overlap::Skip), ("queue", Overlap::Queue), ("replace", Overlap::Replace)];
    let scope = match job.read("scope", |setting| {
        setting.choice(&[("cluster", Scope::Cluster), ("node", Scope::Node)])
    })? {
        Some(Scope::Cluster) if is_reboot && job.job.settings.get("scope").is_some() => {
            return Err(job.job.place.problem("`@reboot` runs on each node; remove `scope`"));
        }
        _ if is_reboot => Scope::Node,
        scope => scope.unwrap_or(Scope::Cluster),
    };
    let idempotency_key = job.read("idempotency_key", |setting| {
        match setting.check(KeyTemplate::parse(setting.text()?))? {
            key if scope == Scope::Node && !key.names_host() => {
                Err(setting.problem("a job that runs on each node needs {host} in its key"))
            }
            key if scope == Scope::Cluster && key.names_host() => {
                Err(setting.problem("with {host}, a retry on another node would get another key"))
            }
            key => Ok(key),
        }
    })?;
    let default_key = || {
        let template = if scope == Scope::Node {
            "{namespace}:{job}:{host}:{tick}"
        } else {
            "{namespace}:{job}:{tick}"
        };
        KeyTemplate::parse(template).expect("the default is valid")
    };
    let locks = job.read("locks", |setting| match setting.names()? {
        locks if locks.len() > MOST_LOCKS => {
            Err(setting.problem(format!("a job takes at most {MOST_LOCKS} locks")))
        }
        locks => Ok(locks),
    })?;
    let flag = |name, default| Ok(job.read(name, Setting::flag)?.unwrap_or(default));
    let mailto = job.read("mailto", Setting::text)?.filter(|to| !to.trim().is_empty());
    let only_on_failure = flag("mail_only_on_failure", false)?;
    Ok(Policy {
        lease,
        min_remaining: min_remaining.unwrap_or(lease / 2),
        timeout: timeout.unwrap_or(Some(HOUR * 24)),
        kill_after: job.read("kill_after", Setting::duration)?.unwrap_or(DEFAULT_KILL_AFTER),
        retries: job.read("retries", |setting| setting.number(0..=10_000))?.unwrap_or(0),
        backoff: job.read("backoff", Setting::duration)?.unwrap_or(Duration::from_secs(10)),
        idempotent: flag("idempotent", false)?,
        idempotency_key: idempotency_key.unwrap_or_else(default_key),
        overlap: job.read("overlap", |setting| setting.choice(&overlaps))?.unwrap_or(overlap),
        catch_up,
        catch_up_window: job.read("catch_up_window", Setting::duration)?.unwrap_or(window),
        history: job.read("history", |setting| setting.number(1..=100_000))?.unwrap_or(100).into(),
        quiet: flag("quiet", false)?,
        scope,
        locks: locks.unwrap_or_default(),
        requires: job.read("requires", Setting::names)?.unwrap_or_default(),
        alert_channels: if flag("alerts", true)? {
            channels.for_alerts.clone()
        } else {
            Vec::new()
        },
        mail_output: channels
            .for_output
            .clone()
            .zip(mailto)
            .map(|(channel, to)| (channel, to.into(), only_on_failure)),
        ping: job.read("ping", |setting| web_address(setting, &mut Redactor::default()))?,
    })
}
