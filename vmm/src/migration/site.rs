//! What a destination gives its guest. Of a source's configuration it keeps no name of a file, a tap or a socket.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bellows_confine::files::FileId;
use guest_mm::Stock;

use crate::config::*;
use crate::disk::PmemImage;
use crate::random::suffix;
use crate::snapshot::{memory_settings, open_stock};
use crate::vm;

/// Where a drive's data is to be.
pub(crate) enum Place {
    /// In this new folder.
    New(PathBuf),
    /// In the read-only disk there, which must be this one of the source's.
    Shared(PathBuf, FileId),
    /// In the raw image there, of which these are the source's own descriptors.
    Inherited(PathBuf, File, Option<File>),
}

#[derive(Default)]
pub(crate) struct Site {
    /// Its `memory`, `numa`, `cold_path`, `serial`, `logger` and `metrics` count, as for a load.
    pub(crate) settings: VmConfig,
    /// In the order of the interfaces.
    pub(crate) taps: Vec<String>,
    pub(crate) published: Vec<PublishedPort>,
    pub(crate) vsock: Option<PathBuf>,
    /// By the drive's id.
    pub(crate) places: BTreeMap<String, Place>,
    /// How the paths start of the folders for all other drives, and for pmem images.
    pub(crate) stem: Option<PathBuf>,
    /// The source's own.
    pub(crate) pmem: Option<Vec<PmemImage>>,
    pub(crate) bases: Vec<PathBuf>,
    /// The memory of a snapshot that the guest may have pages in common with.
    pub(crate) stock: Option<Stock>,
    pub(crate) removes_disks: bool,
}

impl Place {
    pub(crate) fn path(&self) -> &PathBuf {
        let (Self::New(path) | Self::Shared(path, _) | Self::Inherited(path, ..)) = self;
        path
    }
}

/// All that a shell has been built for.
fn shape(config: &VmConfig) -> impl PartialEq + use<> {
    let drives = Vec::from_iter(config.drives.iter().map(|it| (it.drive_id.clone(), it.is_read_only)));
    let reports = config.balloon.map(|balloon| balloon.free_page_reporting);
    let regions = Vec::from_iter(vm::regions(config).into_iter().map(|region| region.range));
    (regions, config.most_vcpus(), config.virtio_count(), config.pci, reports, drives, config.pmem.len())
}

impl Site {
    /// That of a request to the monitor `id`.
    pub(crate) fn of(request: &MigrationReceive, id: &str, settings: &VmConfig) -> Result<Self> {
        let open = |base: &BaseSnapshot| open_stock(&base.snapshot_path, &base.mem_file_path);
        Ok(Self {
            stock: request.base_snapshot.as_ref().map(open).transpose()?,
            settings: settings.clone(),
            taps: request.host_dev_names.clone(),
            vsock: request.uds_path.clone(),
            stem: request.disks_path.as_ref().map(|folder| folder.join(id)),
            bases: request.base_paths.clone(),
            removes_disks: request.remove_disks,
            ..Self::default()
        })
    }

    pub(super) fn new_folder(&self, kind: &str, number: usize) -> Result<PathBuf> {
        let stem = self.stem.as_ref().context("the guest has disks: set disks_path to a folder for them")?;
        Ok(stem.with_added_extension(format!("{kind}{number}.{}", suffix()?)))
    }

    /// Makes an `offered` configuration this host's, but for its pmem images.
    pub(super) fn admit(&mut self, offered: VmConfig) -> Result<VmConfig> {
        for (number, DriveConfig { drive_id, .. }) in offered.drives.iter().enumerate() {
            if !self.places.contains_key(drive_id) {
                self.places.insert(drive_id.clone(), Place::New(self.new_folder("disk", number)?));
            }
        }
        let writable = offered.pmem.iter().find(|section| !section.read_only && self.pmem.is_none());
        ensure!(writable.is_none(), "a guest with a writable pmem device cannot move: remove the device first");
        let memory = memory_settings(&offered, self.settings.memory)?;
        self.localise(VmConfig { memory, ..offered })
    }

    /// The same for the one of the last pause. Its memory has the settings of the `earlier`, for which the shell was built, and
    /// the update brings those up to date.
    pub(super) fn readmit(&self, last: VmConfig, earlier: &VmConfig) -> Result<(VmConfig, Option<MemoryUpdate>)> {
        let update = MemoryUpdate::between(earlier.memory, memory_settings(&last, self.settings.memory)?);
        let last = VmConfig { memory: earlier.memory, numa: earlier.numa.clone(), ..last };
        ensure!(
            last.check_whole().is_ok() && shape(&last) == shape(earlier),
            "the guest is not the one that was offered"
        );
        Ok((self.localise(VmConfig { pmem: earlier.pmem.clone(), ..last })?, update))
    }

    fn localise(&self, mut config: VmConfig) -> Result<VmConfig> {
        config.rebind(self.settings.numa.as_ref())?;
        let VmConfig { cold_path, serial, logger, metrics, .. } = self.settings.clone();
        (config.cold_path, config.serial, config.logger, config.metrics) = (cold_path, serial, logger, metrics);
        ensure!(config.vhost_sockets().next().is_none(), "a guest with a vhost-user drive cannot move");
        config.drives.iter_mut().for_each(|drive| drive.path_on_host = self.places[&drive.drive_id].path().clone());
        let (needed, given) = (config.network_interfaces.len(), self.taps.len());
        ensure!(
            needed == given,
            "the guest has {needed} network interfaces, and the destination {given}: give one --tap for each, or --net (host_dev_names)"
        );
        for (interface, tap) in config.network_interfaces.iter_mut().zip(&self.taps) {
            interface.host_dev_name = tap.clone();
            interface.publish = if interface.is_on_passt() { self.published.clone() } else { Vec::new() };
        }
        match (&mut config.vsock, &self.vsock) {
            (Some(section), Some(path)) => section.uds_path = path.clone(),
            (Some(_), None) => {
                anyhow::bail!("the guest has vsock: give the destination a socket for it, with --vsock (uds_path)")
            }
            (None, path) => {
                ensure!(path.is_none(), "the guest has no vsock: leave the destination's --vsock (uds_path) out")
            }
        }
        Ok(config.check().map(|()| config)?)
    }
}
