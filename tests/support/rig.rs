//! The real binary in a folder of its own, with a job list and a ledger.

// Each test program uses its own part of this.
#![allow(dead_code)]

use crate::support::checker::{self, Event, Recorded, Rules, Step};
use crate::support::{Process, eventually, folder, until};
use serde_json::Value;
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::process::{Command, Output};
use tempfile::TempDir;

pub const SOLOCRON: &str = env!("CARGO_BIN_EXE_solocron");

pub struct Rig {
    pub folder: TempDir,
    store: String,
}

pub struct Node {
    pub name: String,
    process: Process,
    log: PathBuf,
}

/// What a command printed, and its exit code.
#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Ran {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Ran {
            code: output.status.code().unwrap_or(-1),
            out: text(output.stdout),
            err: text(output.stderr),
        }
    }
}

/// A job of the list. `settings` are further lines.
pub fn job(name: &str, schedule: &str, command: &str, settings: &str) -> String {
    format!(
        "[[job]]\nname = '{name}'\nschedule = '{schedule}'\ncommand = '''{command}'''\n{settings}\n"
    )
}

/// A job that runs only when it is triggered.
pub fn manual(name: &str, command: &str, settings: &str) -> String {
    job(name, "0 0 0 1 1 * 2200", command, settings)
}

/// Cargo builds the examples beside the binary.
pub fn example(name: &str) -> PathBuf {
    PathBuf::from(SOLOCRON).with_file_name("examples").join(name)
}

impl Rig {
    /// `list` may start with top-level settings. Leases last 2 s unless a job says otherwise.
    pub fn new(store: &str, list: &str) -> Rig {
        let rig = Rig { folder: folder(), store: store.into() };
        std::os::unix::fs::symlink(
            concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/work.sh"),
            rig.path("work.sh"),
        )
        .unwrap();
        rig.write("solocron.toml", &rig.job_list(list));
        rig
    }

    pub fn embedded(list: &str) -> Rig {
        Rig::new("sqlite:jobs.db", list)
    }

