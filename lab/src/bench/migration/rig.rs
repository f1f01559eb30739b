//! Two address spaces in one process, and TLS on loopback between them.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread::scope;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bellows_migration::*;
use guest_mm::{AddressSpace, PageSet};
use parking_lot::{Mutex, MutexGuard};

const PATIENCE: Duration = Duration::from_secs(60);

struct Door(TcpListener);

fn undelayed(socket: TcpStream) -> io::Result<OwnedFd> {
    socket.set_nodelay(true).map(|()| socket.into())
}

impl AsFd for Door {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Listener for Door {
    fn accept(&self) -> io::Result<OwnedFd> {
        undelayed(self.0.accept()?.0)
    }
}

/// The destination's end, and what the source needs.
fn link() -> Result<((Door, Security), SocketAddr, Security)> {
    let (credentials, listener) = (issue(&["localhost".into()])?, TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?);
    let address = listener.local_addr()?;
    Ok(((Door(listener), credentials.for_listening()?), address, credentials.for_dialling("localhost")?))
}

fn dial(address: SocketAddr) -> io::Result<OwnedFd> {
    undelayed(TcpStream::connect(address)?)
}

/// The plain way: all of it over one connection, straight from one mapping into the other.
pub(super) fn stream_all(from: &[u8], to: &mut [u8]) -> Result<()> {
    let ((door, listening), address, dialling) = link()?;
    let open = |socket, security| Connection::new(socket, security, Arc::new(|| false), PATIENCE);
    scope(|scope| {
        let reader = scope.spawn(|| open(door.accept()?, &listening)?.read_exact(to));
        let mut connection = open(dial(address)?, &dialling)?;
        connection.write_all(from).and_then(|()| connection.flush())?;
        Ok(reader.join().expect("no benchmark panics")?)
    })
}

/// Its vCPU holds `turn` for each step. Nothing brakes it.
struct Machine<'a> {
    space: &'a AddressSpace,
    turn: &'a Mutex<()>,
    paused: Option<(MutexGuard<'a, ()>, Instant)>,
}

impl Guest for Machine<'_> {
    fn take_written(&mut self) -> Result<PageSet> {
        let _at_rest = self.turn.lock();
        Ok(self.space.take_dirty().unwrap_or_default())
    }

    fn pause(&mut self) -> Result<PageSet> {
        let since = Instant::now();
        self.paused = Some((self.turn.lock(), since));
        Ok(self.space.take_dirty().unwrap_or_default())
    }

    fn resume(&mut self) {
        self.paused = None;
    }

    fn paused_for(&self) -> Duration {
        self.paused.as_ref().map_or(Duration::ZERO, |paused| paused.1.elapsed())
    }

    fn brake(&self, _: bool) {}
}

pub(super) struct Times {
    /// Until the destination has all memory.
    pub(super) whole: Duration,
    /// From the start of the last pause until the destination may run the guest.
    pub(super) downtime: Duration,
    pub(super) status: Status,
}

/// The guest runs at the source for as long as it gets its `turn`, which it never does again. `run_there` is called beside the rest of the copy.
pub(super) fn migrate(
    plan: Plan,
    (from, turn): (&AddressSpace, &Mutex<()>),
    to: &Arc<AddressSpace>,
    run_there: impl FnOnce(&Migration) + Send,
) -> Result<Times> {
    let ((door, address, security), outgoing, incoming, outline) =
        (link()?, Migration::outgoing(), Migration::incoming(), from.outline());
    let (mut machine, start) = (Machine { space: from, turn, paused: None }, Instant::now());
    let dial = || dial(address);
    let receive = || {
        let (mut receiver, _) =
            Receiver::await_offer(&incoming, door, |door| std::thread::Builder::new().spawn(door).map(drop))?;
        receiver.accept(&[]).and_then(|()| receiver.copy(to, |_| Ok(())))?;
        receiver.lay_out(to, &outline)?;
        let mut handover = receiver.into_handover();
        handover.await_verdict()?;
        let runs = Instant::now();
        let whole = scope(|scope| {
            scope.spawn(|| run_there(&incoming));
            handover.finish(to).map(|()| start.elapsed()).inspect_err(|_| incoming.end())
        })?;
        handover.linger();
        anyhow::Ok((runs, whole))
    };
    let (runs, whole) = scope(|scope| {
        let receiver = scope.spawn(receive);
        let (mut sender, _) = Sender::offer(&outgoing, (&dial, security), plan, &[]).inspect_err(|_| incoming.end())?;
        sender.copy(from, &mut machine, &mut ())?;
        if let Outcome::Stayed(cause) | Outcome::Abandoned(cause) = sender.hand_over(from, &mut machine, &[]) {
            return Err(cause);
        }
        receiver.join().expect("no benchmark panics")
    })?;
    let Some((for_good, since)) = machine.paused else { bail!("the guest runs on both sides") };
    std::mem::forget(for_good);
    Ok(Times { whole, downtime: runs - since, status: outgoing.status() })
}
