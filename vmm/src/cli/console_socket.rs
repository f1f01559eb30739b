//! A clone's console, on a socket, and `bellows attach` at the other end of that.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};

use super::{console, output_failed, registry};
use crate::Vm;
use crate::confine::{self, Role};
use crate::process::{self, terminal};

/// The latest output that is kept for the next client.
const BACKLOG: usize = 64 << 10;
/// The pause after the host had no descriptor for a client.
const RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Line {
    client: Option<Arc<UnixStream>>,
    backlog: VecDeque<u8>,
}

/// Takes a guest's output, whether or not anybody listens.
#[derive(Clone, Default)]
pub(super) struct Console(Arc<Mutex<Line>>);

impl Write for Console {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let line = &mut *self.0.lock();
        line.client.take_if(|client| (&**client).write_all(bytes).is_err());
        if line.client.is_none() {
            line.backlog.extend(bytes);
            line.backlog.drain(..line.backlog.len().saturating_sub(BACKLOG));
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Console {
    /// One client at a time, of which each takes over from the last.
    pub(super) fn serve(&self, listener: UnixListener, vm: Arc<Vm>) -> io::Result<()> {
        let (mut console, mut keys, mut typist) = (self.clone(), [0; 4096], None::<Arc<UnixStream>>);
        let serve = move || loop {
            let sockets = [listener.as_fd()].into_iter().chain(typist.as_ref().map(AsFd::as_fd));
            let mut waits = Vec::from_iter(sockets.map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN)));
            let _ = poll(&mut waits, None);
            let [is_called, has_keys] =
                [0, 1].map(|place| waits.get(place).is_some_and(|wait| !wait.revents().is_empty()));
            if has_keys {
                match typist.as_deref().map(|mut client| client.read(&mut keys)) {
                    Some(Ok(count @ 1..)) => vm.send_to_job(&keys[..count]),
                    _ => typist = None,
                }
            } else if is_called && let Ok((client, _)) = listener.accept().inspect_err(|_| std::thread::sleep(RETRY)) {
                // A write that waits for the last client ends with this.
                typist.take().inspect(|last| _ = last.shutdown(Shutdown::Both));
                console.admit(typist.insert(Arc::new(client)).clone());
            }
        };
        confine::spawn(Role::Vsock, "console", serve).map(drop)
    }

    fn admit(&mut self, client: Arc<UnixStream>) {
        let line = &mut *self.0.lock();
        if (&*client).write_all(line.backlog.make_contiguous()).is_ok() {
            (line.client, line.backlog) = (Some(client), VecDeque::new());
        }
    }
}

/// Ends when the clone does, when another client takes over, or when the user leaves.
pub(super) fn attach(id: Option<String>) -> Result<u8> {
    let (id, path) = registry::find_console(id)?;
    let mut stream = UnixStream::connect(&path).with_context(|| format!("cannot reach the console of {id}"))?;
    let mut input = stream.try_clone()?;
    if terminal::is_interactive() {
        process::notice(format_args!("this terminal is now the console of {id}; Ctrl-] and then q leaves it running"));
    }
    console::read_keys(0, move |keys| match keys {
        Some(keys) => _ = input.write_all(keys),
        None => _ = input.shutdown(Shutdown::Write),
    })?;
    let (mut stdout, mut chunk) = (io::stdout(), [0; 4096]);
    while let Ok(count @ 1..) = stream.read(&mut chunk) {
        stdout.write_all(&chunk[..count]).and_then(|()| stdout.flush()).unwrap_or_else(output_failed);
    }
    Ok(0)
}
