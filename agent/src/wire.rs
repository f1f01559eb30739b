//! Moves bytes over one TCP or vsock connection, for tests and benchmarks.

use core::ffi::CStr;
use core::net::{Ipv4Addr, SocketAddrV4};
use core::time::Duration;

use rustix::fd::OwnedFd;
use rustix::fs::OFlags;
use rustix::io::{Errno, read};
use rustix::net::{self, AddressFamily, Shutdown, SocketAddrAny, SocketFlags, sockopt};
use rustix::process::Signal;

use crate::sys::{self, ANY_CID, Error, HOST_CID, SignalSet};
use crate::text::{complain, shown};

const USAGE: &str = "usage: wire tcp listen PORT | tcp connect IPV4 PORT | vsock listen PORT | vsock connect PORT\n\
    and then: send FILE | receive FILE | echo";
const CHUNK: usize = 128 << 10;
const LINGER_SECONDS: u32 = 60;

enum Task {
    Send(&'static CStr),
    Receive(&'static CStr),
    Echo,
}

struct Request {
    listens: bool,
    address: SocketAddrAny,
    task: Task,
}

/// What could not be done, to what, and why.
struct Failure(&'static str, &'static CStr, Error);

fn cannot(verb: &'static str, object: &'static CStr) -> impl Fn(Error) -> Failure {
    move |error| Failure(verb, object, error)
}

impl Request {
    fn parse(arguments: &mut dyn Iterator<Item = &'static CStr>) -> Option<Self> {
        let mut word = || arguments.next().map(shown);
        let (family, role) = (word()?, word()?);
        let address = match (family, role) {
            ("tcp", "listen") => SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, word()?.parse().ok()?).into(),
            ("tcp", "connect") => SocketAddrV4::new(word()?.parse().ok()?, word()?.parse().ok()?).into(),
            ("vsock", "listen") => sys::vsock_address(ANY_CID, word()?.parse().ok()?),
            ("vsock", "connect") => sys::vsock_address(HOST_CID, word()?.parse().ok()?),
            _ => return None,
        };
        let task = match word()? {
            "send" => Task::Send(arguments.next()?),
            "receive" => Task::Receive(arguments.next()?),
            "echo" => Task::Echo,
            _ => return None,
        };
        arguments.next().is_none().then_some(Self { listens: role == "listen", address, task })
    }

    fn open_socket(&self) -> sys::Result<OwnedFd> {
        let socket = sys::stream_socket(self.address.address_family())?;
        if self.listens {
            sockopt::set_socket_reuseaddr(&socket, true)?;
            net::bind(&socket, &self.address).and_then(|()| net::listen(&socket, 1))?;
        } else {
            net::connect(&socket, &self.address)?;
        }
        Ok(socket)
    }

    fn connection(&self) -> Result<OwnedFd, Failure> {
        if !self.listens {
            return self.open_socket().map_err(cannot("connect to", c"the peer"));
        }
        let listener = self.open_socket().map_err(cannot("listen on", c"the port"))?;
        sys::write_all(sys::stdout(), b"listening\n").map_err(cannot("write", c"standard output"))?;
        net::accept_with(listener, SocketFlags::CLOEXEC).map_err(Error).map_err(cannot("accept", c"a connection"))
    }

    fn carry_out(&self) -> Result<(), Failure> {
        let mut chunk = [0; CHUNK];
        let (receiving, sending) = (cannot("receive from", c"the peer"), cannot("send to", c"the peer"));
        let peer = match self.task {
            Task::Send(path) => {
                let file = sys::open(path, OFlags::RDONLY).map_err(cannot("open", path))?;
                let peer = self.connection()?;
                while let len @ 1.. = sys::fill(&file, &mut chunk).map_err(cannot("read", path))? {
                    sys::write_all(&peer, &chunk[..len]).map_err(&sending)?;
                }
                peer
            }
            Task::Receive(path) => {
                let file = sys::open(path, sys::REPLACE).map_err(cannot("create", path))?;
                let peer = self.connection()?;
                while let len @ 1.. = read(&peer, &mut chunk).map_err(Error).map_err(&receiving)? {
                    sys::write_all(&file, &chunk[..len]).map_err(cannot("write", path))?;
                }
                return Ok(());
            }
            Task::Echo => {
                let peer = self.connection()?;
                while let len @ 1.. = read(&peer, &mut chunk).map_err(Error).map_err(&receiving)? {
                    sys::write_all(&peer, &chunk[..len]).map_err(&sending)?;
                }
                peer
            }
        };
        self.hang_up(peer, &mut chunk).map_err(cannot("close", c"the connection"))
    }

    /// Waits for the peer, since the guest may end next and take unsent bytes with it.
    fn hang_up(&self, peer: OwnedFd, scratch: &mut [u8]) -> sys::Result {
        if self.address.address_family() == AddressFamily::INET {
            net::shutdown(&peer, Shutdown::Write)?;
            while read(&peer, &mut *scratch)? > 0 {}
            // A peer that closed early has yet to take the rest, or to refuse it.
            while sys::unacknowledged(&peer)? > 0 {
                sockopt::socket_error(&peer)??;
                sys::sleep(1);
            }
            return Ok(());
        }
        // Firecracker tells the host's socket nothing of a half-closed connection, so this closes all.
        sockopt::set_socket_linger(&peer, Some(Duration::from_secs(LINGER_SECONDS.into())))?;
        let start = sys::now();
        drop(peer);
        if (sys::now() - start) / 1_000_000_000 < LINGER_SECONDS.into() { Ok(()) } else { Err(Errno::TIMEDOUT.into()) }
    }
}

/// 0 if all went well, 1 for a failure, and 2 for wrong arguments.
pub fn run(arguments: &mut dyn Iterator<Item = &'static CStr>) -> u8 {
    let Some(request) = Request::parse(arguments) else {
        complain(format_args!("{USAGE}"));
        return 2;
    };
    sys::set_signal_mask(SignalSet::only(Signal::PIPE));
    let Err(Failure(verb, object, error)) = request.carry_out() else { return 0 };
    complain(format_args!("wire: cannot {verb} {}: {error}", shown(object)));
    1
}
