//! Real servers on private loopback ports, a proxy that fails on demand, and the checker.

// Each test program uses its own part of this.
#![allow(dead_code)]

pub mod checker;
pub mod mocks;
pub mod postgres;
pub mod proxy;
pub mod redis;

use rustix::process::{Pid, Signal, kill_process};
use std::fs::File;
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use tempfile::TempDir;

/// No wait in a test is longer, however slow the machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(25));
    }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()));
}

pub fn pause(millis: u64) {
    std::thread::sleep(Duration::from_millis(millis));
}

pub fn now_micros() -> i64 {
    jiff::Timestamp::now().as_microsecond()
}

/// Below the ports that the kernel hands out, even with a cluster bus 10,000 higher, so a server
/// that restarts finds its port free.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let is_free = |port: u16| TcpListener::bind(("127.0.0.1", port)).is_ok();
    let next = || {
        12_000
            + ((std::process::id() * 500 + TAKEN.fetch_add(1, Ordering::Relaxed)) % 10_000) as u16
    };
    std::iter::repeat_with(next)
        .take(10_000)
        .find(|&port| is_free(port) && is_free(port + 10_000))
        .expect("a free port")
}

/// Other users can enter it, since some servers and jobs run as one.
pub fn folder() -> TempDir {
    let folder = tempfile::Builder::new().prefix("solocron-test-").tempdir_in("/tmp").unwrap();
    std::fs::set_permissions(folder.path(), std::os::unix::fs::PermissionsExt::from_mode(0o777))
        .unwrap();
    folder
}

/// A child process that does not outlive its test.
pub struct Process(pub Child);

impl Process {
    /// Appends both of its streams to `log`.
    pub fn start(command: &mut Command, log: &Path) -> Process {
        let log = File::options().create(true).append(true).open(log).unwrap();
        let child =
            command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn();
        Process(child.unwrap_or_else(|error| {
            panic!("cannot start {:?} ({error}); tests/run installs it", command.get_program())
        }))
    }

    pub fn pid(&self) -> i32 {
        self.0.id() as i32
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid()).unwrap(), signal).unwrap();
    }

    pub fn kill(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }

    #[track_caller]
    pub fn exit_code(&mut self) -> Option<i32> {
        eventually("a process to exit", || self.0.try_wait().unwrap()).code()
    }

    pub fn children(&self) -> Vec<i32> {
        let listed = Command::new("pgrep").args(["-P", &self.pid().to_string()]).output().unwrap();
        String::from_utf8_lossy(&listed.stdout).lines().map(|pid| pid.parse().unwrap()).collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Writes `ca.pem`, and `cert.pem` with `key.pem` for 127.0.0.1, good for a server or a client.
pub fn write_certificates(folder: &Path) {
    let script = "
        new='req -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
        openssl $new -x509 -subj /CN=test-ca -keyout ca.key -out ca.pem -days 2 &&
        openssl $new -subj /CN=solocron -keyout key.pem -out request.pem &&
        echo subjectAltName=IP:127.0.0.1 > names &&
        openssl x509 -req -in request.pem -CA ca.pem -CAkey ca.key -set_serial 2 -extfile names -out cert.pem -days 2";
    let made = Command::new("sh").args(["-c", script]).current_dir(folder).output().unwrap();
    assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
}
