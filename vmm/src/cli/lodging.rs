//! What `run`, `restore` and a clone do around their VM: its name, sockets and confinement, and its end.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use anyhow::Result;

use super::{placement, registry};
use crate::api::{self, Listener, Monitor};
use crate::broker::Reach;
use crate::config::{VmConfig, check_name};
use crate::process::{self, terminal};
use crate::{Exit, Host, Vm, confine, disk};

/// The exit status when the guest ends without one from its command.
const NO_STATUS: u8 = 125;

#[derive(clap::Args)]
#[group(id = "lodging")]
pub(super) struct Flags {
    /// The name by which other commands know it [default: vm1, vm2 and so on]
    #[arg(long, value_parser = check_name)]
    id: Option<String>,
    /// Serve the API at this path too
    #[arg(long, value_name = "PATH")]
    api_sock: Option<PathBuf>,
    #[command(flatten)]
    confinement: confine::Flags,
}

/// A confined process whose sockets wait for its VM.
pub(super) struct Lodging {
    pub(super) id: String,
    pub(super) listeners: Vec<Listener>,
    pub(super) reach: Reach,
}

impl Flags {
    /// Runs this command again on the emulated host, where it also uses `paths`.
    pub(super) fn move_over<'a>(
        &'a self,
        reason: &str,
        config: &VmConfig,
        paths: impl Iterator<Item = &'a std::path::Path>,
    ) -> Result<u8> {
        self.id.as_deref().map(registry::check_free).transpose()?;
        self.api_sock.as_deref().map(Listener::check_free).transpose()?;
        disk::check_free(&config.drives)?;
        placement::check_devices(reason, config)?;
        placement::move_over(reason, Some(config.max_size()), paths.chain(self.api_sock.as_deref()))
    }

    /// Takes the name and the sockets, and confines the process.
    pub(super) fn settle(self, host: Host) -> Result<Lodging> {
        let chosen = self.api_sock.as_deref().map(Listener::new).transpose()?;
        let reach = if chosen.is_some() { Reach::Clients } else { Reach::Commands };
        let (id, named) = registry::enter(self.id)?;
        let listeners = Vec::from_iter(chosen.into_iter().chain([named]));
        let ours: Vec<BorrowedFd<'_>> = listeners.iter().map(AsFd::as_fd).collect();
        confine::process(self.confinement, host, confine::Role::Starter, &ours)?;
        Ok(Lodging { id, listeners, reach })
    }
}

impl Lodging {
    /// Serves the API, and lets the guest run if it is to.
    pub(super) fn open(self, vm: &Arc<Vm>, resume: bool) -> io::Result<()> {
        // The API waits for the channel to close, so that no client finds the VM paused.
        let (_starting, started) = mpsc::channel::<()>();
        api::serve(self.listeners, &Monitor::of(self.id, vm.clone()), api::LONGEST_BODY, move || _ = started.recv())?;
        confine::tighten(vm, self.reach);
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
