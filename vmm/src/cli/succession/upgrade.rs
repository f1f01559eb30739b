//! What an upgrade hands on beside the estate, and where its successor's disks lie.
//!
//! The guest migrates to the successor in pre-copy. A raw image and a pmem image stay the very same open file, which holds its
//! lock. A layered disk's layers are linked into a new folder, which takes the old one's name once the guest has moved. So
//! whatever the new binary does before that, the old one can go on.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bellows_confine::broker::{Channel, DiskRight, Rights};
use bellows_confine::files::derived_name;
use guest_mm::ByteSize;
use serde::{Deserialize, Serialize};

use super::estate::{Estate, receive_with};
use super::rollback::{DiskPlan, Replacement, folder_at};
use crate::Vm;
use crate::disk::PmemImage;
use crate::migration::{Door, Place, Site};
use crate::random::suffix;
use crate::snapshot::free_memory;

/// It comes with the channel for the migration's streams. The raw images' descriptors follow, and then the pmem images'.
#[derive(Deserialize, Serialize)]
struct Files {
    /// Each drive's id, and whether a second descriptor holds its lock.
    raw: Vec<(String, bool)>,
    pmem: usize,
}

/// For a moment both monitors hold the guest's memory. If that did not fit, the host would kill one.
pub(super) fn check_room(vm: &Vm) -> Result<()> {
    let (config, in_use) = (vm.config(), vm.space().occupied()?.size());
    let copied = config.memory.limit().map_or(in_use, |limit| limit.min(in_use));
    let (needed, free) =
        (ByteSize::new(copied.bytes() / 8 * 9).saturating_add(config.overhead(in_use)), free_memory()?);
    ensure!(
        needed <= free,
        "a second copy of its memory needs {} MiB, and the host or the cgroup has {} MiB left: give it more, or the guest a limit",
        needed.mib(),
        free.mib()
    );
    Ok(())
}

pub(super) fn bequeath(link: &Channel, vm: &Vm, switchboard: Channel) -> io::Result<()> {
    let (images, pmem) = (vm.images(), vm.pmem_files());
    let raw = images.iter().filter_map(|(id, image)| Some((id, image.raw()?.descriptors())));
    let files =
        Files { raw: raw.clone().map(|(id, (_, lock))| (id.clone(), lock.is_some())).collect(), pmem: pmem.len() };
    link.send_with(&files, switchboard.as_fd())?;
    let raw = raw.flat_map(|(_, (file, lock))| [file].into_iter().chain(lock));
    raw.chain(pmem.iter().map(|it| &*it.image.file)).try_for_each(|file| link.send_with(&(), file.as_fd()))
}

pub(super) fn inherit(link: &Channel, estate: &Estate, rights: &Rights) -> Result<(Door, Site, DiskPlan)> {
    let (Files { raw, pmem }, switchboard) = receive_with(link)?;
    let next = || receive_with(link).map(|((), file): (_, OwnedFd)| File::from(file));
    let mut site = Site {
        settings: estate.settings(rights),
        taps: estate.interfaces.iter().map(|interface| interface.tap.clone()).collect(),
        published: estate.published.clone(),
        vsock: rights.fixtures.vsock.clone().map(Into::into),
        ..Site::default()
    };
    for (id, has_lock) in raw {
        let path =
            rights.disks.iter().find(|disk| disk.id == id).context("the broker knows no such drive")?.path.clone();
        site.places.insert(id, Place::Inherited(path.into(), next()?, has_lock.then(next).transpose()?));
    }
    site.pmem = Some((0..pmem).map(|_| Ok(PmemImage::inherited(next()?)?)).collect::<Result<_>>()?);

    let mut plan = DiskPlan::default();
    for DiskRight { id, path, is_writable } in &rights.disks {
        let path = PathBuf::from(path);
        let (is_scratch, &old) = (estate.is_scratch(&path), estate.drives.get(id).context("the VM has no such drive")?);
        if site.places.contains_key(id) || !is_writable && !is_scratch {
            site.places.entry(id.clone()).or_insert(Place::Shared(path, old));
            continue;
        }
        ensure!(
            folder_at(&path) == Some(old),
            "the disk {path:?} is a link, or has been moved: patch the drive {id} to its own path"
        );
        site.places.insert(id.clone(), Place::New(derived_name(&path, &suffix()?)));
        site.bases.push(path.clone());
        plan.replacements.push(Replacement { drive_id: id.clone(), path, old });
        plan.scratch.extend(is_scratch.then(|| id.clone()));
    }
    Ok((Door::Local(switchboard.into()), site, plan))
}
