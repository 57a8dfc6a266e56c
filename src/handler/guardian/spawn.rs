//! Starts one command, in a process group of its own and as the user that it names.

use super::SOCKET_VARIABLE;
use super::wire::{End, Spawn};
use crate::os;
use nix::unistd::{Uid, User, chdir, geteuid, setgid, setuid};
use std::ffi::CString;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

/// `None` in a container that runs under a number with no name.
static OWN_USER: LazyLock<Option<User>> =
    LazyLock::new(|| User::from_uid(geteuid()).ok().flatten());

/// Returns the process id and the read end of its output.
pub fn start(spawn: Spawn) -> Result<(i32, Option<OwnedFd>), End> {
    let program = spawn.argv.first().cloned().unwrap_or_default();
    let user = spawn
        .user
        .as_deref()
        .map(find_user)
        .transpose()
        .map_err(|reason| End::CannotStart(126, reason))?;
    let mut command = Command::new(&program);
    command.args(spawn.argv.iter().skip(1)).process_group(0).env_remove(SOCKET_VARIABLE);
    for name in &spawn.unset {
        command.env_remove(name);
    }
    let mut home = std::env::var_os("HOME").map(PathBuf::from);
    if let Some(account) = user.as_ref().or(OWN_USER.as_ref()).filter(|_| !spawn.inherit_stdio) {
        for (name, value) in [
            ("HOME", account.dir.as_os_str()),
            ("LOGNAME", account.name.as_ref()),
            ("USER", account.name.as_ref()),
        ] {
            if user.is_some() || std::env::var_os(name).is_none() {
                command.env(name, value);
            }
        }
        home = home.filter(|_| user.is_none()).or(Some(account.dir.clone()));
    }
    command.envs(spawn.env);
    // As under cron, an account without a home folder can still run jobs.
    let workdir = spawn
        .workdir
        .map(PathBuf::from)
        .or_else(|| home.filter(|home| home.is_dir()))
        .unwrap_or("/".into());

    let launch = || -> io::Result<(i32, Option<OwnedFd>)> {
        match user.filter(|user| user.uid != geteuid()) {
            Some(user) => {
                switch_user(&mut command, user, CString::new(workdir.as_os_str().as_bytes())?)?
            }
            None => _ = command.current_dir(&workdir),
        }
        let mut output = None;
        if !spawn.inherit_stdio {
            let (reader, writer) = io::pipe()?;
            let stdin = if spawn.stdin.is_some() { Stdio::piped() } else { Stdio::null() };
            command.stdin(stdin).stderr(writer.try_clone()?).stdout(writer);
            output = Some(reader.into());
        }
        let mut child = command.spawn()?;
        if let (Some(mut pipe), Some(text)) = (child.stdin.take(), spawn.stdin) {
            let _ = std::thread::Builder::new().spawn(move || pipe.write_all(text.as_bytes()));
        }
        Ok((child.id() as i32, output))
    };
    launch().map_err(|error| {
        let code = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
        End::CannotStart(
            code,
            format!("cannot run `{}` in {}: {error}", program.display(), workdir.display()),
        )
    })
}

/// Also fails if this process cannot become that user.
pub fn find_user(name: &str) -> Result<User, String> {
    let by_number = || User::from_uid(Uid::from_raw(name.parse().ok()?)).ok()?;
    let user = User::from_name(name).ok().flatten().or_else(by_number);
    let user = user.ok_or_else(|| format!("the user `{name}` does not exist on this node"))?;
    if user.uid != geteuid() && !geteuid().is_root() {
        return Err(format!("this node does not run as root, so it cannot run a job as `{name}`"));
    }
    Ok(user)
}

fn switch_user(command: &mut Command, user: User, workdir: CString) -> io::Result<()> {
    let groups = os::groups_of(&user)?;
    let drop_privileges = move || {
        // SAFETY: the pointer and the length are those of `groups`.
        if unsafe { libc::setgroups(groups.len() as _, groups.as_ptr()) } != 0 {
            return Err(io::Error::last_os_error());
        }
        setgid(user.gid)?;
        setuid(user.uid)?;
        // Last, so that the user's own rights decide.
        Ok(chdir(workdir.as_c_str())?)
    };
    // SAFETY: between fork and exec it makes only system calls, and allocates nothing.
    unsafe { command.pre_exec(drop_privileges) };
    Ok(())
}
