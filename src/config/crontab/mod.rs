//! Crontabs, read into the same jobs that a TOML list gives. `import` prints those very jobs, so
//! the two cannot behave differently.

mod line;
mod name;
mod print;

pub use print::to_toml;

use super::expand::escape;
use super::source::{Place, Problem, Source, files_at};
use super::value::{Checked, Setting, Value};
use super::{Config, ConfigError, Job};
use line::{JobLine, Line};
use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

/// In these folders, a file's name is the user that its lines run as.
const SPOOLS: [&str; 4] = ["spool/cron", "cron/crontabs", "cron/tabs", "etc/crontabs"];
const LEFTOVERS: [&str; 11] = [
    "~",
    "#",
    ".bak",
    ".orig",
    ".swp",
    ".disabled",
    ".off",
    ".dpkg-old",
    ".dpkg-dist",
    ".rpmsave",
    ".rpmnew",
];
/// Every later line gets a copy of each.
const MOST_VARIABLES: usize = 1_000;

#[derive(Default)]
pub struct Crontab {
    /// Each with the comments that stood before it.
    jobs: Vec<(Vec<String>, Job)>,
    comments: Vec<String>,
    pub warnings: Vec<String>,
    /// The first job of each name.
    by_name: HashMap<String, usize>,
    /// The job that further lines with this name and these settings join.
    by_variant: HashMap<String, usize>,
    problems: Vec<Problem>,
}

/// What earlier lines of a file have set.
#[derive(Default)]
struct Above {
    variables: BTreeMap<String, (String, Place)>,
    name: Option<String>,
}

impl Crontab {
    /// Adds a file or a folder. With `system`, and in `/etc/crontab` and `cron.d`, lines name a user.
    pub fn read(&mut self, path: &Path, system: bool) -> Result<(), ConfigError> {
        for file in files_at(path)? {
            let absolute = std::path::absolute(&file).unwrap_or_default();
            let (folder, name) = (
                absolute.parent().unwrap_or(&absolute),
                file.file_name().unwrap_or_default().to_string_lossy(),
            );
            let in_cron_d = folder.ends_with("cron.d");
            let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-');
            if file != path
                && ((in_cron_d && !is_plain)
                    || LEFTOVERS.iter().any(|ending| name.ends_with(ending)))
            {
                self.warnings.push(format!(
                    "{}: left out because of its name, as cron leaves it out",
                    file.display()
                ));
                continue;
            }
            let owner = SPOOLS.iter().any(|spool| folder.ends_with(spool)).then_some(&*name);
            self.read_source(
                &Source::read(&file)?,
                system || in_cron_d || absolute.ends_with("etc/crontab"),
                owner,
            );
        }
        if self.problems.is_empty() { Ok(()) } else { Err(ConfigError(self.problems.clone())) }
    }

    fn read_source(&mut self, source: &Arc<Source>, has_user: bool, owner: Option<&str>) {
        let (mut above, mut offset) = (Above::default(), 0);
        for text in source.text.split('\n') {
            let place = source.at(offset);
            offset += text.len() + 1;
            let result =
                line::parse(text, has_user).map_err(|cause| place.problem(cause)).and_then(
                    |line| match line {
                        Line::Blank => Ok(()),
                        Line::Comment(comment) => {
                            match comment
                                .trim_start_matches(['#', ' ', '\t'])
                                .strip_prefix("solocron-name:")
                            {
                                Some(name) => above.name = Some(name.trim().into()),
                                None => self.comments.push(comment.into()),
                            }
                            Ok(())
                        }
                        Line::Variable(..) if above.variables.len() >= MOST_VARIABLES => Err(place
                            .problem(format!("a crontab sets at most {MOST_VARIABLES} variables"))),
                        Line::Variable(name, value) => {
                            above.variables.insert(name.into(), (value.into(), place.clone()));
                            Ok(())
                        }
                        Line::Job(line) => self.add(&line, line.user.or(owner), &mut above, &place),
                    },
                );
            self.problems.extend(result.err());
            if ConfigError::is_full(&self.problems) {
                return;
            }
        }
    }

    fn add(
        &mut self,
        line: &JobLine,
        user: Option<&str>,
        above: &mut Above,
        place: &Place,
    ) -> Checked<()> {
        if self.jobs.len() >= super::jobs::MOST_JOBS {
            return Err(
                place.problem(format!("a node carries at most {} jobs", super::jobs::MOST_JOBS))
            );
        }
        if self.warnings.len() < 20 {
            if line.stdin.is_some()
                && (line.command.trim_end_matches(['"', '\'']).ends_with('+')
                    || line.command.rsplit(' ').next().is_some_and(|word| word.contains("://")))
            {
                self.warnings.push(format!(
                    "{place}: `%` ends the command, as under cron; write `\\%` in a date format or a URL"
                ));
            } else if user.is_none() && line.command.starts_with("root ") {
                self.warnings.push(format!(
                    "{place}: the command starts with `root`; if that is a user, pass --system"
                ));
            }
        }
        let mut job = job_for(line, user, above, place)?;
        let base = above.name.take().unwrap_or_else(|| name::name(line, user));
        let comments = std::mem::take(&mut self.comments);
        let variant = variant_name(&base, &job.settings.0);
        // Lines that differ only in their schedule are one job, so no name hangs on their order.
        if let Some((earlier_comments, earlier)) =
            self.by_variant.get(&variant).map(|&index| &mut self.jobs[index])
        {
            let schedules = &mut earlier.settings.0[1];
            if !schedules.items().contains(&job.settings.0[0]) {
                schedules.value = Value::List([schedules.items(), &job.settings.0[..1]].concat());
            }
            earlier_comments.extend(comments);
            return Ok(());
        }
        self.by_variant.insert(variant.clone(), self.jobs.len());
        let first = *self.by_name.entry(base.clone()).or_insert(self.jobs.len());
        // Namesakes all get the longer name. If the first kept the short one, a line put above it
        // would take over its history.
        let name = match self.jobs.get_mut(first) {
            Some((_, first)) => {
                first.settings.0[0].value =
                    Value::Text(variant_name(&base, &first.settings.0[1..]));
                variant
            }
            None => base,
        };
        job.settings.0.insert(0, Setting::new("name", Value::Text(name), place));
        self.jobs.push((comments, job));
        Ok(())
    }
}

