//! Where a successor's disks, taps and socket come from.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use bellows_confine::broker::{self, Request, Rights, derived_name};

use super::handover::Estate;
use crate::config::*;
use crate::random::suffix;
use crate::snapshot::{Load, State};

/// A new disk that is to take the place of one of the VM's.
pub(super) struct Replacement {
    pub(super) drive_id: String,
    pub(super) path: PathBuf,
}

pub(super) struct Plan {
    pub(super) load: Load,
    pub(super) replacements: Vec<Replacement>,
    /// The drives whose disks go with the VM.
    pub(super) scratch: Vec<String>,
}

fn open(path: &Path) -> std::io::Result<File> {
    broker::open(Request::Disk { path: path.into(), writable: false })
}

/// A layered disk of the VM's own is rolled back under its name. A raw image is its user's, and stays as it is: the guest goes on
/// with layers beside it.
pub(super) fn plan(id: &str, request: &SnapshotRollback, estate: &Estate, rights: &Rights) -> Result<Plan> {
    let (state_path, memory_path) = (&request.snapshot_path, &request.mem_file_path);
    let state = State::read_for(state_path, memory_path)?;
    let (saved, held) = (&state.moment.config, state.disk_paths(state_path));
    let (mut load, mut replacements, mut scratch) =
        (SnapshotLoad::new(state_path, memory_path), Vec::new(), Vec::new());
    for DriveConfig { drive_id, is_read_only, .. } in &saved.drives {
        let present = estate.drives.iter().zip(&rights.disks).find(|(id, _)| *id == drive_id);
        let (path, is_writable) = match present {
            _ if !held.contains_key(drive_id) && *is_read_only => continue,
            _ if !held.contains_key(drive_id) => bail!("the snapshot does not hold the disk of the drive {drive_id}"),
            Some((_, (path, is_writable))) => (PathBuf::from(path), *is_writable),
            None => {
                bail!("the saved guest has a drive {drive_id}, and this VM has none: use `bellows restore` by itself")
            }
        };
        let is_scratch = estate.scratch_disks.contains(&path);
        let is_own =
            (is_writable || is_scratch) && open(&path).and_then(|it| it.metadata()).is_ok_and(|it| it.is_dir());
        let beside = derived_name(&path, id);
        let is_free = || open(&beside).is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound);
        load.drive_copies.push(DriveCopy::new(
            drive_id,
            if !is_own && is_free() { beside } else { derived_name(&path, &suffix()?) },
        ));
        replacements.extend(is_own.then(|| Replacement { drive_id: drive_id.clone(), path }));
        scratch.extend((is_scratch || *is_read_only).then(|| drive_id.clone()));
    }

    let (needed, given) = (saved.network_interfaces.len(), estate.taps.len());
    ensure!(needed <= given, "the saved guest has {needed} network interfaces, and this VM has {given} taps");
    let tap = |(it, name): (&NetworkConfig, &String)| NetworkOverride {
        iface_id: it.iface_id.clone(),
        host_dev_name: name.clone(),
    };
    load.network_overrides = saved.network_interfaces.iter().zip(&estate.taps).map(tap).collect();
    ensure!(
        saved.vsock.is_none() || rights.vsock.is_some(),
        "the saved guest has vsock, and this VM has no socket for it"
    );
    load.vsock_override =
        saved.vsock.as_ref().and(rights.vsock.as_ref()).map(|path| VsockOverride { uds_path: path.into() });
    (load.clock_realtime, load.track_dirty_pages) = (true, saved.machine.track_dirty_pages);

    // These are the host's choices, and no part of the guest's past.
    let mut settings = VmConfig { cold_path: rights.cold_path.clone().map(Into::into), ..VmConfig::default() };
    settings.memory.limit_mib = estate.limit_mib.or(saved.memory.limit_mib.and(Some(0)));
    settings.memory.paging = if estate.has_pagers { Paging::Managed } else { Paging::Auto };
    let mut load = Load::open(&load, &settings)?;
    load.take_scratch_disks();
    Ok(Plan { load, replacements, scratch })
}
