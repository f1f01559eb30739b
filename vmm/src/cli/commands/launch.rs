//! The flags that `run` and `restore` share: the VM's name and sockets, and its process's confinement.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use anyhow::Result;
use bellows_confine::broker::Reach;
use bellows_confine::roles::Role;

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
    #[arg(long, value_parser = check_name)]
    id: Option<String>,
    /// Serve the API at this path too
    #[arg(long, value_name = "PATH")]
    api_sock: Option<PathBuf>,
    #[command(flatten)]
    confinement: confinement::Flags,
}

impl Flags {
    /// Runs this command again on the emulated host, where it needs so much `memory` and also uses `paths`.
    pub(super) fn move_over<'a>(
        &'a self,
        reason: &str,
        config: &VmConfig,
        memory: guest_mm::ByteSize,
        paths: impl Iterator<Item = &'a std::path::Path>,
    ) -> Result<u8> {
        self.id.as_deref().map(registry::check_free).transpose()?;
        self.api_sock.as_deref().map(Listener::check_free).transpose()?;
        disk::check_free(&config.drives)?;
        placement::check_devices(reason, config)?;
        placement::move_over(reason, Some(memory), paths.chain(self.api_sock.as_deref()))
    }

    /// Takes the name and the sockets, and confines the process.
    pub(super) fn enter(self, host: Host) -> Result<VmProcess> {
        let chosen = self.api_sock.as_deref().map(Listener::new).transpose()?;
        let reach = if chosen.is_some() { Reach::Clients } else { Reach::Commands };
        let (id, named) = registry::enter(self.id)?;
        let listeners = Vec::from_iter(chosen.into_iter().chain([named]));
        let ours: Vec<BorrowedFd<'_>> = listeners.iter().map(AsFd::as_fd).collect();
        self.confinement.confine(host, Role::Starter, &ours)?;
        Ok(VmProcess { id, listeners, reach, traits: Default::default() })
    }
}
