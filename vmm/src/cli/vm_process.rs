//! What `run`, `restore` and a clone do around their VM: its name, sockets and confinement, and its end.

use std::io;
use std::sync::{Arc, mpsc};

use anyhow::Result;
use bellows_confine::broker::Reach;
use bellows_confine::process::{self, terminal};

use super::confinement;
use crate::api::{self, Listener, Monitor};
use crate::snapshot::Load;
use crate::vm::job::Pipes;
use crate::{Exit, Options, Vm};

/// The exit status when the guest ends without one from its command.
const NO_STATUS: u8 = 125;

/// A confined process whose sockets wait for its VM.
pub(super) struct VmProcess {
    pub(super) id: String,
    pub(super) listeners: Vec<Listener>,
    pub(super) reach: Reach,
}

impl VmProcess {
    /// Serves the API, and lets the guest run if it is to.
    pub(super) fn open(self, vm: &Arc<Vm>, resume: bool) -> io::Result<()> {
        // The API waits for the channel to close, so that no client finds the VM paused.
        let (_starting, started) = mpsc::channel::<()>();
        api::serve(self.listeners, &Monitor::of(self.id, vm.clone()), api::LONGEST_BODY, move || _ = started.recv())?;
        confinement::tighten(vm, self.reach);
        if resume {
            vm.resume();
        }
        Ok(())
    }
}

/// The exit status for a guest that has ended by itself, perhaps `too_early`.
pub(super) fn conclude(vm: &Vm, exit: Exit, too_early: Option<&str>) -> Result<u8> {
    terminal::restore();
    match (exit, too_early) {
        (Exit::Failed(error), _) => return Err(error.into()),
        (Exit::Reboot, _) if vm.reset_was_warm() => {
            process::notice("the guest's kernel has panicked: its reason is above")
        }
        (Exit::Stopped, Some(when)) => process::notice(format_args!("the guest was stopped {when}")),
        (_, Some(when)) => {
            process::notice(format_args!("the guest shut down {when}; --boot-args loglevel=7 shows more"))
        }
        (_, None) => return Ok(0),
    }
    Ok(NO_STATUS)
}

pub(super) enum Ending {
    Status(u8),
    /// The guest ended before the command did.
    Guest {
        exit: Exit,
        command_started: bool,
    },
}

/// A paused VM, and the channel that tells of its end or its job's.
pub(super) fn restore_paused(
    load: Load,
    options: impl FnOnce(Box<dyn FnOnce(crate::Exit) + Send>) -> Options,
    pipes: Pipes,
) -> Result<(Arc<Vm>, mpsc::Receiver<Ending>)> {
    let (ended, ending) = mpsc::channel();
    let finished = ended.clone();
    let options = options(Box::new(move |exit| _ = ended.send(Ending::Guest { exit, command_started: true })));
    let on_status = move |status| _ = finished.send(Ending::Status(status));
    Ok((Arc::new(load.restore_with_job(options, pipes, on_status)?), ending))
}

/// Returns the exit status.
pub(super) fn finish(vm: &Vm, ending: Ending) -> Result<u8> {
    vm.finish_output();
    match ending {
        Ending::Status(status) => Ok(status),
        Ending::Guest { exit, .. } => conclude(vm, exit, None),
    }
}
