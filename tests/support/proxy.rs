//! A TCP proxy between one node and its store, which loses and delays what it is told to.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    DropRequest,
    DelayRequest(Duration),
    DropReply,
    DelayReply(Duration),
}

type Trap = (Box<dyn Fn(&[u8]) -> bool + Send>, Fault);

#[derive(Default)]
struct State {
    target: u16,
    is_cut: bool,
    /// Connections from before a cut stay silent for good, as half-open ones do.
    cuts: u64,
    delay: Duration,
    trap: Option<Trap>,
    requests: u64,
    is_closed: bool,
}

pub struct Proxy {
    pub port: u16,
    state: Arc<Mutex<State>>,
}

pub fn contains(bytes: &[u8], part: &[u8]) -> bool {
    memchr::memmem::find(bytes, part).is_some()
}

/// A claim writes a job's record with all bits of its token set, for the store to fill in.
pub fn is_claim(request: &[u8]) -> bool {
    contains(request, b"j\t")
        && contains(request, &[[0xff; 8], [0; 8]].concat()[..14])
        && contains(request, b"|UTC")
}

impl Proxy {
    pub fn to(target: u16) -> Proxy {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Proxy {
            port: listener.local_addr().unwrap().port(),
            state: Arc::new(Mutex::new(State { target, ..State::default() })),
        };
        let state = proxy.state.clone();
        thread::spawn(move || {
            for client in
                listener.incoming().flatten().take_while(|_| !state.lock().unwrap().is_closed)
            {
                let (target, born) = state.lock().map(|state| (state.target, state.cuts)).unwrap();
                let Ok(server) = TcpStream::connect(("127.0.0.1", target)) else { continue };
                let reply_fault = Arc::new(Mutex::new(None));
                for (from, to, is_request) in [(&client, &server, true), (&server, &client, false)]
                {
                    let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    let (state, reply_fault) = (state.clone(), reply_fault.clone());
                    thread::spawn(move || {
                        forward(from, to, is_request, born, &state, &reply_fault)
                    });
                }
            }
        });
        proxy
    }

    pub fn redis_url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Applies `fault` to the next request that matches.
    pub fn trap(&self, matches: impl Fn(&[u8]) -> bool + Send + 'static, fault: Fault) {
        self.state.lock().unwrap().trap = Some((Box::new(matches), fault));
    }

    pub fn has_sprung(&self) -> bool {
        self.state.lock().unwrap().trap.is_none()
    }

    /// Swallows everything, and closes nothing.
    pub fn cut(&self, is_cut: bool) {
        let mut state = self.state.lock().unwrap();
        (state.is_cut, state.cuts) = (is_cut, state.cuts + 1);
    }

    /// Delays everything by this much each way.
    pub fn slow(&self, delay: Duration) {
        self.state.lock().unwrap().delay = delay;
    }

    /// Sends new connections elsewhere.
    pub fn point_at(&self, target: u16) {
        self.state.lock().unwrap().target = target;
    }

    pub fn requests(&self) -> u64 {
        self.state.lock().unwrap().requests
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.lock().unwrap().is_closed = true;
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

fn forward(
    mut from: TcpStream,
    mut to: TcpStream,
    is_request: bool,
    born: u64,
    state: &Mutex<State>,
    reply_fault: &Mutex<Option<Fault>>,
) {
    let _ = to.set_nodelay(true);
    let mut buffer = vec![0; 1 << 18];
    while let Ok(size @ 1..) = from.read(&mut buffer) {
        let mut state = state.lock().unwrap();
        if state.is_cut || state.cuts != born {
            continue;
        }
        state.requests += u64::from(is_request);
        let fault = match is_request {
            true => {
                state.trap.take_if(|(matches, _)| matches(&buffer[..size])).map(|(_, fault)| fault)
            }
            false => reply_fault.lock().unwrap().take(),
        };
        let delay = state.delay;
        drop(state);
        match (fault, is_request) {
            (Some(Fault::DropRequest), _) | (Some(Fault::DropReply), false) => continue,
            (Some(Fault::DelayRequest(delay)), _) | (Some(Fault::DelayReply(delay)), false) => {
                thread::sleep(delay)
            }
            (Some(fault), _) => *reply_fault.lock().unwrap() = Some(fault),
            (None, _) => thread::sleep(delay),
        }
        if to.write_all(&buffer[..size]).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Write);
}
