//! A clone's console, on a socket, and `bellows attach` at the other end of that.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;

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
    /// One client at a time. The next is taken once that has sent all it has.
    pub(super) fn serve(&self, listener: UnixListener, vm: Arc<Vm>) -> io::Result<()> {
        let (mut console, mut keys) = (self.clone(), [0; 4096]);
        let serve = move || {
            for client in listener.incoming() {
                let Ok(client) = client.map(Arc::new).inspect_err(|_| std::thread::sleep(RETRY)) else { continue };
                console.admit(client.clone());
                while let Ok(count @ 1..) = (&*client).read(&mut keys) {
                    vm.send_to_job(&keys[..count]);
                }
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
