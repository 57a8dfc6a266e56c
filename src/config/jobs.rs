//! Checks a whole list of jobs: their names, their schedules, and how they depend on each other.

use super::action::action;
use super::alerts::Channels;
use super::job::{Job, Layered};
use super::policy::policy;
use super::source::{ConfigError, Problem, suggest};
use super::value::{Checked, Setting, Settings};
use crate::model::{ALERT_CHANNEL, Function, JobDef, Links, Policy, Redactor, Scope};
use crate::schedule::{Schedule, find_zone};
use jiff::tz::TimeZone;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

pub const MOST_JOBS: usize = 1_000_000;
const MOST_UPSTREAM: usize = 100;
/// Jobs with equal settings usually stand near each other.
const POLICIES_REMEMBERED: usize = 8;

pub struct JobChecker<'a> {
    defaults: &'a Settings,
    handlers: &'a HashMap<String, Function>,
    channels: &'a Channels,
    store_secrets: &'a Redactor,
    schedules: HashMap<String, Arc<Schedule>>,
    policies: Vec<Arc<Policy>>,
}

impl<'a> JobChecker<'a> {
    pub fn new(
        defaults: &'a Settings,
        handlers: &'a HashMap<String, Function>,
        channels: &'a Channels,
        store_secrets: &'a Redactor,
    ) -> Self {
        JobChecker {
            defaults,
            handlers,
            channels,
            store_secrets,
            schedules: HashMap::new(),
            policies: Vec::new(),
        }
    }

    pub fn check_all(mut self, jobs: &[Job]) -> Result<Vec<Arc<JobDef>>, ConfigError> {
        if let Some(job) = jobs.get(MOST_JOBS) {
            return Err(job
                .place
                .problem(format!("a node carries at most {MOST_JOBS} jobs"))
                .into());
        }
        let (mut checked, mut problems) = (Vec::with_capacity(jobs.len()), Vec::new());
        let mut by_name: HashMap<&str, usize> = HashMap::with_capacity(jobs.len());
        for (index, job) in jobs.iter().enumerate() {
            let result =
                name_of(job).and_then(|(name, setting)| match by_name.insert(name, index) {
                    Some(first) => Err(setting.problem(format!(
                        "there is already a job `{name}`, at {}; rename one",
                        jobs[first].place
                    ))),
                    None => self
                        .check(name, Layered { job, defaults: self.defaults })
                        .map_err(|problem| about(name, problem)),
                });
            match result {
                Ok(job) => checked.push(job),
                Err(problem) => problems.push(problem),
            }
            if ConfigError::is_full(&problems) {
                break;
            }
        }
        if !problems.is_empty() {
            return Err(ConfigError(problems));
        }
        link(&mut checked, jobs, self.defaults, &by_name)?;
        checked.extend(
            self.channels
                .jobs
                .iter()
                .map(|job| channel(job, self.handlers))
                .collect::<Checked<Vec<_>>>()?,
        );
        Ok(checked.into_iter().map(Arc::new).collect())
    }

    fn check(&mut self, name: &str, job: Layered) -> Checked<JobDef> {
        let (schedule, links) = match job.among(&["schedule", "after"])[..] {
            [setting] if setting.name == "schedule" => (self.schedule(setting, job)?, None),
            [setting] => {
                let after = setting.names()?;
                if after.is_empty() || after.len() > MOST_UPSTREAM {
                    return Err(setting.problem(format!("it takes 1 to {MOST_UPSTREAM} jobs")));
                }
                if let Some(setting) =
                    ["skip_dates", "jitter"].iter().find_map(|name| job.job.settings.get(name))
                {
                    return Err(setting.problem("a job with `after` has the ticks of the jobs that it names; set this on those"));
                }
                (
                    Arc::new(Schedule::following(&after, zone(job)?)),
                    Some(Box::new(Links { after, ..Links::default() })),
                )
            }
            [] => return Err(job.job.place.problem("it needs a `schedule`, or `after`")),
            [.., last] => return Err(last.problem("a job takes either a `schedule` or `after`")),
        };
        let jitter = job
            .read("jitter", Setting::duration)?
            .filter(|_| links.is_none())
            .map_or(0, |most| most.as_millis() as u64);
        let delay = Duration::from_millis(
            xxhash_rust::xxh3::xxh3_64(name.as_bytes()).checked_rem(jitter).unwrap_or(0),
        );
        let policy = policy(job, schedule.is_reboot(), self.channels)?;
        let policy =
            self.policies.iter().find(|known| ***known == policy).cloned().unwrap_or_else(|| {
                self.policies.truncate(POLICIES_REMEMBERED);
                self.policies.insert(0, Arc::new(policy));
                self.policies[0].clone()
            });
        Ok(JobDef {
            name: name.into(),
            schedule,
            action: action(job, self.handlers, self.store_secrets)?,
            policy,
            delay,
            links,
        })
    }

    fn schedule(&mut self, setting: &Setting, job: Layered) -> Checked<Arc<Schedule>> {
        let expressions: Vec<&str> =
            setting.items().iter().map(Setting::text).collect::<Checked<_>>()?;
        let dates = job.get("skip_dates").map_or(&[][..], Setting::items);
        let mut identity = expressions.join("\0");
        for part in job.get("timezone").into_iter().chain(dates) {
            identity.extend(["\0", &part.name, part.text()?]);
        }
        if let Some(schedule) = self.schedules.get(&identity) {
            return Ok(schedule.clone());
        }
        let date = |date: &Setting| {
            date.text()?.trim().parse().map_err(|_| date.problem("write a date as 2027-12-25"))
        };
        let schedule = Schedule::new(
            &expressions,
            zone(job)?,
            dates.iter().map(date).collect::<Checked<_>>()?,
        );
        Ok(self
            .schedules
            .entry(identity)
            .insert_entry(Arc::new(setting.check(schedule)?))
            .get()
            .clone())
    }
}

