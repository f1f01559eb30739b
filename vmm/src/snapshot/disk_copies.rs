//! The layered disks that a save or a fork makes of a VM's, which all show the moment of its pause.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use bellows_confine::broker::{Copies, DiskFolder};
use bellows_layers::{Folder, Operation};
use guest_mm::ByteSize;

use crate::config::{ConfigError, DriveCopy};
use crate::disk::{Mirror, RawImage};
use crate::error::file_call;
use crate::vm::SealedDisks;
use crate::{Error, SnapshotError, Vm};

const COPY: &str = "copy the disk";

/// Whether whoever has asked for the work still waits for it.
pub(crate) type IsAwaited<'a> = &'a (dyn Fn() -> bool + Sync);

/// Those of one drive.
struct Drive {
    id: String,
    path: PathBuf,
    /// There is at least one.
    folders: Vec<DiskFolder>,
    /// Of a raw image, in the first folder.
    mirror: Option<Mirror>,
}

/// Nothing of them stays, unless they are kept.
pub(super) struct DiskCopies<'a> {
    drives: Vec<Drive>,
    pub(super) made: Copies,
    is_awaited: IsAwaited<'a>,
}

fn check(is_awaited: IsAwaited<'_>) -> io::Result<()> {
    if is_awaited() { Ok(()) } else { Err(io::Error::other("the client has gone")) }
}

pub(super) fn check_ids(copies: &[DriveCopy], mut has: impl FnMut(&str) -> bool, owner: &str) -> Result<(), Error> {
    let Some(DriveCopy { drive_id, .. }) = copies.iter().find(|copy| !has(&copy.drive_id)) else { return Ok(()) };
    Err(ConfigError::Value(format!("{owner} has no disk for the drive {drive_id}: leave it out of drive_copies"))
        .into())
}

impl<'a> DiskCopies<'a> {
    /// Does all that it can while the VM runs.
    pub(super) fn begin(vm: &Vm, wanted: &[DriveCopy], is_awaited: IsAwaited<'a>) -> Result<Self, Error> {
        let (mut all, images) = (Self { drives: Vec::new(), made: Copies::default(), is_awaited }, vm.images());
        check_ids(wanted, |id| images.contains_key(id), "the VM")?;
        for drive in vm.config().drives {
            let (id, path) = (drive.drive_id, drive.path_on_host);
            let add = |copy: &DriveCopy| {
                all.made.add(&copy.path_on_host).map_err(file_call("create the disk", &copy.path_on_host))
            };
            let folders = wanted.iter().filter(|copy| copy.drive_id == id).map(add).collect::<Result<Vec<_>, _>>()?;
            let Some(first) = folders.first() else { continue };
            let approach = |raw: &Arc<RawImage>| {
                let report = vm.report_progress(ByteSize::new(raw.bytes()));
                Mirror::approach(raw.clone(), first, &|done| check(is_awaited).map(|()| report(ByteSize::new(done))))
            };
            let mirror = images[&id].raw().map(approach).transpose().map_err(file_call(COPY, &path))?;
            all.drives.push(Drive { id, path, folders, mirror });
        }
        Ok(all)
    }

    /// Copies the rest of the raw images. The VM must be paused.
    pub(super) fn finish(&mut self) -> Result<(), SnapshotError> {
        let progress = |_| check(self.is_awaited);
        self.drives.iter_mut().try_for_each(|Drive { path, mirror, .. }| {
            mirror.iter_mut().try_for_each(|mirror| mirror.finish(&progress)).map_err(file_call(COPY, path))
        })
    }

    /// Makes a disk of each folder, and protects it and makes it durable if it `is_held` by a snapshot. Otherwise its guest's
    /// first flush makes it durable.
    pub(super) fn publish(&mut self, sealed: &SealedDisks, is_held: bool) -> Result<(), SnapshotError> {
        let go_on = || check(self.is_awaited);
        let publish = |Drive { id, path, folders, mirror }: &mut Drive| {
            let (first, others) = folders.split_first().expect("it has one");
            let view = match mirror.take() {
                Some(mirror) => mirror.seal(first, others.iter().map(Folder::path))?,
                None => sealed[id].share(path, first, &go_on)?,
            };
            for (place, folder) in folders.iter().enumerate() {
                let view = if place == 0 { view.clone() } else { view.share(&first.path(), folder, &go_on)? };
                let top = view.add_top(folder)?;
                if is_held {
                    folder.apply(Operation::Protect)?;
                    view.flush().and_then(|()| top.sync_all()).and_then(|()| folder.apply(Operation::Flush))?;
                }
            }
            Ok(())
        };
        self.drives.iter_mut().try_for_each(|drive| publish(drive).map_err(file_call(COPY, &drive.path)))
    }

    /// For a fork, at the last moment at which its client can give it up. Its clones are about to run, so from here on the
    /// disks outlast a parent that is killed.
    pub(super) fn hand_out(&self) -> io::Result<()> {
        if self.drives.is_empty() { Ok(()) } else { check(self.is_awaited).and_then(|()| self.made.hand_out()) }
    }
}
