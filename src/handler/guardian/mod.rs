//! A small process beside each node that spawns its commands and kills them on time.
//!
//! A node that is frozen or killed can cancel nothing. The guardian has a session of its own, knows
//! each attempt's deadlines, and kills the attempt's whole process tree when they pass or the node
//! goes away. If the guardian dies, the node does the killing. Nothing helps if both die at once.
//!
//! The guardian is the node's own executable, started again with [`SOCKET_VARIABLE`] set. A
//! constructor takes it over before `main`, so programs that embed a node need do nothing.

mod client;
mod process;
mod spawn;
mod tree;
mod wire;

pub use client::{Guardian, Watched};
pub use spawn::find_user;
pub use wire::{End, Spawn};

const SOCKET_VARIABLE: &str = "SOLOCRON_GUARDIAN_SOCKET";
/// Not "solocron", so that `pkill solocron` leaves it to clean up.
const NAME: &std::ffi::CStr = c"job-guardian";

#[ctor::ctor(unsafe)]
fn become_guardian_if_asked() {
    use rustix::process::{getegid, geteuid, getgid, getuid};
    let Some(socket) = std::env::var(SOCKET_VARIABLE).ok().and_then(|fd| fd.parse().ok()) else {
        return;
    };
    // A setuid program must not run commands for whoever sets a variable.
    if getuid() == geteuid() && getgid() == getegid() {
        // SAFETY: the node left this descriptor open for the guardian, and nothing else has run yet.
        process::serve(unsafe { std::os::fd::FromRawFd::from_raw_fd(socket) });
    }
    std::process::exit(1);
}
