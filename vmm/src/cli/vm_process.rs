//! What `run`, `restore`, `receive` and a clone do around their VM: its name, sockets and confinement, and its end.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;
use bellows_confine::broker::{Channel, Fixtures};
use bellows_confine::process::{self, terminal};
use serde::{Deserialize, Serialize};

use super::confinement;
use super::seat::Seat;
use super::succession::{Line, Retired, Succession};
use crate::api::{self, Acceptors, Listener, Monitor, Serving};
use crate::snapshot::Load;
use crate::vm::INPUT_PATIENCE;
use crate::vm::job::Pipes;
use crate::{Exit, Metadata, Options, Vm};

/// The exit status when the guest ends without one from its command.
pub(super) const NO_STATUS: u8 = 125;

/// A confined process whose sockets wait for its VM.
pub(super) struct VmProcess {
    pub(super) id: String,
    pub(super) listeners: Vec<Listener>,
    /// What its broker keeps beside those of the VM.
    pub(super) fixtures: Fixtures,
    pub(super) traits: Traits,
}

/// What stays true of a VM through its rollbacks.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(super) struct Traits {
    /// Its user waits for the status of a command, so a guest that ends without one has failed.
    pub(super) owes_a_status: bool,
    /// It is a clone that has been given names of its own.
    pub(super) has_own_identity: bool,
}

impl Traits {
    /// For [`conclude`].
    pub(super) fn too_early(self) -> Option<&'static str> {
        self.owes_a_status.then_some("before the command ended")
    }
}

/// A process whose API is served.
pub(super) struct Hosting {
    succession: Arc<Succession>,
    serving: Serving,
}

/// One whose API is served before it has a VM.
pub(super) struct Lobby {
    process: VmProcess,
    pub(super) monitor: Arc<Monitor>,
    serving: Serving,
    acceptors: Acceptors,
    /// The API waits for this to be dropped, so that no client finds the VM paused.
    pub(super) starting: Option<mpsc::Sender<()>>,
}

impl VmProcess {
    /// Serves the API for the VM in `seat`, and lets the guest run if it is to.
    pub(super) fn open(self, seat: &Seat, resume: bool) -> io::Result<Hosting> {
        self.serve(seat.vm().metadata().clone())?.admit(None, seat, resume, |_| Ok(()))
    }

    /// For a VM that is to have this `metadata`.
    pub(super) fn serve(self, metadata: Arc<Metadata>) -> io::Result<Lobby> {
        let (monitor, (starting, started)) = (Monitor::vacant(self.id.clone(), metadata), mpsc::channel());
        let listeners = self.listeners.iter().map(Listener::try_clone).collect::<io::Result<Vec<_>>>()?;
        let (serving, acceptors) = api::serve(listeners, &monitor, api::LONGEST_BODY, move || _ = started.recv())?;
        Ok(Lobby { process: self, monitor, serving, acceptors, starting: Some(starting) })
    }
}

impl Lobby {
    /// As [`VmProcess::open`], for a process that may have a `line` to a keeper. It does `last` before it gives up its rights.
    pub(super) fn admit(
        self,
        line: Option<Arc<Line>>,
        seat: &Seat,
        resume: bool,
        last: impl FnOnce(&Hosting) -> io::Result<()>,
    ) -> io::Result<Hosting> {
        let (Self { process, monitor, serving, acceptors, starting: _starting }, vm) = (self, seat.vm());
        let VmProcess { id, listeners, fixtures, traits } = process;
        let succession = Arc::new(Succession::new((id, traits), seat.clone(), (listeners, acceptors), line));
        monitor.occupy(&vm, succession.clone());
        let hosting = Hosting { succession, serving };
        last(&hosting)?;
        confinement::tighten(&vm, fixtures)?;
        if resume {
            vm.resume();
        }
        Ok(hosting)
    }
}

impl Hosting {
    pub(super) fn succession(&self) -> Arc<Succession> {
        self.succession.clone()
    }

    /// For a VM that has ended: whether that was for a rollback. It waits for one that is under way.
    pub(super) fn is_retired(&self) -> bool {
        self.succession.outcome.lock().is_some()
    }

    /// For a VM that has ended: the exit status that `here` gives. After a rollback it is that of the successor, whose output goes
    /// to `outputs` meanwhile.
    pub(super) fn finish(self, vm: Arc<Vm>, outputs: Pipes, here: impl FnOnce(&Vm) -> Result<u8>) -> Result<u8> {
        let outcome = self.succession.outcome.lock().take();
        let Some(Retired::Keeper(line, _backends)) = outcome else { return here(&vm) };
        drop(here);
        api::await_answers();
        self.serving.end();
        vm.finish_output();
        // Input that waits for the VM lets go of it within a moment, on a thread that could not stop it.
        let deadline = Instant::now() + 10 * INPUT_PATIENCE;
        while Arc::strong_count(&vm) > 1 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        drop(vm);
        process::trim();
        line.relay(outputs).inspect(|_| terminal::restore())
    }
}

/// That of a process which a broker has started. Its input is empty afterwards.
pub(super) fn channel_on_stdin() -> io::Result<Channel> {
    let channel = io::stdin().as_fd().try_clone_to_owned()?.into();
    let nothing = File::open("/dev/null").map(OwnedFd::from).or_else(|_| io::pipe().map(|pipe| pipe.0.into()))?;
    Ok(rustix::stdio::dup2_stdin(nothing).map(|()| channel)?)
}

/// This process's own.
pub(super) fn standard_outputs() -> Pipes {
    [Box::new(io::stdout()), Box::new(io::stderr())]
}

/// The exit status for a guest that has ended by itself, perhaps `too_early`.
pub(super) fn conclude(vm: &Vm, exit: Exit, too_early: Option<&str>) -> Result<u8> {
    terminal::restore();
    match (exit, too_early) {
        (Exit::Failed(error), _) => return Err(error.into()),
        (Exit::Migrated, _) => {
            process::notice("the guest has moved to another monitor, where its output goes from now on");
            return Ok(0);
        }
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

pub(super) type OnExit = Box<dyn FnOnce(Exit) + Send>;

/// A paused VM, and the channel that tells of its end or its job's.
pub(super) fn restore_paused(
    load: Load,
    options: impl FnOnce(OnExit) -> Options,
    pipes: Pipes,
) -> Result<(Arc<Vm>, mpsc::Receiver<Ending>)> {
    let (on_exit, on_status, ending) = endings();
    Ok((Arc::new(load.restore_with_job(options(on_exit), pipes, on_status)?), ending))
}

/// What a VM calls at its end, what its job does, and the channel that tells of either.
pub(super) fn endings() -> (OnExit, impl FnOnce(u8) + Send + 'static, mpsc::Receiver<Ending>) {
    let (ended, ending) = mpsc::channel();
    let finished = ended.clone();
    let on_exit = move |exit| _ = ended.send(Ending::Guest { exit, command_started: true });
    (Box::new(on_exit), move |status| _ = finished.send(Ending::Status(status)), ending)
}

/// Returns the exit status.
pub(super) fn finish(vm: &Vm, ending: Ending, traits: Traits) -> Result<u8> {
    vm.finish_output();
    match ending {
        Ending::Status(status) => Ok(status),
        Ending::Guest { exit, .. } => conclude(vm, exit, traits.too_early()),
    }
}
