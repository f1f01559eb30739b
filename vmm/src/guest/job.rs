//! Runs one command in a guest. The agent is laid over whatever initrd the guest has, and is its init.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};

use anyhow::Result;

use super::ports::Ports;
use super::{AGENT, AGENT_PATH, Archive, protocol};
use crate::config::VmConfig;
use crate::process::terminal::WindowSize;
use crate::vm::Instruments;
use crate::{Error, Exit, Host, Options, Vm};

pub(crate) const BOOT_ARGS: &str = concat!(
    "console=ttyS0 loglevel=3 pci=off swiotlb=noforce 8250.nr_uarts=1 ",
    // A panic ends the guest at once, and is the only thing that resets it warm.
    "panic=-1 reboot=k,panic_warm ",
    // Unplugging is dependable only if plugged memory holds nothing that cannot move.
    "memhp_default_state=online_movable ",
    // A kernel that zeroes what it allocates touches every page just before it gives that back.
    "init_on_alloc=0",
);

/// Where a command's input and output go.
pub(crate) enum Streams {
    /// It runs on the serial console, which is a terminal of this size.
    Terminal(WindowSize),
    /// It gets pipes, and the console carries the kernel's messages alone.
    Pipes { stdout: Box<dyn Write + Send>, stderr: Box<dyn Write + Send> },
}

pub(crate) struct Job {
    pub(crate) command: Vec<OsString>,
    pub(crate) streams: Streams,
    pub(crate) instruments: Instruments,
}

pub(crate) enum Ending {
    Status(u8),
    /// The guest ended before the command did.
    Guest {
        exit: Exit,
        command_started: bool,
    },
}

impl Job {
    pub(crate) fn new(command: Vec<OsString>, streams: Streams) -> Self {
        Self { command, streams, instruments: Instruments::default() }
    }
    fn overlay(&self) -> Vec<u8> {
        let (mode, size, term) = match self.streams {
            Streams::Terminal(size) => (protocol::ON_TERMINAL, size, std::env::var("TERM").unwrap_or("linux".into())),
            Streams::Pipes { .. } => (protocol::ON_PIPES, WindowSize::default(), "dumb".into()),
        };
        let mut job = format!("{mode}\0{}\0{}\0TERM={term}\0", size.rows, size.columns).into_bytes();
        job.extend(self.command.iter().flat_map(|word| word.as_bytes().iter().chain(&[0])));
        let mut archive = Archive::default();
        archive.file(AGENT_PATH, AGENT);
        archive.file(&protocol::JOB_FILE.to_string_lossy(), &job);
        archive.finish()
    }

    /// Boots `config` with the agent as its init. `on_output_error` hears of a sink that fails.
    pub(crate) fn start(
        self,
        config: &VmConfig,
        host: Host,
        console: impl Write + Send + 'static,
        on_output_error: fn(io::Error),
    ) -> Result<(Session, mpsc::Receiver<Ending>), Error> {
        self.prepare(config, host, console, on_output_error).inspect(|(session, _)| session.vm.resume())
    }

    /// The same, but the VM is paused before its first instruction.
    pub(crate) fn prepare(
        self,
        config: &VmConfig,
        host: Host,
        console: impl Write + Send + 'static,
        on_output_error: fn(io::Error),
    ) -> Result<(Session, mpsc::Receiver<Ending>), Error> {
        let overlay = self.overlay();
        let pipes = match self.streams {
            Streams::Terminal(_) => None,
            Streams::Pipes { stdout, stderr } => Some([stdout, stderr]),
        };
        let (ended, ending) = mpsc::channel();
        let finished = ended.clone();
        let ports = Ports::new(pipes, on_output_error, move |status| _ = finished.send(Ending::Status(status)))?;
        let watched = ports.clone();
        let on_exit = move |exit| _ = ended.send(Ending::Guest { exit, command_started: watched.started.load(SeqCst) });
        let mut options = Options::new(console, on_exit);
        (options.host, options.overlay, options.on_console_error) = (host, overlay, on_output_error);
        options.instruments = self.instruments;
        options.job = Some(ports);

        let mut config = config.clone();
        let given = config.boot_source.boot_args.unwrap_or_default();
        config.boot_source.boot_args = Some(format!("rdinit={AGENT_PATH} {given}"));
        Ok((Session { vm: Arc::new(Vm::paused(&config, options)?) }, ending))
    }
}

/// A guest that runs a job.
#[derive(Clone)]
pub(crate) struct Session {
    pub(crate) vm: Arc<Vm>,
}

impl Session {
    /// Feeds the input pipe. No bytes mean its end.
    pub(crate) fn send(&self, bytes: &[u8]) {
        self.vm.send_to_job(bytes);
    }

    /// Waits until all output so far has been written.
    pub(crate) fn flush(&self) {
        self.vm.finish_output();
    }
}
