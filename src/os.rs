//! Everything that differs between Linux and other Unix systems.
//!
//! Elsewhere than on Linux, an attempt's processes are known by their process group alone.

use crate::time::Moment;
use rustix::time::{ClockId, clock_gettime};
use std::time::Duration;

pub use platform::*;

/// Time since boot, suspend included. All processes of a machine read the same value.
pub fn uptime() -> Moment {
    let time = clock_gettime(UPTIME_CLOCK);
    Moment(time.tv_sec * 1_000_000 + time.tv_nsec / 1_000)
}

pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Tells this process from others in logs and history.
pub fn process_name() -> String {
    format!("{}:{}", hostname(), std::process::id())
}

/// As `nohup` leaves SIGHUP.
pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// For this thread, and those that it starts.
pub fn set_blocked(signal: i32, is_blocked: bool) {
    // SAFETY: `sigemptyset` initialises the set, and no old mask is asked for.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, signal);
        libc::pthread_sigmask(
            if is_blocked { libc::SIG_BLOCK } else { libc::SIG_UNBLOCK },
            &set,
            std::ptr::null_mut(),
        );
    }
}

/// Ends this process as the signal would have with no handler.
pub fn die_of(signal: i32) {
    // SAFETY: neither call takes a pointer.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}

/// glibc keeps what one thread has freed from all others, and a large job list frees a lot.
pub fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// A live process, as far as attributing it to an attempt needs.
pub struct Process {
    pub pid: i32,
    pub parent: i32,
    pub group: i32,
    /// What [`set_mark`] had set in the ancestor that spawned it.
    pub mark: Option<u64>,
}

#[cfg(target_os = "linux")]
mod platform {
    use super::*;
    use rustix::process::{Resource, Rlimit, getpid, getrlimit, setrlimit};
    use std::fs;
    use std::path::PathBuf;

    pub(super) const UPTIME_CLOCK: ClockId = ClockId::Boottime;

    /// This program, even after an upgrade has replaced its file.
    pub fn own_executable() -> std::io::Result<PathBuf> {
        Ok("/proc/self/exe".into())
    }

    /// Makes orphaned descendants children of this process, and names it for `ps`.
    pub fn become_reaper(name: &std::ffi::CStr) {
        let _ = rustix::process::set_child_subreaper(Some(getpid()));
        let _ = rustix::thread::set_name(name);
    }

    /// Marks the children spawned from now on, and all of their descendants.
    ///
    /// The mark is the soft limit on file locks. Linux does not enforce that limit, and it is
    /// inherited through `fork`, `setsid`, `env -i` and `exec`, with no need for cgroups or root.
    pub fn set_mark(mark: u64) {
        let maximum = getrlimit(Resource::Locks).maximum;
        let _ = setrlimit(Resource::Locks, Rlimit { current: Some(mark), maximum });
    }

    pub fn groups_of(user: &nix::unistd::User) -> std::io::Result<Vec<libc::gid_t>> {
        let groups = nix::unistd::getgrouplist(&std::ffi::CString::new(&*user.name)?, user.gid)?;
        Ok(groups.into_iter().map(Into::into).collect())
    }

    pub fn processes() -> Vec<Process> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| process(entry.file_name().to_str()?.parse().ok()?)).collect()
    }

    fn process(pid: i32) -> Option<Process> {
        let fields = stat_fields(pid)?;
        // A zombie with more than one thread has only lost its main thread.
        if fields.first()? == "Z" && fields.get(17)? == "1" {
            return None;
        }
        let limits = fs::read_to_string(format!("/proc/{pid}/limits")).unwrap_or_default();
        let locks = limits.lines().find_map(|line| line.strip_prefix("Max file locks"));
        let mark = locks.and_then(|values| values.split_whitespace().next()?.parse().ok());
        Some(Process {
            pid,
            parent: fields.get(1)?.parse().ok()?,
            group: fields.get(2)?.parse().ok()?,
            mark,
        })
    }

    /// The fields of `/proc/PID/stat` from the state on. The name before them may hold anything.
    fn stat_fields(pid: i32) -> Option<Vec<String>> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        Some(stat.rsplit_once(')')?.1.split_whitespace().take(20).map(String::from).collect())
    }

    /// Tokio's own timers wake over a millisecond late.
    pub async fn sleep_exactly(duration: Duration) -> std::io::Result<()> {
        use rustix::time::{
            Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create,
            timerfd_settime,
        };
        let timer = timerfd_create(TimerfdClockId::Boottime, TimerfdFlags::CLOEXEC)?;
        // Zero would disarm it.
        let it_value =
            duration.max(Duration::from_nanos(1)).try_into().map_err(std::io::Error::other)?;
        timerfd_settime(
            &timer,
            TimerfdTimerFlags::empty(),
            &Itimerspec { it_interval: Default::default(), it_value },
        )?;
        tokio::net::unix::pipe::Receiver::from_owned_fd_unchecked(timer)?.readable().await
    }

    /// Differs between boots of a host, and between starts of a container.
    pub fn boot_id() -> String {
        let host = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        host + &stat_fields(1).and_then(|mut fields| fields.pop()).unwrap_or_default()
    }
}

#[cfg(not(target_os = "linux"))]
mod platform {
    use super::*;

    /// On macOS this clock goes on during sleep.
    pub(super) const UPTIME_CLOCK: ClockId = ClockId::Monotonic;

    pub fn own_executable() -> std::io::Result<std::path::PathBuf> {
        std::env::current_exe()
    }

    pub fn become_reaper(_name: &std::ffi::CStr) {}

    pub fn set_mark(_mark: u64) {}

    pub fn groups_of(user: &nix::unistd::User) -> std::io::Result<Vec<libc::gid_t>> {
        Ok(vec![user.gid.into()])
    }

    pub fn processes() -> Vec<Process> {
        Vec::new()
    }

    pub async fn sleep_exactly(_duration: Duration) -> std::io::Result<()> {
        Err(std::io::ErrorKind::Unsupported.into())
    }

    pub fn boot_id() -> String {
        let sysctl = std::process::Command::new("sysctl").args(["-n", "kern.boottime"]).output();
        sysctl.map(|output| String::from_utf8_lossy(&output.stdout).into()).unwrap_or_default()
    }
}
