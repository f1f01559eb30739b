//! `bellows pager`: a userfaultfd handler for any monitor that speaks Firecracker's handshake.
//!
//! Threads: one accepts, one serves each monitor, one waits for the end of a recording, and one for a writer of the file.

mod handshake;
mod memory;
mod monitor;
mod roster;
mod working_set;

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread::{self, Builder};
use std::time::Duration;

use anyhow::{Context, Result};
use bellows_confine::process::{self, notice, one_line};
use bellows_confine::socket::{self, Purpose};
use clap::Args;
use guest_mm::handler::{Handler, Served};
use parking_lot::Mutex;
use rustix::net::sockopt::set_socket_passcred;

use super::seconds;
use handshake::Attachments;
use memory::Memory;
use monitor::Monitor;
use roster::Visit;
use working_set::Draft;

/// The pause after a connection that could not be taken, as for want of descriptors.
const RETRY: Duration = Duration::from_secs(1);

#[derive(Args)]
pub(in crate::cli) struct Flags {
    /// Where to listen: the `backend_path` of a load with the Uffd back end
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    /// The snapshot's memory file
    #[arg(long, value_name = "PATH")]
    mem_file: PathBuf,
    /// Prefetch this working set for each monitor
    #[arg(long, value_name = "PATH")]
    working_set: Option<PathBuf>,
    /// Write the working set first, from what the first monitor touches in this time
    #[arg(long, value_name = "SECONDS", requires = "working_set", value_parser = seconds::parse)]
    record: Option<Duration>,
}

struct Service {
    memory: Memory,
    working_set: Option<PathBuf>,
    /// The first monitor takes it.
    draft: Mutex<Option<Draft>>,
}

pub(super) fn pager(Flags { socket: path, mem_file, working_set, record }: Flags) -> Result<u8> {
    let memory = Memory::open(&mem_file).with_context(|| format!("cannot serve {mem_file:?}"))?;
    let draft =
        working_set.as_ref().zip(record).map(|(path, length)| Draft::new(path, length, &mem_file)).transpose()?;
    let service = Arc::new(Service { memory, working_set, draft: draft.into() });
    // Whoever can connect can read the guest's memory, so the socket is its owner's alone.
    let listener = socket::create(&path, Purpose::Api, || socket::bind(&path, Purpose::Api))
        .with_context(|| format!("cannot listen at {path:?}"))?;
    set_socket_passcred(&listener, true)?;
    let ready = format!("serving {mem_file:?} at {path:?}");
    process::intercept_signals(move |signal| {
        if signal != libc::SIGWINCH {
            roster::on_signal(signal, &path);
        }
        true
    });
    notice(ready);
    loop {
        let started = listener.accept().and_then(|(socket, _)| {
            let (service, visit) = (service.clone(), Visit::begin());
            Builder::new().name("pager".into()).spawn(move || service.attend(socket, &visit))
        });
        if let Err(error) = started {
            notice(format_args!("cannot take a connection: {error}"));
            thread::sleep(RETRY);
        }
    }
}

impl Service {
    fn attend(&self, socket: UnixStream, visit: &Visit) {
        let mut attached = Attachments::default();
        let Some(regions) = handshake::read(&socket, &mut attached).transpose() else { return };
        // A caller that has sent no descriptor waits for no page.
        let Some(uffd) = attached.descriptors.first() else {
            let cause = regions.map_or_else(|error| one_line(&*error), |_| "the handshake has no userfaultfd".into());
            return notice(format_args!("refused a connection: {cause}"));
        };
        let monitor = visit.admit(Monitor::new(socket, attached.sender, attached.asks_for_file));
        // The original stays open until the monitor is stopped: without any, its absent pages would be zeros.
        let handler = regions.and_then(|regions| {
            monitor.show(&self.memory.served.file()).context("cannot show it the memory file")?;
            Ok(Handler::new(&self.memory.served, uffd.try_clone()?, &regions)?)
        });
        if let Err(error) = handler.and_then(|handler| self.serve(handler, &monitor)) {
            monitor.stop(one_line(&*error));
        }
    }

    fn serve(&self, mut handler: Handler, monitor: &Monitor) -> Result<()> {
        notice(format_args!("serving {monitor}"));
        let draft = self.draft.lock().take();
        thread::scope(|scope| {
            let (_serving, served) = mpsc::channel();
            if let Some(draft) = draft {
                let recorder = handler.record();
                Builder::new().name("recorder".into()).spawn_scoped(scope, || draft.complete(recorder, served))?;
            } else if let Some(path) = &self.working_set {
                working_set::prefetch(&mut handler, path, &self.memory);
            }
            let Served { faults, filled, removed, .. } = handler.serve(monitor.end())?;
            notice(format_args!("{monitor} has gone: {faults} faults, {filled} filled, {removed} removed"));
            Ok(())
        })
    }
}
