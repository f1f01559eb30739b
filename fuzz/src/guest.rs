//! A small address space, some of whose pages are watched for changes that nobody asked for (I1).

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bellows_devices::virtio::Memory;
use guest_mm::index::Design;
use guest_mm::{
    Access, AddressSpace, Arena, ArenaId, ByteSize, Config, FaultScope, Features, Gpa, PageRange, Paging, Region,
    RegionKind,
};
use vm_memory::{Bytes, GuestAddress};

use crate::input::Input;

pub(crate) const PAGE: u64 = 4096;
pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const BLOCK: u64 = 2 * MIB;
pub(crate) const ARENAS: usize = 3;

pub(crate) const RAM: Range<u64> = 0..6 * MIB;
/// The driver's own: its rings, and then the buffers of its proper requests.
pub(crate) const DRIVER: Range<u64> = PAGE..0x3_8000;
pub(crate) const SPARE: Range<u64> = DRIVER.end..0x4_0000;
/// With managed paging.
pub(crate) const READ_ONLY: Range<u64> = 5 * MIB..5 * MIB + PAGE;
pub(crate) const HOTPLUG: Range<u64> = 4096 * MIB..4112 * MIB;
pub(crate) const POOL: Range<u64> = 6144 * MIB..6160 * MIB;

pub(crate) fn pages(bytes: &Range<u64>) -> PageRange {
    PageRange::new(Gpa::new(bytes.start), ByteSize::new(bytes.end - bytes.start)).unwrap()
}

pub(crate) fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}

/// An address at or near something that a device must treat with care.
pub(crate) fn place(input: &mut Input<'_>) -> u64 {
    let marks = [SPARE.start + PAGE, SPARE.end, BLOCK, READ_ONLY.start, RAM.end, HOTPLUG.start, HOTPLUG.start + BLOCK];
    let mark = match input.below(16) {
        0..13 => input.pick(&marks),
        13 => input.below(DRIVER.end / PAGE) * PAGE,
        14 => 0,
        _ => input.number(),
    };
    let offset = if input.one_in(2) { input.word(1) as i8 as i64 } else { input.pick(&[0, -1, 1, -2]) * PAGE as i64 };
    mark.wrapping_add_signed(offset)
}

/// The contents of the watched pages at one moment.
pub(crate) struct Picture(Vec<(u64, Vec<u8>)>);

pub(crate) struct Guest {
    pub(crate) space: Arc<AddressSpace>,
    failure: Arc<OnceLock<String>>,
    /// By address. The guest owns them, and they are not zeros, so that a discard shows.
    watched: BTreeSet<u64>,
}

impl Guest {
    pub(crate) fn new(input: &mut Input<'_>) -> Self {
        let hotplug = RegionKind::Hotplug { slot: ByteSize::new(2 * BLOCK) };
        let regions = [(RAM, RegionKind::Ram), (HOTPLUG, hotplug), (POOL, RegionKind::Pool)];
        let regions = regions.map(|(bytes, kind)| Region { range: pages(&bytes), kind });
        let mut config = Config::new(regions.into(), NonZeroUsize::new(ARENAS).unwrap());
        config.paging = Some(if input.one_in(3) { Paging::Kernel } else { Paging::Managed });
        (config.fault_scope, config.pager_threads) = (FaultScope::User, Some(NonZeroUsize::MIN));
        config.index = if input.one_in(2) { input.pick(Design::ALL) } else { Design::default() };
        // Probing for all features takes longer than most runs.
        if !input.one_in(8) {
            config.features = Features::NONE;
            (config.features.write_protect, config.features.poison) = (true, true);
        }
        // The input says when to drain.
        (config.drain_age, config.track_dirty) = (Duration::from_secs(3600), input.one_in(4));
        let failure = Arc::<OnceLock<String>>::default();
        let space = AddressSpace::new(&config, note_failure(&failure)).unwrap().into();
        Self { space, failure, watched: BTreeSet::new() }
    }

    /// With the driver's pages and some others watched, and one of them read-only.
    pub(crate) fn furnished(input: &mut Input<'_>) -> Self {
        let mut guest = Self::new(input);
        guest.watch_ram();
        guest.watch(READ_ONLY);
        if guest.can_protect() {
            guest.arena().protect(pages(&READ_ONLY)).unwrap();
        }
        guest
    }

