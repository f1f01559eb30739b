//! A VM's pmem devices: where their files lie in the guest, and what a save needs of them.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use bellows_arch::layout;
use bellows_confine::broker;
use bellows_confine::files::FileSystem;
use bellows_devices::pmem::Pmem;
use guest_mm::{AddressSpace, ByteSize, FileRegion, Gpa, PageRange, Region};
use kvm_ioctls::VmFd;

use super::io::unknown;
use super::{MachineState, Vm, slots};
use crate::config::{PmemConfig, PmemUpdate, RateLimiter, VmConfig};
use crate::disk::{Digest, PmemImage};
use crate::error::file_call;
use crate::{Error, SnapshotError};

/// The addresses that a VM with PCI keeps for the files that may come.
const ROOM: ByteSize = ByteSize::from_mib(4 << 20);

/// By the device's id.
pub(crate) type PmemDigests = BTreeMap<String, Digest>;

/// An image that the guest has in its address space.
pub(crate) struct MappedFile {
    pub(crate) image: PmemImage,
    pub(super) range: PageRange,
    /// KVM's.
    slot: u32,
}

impl MappedFile {
    pub(super) fn new(
        (machine, space): (&VmFd, &AddressSpace),
        section: &PmemConfig,
        (image, range): (PmemImage, PageRange),
        others: &[Arc<Self>],
    ) -> Result<Arc<Self>, Error> {
        let mut free = slots::FOR_FILES.filter(|&slot| others.iter().all(|other| other.slot != slot));
        let slot = free.next().expect("the devices were counted");
        let region = FileRegion { range, file: image.file.clone(), is_writable: !section.read_only };
        slots::add_file(machine, space, slot, &region).map_err(|error| {
            if section.read_only || FileSystem::of(&image.file).is_local() {
                return error;
            }
            let fix = "not every file system takes writes through a mapping: use a local one, or set read_only";
            section.as_drive().refusal()(io::Error::other(format!("{error}; {fix}"))).into()
        })?;
        Ok(Self { image, range, slot }.into())
    }

    /// The VM is at rest.
    pub(super) fn unmap(&self, machine: &VmFd, space: &AddressSpace) -> Result<(), Error> {
        slots::remove_file(machine, space, self.slot, self.range)
    }
}

fn above(memory: &[Region]) -> u64 {
    let end = memory.iter().map(|region| region.range.end().get()).fold(layout::DEVICE_GAP.end, u64::max);
    end.next_multiple_of(layout::HOTPLUG_ALIGNMENT)
}

/// In whole blocks, which is how Linux maps it.
fn range_at(start: u64, image: &PmemImage) -> Option<PageRange> {
    PageRange::new(Gpa::new(start), ByteSize::new(image.bytes.next_multiple_of(ByteSize::BLOCK.bytes()))).ok()
}

/// The lowest above the `memory` that is not `taken`.
pub(super) fn free_range(memory: &[Region], taken: &[PageRange], image: &PmemImage) -> PageRange {
    let starts = taken.iter().map(|range| range.end().get().next_multiple_of(layout::HOTPLUG_ALIGNMENT));
    let ranges = starts.chain([above(memory)]).filter_map(|start| range_at(start, image));
    let free = ranges.filter(|range| taken.iter().all(|other| other.intersect(*range).is_none()));
    free.min_by_key(|range| range.start()).expect("the sizes were checked")
}

/// Where a `saved` guest has had each of the `images`, or else one after the other.
pub(super) fn ranges(
    config: &VmConfig,
    memory: &[Region],
    images: &[PmemImage],
    saved: Option<&MachineState>,
) -> Result<Vec<PageRange>, Error> {
    let mut ranges = Vec::new();
    for (PmemConfig { id, .. }, image) in config.pmem.iter().zip(images) {
        let misplaced = || Error::Unrestorable(format!("its pmem device {id} has an impossible address"));
        let as_saved =
            |state: &MachineState| range_at(state.pmem_address(id).filter(|&at| at >= above(memory))?, image);
        ranges.push(saved.map_or_else(|| Some(free_range(memory, &ranges, image)), as_saved).ok_or_else(misplaced)?);
    }
    Ok(ranges)
}

/// It covers those `ranges`, and with PCI has room for more below the `limit` of the guest's addresses.
pub(super) fn window(config: &VmConfig, memory: &[Region], ranges: &[PageRange], limit: ByteSize) -> Option<PageRange> {
    let (start, room) = (above(memory), if config.pci { ROOM.bytes() } else { 0 });
    let end =
        ranges.iter().map(|range| range.end().get()).fold(start, u64::max).saturating_add(room).min(limit.bytes());
    (end > start).then(|| PageRange::new(Gpa::new(start), ByteSize::new(end - start)).ok())?
}

impl Vm {
    /// Gives a pmem device other limits.
    pub fn update_pmem(&self, update: &PmemUpdate) -> Result<(), Error> {
        let (id, devices, mut config) = (&update.id, self.devices.virtio.of_type::<Pmem>(), self.config.lock());
        let found = devices.get(id).zip(config.pmem.iter_mut().find(|section| section.id == *id));
        let (device, section) = found.ok_or_else(|| unknown("pmem device", id, devices.keys()))?;
        RateLimiter::patch(&mut section.rate_limiter, update.rate_limiter);
        device.limit(RateLimiter::limits(update.rate_limiter));
        Ok(())
    }

    /// In the order of their sections.
    pub(crate) fn pmem_files(&self) -> Vec<Arc<MappedFile>> {
        self.pmem.lock().clone()
    }

    /// For a caller that has the history, and so meets no change.
    fn pmem_of_kind(&self, read_only: bool) -> impl Iterator<Item = (PmemConfig, Arc<MappedFile>)> {
        self.config().pmem.into_iter().zip(self.pmem_files()).filter(move |(section, _)| section.read_only == read_only)
    }

    /// Flushes and reads the images that the guest can write to. The VM must be paused.
    pub(crate) fn fix_writable_pmem(&self) -> Result<PmemDigests, SnapshotError> {
        let fix = |(section, file): (PmemConfig, Arc<MappedFile>)| {
            let image = &file.image;
            let digest = image.file.sync_data().and_then(|()| image.read_digest());
            Ok((section.id, digest.map_err(file_call("read the pmem image", &section.path_on_host))?))
        };
        self.pmem_of_kind(false).map(fix).collect()
    }

    /// The digests of the others. A snapshot whose state file is `holder` gets those images too.
    pub(crate) fn save_read_only_pmem(&self, holder: Option<&Path>) -> Result<PmemDigests, SnapshotError> {
        let save = |(section, file): (PmemConfig, Arc<MappedFile>)| {
            let image = &file.image;
            let digest = image.digest().map_err(file_call("read the pmem image", &section.path_on_host))?;
            if let Some(path) = holder.map(|state| digest.held_beside(state)) {
                broker::hold_image(&image.file, &path).map_err(file_call("write", &path))?;
            }
            Ok((section.id, digest))
        };
        self.pmem_of_kind(true).map(save).collect()
    }
}