    pub fn job_list(&self, list: &str) -> String {
        // Jobs keep the true time, even under a node whose clock is faked.
        let defaults = "defaults = { lease = '2s', history = 5000, env = { LD_PRELOAD = '' } }";
        format!("store = '{}'\nnamespace = 'test'\n{defaults}\n{list}", self.store)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), text).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&std::fs::read(self.path(name)).unwrap_or_default()).into()
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(SOLOCRON);
        command
            .args(arguments)
            .current_dir(self.folder.path())
            .env("TZ", "UTC")
            .env("no_proxy", "127.0.0.1");
        command
    }

    /// `line` is split at spaces.
    pub fn run(&self, line: &str) -> Ran {
        self.command(&line.split(' ').collect::<Vec<_>>()).output().unwrap().into()
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> Ran {
        let ran = self.run(line);
        assert_eq!(ran.code, 0, "{line}: {ran:?}");
        ran
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{line} --json")).out).unwrap()
    }

    pub fn spawn(&self, name: &str, command: &mut Command) -> Node {
        let log = self.path(&format!("{name}.log"));
        Node { name: name.into(), process: Process::start(command, &log), log }
    }

    pub fn node_with(&self, name: &str, arguments: &[&str]) -> Node {
        self.spawn(name, self.command(&["run", "--node", name]).args(arguments))
    }

    /// A node that can claim.
    pub fn node(&self, name: &str) -> Node {
        self.node_with(name, &[]).ready()
    }

    pub fn three_nodes(&self) -> Vec<Node> {
        ["0", "1", "2"].map(|name| self.node_with(name, &[])).into_iter().map(Node::ready).collect()
    }

    pub fn ledger(&self) -> Vec<Event> {
        self.read("ledger").lines().filter_map(Event::parse).collect()
    }

    pub fn events(&self, job: &str, step: Step) -> Vec<Event> {
        self.ledger().into_iter().filter(|event| event.job == job && event.step == step).collect()
    }

    #[track_caller]
    pub fn await_events(&self, job: &str, step: Step, count: usize) -> Vec<Event> {
        eventually(&format!("{count} × {step:?} of {job}"), || {
            Some(self.events(job, step)).filter(|events| events.len() >= count)
        })
    }

    /// Waits until the job has succeeded `more` times from now.
    #[track_caller]
    pub fn await_more(&self, job: &str, more: usize) {
        self.await_events(job, Step::Succeed, self.events(job, Step::Succeed).len() + more);
    }

    /// Oldest first.
    #[track_caller]
    pub fn history(&self, job: &str) -> Vec<Value> {
        let ran = eventually("the history", || {
            Some(self.run(&format!("history {job} --json"))).filter(|ran| ran.code == 0)
        });
        serde_json::from_str::<Vec<Value>>(&ran.out).unwrap().into_iter().rev().collect()
    }

    #[track_caller]
    pub fn await_outcomes(&self, job: &str, count: usize) -> Vec<String> {
        let history = eventually(&format!("{count} outcomes of {job}"), || {
            Some(self.history(job)).filter(|history| history.len() >= count)
        });
        history.iter().map(|row| row["outcome"].as_str().unwrap().to_owned()).collect()
    }

    pub fn recorded(&self, job: &str) -> Vec<Recorded> {
        let time = |time: &Value| time.as_str().map(checker::micros);
        let recorded = |row: Value| Recorded {
            job: job.into(),
            first: time(&row["tick"]).unwrap(),
            last: time(&row["last_tick"]).or(time(&row["tick"])).unwrap(),
            outcome: row["outcome"].as_str().unwrap().into(),
            token: row["fencing_token"].as_i64(),
        };
        self.history(job).into_iter().map(recorded).collect()
    }

    /// Ticks that never started, as the nodes logged them. A store that forgets takes their entries
    /// along.
    pub fn logged_outcomes(&self) -> Vec<Recorded> {
        let recorded = |line: &str| {
            ["missed: ", "skipped: ", "interrupted: "].iter().find(|word| line.contains(*word))?;
            let field = |name: &str| {
                Some(line.split_once(&format!(" {name}="))?.1.split(' ').next()?.trim_matches('"'))
            };
            let first = checker::micros(field("tick")?);
            Some(Recorded {
                job: field("job").or(line.split_whitespace().nth(2)?.strip_suffix(':'))?.into(),
                first,
                last: field("last_tick").map_or(first, checker::micros),
                outcome: "logged".into(),
                token: None,
            })
        };
        let logs: Vec<String> = self.log_names().map(|name| self.read(&name)).collect();
        logs.iter().flat_map(|log| log.lines()).filter_map(recorded).collect()
    }

    fn log_names(&self) -> impl Iterator<Item = String> {
        let files = std::fs::read_dir(self.folder.path()).unwrap().flatten();
        let names = files.map(|file| file.file_name().to_string_lossy().into_owned());
        names.filter(|name| name.ends_with(".log"))
    }

    /// Judges a job from its first start to its last.
    #[track_caller]
    pub fn assert_promises(&self, rules: Rules, history_may_be_lost: bool) {
        let starts = self.events(&rules.job, Step::Start);
        let due = starts[0].tick..starts.last().unwrap().tick;
        let mut history = self.recorded(&rules.job);
        history.extend(history_may_be_lost.then(|| self.logged_outcomes()).into_iter().flatten());
        let violations =
            checker::judge(&[rules], &self.ledger(), &history, due, history_may_be_lost);
        assert!(violations.is_empty(), "{violations:#?}");
    }

    /// For a job that is due every second: no tick between its first and last was left out or repeated.
    #[track_caller]
    pub fn assert_every_second_ran_once(&self, job: &str) {
        let mut ticks: Vec<i64> =
            self.events(job, Step::Start).iter().map(|event| event.tick / 1_000_000).collect();
        ticks.sort();
        assert_eq!(ticks, (ticks[0]..ticks[0] + ticks.len() as i64).collect::<Vec<_>>());
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        for name in self.log_names().filter(|_| std::thread::panicking()) {
            let log = self.read(&name);
            let lines: Vec<&str> = log.lines().collect();
            lines[lines.len().saturating_sub(25)..]
                .iter()
                .for_each(|line| eprintln!("{name}: {line:.300}"));
        }
    }
}

impl Node {
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into()
    }

    #[track_caller]
    pub fn await_log(&self, text: &str) {
        until(&format!("`{text}` in the log of {}", self.name), || self.log().contains(text));
    }

    #[track_caller]
    pub fn ready(self) -> Node {
        self.await_log("INFO ready");
        self
    }

    /// The address that `listen = "127.0.0.1:0"` got.
    pub fn address(&self) -> String {
        eventually("the address", || {
            Some(self.log().split_once("http://")?.1.split(['\n', '/']).next()?.to_owned())
        })
    }

    /// Sends SIGTERM, and expects a clean exit.
    #[track_caller]
    pub fn stop(&mut self) {
        self.signal(rustix::process::Signal::TERM);
        assert_eq!(self.exit_code(), Some(0));
    }
}

impl Deref for Node {
    type Target = Process;
    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Node {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

/// Whether the process runs. A zombie does not.
pub fn is_alive(pid: &str) -> bool {
    let state = Command::new("ps").args(["-o", "stat=", "-p", pid.trim()]).output().unwrap().stdout;
    !state.is_empty() && !state.trim_ascii().starts_with(b"Z")
}
