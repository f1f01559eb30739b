//! I1 and I6 with everything at once: threads write and check pages while they give other pages of
//! the same blocks away, and the reclaimer drains as often as it can.

use std::collections::BTreeMap;
use std::thread::scope;

use guest_mm::Arena;

use super::*;

const THREADS: u64 = 4;

/// One thread's share of the guest: what it owns, with the stamp that each page must carry.
struct Owner<'s> {
    space: &'s AddressSpace,
    arena: Arena<'s>,
    rng: fastrand::Rng,
    /// Runs of eight pages, dealt to the threads in turn so that all share every block.
    ram: Vec<Gfn>,
    hotplug: Vec<PageRange>,
    stamps: BTreeMap<Gfn, u64>,
    ballooned: Vec<Vec<Gfn>>,
    plugged: Vec<PageRange>,
}

impl<'s> Owner<'s> {
    fn new(space: &'s AddressSpace, id: u64) -> Self {
        let mut owner = Self {
            space,
            arena: space.arena(ArenaId(id as usize)),
            rng: fastrand::Rng::with_seed(id),
            ram: mib(24, 16).iter().filter(|page| page.get() / 8 % THREADS == id).collect(),
            hotplug: (0..4).map(|index| mib(HOTPLUG + 96 + (index * THREADS + id) * 4, 4)).collect(),
            stamps: BTreeMap::new(),
            ballooned: Vec::new(),
            plugged: Vec::new(),
        };
        owner.stamp(owner.ram.clone());
        owner
    }

    fn stamp(&mut self, pages: impl IntoIterator<Item = Gfn>) {
        let stamp = self.rng.u64(1..1 << 24);
        for page in pages {
            write(self.space, [page], stamp);
            self.stamps.insert(page, stamp);
        }
    }

    /// Checks the pages for the last time, and forgets them.
    fn give_up(&mut self, pages: impl IntoIterator<Item = Gfn>) {
        for page in pages {
            check(self.space, [page], self.stamps.remove(&page).unwrap());
        }
    }

    fn some_ram(&mut self) -> Vec<Gfn> {
        let start = self.rng.usize(..self.ram.len());
        let pages = self.ram[start..].iter().take(self.rng.usize(1..100));
        pages.copied().filter(|page| self.stamps.contains_key(page)).collect()
    }

    fn step(&mut self) {
        match self.rng.u8(..8) {
            0 | 1 => {
                let pages = self.some_ram();
                self.give_up(pages.clone());
                assert_eq!(self.arena.inflate(&pages), 0);
                self.ballooned.push(pages);
            }
            2 | 3 if !self.ballooned.is_empty() => {
                let pages = self.ballooned.swap_remove(self.rng.usize(..self.ballooned.len()));
                self.arena.deflate(&pages);
                self.stamp(pages);
            }
            4 => {
                let pages = self.some_ram();
                self.give_up(pages.clone());
                assert_eq!(self.arena.discard(&pages.iter().copied().map(page).collect::<Vec<_>>()).unwrap(), 0);
                pages.iter().for_each(|&page| assert_eq!(read(self.space, page), 0));
                self.stamp(pages);
            }
            5 if self.plugged.len() < 6 => {
                let range = match self.hotplug.pop_if(|_| self.rng.bool()) {
                    Some(range) => self.arena.plug(range).map(|()| range),
                    None => self.arena.alloc(ByteSize::from_pages(self.rng.u64(1..700))),
                };
                let range = range.unwrap();
                self.stamp(range.iter());
                self.plugged.push(range);
            }
            6 if !self.plugged.is_empty() => {
                let range = self.plugged.swap_remove(self.rng.usize(..self.plugged.len()));
                self.give_up(range.iter());
                self.arena.unplug(range).unwrap();
                self.hotplug.extend(Some(range).filter(|&range| mib(HOTPLUG, 256).covers(range)));
            }
            7 if self.space.paging() == Paging::Managed && self.space.features().write_protect => {
                if let Some(&at) = self.some_ram().first() {
                    self.arena.protect(page(at)).unwrap();
                    self.give_up([at]);
                    self.arena.unprotect(page(at)).unwrap();
                    self.stamp([at]);
                }
            }
            _ => {}
        }
    }
}

#[test]
fn i1_no_owned_page_changes_and_the_books_balance() {
    for mut config in every_config() {
        (config.drain_age, config.drain_budget) = (Duration::from_micros(300), ByteSize::from_mib(2));
        let space = build(&config);
        let run = |id| {
            let mut owner = Owner::new(&space, id);
            (0..2500).for_each(|_| owner.step());
            owner
        };
        let owners = scope(|scope| [0, 1, 2, 3].map(|id| scope.spawn(move || run(id))).map(|t| t.join().unwrap()));
        space.reclaim().unwrap();
        owners.iter().flat_map(|owner| &owner.stamps).for_each(|(&page, &stamp)| check(&space, [page], stamp));

        let stats = space.stats().unwrap();
        let plugged: u64 = owners.iter().flat_map(|owner| &owner.plugged).map(|range| range.pages()).sum();
        let ballooned: usize = owners.iter().flat_map(|owner| &owner.ballooned).map(Vec::len).sum();
        assert_eq!(stats.plugged.pages(), mib(0, 256).pages() + plugged);
        assert_eq!((stats.ballooned.pages(), stats.pending), (ballooned as u64, ByteSize::ZERO));
        assert_eq!(stats.resident, space.host_resident().unwrap());
        assert_eq!(stats.refused_faults, 0);
        assert!(stats.shootdowns_cancelled > 0 && stats.shootdowns_issued > 0, "{stats:?}");
    }
}

#[test]
fn i6_every_thread_faults_on_the_very_pages_that_are_being_discarded() {
    let mut config = config();
    config.drain_age = Duration::ZERO;
    let space = build(&config);
    let pages: Vec<_> = mib(30, 4).iter().collect();
    scope(|scope| {
        let balloon = scope.spawn(|| {
            for _ in 0..300 {
                space.arena(A).inflate(&pages);
                space.reclaim().unwrap();
                space.arena(A).deflate(&pages);
                std::thread::sleep(Duration::from_micros(200));
            }
        });
        let balloon = std::sync::Arc::new(balloon);
        for _ in 0..THREADS {
            let (balloon, space, pages) = (balloon.clone(), &space, &pages);
            scope.spawn(move || {
                while !balloon.is_finished() {
                    pages.iter().for_each(|&page| assert_eq!(read(space, page), 0));
                }
            });
        }
    });
    let stats = space.stats().unwrap();
    assert!(stats.faults > 0 && stats.freed > ByteSize::ZERO, "{stats:?}");
    assert_eq!((stats.resident, stats.refused_faults), (space.host_resident().unwrap(), 0));
}
