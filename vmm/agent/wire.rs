//! Moves bytes over one TCP or vsock connection, for tests and benchmarks.

use core::ffi::CStr;
use core::net::Ipv4Addr;

use crate::runtime::{complain, shown};
use crate::sys::{self, Address, Errno, Fd};

const USAGE: &str = "usage: wire tcp listen PORT | tcp connect IPV4 PORT | vsock listen PORT | vsock connect PORT\n\
    and then: send FILE | receive FILE | echo";
const CHUNK: usize = 128 << 10;
const HOST_CID: u32 = 2;
const ANY_CID: u32 = u32::MAX;
const LINGER_SECONDS: u32 = 60;

enum Task {
    Send(&'static CStr),
    Receive(&'static CStr),
    Echo,
}

struct Request {
    listens: bool,
    address: Address,
    task: Task,
}

/// What could not be done, to what, and why.
struct Failure(&'static str, &'static CStr, Errno);

fn cannot(verb: &'static str, object: &'static CStr) -> impl Fn(Errno) -> Failure {
    move |error| Failure(verb, object, error)
}

impl Request {
    fn parse(arguments: &mut dyn Iterator<Item = &'static CStr>) -> Option<Self> {
        let mut word = || arguments.next().map(shown);
        let (family, role) = (word()?, word()?);
        let address = match (family, role) {
            ("tcp", "listen") => Address::Tcp(Ipv4Addr::UNSPECIFIED, word()?.parse().ok()?),
            ("tcp", "connect") => Address::Tcp(word()?.parse().ok()?, word()?.parse().ok()?),
            ("vsock", "listen") => Address::Vsock { cid: ANY_CID, port: word()?.parse().ok()? },
            ("vsock", "connect") => Address::Vsock { cid: HOST_CID, port: word()?.parse().ok()? },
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

    fn connection(&self) -> Result<Fd, Failure> {
        if !self.listens {
            return Fd::connect(self.address).map_err(cannot("connect to", c"the peer"));
        }
        let listener = Fd::listen(self.address).map_err(cannot("listen on", c"the port"))?;
        Fd::STDOUT.write_all(b"listening\n").map_err(cannot("write", c"standard output"))?;
        (listener.accept().map_err(cannot("accept", c"a connection")), listener.close()).0
    }

    fn carry_out(&self) -> Result<(), Failure> {
        let mut chunk = [0; CHUNK];
        let (receiving, sending) = (cannot("receive from", c"the peer"), cannot("send to", c"the peer"));
        let peer = match self.task {
            Task::Send(path) => {
                let file = Fd::open(path, sys::READ_ONLY).map_err(cannot("open", path))?;
                let peer = self.connection()?;
                while let len @ 1.. = file.fill(&mut chunk).map_err(cannot("read", path))? {
                    peer.write_all(&chunk[..len]).map_err(&sending)?;
                }
                peer
            }
            Task::Receive(path) => {
                let file = Fd::open(path, sys::REPLACE).map_err(cannot("create", path))?;
                let peer = self.connection()?;
                while let len @ 1.. = peer.read(&mut chunk).map_err(&receiving)? {
                    file.write_all(&chunk[..len]).map_err(cannot("write", path))?;
                }
                return Ok(());
            }
            Task::Echo => {
                let peer = self.connection()?;
                while let len @ 1.. = peer.read(&mut chunk).map_err(&receiving)? {
                    peer.write_all(&chunk[..len]).map_err(&sending)?;
                }
                peer
            }
        };
        self.hang_up(peer, &mut chunk).map_err(cannot("close", c"the connection"))
    }

    /// Waits for the peer, since the guest may end next and take unsent bytes with it.
    fn hang_up(&self, peer: Fd, scratch: &mut [u8]) -> sys::Result {
        if let Address::Tcp(..) = self.address {
            peer.stop_sending()?;
            while peer.read(scratch)? > 0 {}
            // A peer that closed early has yet to take the rest, or to refuse it.
            while peer.unacknowledged()? > 0 {
                peer.take_error()?;
                sys::sleep(1);
            }
            return Ok(());
        }
        // Firecracker tells the host's socket nothing of a half-closed connection, so this closes all.
        peer.linger(LINGER_SECONDS)?;
        let start = sys::now();
        peer.close();
        if (sys::now() - start) / 1_000_000_000 < LINGER_SECONDS.into() { Ok(()) } else { Err(sys::TIMED_OUT) }
    }
}

/// 0 if all went well, 1 for a failure, and 2 for wrong arguments.
pub fn run(arguments: &mut dyn Iterator<Item = &'static CStr>) -> u8 {
    let Some(request) = Request::parse(arguments) else {
        complain(format_args!("{USAGE}"));
        return 2;
    };
    sys::set_signal_mask(1 << (sys::SIGPIPE - 1));
    let Err(Failure(verb, object, error)) = request.carry_out() else { return 0 };
    complain(format_args!("wire: cannot {verb} {}: {error}", shown(object)));
    1
}
