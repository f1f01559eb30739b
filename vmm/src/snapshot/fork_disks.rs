//! The copies of a VM's writable disks that it makes for its clones.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use bellows_confine::broker::Copies;
use guest_mm::ByteSize;

use crate::config::{CloneConfig, DriveConfig};
use crate::disk::Mirror;
use crate::error::file_call;
use crate::{SnapshotError, Vm};

const COPY: &str = "copy the disk";

/// Whether whoever has asked for the fork still waits for it.
pub(crate) type IsAwaited<'a> = &'a dyn Fn() -> bool;

/// Nothing of them stays, unless they are kept.
pub(super) struct DiskCopies<'a> {
    /// Each with its image's path.
    mirrors: Vec<(PathBuf, Mirror)>,
    copies: Copies,
    is_awaited: IsAwaited<'a>,
}

fn check(is_awaited: IsAwaited<'_>) -> io::Result<()> {
    if is_awaited() { Ok(()) } else { Err(io::Error::other("the client has gone")) }
}

/// Where the clones expect their copies of `drive`. Of two overrides the last counts.
fn targets<'a>(drive: &'a DriveConfig, clones: &'a [CloneConfig]) -> impl Iterator<Item = &'a PathBuf> {
    let overrides = clones.iter().filter_map(|it| it.drive_overrides.iter().rfind(|it| it.drive_id == drive.drive_id));
    overrides.filter(|it| !it.swapped).map(|it| &it.path_on_host)
}

impl<'a> DiskCopies<'a> {
    pub(super) fn none() -> Self {
        Self { mirrors: Vec::new(), copies: Copies::default(), is_awaited: &|| true }
    }

    /// Copies all that it can while the VM runs.
    pub(super) fn begin(vm: &Vm, clones: &[CloneConfig], is_awaited: IsAwaited<'a>) -> Result<Self> {
        let mut all = Self { is_awaited, ..Self::none() };
        let images = vm.images();
        for drive in vm.config().drives.iter().filter(|drive| !drive.is_read_only) {
            let (path, image) = (&drive.path_on_host, &images[&drive.drive_id]);
            let mode = image.file().metadata().map_err(file_call(COPY, path))?.mode();
            let add = |to: &PathBuf| {
                all.copies.add(to, mode).with_context(|| format!("cannot copy the disk {path:?} to {to:?}"))
            };
            let copies = targets(drive, clones).map(add).collect::<Result<Vec<_>>>()?;
            if copies.is_empty() {
                continue;
            }
            let report = vm.report_progress(ByteSize::new(image.bytes()));
            let progress = |done| check(is_awaited).map(|()| report(ByteSize::new(done)));
            let mut mirror = Mirror::new(image.clone(), copies);
            mirror.approach(&progress).map_err(file_call(COPY, path))?;
            all.mirrors.push((path.clone(), mirror));
        }
        Ok(all)
    }

    /// Copies the rest. The VM must be paused.
    pub(super) fn finish(&mut self) -> Result<(), SnapshotError> {
        let progress = |_| check(self.is_awaited);
        self.mirrors.iter_mut().try_for_each(|(path, mirror)| mirror.finish(&progress).map_err(file_call(COPY, path)))
    }

    /// Lets the clones open them.
    pub(super) fn publish(&self) -> Result<()> {
        self.mirrors.iter().try_for_each(|(path, mirror)| mirror.flush().map_err(file_call(COPY, path)))?;
        self.copies.name().context("cannot give the disks' copies their names")?;
        self.mirrors.iter().for_each(|(_, mirror)| mirror.remember());
        Ok(())
    }

    /// The last moment at which the fork is given up.
    pub(super) fn keep(self) -> Result<()> {
        check(self.is_awaited).and_then(|()| self.copies.keep()).context("cannot finish the fork")
    }
}