fn zone(job: Layered) -> Checked<TimeZone> {
    Ok(job.read("timezone", |zone| zone.check(find_zone(zone.text()?)))?.unwrap_or(TimeZone::UTC))
}

fn name_of(job: &Job) -> Checked<(&str, &Setting)> {
    let setting =
        job.settings.get("name").ok_or_else(|| job.place.problem("this job needs a `name`"))?;
    match setting.name()? {
        name if name.starts_with(ALERT_CHANNEL) => {
            Err(setting
                .problem(format!("names that start with `{ALERT_CHANNEL}` are solocron's own")))
        }
        name => Ok((name, setting)),
    }
}

fn about(name: &str, problem: Problem) -> Problem {
    Problem { message: format!("job `{name}`: {}", problem.message), ..problem }
}

fn channel(job: &Job, handlers: &HashMap<String, Function>) -> Checked<JobDef> {
    let job = Layered { job, defaults: &Settings::default() };
    Ok(JobDef {
        name: job.read("name", Setting::text)?.unwrap_or_default().into(),
        schedule: Arc::new(Schedule::following(&["any alert".into()], TimeZone::UTC)),
        action: action(job, handlers, &Redactor::default())?,
        policy: Arc::new(policy(job, false, &Channels::default())?),
        delay: Duration::ZERO,
        links: None,
    })
}

/// Resolves `after`, visiting each job once all that it names have been visited.
fn link(
    jobs: &mut [JobDef],
    written: &[Job],
    defaults: &Settings,
    by_name: &HashMap<&str, usize>,
) -> Checked<()> {
    let problem = |jobs: &[JobDef], index: usize, cause: String| {
        let after = Layered { job: &written[index], defaults }
            .get("after")
            .expect("only jobs with `after` are linked");
        about(&jobs[index].name, after.problem(cause))
    };
    let mut unvisited: Vec<usize> = jobs.iter().map(|job| job.after().len()).collect();
    for index in 0..jobs.len() {
        for name in jobs[index].after().to_vec() {
            let Some(&upstream) = by_name.get(&*name) else {
                let hint = suggest(&name, by_name.keys().copied()).unwrap_or_default();
                return Err(problem(jobs, index, format!("there is no job `{name}`{hint}")));
            };
            if [index, upstream].iter().any(|&job| jobs[job].policy.scope == Scope::Node) {
                return Err(problem(
                    jobs,
                    index,
                    "it cannot tie jobs that run on each node".into(),
                ));
            }
            let dependant = jobs[index].name.to_string();
            jobs[upstream].links.get_or_insert_default().dependants.push(dependant);
        }
    }
    let mut ready: Vec<usize> = (0..jobs.len())
        .filter(|&index| unvisited[index] == 0 && jobs[index].links.is_some())
        .collect();
    while let Some(index) = ready.pop() {
        let roots =
            Some(jobs[index].links.as_ref().map(|links| links.roots.clone()).unwrap_or_default());
        let roots = roots
            .filter(|roots| !roots.is_empty())
            .unwrap_or_else(|| vec![jobs[index].schedule.clone()]);
        for dependant in
            jobs[index].dependants().iter().map(|name| by_name[&**name]).collect::<Vec<_>>()
        {
            let links = jobs[dependant].links.get_or_insert_default();
            let new: Vec<_> = roots
                .iter()
                .filter(|root| links.roots.iter().all(|known| known.text() != root.text()))
                .cloned()
                .collect();
            links.roots.extend(new);
            let (first, own_zone) =
                (links.roots[0].clone(), written[dependant].settings.get("timezone"));
            let zones_differ = links.roots.iter().any(|root| root.zone_name() != first.zone_name());
            if zones_differ
                || (own_zone.is_some() && jobs[dependant].schedule.zone_name() != first.zone_name())
            {
                return Err(problem(
                    jobs,
                    dependant,
                    "jobs that share a tick share its date, so they need one `timezone`".into(),
                ));
            }
            unvisited[dependant] -= 1;
            if unvisited[dependant] == 0 {
                jobs[dependant].schedule =
                    Arc::new(Schedule::following(jobs[dependant].after(), first.zone().clone()));
                ready.push(dependant);
            }
        }
    }
    let Some(mut index) = unvisited.iter().position(|&count| count > 0) else { return Ok(()) };
    let (mut path, mut seen) = (Vec::new(), std::collections::HashSet::new());
    while seen.insert(index) {
        path.push(index);
        let mut upstream = jobs[index].after().iter().map(|name| by_name[&**name]);
        index = upstream.find(|&upstream| unvisited[upstream] > 0).expect("it waits for some job");
    }
    let cycle =
        path.iter().skip_while(|&&job| job != index).chain([&index]).map(|&job| &*jobs[job].name);
    Err(problem(
        jobs,
        index,
        format!(
            "these jobs wait for each other: {}",
            cycle.take(20).collect::<Vec<_>>().join(" → ")
        ),
    ))
}
