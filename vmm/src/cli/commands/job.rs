//! Runs one command in a guest. The agent is laid over whatever initrd the guest has, and is its init.

use std::ffi::OsString;
use std::io::{self, Write};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};

use anyhow::Result;
use bellows_confine::process::terminal::WindowSize;
use bellows_images::{AGENT_PATH, BOOT_ARGS, Images, job_overlay};

use crate::agent::Command;
use crate::cli::vm_process::Ending;
use crate::config::{BootSource, VmConfig};
use crate::vm::Instruments;
use crate::vm::job::Ports;
use crate::{Host, Options, Vm};

/// The default guest, which is downloaded the first time.
pub(super) fn default_boot_source() -> Result<BootSource> {
    let Images { kernel, initrd, .. } = Images::prepare()?;
    Ok(BootSource { kernel_image_path: kernel, initrd_path: Some(initrd), boot_args: Some(BOOT_ARGS.into()) })
}

/// Where a command's input and output go.
pub(super) enum Streams {
    /// It runs on the serial console, which is a terminal of this size.
    Terminal(WindowSize),
    /// It gets pipes, and the console carries the kernel's messages alone.
    Pipes { stdout: Box<dyn Write + Send>, stderr: Box<dyn Write + Send> },
}

pub(super) struct Job {
    pub(super) command: Command,
    /// What the agent sets up first, by its names for that.
    pub(super) preparations: Vec<&'static str>,
    pub(super) streams: Streams,
    pub(super) instruments: Instruments,
}

impl Job {
    pub(super) fn new(words: Vec<OsString>, streams: Streams) -> Self {
        Self {
            command: Command { words, ..Command::default() },
            preparations: Vec::new(),
            streams,
            instruments: Instruments::default(),
        }
    }

    /// Boots `config` with the agent as its init. `on_output_error` hears of a sink that fails.
    pub(super) fn start(
        self,
        config: &VmConfig,
        host: Host,
        console: impl Write + Send + 'static,
        on_output_error: fn(io::Error),
    ) -> Result<(Session, mpsc::Receiver<Ending>)> {
        self.prepare(config, host, console, on_output_error).inspect(|(session, _)| session.vm.resume())
    }

    /// The same, but the VM is paused before its first instruction.
    pub(super) fn prepare(
        self,
        config: &VmConfig,
        host: Host,
        console: impl Write + Send + 'static,
        on_output_error: fn(io::Error),
    ) -> Result<(Session, mpsc::Receiver<Ending>)> {
        let (terminal, pipes) = match self.streams {
            Streams::Terminal(size) => (Some(size), None),
            Streams::Pipes { stdout, stderr } => (None, Some([stdout, stderr])),
        };
        let mut settings = Command { terminal, ..self.command }.settings()?;
        self.preparations.into_iter().try_for_each(|name| settings.add_if(true, name).map(drop))?;
        let overlay = job_overlay(settings.as_bytes());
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
pub(super) struct Session {
    pub(super) vm: Arc<Vm>,
}

impl Session {
    /// Feeds the input pipe. No bytes mean its end.
    pub(super) fn send(&self, bytes: &[u8]) {
        self.vm.send_to_job(bytes);
    }

    /// Waits until all output so far has been written.
    pub(super) fn flush(&self) {
        self.vm.finish_output();
    }
}
