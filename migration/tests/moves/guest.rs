//! A guest that writes, balloons and plugs at random, and knows what each of its pages must hold.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use guest_mm::*;
use parking_lot::Mutex;
use vm_memory::Bytes;

const A: ArenaId = ArenaId(1);
pub const HOTPLUG: u64 = 4096;

pub fn mib(start: u64, size: u64) -> PageRange {
    PageRange::new(Gpa::new(start << 20), ByteSize::from_mib(size)).unwrap()
}

/// So much RAM, and as much that can be plugged.
pub fn config(size: u64, paging: Paging) -> Config {
    let hotplug = RegionKind::Hotplug { slot: ByteSize::from_mib(4) };
    let regions = vec![
        Region { range: mib(0, size), kind: RegionKind::Ram },
        Region { range: mib(HOTPLUG, size), kind: hotplug },
    ];
    let mut config = Config::new(regions, NonZeroUsize::new(2).unwrap());
    (config.paging, config.fault_scope, config.track_dirty) = (Some(paging), FaultScope::User, true);
    (config.features.huge_by_default, config.drain_age) = (false, Duration::from_millis(5));
    config
}

pub fn space(config: &Config) -> Arc<AddressSpace> {
    let fail = |error| {
        eprintln!("a memory thread failed: {error:?}");
        std::process::abort()
    };
    AddressSpace::new(config, fail).unwrap().into()
}

fn content(page: Gfn, stamp: u64) -> [u8; 4096] {
    let mut bytes = [0; 4096];
    (stamp > 0).then(|| fastrand::Rng::with_seed(page.get() << 32 | stamp).fill(&mut bytes));
    bytes
}

fn alone(page: Gfn) -> PageRange {
    PageRange::new(page.gpa(), ByteSize::PAGE).unwrap()
}

/// The stamp of each page whose contents the guest relies on. Zero is for zeros.
#[derive(Clone, Default)]
pub struct Pages {
    stamps: BTreeMap<Gfn, u64>,
    ballooned: Vec<Gfn>,
    steps: u64,
    /// It takes no step.
    pub is_paused: bool,
}

impl Pages {
    pub fn write(&mut self, space: &AddressSpace, pages: impl IntoIterator<Item = Gfn>, stamp: u64) {
        for page in pages {
            space.arena(A).access().write_slice(&content(page, stamp), page.gpa().into()).unwrap();
            self.stamps.insert(page, stamp);
        }
    }

    pub fn inflate(&mut self, space: &AddressSpace, pages: Vec<Gfn>) {
        pages.iter().for_each(|page| _ = self.stamps.remove(page));
        space.arena(A).inflate(&pages);
        self.ballooned.extend(pages);
    }

    pub fn unplug(&mut self, space: &AddressSpace, range: PageRange) {
        self.stamps.retain(|&page, _| !range.contains(page));
        self.ballooned.retain(|&page| !range.contains(page));
        space.arena(A).unplug(range).unwrap();
    }

    fn check_page(space: &AddressSpace, page: Gfn, stamp: u64) {
        let mut found = [0; 4096];
        space.arena(A).access().read_slice(&mut found, page.gpa().into()).unwrap();
        assert!(found == content(page, stamp), "the page at {} has changed", page.gpa());
    }

    pub fn check(&self, space: &AddressSpace) {
        self.stamps.iter().for_each(|(&page, &stamp)| Self::check_page(space, page, stamp));
    }

    pub fn check_only(&self, space: &AddressSpace, pages: impl Iterator<Item = Gfn>) {
        pages.for_each(|page| Self::check_page(space, page, self.stamps[&page]));
    }

    /// In a space of so many MiB of each kind.
    pub fn step(&mut self, space: &AddressSpace, size: u64, dice: &mut fastrand::Rng) {
        self.steps += 1;
        let block = mib([0, HOTPLUG][dice.usize(..2)] + 2 * dice.u64(..size / 2), 2);
        let (arena, is_hotplug) = (space.arena(A), block.start() >= mib(HOTPLUG, 2).start());
        if arena.query(block.first()).is_none() {
            return arena.plug(block).unwrap();
        }
        let (first, count) = (dice.usize(..512), [1, 8, 512][dice.usize(..3)]);
        let run = block.iter().skip(if count == 512 { 0 } else { first }).take(count);
        let owned = Vec::from_iter(run.filter(|page| !self.ballooned.contains(page)));
        match dice.u8(..16) {
            0 if is_hotplug => self.unplug(space, block),
            1 if self.ballooned.len() < 600 => self.inflate(space, owned),
            2 => arena.deflate(&std::mem::take(&mut self.ballooned)),
            3 => {
                arena.discard(&Vec::from_iter(owned.iter().copied().map(alone))).unwrap();
                self.stamps.extend(owned.into_iter().map(|page| (page, 0)));
            }
            4 => self.write(space, owned, 0),
            5..10 => owned
                .iter()
                .filter_map(|page| self.stamps.get_key_value(page))
                .for_each(|(&page, &stamp)| Self::check_page(space, page, stamp)),
            _ => self.write(space, owned, self.steps),
        }
    }
}

pub struct Machine {
    pub space: Arc<AddressSpace>,
    pub pages: Arc<Mutex<Pages>>,
    pub is_braked: Arc<AtomicBool>,
    /// Its memory may read as another's.
    pub is_spoilt: Arc<AtomicBool>,
    paused: Option<Instant>,
    /// How long each pause has lasted that has ended.
    pub pauses: Vec<Duration>,
}

impl Machine {
    pub fn new(config: &Config) -> Self {
        Self {
            space: space(config),
            pages: Arc::default(),
            is_braked: Arc::default(),
            is_spoilt: Arc::default(),
            paused: None,
            pauses: Vec::new(),
        }
    }

    pub fn is_paused(&self) -> bool {
        self.paused.is_some()
    }

    pub fn expected(&self) -> Pages {
        self.pages.lock().clone()
    }
}

impl bellows_migration::Guest for Machine {
    fn take_written(&mut self) -> Result<PageSet> {
        let _at_rest = self.pages.lock();
        Ok(self.space.take_dirty().unwrap())
    }

    fn pause(&mut self) -> Result<PageSet> {
        (self.pages.lock().is_paused, self.paused) = (true, Some(Instant::now()));
        Ok(self.space.take_dirty().unwrap())
    }

    fn resume(&mut self) {
        self.pages.lock().is_paused = false;
        self.pauses.extend(self.paused.take().map(|since| since.elapsed()));
    }

    fn paused_for(&self) -> Duration {
        self.paused.map_or(Duration::ZERO, |since| since.elapsed())
    }

    fn brake(&self, on: bool) {
        self.is_braked.store(on, Relaxed);
    }

    fn witness(&self) -> bellows_migration::Witness {
        let is_spoilt = self.is_spoilt.clone();
        Box::new(move || if is_spoilt.load(Relaxed) { anyhow::bail!("spoilt") } else { Ok(()) })
    }
}
