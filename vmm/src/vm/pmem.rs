//! A VM's pmem devices: where their files lie in the guest, and what a save needs of them.

use std::collections::BTreeMap;
use std::path::Path;

use bellows_arch::layout;
use bellows_confine::broker;
use guest_mm::{ByteSize, FileRegion, Gpa, PageRange, Region};

use super::Vm;
use super::io::unknown;
use crate::config::{PmemConfig, PmemUpdate, RateLimiter, VmConfig};
use crate::disk::{Digest, PmemImage};
use crate::error::file_call;
use crate::{Error, SnapshotError};

/// By the device's id.
pub(crate) type PmemDigests = BTreeMap<String, Digest>;

/// Above the `memory`, each in whole blocks, which is how Linux maps it.
pub(super) fn regions(config: &VmConfig, memory: &[Region], images: &[PmemImage]) -> Vec<FileRegion> {
    let mut next = memory.iter().map(|region| region.range.end().get()).fold(layout::DEVICE_GAP.end, u64::max);
    let place = |(section, image): (&PmemConfig, &PmemImage)| {
        let (start, bytes) =
            (next.next_multiple_of(layout::HOTPLUG_ALIGNMENT), image.bytes.next_multiple_of(ByteSize::BLOCK.bytes()));
        next = start + bytes;
        let range = PageRange::new(Gpa::new(start), ByteSize::new(bytes)).expect("the sizes were checked");
        FileRegion { range, file: image.file.clone(), is_writable: !section.read_only }
    };
    config.pmem.iter().zip(images).map(place).collect()
}

impl Vm {
    /// Gives a pmem device other limits.
    pub fn update_pmem(&self, update: &PmemUpdate) -> Result<(), Error> {
        let (id, devices, mut config) = (&update.id, &self.devices.pmem, self.config.lock());
        let device = devices.get(id).ok_or_else(|| unknown("pmem device", id, devices.keys()))?;
        let section = config.pmem.iter_mut().find(|section| section.id == *id).expect("the device has its section");
        RateLimiter::patch(&mut section.rate_limiter, update.rate_limiter);
        device.limit(RateLimiter::limits(update.rate_limiter));
        Ok(())
    }

    fn pmem_of_kind(&self, read_only: bool) -> impl Iterator<Item = (PmemConfig, &PmemImage)> {
        self.config().pmem.into_iter().zip(&self.pmem).filter(move |(section, _)| section.read_only == read_only)
    }

    /// Flushes and reads the images that the guest can write to. The VM must be paused.
    pub(crate) fn fix_writable_pmem(&self) -> Result<PmemDigests, SnapshotError> {
        let fix = |(section, image): (PmemConfig, &PmemImage)| {
            let digest = image.file.sync_data().and_then(|()| image.read_digest());
            Ok((section.id, digest.map_err(file_call("read the pmem image", &section.path_on_host))?))
        };
        self.pmem_of_kind(false).map(fix).collect()
    }

    /// The digests of the others. A snapshot whose state file is `holder` gets those images too.
    pub(crate) fn save_read_only_pmem(&self, holder: Option<&Path>) -> Result<PmemDigests, SnapshotError> {
        let save = |(section, image): (PmemConfig, &PmemImage)| {
            let digest = image.digest().map_err(file_call("read the pmem image", &section.path_on_host))?;
            if let Some(path) = holder.map(|state| digest.held_beside(state)) {
                broker::hold_image(&image.file, &path).map_err(file_call("write", &path))?;
            }
            Ok((section.id, digest))
        };
        self.pmem_of_kind(true).map(save).collect()
    }
}