    pub(crate) fn can_protect(&self) -> bool {
        self.space.paging() == Paging::Managed && self.space.features().write_protect
    }

    pub(crate) fn arena(&self) -> Arena<'_> {
        self.space.arena(ArenaId(0))
    }

    pub(crate) fn access(&self) -> Access<'_> {
        self.arena().access()
    }

    pub(crate) fn memory(&self, arena: usize) -> Memory {
        Memory::new(self.space.clone(), ArenaId(arena), note_failure(&self.failure))
    }

    pub(crate) fn read(&self, at: u64, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        (len == 0 || self.access().read_slice(&mut bytes, GuestAddress(at)).is_ok()).then_some(bytes)
    }

    /// As far as it is writable memory.
    pub(crate) fn write(&self, at: u64, bytes: &[u8]) {
        let _ = self.access().write_slice(bytes, GuestAddress(at));
    }

    /// Marks those of these writable pages that are not watched yet, and watches them.
    pub(crate) fn watch(&mut self, bytes: Range<u64>) {
        let new = Vec::from_iter(bytes.clone().step_by(PAGE as usize).filter(|&page| self.watched.insert(page)));
        if !new.is_empty() {
            self.arena().populate(pages(&bytes)).unwrap();
        }
        for page in new {
            self.space.host_memory().write_slice(&[0xa5; PAGE as usize], GuestAddress(page)).unwrap();
        }
    }

    /// Those parts of RAM that [`place`] aims at.
    pub(crate) fn ram_marks() -> [Range<u64>; 3] {
        [DRIVER.start..SPARE.end, BLOCK - 2 * PAGE..BLOCK + 2 * PAGE, RAM.end - 2 * PAGE..RAM.end]
    }

    pub(crate) fn watch_ram(&mut self) {
        Self::ram_marks().into_iter().for_each(|bytes| self.watch(bytes));
    }

    /// For memory that the guest gives back.
    pub(crate) fn unwatch(&mut self, bytes: Range<u64>) {
        self.watched.extract_if(bytes, |_| true).for_each(drop);
    }

    pub(crate) fn watches_all(&self, bytes: Range<u64>) -> bool {
        self.watched.range(bytes.clone()).count() as u64 == (bytes.end - bytes.start) / PAGE
    }

    fn page(&self, at: u64) -> Vec<u8> {
        let mut bytes = vec![0; PAGE as usize];
        self.space.host_memory().read_slice(&mut bytes, GuestAddress(at)).map(|()| bytes).unwrap()
    }

    pub(crate) fn picture(&self) -> Picture {
        Picture(self.watched.iter().map(|&at| (at, self.page(at))).collect())
    }

    /// Demands that nothing outside `lent` has changed in the pages that are still watched.
    pub(crate) fn check_unchanged(&self, Picture(before): Picture, lent: &[Range<u64>]) {
        for (at, mut old) in before.into_iter().filter(|(at, _)| self.watched.contains(at)) {
            let new = self.page(at);
            if old == new {
                continue;
            }
            for bytes in lent.iter().filter(|bytes| overlap(bytes, &(at..at + PAGE))) {
                let part = (bytes.start.max(at) - at) as usize..(bytes.end.min(at + PAGE) - at) as usize;
                old[part.clone()].copy_from_slice(&new[part]);
            }
            let changed = || old.iter().zip(&new).take_while(|(old, new)| old == new).count();
            assert!(old == new, "the byte at {:#x} has changed, and only {lent:#x?} may", at + changed() as u64);
        }
    }

    /// Does every pending discard, and checks the books.
    pub(crate) fn audit(&self) {
        let before = self.picture();
        assert_eq!(self.space.audit().unwrap(), None);
        self.check_unchanged(before, &[]);
        assert_eq!(self.failure.get(), None, "the guest has had the VM stopped");
    }
}

fn note_failure(failure: &Arc<OnceLock<String>>) -> impl Fn(guest_mm::Error) + Send + Sync + 'static {
    let failure = failure.clone();
    move |error| _ = failure.set(error.to_string())
}