/// `base`, and a hash of the settings. The schedule counts only if it cannot be one of several.
fn variant_name(base: &str, settings: &[Setting]) -> String {
    let stands_alone = settings[0].text().is_ok_and(|text| {
        ["@every", "@reboot"].iter().any(|kind| text.to_lowercase().starts_with(kind))
    });
    let identity: String = settings[usize::from(!stands_alone)..].iter().map(print::pair).collect();
    format!("{base}-{}", name::digits(&identity))
}

/// The schedule is its first setting.
fn job_for(line: &JobLine, user: Option<&str>, above: &Above, place: &Place) -> Checked<Job> {
    let variable = |name: &str| above.variables.get(name);
    let from_variable = |name, (value, place): &(String, Place)| {
        Setting::new(name, Value::Text(value.clone()), place)
    };
    let mut job = Job { place: place.clone(), ..Job::default() }.text("schedule", &line.schedule);
    match variable("CRON_TZ").filter(|(zone, _)| !zone.is_empty()) {
        Some(zone) => job.settings.set(from_variable("timezone", zone)),
        None => job = job.timezone(HOST_ZONE.clone().map_err(|cause| place.problem(cause))?),
    }
    job = job
        .shell(&line.command)
        .workdir(variable("HOME").map_or("~".into(), |(home, _)| escape(home)));
    let optional = [("user", user), ("stdin", line.stdin.as_deref())];
    job = optional
        .into_iter()
        .filter_map(|(name, text)| Some((name, text?)))
        .fold(job, |job, (name, text)| job.text(name, text));
    for (name, setting) in [("SHELL", "shell"), ("MAILTO", "mailto")] {
        variable(name)
            .into_iter()
            .for_each(|value| job.settings.set(from_variable(setting, value)));
    }
    if let Some((minutes, place)) = variable("RANDOM_DELAY") {
        job.settings.set(Setting::new("jitter", Value::Text(format!("{minutes}m")), place));
    }
    let flags = [("quiet", line.quiet), ("mail_only_on_failure", line.mail_only_on_failure)];
    job = flags
        .into_iter()
        .filter(|(_, set)| *set)
        .fold(job, |job, (name, _)| job.set(name, Value::Flag(true)));
    let shell = variable("SHELL")
        .is_none()
        .then(|| Setting::new("SHELL", Value::Text("/bin/sh".into()), place));
    let env = above.variables.iter().map(|(name, (value, place))| {
        Setting::new(name.clone(), Value::Text(escape(value)), place)
    });
    Ok(job.set("env", Value::Table(shell.into_iter().chain(env).collect())))
}

/// By name, since other nodes and an imported list must mean the same zone.
static HOST_ZONE: std::sync::LazyLock<Result<String, String>> = std::sync::LazyLock::new(|| {
    let is_set = std::env::var_os("TZ").is_some_and(|zone| !zone.is_empty());
    let zone = match jiff::tz::TimeZone::try_system() {
        Ok(zone) => zone,
        Err(_) if is_set => {
            return Err(
                "the variable TZ names no time zone; use an IANA name, like Europe/Berlin".into()
            );
        }
        Err(_) => jiff::tz::TimeZone::UTC,
    };
    let is_utc = zone.to_offset(jiff::Timestamp::UNIX_EPOCH).is_zero()
        && zone.following(jiff::Timestamp::UNIX_EPOCH).next().is_none();
    let name = zone.iana_name().or(is_utc.then_some("UTC")).map(String::from);
    name.ok_or_else(|| {
        "this host's time zone has no name; set TZ, or put a line like CRON_TZ=Europe/Berlin first"
            .into()
    })
});

impl Config {
    /// Adds the lines of a crontab, or of all crontabs in a folder. With `system`, and in
    /// `/etc/crontab` and `cron.d`, each line names a user after its schedule.
    pub fn crontab(self, path: impl AsRef<Path>, system: bool) -> Result<Config, ConfigError> {
        let mut crontab = Crontab::default();
        crontab.read(path.as_ref(), system)?;
        Ok(self.with_crontab(crontab))
    }

    pub(crate) fn with_crontab(mut self, crontab: Crontab) -> Config {
        self.jobs.extend(crontab.jobs.into_iter().map(|(_, job)| job));
        self.warnings.extend(crontab.warnings);
        self
    }
}

#[cfg(test)]
mod tests;
