//! The flags that `run`, `restore` and `receive` share: the VM's name and sockets, and its process's confinement.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use anyhow::Result;
use bellows_confine::roles::Role;

use super::detach::{self, Readiness};
use super::{placement, registry};
use crate::api::Listener;
use crate::cli::confinement;
use crate::cli::vm_process::VmProcess;
use crate::config::{VmConfig, check_name};
use crate::{Host, disk};

#[derive(clap::Args)]
#[group(id = "launch")]
pub(in crate::cli) struct Flags {
    /// The name by which other commands know it [default: vm1, vm2 and so on]
    #[arg(long, visible_alias = "name", value_parser = check_name)]
    id: Option<String>,
    /// Print its name once it is up, and leave it running; `bellows logs` shows its output
    #[arg(long, short = 'd')]
    detach: bool,
    /// With --detach, print a JSON object
    #[arg(long, requires = "detach")]
    json: bool,
    /// Serve the API at this path too
    #[arg(long, value_name = "PATH")]
    api_sock: Option<PathBuf>,
    #[command(flatten)]
    confinement: confinement::Flags,
}

impl Flags {
    /// Whether another process is to run the guest.
    pub(super) fn detaches(&self) -> bool {
        self.detach && detach::name().is_none()
    }

    /// Has one do so. The guest's input is empty, unless that `stays_open`.
    pub(super) fn detach(&self, readiness: Readiness, stays_open: bool) -> Result<u8> {
        detach::start(self.id.as_deref(), readiness, stays_open, self.json)
    }

    /// Runs this command again on the emulated host, where it needs so much `memory`, if that is known, and also uses `paths`.
    pub(super) fn move_over<'a>(
        &'a self,
        reason: &str,
        config: &VmConfig,
        memory: Option<guest_mm::ByteSize>,
        paths: impl Iterator<Item = &'a std::path::Path>,
    ) -> Result<u8> {
        self.id.as_deref().map(registry::check_free).transpose()?;
        self.api_sock.as_deref().map(Listener::check_free).transpose()?;
        self.confinement.custom_filters()?;
        disk::check_free(&config.drives)?;
        placement::check_devices(reason, config)?;
        placement::move_over(reason, memory, paths.chain(self.api_sock.as_deref()))
    }

    /// Takes the name and the sockets, and confines the process. It does `between` with the name before that.
    pub(super) fn enter(self, host: Host, between: impl FnOnce(&str) -> Result<()>) -> Result<VmProcess> {
        let chosen = self.api_sock.as_deref().map(Listener::new).transpose()?;
        let (id, named) = registry::enter(detach::name().filter(|_| self.detach).or(self.id))?;
        between(&id)?;
        let listeners = Vec::from_iter(chosen.into_iter().chain([named]));
        let ours: Vec<BorrowedFd<'_>> = listeners.iter().map(AsFd::as_fd).collect();
        let fixtures = Listener::fixtures(&listeners)?;
        self.confinement.confine(host, Role::Starter, &ours)?;
        Ok(VmProcess { id, listeners, fixtures, traits: Default::default() })
    }
}
