//! Messages between a node and its guardian: length, postcard, and now and then descriptors.

use crate::handler::Limits;
use crate::model;
use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

/// A message has at most this many reports, and so descriptors.
pub const MOST_REPORTS: usize = 32;

/// Names an attempt, and marks its processes.
pub type Mark = u64;

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Spawn(Mark, Box<Spawn>, Limits),
    Limit(Mark, Limits),
    /// Passes a signal on to the attempt's process group.
    Signal(Mark, i32),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Spawn {
    pub argv: Vec<OsString>,
    pub unset: Vec<OsString>,
    pub env: Vec<(String, String)>,
    /// `None` is the user's home folder.
    pub workdir: Option<OsString>,
    pub user: Option<String>,
    pub stdin: Option<String>,
    /// Uses the node's own three streams, in place of one pipe for output.
    pub inherit_stdio: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// If it has output, the read end of that pipe is the next of the message's descriptors.
    Started {
        mark: Mark,
        pid: i32,
        has_output: bool,
    },
    Ended(Mark, End),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum End {
    TooLateToStart,
    /// With the shell's exit code for the cause: 127 for not found, else 126.
    CannotStart(i32, String),
    /// `status` is as `waitpid` gives it. `stopped` is whether the guardian had signalled it.
    Exited {
        status: i32,
        stopped: bool,
    },
    GuardianDied,
}

pub fn send(
    mut socket: &UnixStream,
    message: &impl Serialize,
    descriptors: &[OwnedFd],
) -> io::Result<()> {
    let body = model::encode(message);
    let frame = [&(body.len() as u32).to_be_bytes()[..], &body].concat();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_REPORTS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let descriptors: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
    if !descriptors.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
    }
    let sent = retry_on_intr(|| {
        sendmsg(socket, &[IoSlice::new(&frame)], &mut control, SendFlags::empty())
    })?;
    socket.write_all(&frame[sent..])
}

pub fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut length = [0; 4];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_REPORTS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = retry_on_intr(|| {
        recvmsg(socket, &mut [IoSliceMut::new(&mut length)], &mut control, RecvFlags::empty())
    })?;
    let mut descriptors = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            descriptors.extend(rights);
        }
    }
    descriptors.iter().try_for_each(|descriptor| fcntl_setfd(descriptor, FdFlags::CLOEXEC))?;
    socket.read_exact(&mut length[received.bytes..])?;
    let mut body = vec![0; u32::from_be_bytes(length) as usize];
    socket.read_exact(&mut body)?;
    Ok((model::decode(&body).ok_or(io::ErrorKind::InvalidData)?, descriptors))
}
