//! What a VM is given by its process, and what it tells that in the end.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use bellows_devices::Overflow;
use guest_mm::Layers;

use super::job::Ports;
use super::{Backends, Instruments};
use crate::disk::{PmemImage, SavedDisks};
use crate::resources::{self, Resources};
use crate::{Error, Host, Metadata};

/// How a VM ended.
#[derive(Debug)]
#[non_exhaustive]
pub enum Exit {
    /// The guest switched itself off.
    PowerOff,
    /// The guest reset the machine, or faulted so badly that the processor did.
    Reboot,
    /// Its owner has stopped it.
    Stopped,
    /// It runs in another monitor now.
    Migrated,
    /// The monitor stopped it.
    Failed(Error),
}

/// How a VM is tied to its process.
pub struct Options {
    /// Decides whether `/dev/kvm` may be opened. A library never moves to the emulated host.
    pub host: Host,
    /// Logs the time until the guest writes the byte 123 to address `0xc0000000`.
    pub boot_timer: bool,
    /// For [`Vm::restore`](super::Vm::restore), what [`cold_path`](crate::config::VmConfig::cold_path) is for a boot.
    pub cold_path: Option<PathBuf>,
    /// What the guest reads, if its configuration has [`mmds`](crate::config::VmConfig::mmds). By default it is empty.
    pub metadata: Arc<Metadata>,
    pub(super) console: Box<dyn Write + Send>,
    pub(super) on_exit: Box<dyn FnOnce(Exit) + Send>,
    pub(crate) resources: &'static dyn Resources,
    /// Those that are open already.
    pub(crate) backends: Backends,
    /// What a snapshot needs its disks to be.
    pub(crate) saved_disks: SavedDisks,
    /// The images that a restore has checked, or a clone has been given.
    pub(crate) pmem: Option<Vec<PmemImage>>,
    /// An archive to append to the initrd.
    pub(crate) overlay: Vec<u8>,
    /// The ports of the agent, if that runs a job.
    pub(crate) job: Option<Arc<Ports>>,
    pub(crate) instruments: Instruments,
    /// Whether the cold store's path is another process's too.
    pub(crate) is_clone: bool,
    /// Those that a clone starts from.
    pub(crate) layers: Layers,
    /// Otherwise the disks that a restore makes go with the VM, until [`Vm::keep_new_disks`](super::Vm::keep_new_disks).
    pub(crate) keeps_new_disks: bool,
    pub(crate) console_overflow: Overflow,
    pub(crate) on_console_error: fn(std::io::Error),
}

impl Options {
    /// The serial port's output goes to `console`, and the guest waits for it. `on_exit` is called
    /// once, on one of the VM's threads, so it must neither drop the VM nor wait for that.
    pub fn new(console: impl Write + Send + 'static, on_exit: impl FnOnce(Exit) + Send + 'static) -> Self {
        Self {
            host: Host::Auto,
            boot_timer: false,
            cold_path: None,
            metadata: Arc::default(),
            is_clone: false,
            layers: Layers::default(),
            keeps_new_disks: true,
            resources: resources::HOST,
            backends: Backends::default(),
            console: Box::new(console),
            on_exit: Box::new(on_exit),
            saved_disks: SavedDisks::default(),
            pmem: None,
            overlay: Vec::new(),
            job: None,
            instruments: Instruments::default(),
            console_overflow: Overflow::Wait,
            on_console_error: |error| tracing::warn!("the guest's console output is dropped from here on: {error}"),
        }
    }
}
