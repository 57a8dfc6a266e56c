//! Prints how many `sh -c true` a second this machine spawns and reaps, on a thread for each core.

use std::ffi::CStr;
use std::ptr::{null, null_mut};
use std::time::Instant;

const EACH: usize = 1_000;

fn spawn_and_wait(args: &[&CStr]) {
    let mut argv: Vec<_> = args.iter().map(|arg| arg.as_ptr().cast_mut()).collect();
    argv.push(null_mut());
    let envp = [c"PATH=/usr/bin:/bin".as_ptr().cast_mut(), null_mut()];
    let (mut pid, mut status) = (0, 0);
    // SAFETY: argv and envp are null-terminated arrays of C strings that outlive the call.
    unsafe {
        let error =
            libc::posix_spawn(&mut pid, argv[0], null(), null(), argv.as_ptr(), envp.as_ptr());
        assert_eq!(error, 0);
        assert_eq!(libc::waitpid(pid, &mut status, 0), pid);
    }
    assert_eq!(status, 0);
}

fn main() {
    let (threads, start) = (std::thread::available_parallelism().unwrap().get(), Instant::now());
    std::thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| (0..EACH).for_each(|_| spawn_and_wait(&[c"/bin/sh", c"-c", c"true"])));
        }
    });
    println!("{}", (threads * EACH) as f64 / start.elapsed().as_secs_f64());
}
