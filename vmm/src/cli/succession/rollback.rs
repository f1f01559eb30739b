//! Where the disks, taps and socket of a rollback's successor come from.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bellows_confine::broker::{self, DiskFolder, Request, Rights};
use bellows_confine::files::{FileId, derived_name};
use bellows_layers::{Folder, Operation};

use super::estate::{Estate, Interface};
use crate::config::*;
use crate::disk::HeldDisk;
use crate::random::suffix;
use crate::snapshot::{Load, State};

/// A new disk that is to take the place of one of the VM's.
pub(super) struct Replacement {
    pub(super) drive_id: String,
    pub(super) path: PathBuf,
    pub(super) old: FileId,
}

/// What a successor does to its disks once the guest is its own.
#[derive(Default)]
pub(super) struct DiskPlan {
    pub(super) replacements: Vec<Replacement>,
    /// The drives whose disks go with the VM.
    pub(super) scratch: Vec<String>,
}

fn open(path: &Path) -> std::io::Result<File> {
    broker::open(Request::Disk { path: path.into(), writable: false })
}

/// Which folder has this very name. A link is its user's, and so is what it leads to.
pub(super) fn folder_at(path: &Path) -> Option<FileId> {
    broker::open::<File>(Request::HeldDisk(path.into())).and_then(|it| it.metadata()).ok().as_ref().map(FileId::from)
}

/// Whether the layered disk at `path` has grown from the one that a snapshot holds. After a merge it may seem not to.
fn descends_from(saved: &HeldDisk, path: &Path) -> bool {
    saved
        .view
        .highest()
        .is_some_and(|name| name.is_sealed() && DiskFolder::new(path).get(Operation::Open(name)).is_ok())
}

/// A free name for the layers of a drive that goes on without its `image`. It lies beside that, or else beside the snapshot.
fn new_disk(id: &str, drive_id: &str, image: &Path, state: &Path) -> Result<PathBuf> {
    // A device's folder lies in memory.
    let is_device = open(image).and_then(|it| it.metadata()).is_ok_and(|it| !it.is_file() && !it.is_dir());
    let snapshot = state.parent().filter(|_| state.ends_with("state")).unwrap_or(state);
    let has_room = !is_device && broker::open::<File>(Request::Unnamed(derived_name(image, id).into())).is_ok();
    let stem = if has_room { image.into() } else { snapshot.with_added_extension(drive_id) };
    let is_free = open(&derived_name(&stem, id)).is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound);
    Ok(derived_name(&stem, &if is_free { id.into() } else { suffix()? }))
}

/// A layered disk of the VM's own is rolled back under its name. A raw image is its user's, and stays as it is: the guest goes on
/// with layers beside it.
pub(super) fn plan(
    id: &str,
    [state_path, memory_path]: [&Path; 2],
    estate: &Estate,
    rights: &Rights,
) -> Result<(Load, DiskPlan)> {
    let state = State::read_for(state_path, memory_path)?;
    let (saved, held) = (&state.moment.config, state.disk_paths(state_path));
    let (mut load, mut replacements, mut scratch) =
        (SnapshotLoad::new(state_path, memory_path), Vec::new(), Vec::new());
    for DriveConfig { drive_id, is_read_only, path_on_host: saved_path, .. } in &saved.drives {
        let present = rights.disks.iter().find(|disk| disk.id == *drive_id);
        let (path, file, is_writable) = match present {
            _ if !held.contains_key(drive_id) && *is_read_only => continue,
            _ if !held.contains_key(drive_id) => bail!("the snapshot does not hold the disk of the drive {drive_id}"),
            Some(disk) => (PathBuf::from(&disk.path), estate.drives.get(drive_id).copied(), disk.is_writable),
            None => {
                bail!("the saved guest has a drive {drive_id}, and this VM has none: use `bellows restore` by itself")
            }
        };
        let is_scratch = estate.is_scratch(&path);
        // One that has come in the place of the saved disk holds other data. A read-only drive's new disk goes with the VM.
        let is_the_saved = || {
            let saved_disk = held.get(drive_id).and_then(|folder| state.open_disk(drive_id, folder).ok());
            path == *saved_path && saved_disk.is_some_and(|disk| descends_from(&disk, &path))
        };
        let is_another = *is_read_only || rights.newcomers.contains(drive_id) && !is_the_saved();
        let own = file.filter(|&file| (is_writable && !is_another || is_scratch) && folder_at(&path) == Some(file));
        let copy =
            if own.is_some() { derived_name(&path, &suffix()?) } else { new_disk(id, drive_id, &path, state_path)? };
        load.drive_copies.push(DriveCopy::new(drive_id, copy));
        replacements.extend(own.map(|old| Replacement { drive_id: drive_id.clone(), path, old }));
        scratch.extend((is_scratch || *is_read_only).then(|| drive_id.clone()));
    }

    let (needed, given) = (saved.network_interfaces.len(), estate.interfaces.len());
    ensure!(needed <= given, "the saved guest has {needed} network interfaces, and this VM has {given}");
    // Each gets the tap of its namesake, or else the next that is left.
    let is_named = |present: &&Interface| saved.network_interfaces.iter().any(|it| it.iface_id == present.id);
    let mut others = estate.interfaces.iter().filter(|present| !is_named(present));
    for NetworkConfig { iface_id, .. } in &saved.network_interfaces {
        let present = estate.interfaces.iter().find(|present| present.id == *iface_id).or_else(|| others.next());
        let host_dev_name = present.context("the VM has two interfaces with one id")?.tap.clone();
        load.network_overrides.push(NetworkOverride { iface_id: iface_id.clone(), host_dev_name });
    }
    let has_passt = load.network_overrides.iter().any(|it| it.host_dev_name == NetworkConfig::PASST);
    ensure!(
        saved.vsock.is_none() || rights.fixtures.vsock.is_some(),
        "the saved guest has vsock, and this VM has no socket for it"
    );
    load.vsock_override =
        saved.vsock.as_ref().and(rights.fixtures.vsock.as_ref()).map(|path| VsockOverride { uds_path: path.into() });
    (load.clock_realtime, load.track_dirty_pages) = (true, saved.machine.track_dirty_pages);

    let mut settings = estate.settings(rights);
    settings.memory.limit_mib = estate.limit_mib.or(saved.memory.limit_mib.and(Some(0)));
    settings.memory.evict_ahead = estate.evicts_ahead;
    settings.memory.hibernate_after_s = estate.hibernate_after_s.or(saved.memory.hibernate_after_s.and(Some(0)));
    // A guest with other nodes than this one keeps the binding of its snapshot.
    settings.numa.take_if(|numa| numa.stated_count().is_some_and(|count| count != saved.nodes().get()));
    let mut load = Load::open(&load, &settings)?;
    load.take_scratch_disks();
    if has_passt {
        load.publish(&estate.published)?;
    }
    if estate.traits.has_own_identity {
        load.renew_identity(Some(id), estate.first_mac)?;
    }
    Ok((load, DiskPlan { replacements, scratch }))
}
