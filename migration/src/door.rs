//! Takes the streams that come to a destination. A stranger, or another migration's source, is turned away and harms nothing.
//!
//! Threads: one that accepts, and one for each stream, which inherit the first one's rights.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::thread::Builder;
use std::time::Duration;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use rustix::event::PollFlags;
use rustix::net::{Shutdown, shutdown};

use crate::connection::{Patience, TICK};
use crate::message::{Hello, MOST_STREAMS, Purpose, Session, VERSION};
use crate::stream::broken;
use crate::{Connection, Halt, Security, Stream};

/// For a caller to say who it is.
const GREETING: Duration = Duration::from_secs(10);
/// As many as a source dials at once. A further caller takes the place of the earliest, so slow strangers cannot block the door.
const MOST_GREETERS: usize = 2 * MOST_STREAMS + 1;
/// Further callers wait for a thread to end.
const MOST_THREADS: usize = 2 * MOST_GREETERS;

/// Where streams come from. It is readable when one does.
pub trait Listener: AsFd + Send + 'static {
    /// The next one. `BrokenPipe` says that there will be no more.
    fn accept(&self) -> io::Result<OwnedFd>;
}

/// What the door's threads share.
pub(crate) struct Door<F> {
    pub(crate) security: Security,
    /// Closes the door.
    pub(crate) halt: Halt,
    pub(crate) session: OnceLock<Session>,
    /// Those that have yet to say who they are, from the earliest on.
    pub(crate) greeters: Mutex<VecDeque<Arc<OwnedFd>>>,
    /// Gets each stream on its own thread.
    pub(crate) admit: F,
}

impl<F: Fn(Stream, Purpose) + Send + Sync + 'static> Door<F> {
    pub(crate) fn keep(self, listener: impl Listener) {
        let (patience, door) = (Patience { halt: self.halt.clone(), silence: Duration::MAX }, Arc::new(self));
        let mut callers = 0u64;
        while patience.wait(listener.as_fd(), PollFlags::IN).is_ok() && !(door.halt)() {
            let socket = match (Arc::strong_count(&door) <= MOST_THREADS).then(|| listener.accept()) {
                Some(Ok(socket)) => Arc::new(socket),
                Some(Err(error)) if error.kind() == io::ErrorKind::BrokenPipe => return,
                _ => {
                    std::thread::sleep(TICK);
                    continue;
                }
            };
            callers += 1;
            door.line_up(socket.clone());
            let (shared, caller) = (door.clone(), socket.clone());
            let is_worth_a_line = callers <= 8 || callers.is_power_of_two();
            let serve = move || match shared.greet(caller) {
                Ok((stream, purpose)) => (shared.admit)(stream, purpose),
                Err(error) if is_worth_a_line && !(shared.halt)() => tracing::warn!("turned a caller away: {error:#}"),
                Err(_) => {}
            };
            // The source finds its stream closed.
            let _ = Builder::new().name("migration".into()).spawn(serve).inspect_err(|_| door.forget(&socket));
        }
    }

    fn line_up(&self, socket: Arc<OwnedFd>) {
        let mut greeters = self.greeters.lock();
        greeters.push_back(socket);
        if greeters.len() > MOST_GREETERS {
            let _ = greeters.pop_front().map(|earliest| shutdown(earliest, Shutdown::Both));
        }
    }

    fn forget(&self, socket: &Arc<OwnedFd>) {
        self.greeters.lock().retain(|other| !Arc::ptr_eq(other, socket));
    }

    fn greet(&self, socket: Arc<OwnedFd>) -> Result<(Stream, Purpose)> {
        let heard = self.hear(socket.clone());
        self.forget(&socket);
        let (mut stream, purpose) = heard?;
        // The stream's next use meets the same failure.
        let _ = stream.send(&(), &[]);
        Ok((stream, purpose))
    }

    fn hear(&self, socket: Arc<OwnedFd>) -> Result<(Stream, Purpose)> {
        let patience = Patience { halt: self.halt.clone(), silence: GREETING };
        let connection = Connection::sharing(socket, &self.security, patience).map_err(broken)?;
        let mut stream = Stream::new(connection, 0);
        let mut judge = || {
            let Hello { bellows_migration: version, session, purpose } = stream.receive()?.0;
            ensure!(
                version == VERSION,
                "the source speaks version {version} of the protocol, and the destination {VERSION}"
            );
            if purpose == Purpose::Control {
                ensure!(self.session.set(session).is_ok(), "this destination has a guest already");
            }
            ensure!(self.session.get() == Some(&session), "this destination knows no such migration");
            Ok(purpose)
        };
        let purpose = judge().inspect_err(|error| stream.refuse(&format!("{error:#}")))?;
        Ok((stream, purpose))
    }
}
