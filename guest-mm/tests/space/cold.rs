//! Cold pages: what works on them, the size of their file, and a store that fails.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::mpsc;
use std::thread::{scope, sleep};

use guest_mm::{Error, Pace, Stall};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use super::snapshots::{empty_file, save, write_out};
use super::*;

/// It is on a disk, and never stalls.
pub fn attach_store(space: &AddressSpace) {
    let file = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    space.attach_cold_store(file, |stall| panic!("{stall:?}")).unwrap();
}

pub fn with_store(config: &Config) -> Checked {
    let space = build(config);
    attach_store(&space);
    space
}

pub fn noise(page: Gfn, stamp: u64) -> [u8; 4096] {
    let mut bytes = [0; 4096];
    fastrand::Rng::with_seed(page.get() << 24 | stamp).fill(&mut bytes);
    bytes
}

/// As [`write`], with whole pages that do not compress.
pub fn write_noise(space: &AddressSpace, pages: impl IntoIterator<Item = Gfn>, stamp: u64) {
    pages.into_iter().for_each(|page| space.host_memory().write_slice(&noise(page, stamp), page.gpa().into()).unwrap());
}

#[track_caller]
pub fn check_noise(space: &AddressSpace, pages: impl IntoIterator<Item = Gfn>, stamp: u64) {
    let mut found = [0; 4096];
    for page in pages {
        space.host_memory().read_slice(&mut found, page.gpa().into()).unwrap();
        assert!(found == noise(page, stamp), "the page at {} changed", page.gpa());
    }
}

fn evict(space: &AddressSpace) {
    space.evict_all(drop).unwrap();
    assert_eq!([space.host_resident().unwrap(), space.stats().unwrap().staged], [ByteSize::ZERO; 2]);
}

#[test]
fn i1_every_kind_of_page_comes_back_and_only_data_takes_space() {
    let mut without_huge_frames = config();
    without_huge_frames.features.move_pages = false;
    for config in every_design().chain([without_huge_frames]) {
        let space = with_store(&config);
        write_noise(&space, mib(0, 8).iter(), 1);
        write(&space, mib(8, 8).iter(), 2);
        mib(16, 8).iter().for_each(|page| assert_eq!(read(&space, page), 0));
        evict(&space);
        let stats = space.stats().unwrap();
        assert!(stats.cold >= ByteSize::from_mib(24) && stats.stored.mib() == 8, "{stats:?}");
        assert_eq!(space.occupancy(mib(0, 24)).unwrap().cold, ByteSize::from_mib(24));

        check_noise(&space, mib(0, 8).iter(), 1);
        let features = space.features();
        let has_frames = features.move_pages && features.huge_pages && features.frees_page_tables;
        assert_eq!(space.stats().unwrap().huge_frames > stats.huge_frames, has_frames);
        check(&space, mib(8, 8).iter().rev(), 2);
        mib(16, 8).iter().for_each(|page| assert_eq!(read(&space, page), 0));
        assert!(space.stats().unwrap().refaults < 100, "there is no read-ahead");
        eventually("the file is empty", || space.stats().unwrap().store_file == ByteSize::ZERO);
        assert_eq!(space.audit().unwrap(), None);
    }
}

#[test]
fn a_scattered_touch_brings_back_no_more_than_its_page() {
    let space = with_store(&config());
    write_noise(&space, mib(0, 16).iter(), 1);
    evict(&space);
    check_noise(&space, mib(0, 16).iter().step_by(8), 1);
    assert_eq!(space.host_resident().unwrap(), ByteSize::from_mib(2));
}

#[test]
fn giving_cold_pages_back_empties_the_store_and_reads_none() {
    let space = with_store(&config());
    let arena = space.arena(A);
    arena.plug(mib(HOTPLUG, 4)).unwrap();
    write_noise(&space, mib(0, 6).iter().chain(mib(HOTPLUG, 4).iter()), 1);
    evict(&space);
    arena.inflate(&Vec::from_iter(mib(0, 4).iter().step_by(2)));
    arena.discard(&[mib(4, 2)]).unwrap();
    arena.unplug(mib(HOTPLUG, 4)).unwrap();
    let stats = space.stats().unwrap();
    assert_eq!((stats.stored.mib(), stats.refaults), (2, 0));
    assert_eq!(space.audit().unwrap(), None);
    mib(4, 2).iter().for_each(|page| assert_eq!(read(&space, page), 0));
    check_noise(&space, mib(0, 4).iter().skip(1).step_by(2), 1);
}

#[test]
fn devices_and_populate_reach_cold_pages_and_protection_outlasts_eviction() {
    let space = with_store(&config());
    let arena = space.arena(A);
    write_noise(&space, mib(0, 6).iter(), 1);
    arena.protect(mib(3, 2)).unwrap();
    evict(&space);
    assert_eq!(arena.access().read_obj::<[u8; 8]>(mib(1, 1).start().into()).unwrap(), noise(mib(1, 1).first(), 1)[..8]);
    arena.populate(mib(2, 4)).unwrap();
    assert_eq!(space.occupancy(mib(2, 4)).unwrap().resident, ByteSize::from_mib(4));
    let pagemap = File::open("/proc/self/pagemap").unwrap();
    for page in mib(2, 4).iter() {
        let (mut entry, base) = ([0; 8], vm_memory::GuestMemoryBackend::iter(space.host_memory()).next().unwrap());
        pagemap.read_exact_at(&mut entry, (base.as_ptr().addr() as u64 / 4096 + page.get()) * 8).unwrap();
        assert_eq!(u64::from_ne_bytes(entry) >> 57 & 1 == 1, mib(3, 2).contains(page), "at {}", page.gpa());
    }
    check_noise(&space, mib(0, 6).iter(), 1);
}

#[test]
fn a_page_that_was_zeroed_does_not_come_back_as_its_image() {
    let parent = build(&config());
    write(&parent, mib(0, 4).iter(), 1);
    let space = with_store(&save(&parent).config(Paging::Managed));
    mib(0, 1).iter().for_each(|page| space.host_memory().write_obj(0u64, page.gpa().into()).unwrap());
    evict(&space);
    for space in [&save(&space).restore(Paging::File), &space] {
        mib(0, 1).iter().for_each(|page| assert_eq!(read(space, page), 0));
        check(space, mib(1, 3).iter(), 1);
    }
}

#[test]
fn saves_and_diffs_hold_cold_pages_and_leave_them_cold() {
    let mut config = config();
    config.track_dirty = true;
    let space = with_store(&config);
    write_noise(&space, mib(0, 8).iter(), 1);
    evict(&space);
    let base = save(&space);
    write_noise(&space, mib(2, 1).iter(), 2);
    space.mark_dirty(mib(2, 1));
    evict(&space);
    let capture = space.capture(Pace::Paused).unwrap();
    let manifest = capture.write_diff(&base.file, &base.manifest, space.take_dirty().as_ref(), drop).unwrap();
    assert_eq!(space.host_resident().unwrap(), ByteSize::ZERO);
    let restored = super::snapshots::Saved { manifest: manifest.into(), ..base }.restore(Paging::Managed);
    check_noise(&restored, mib(0, 2).iter().chain(mib(3, 5).iter()), 1);
    check_noise(&restored, mib(2, 1).iter(), 2);
}

/// The copy reads records that the guest has since replaced, and pages that the evictor wants.
#[test]
fn i4_eviction_and_refaults_never_reach_a_live_copy() {
    let (space, all) = (with_store(&config()), mib(0, 96));
    space.set_limit(Some(ByteSize::from_mib(32))).unwrap();
    write_noise(&space, all.iter(), 1);
    let capture = space.capture(Pace::Live).unwrap();
    let saved = scope(|scope| {
        scope.spawn(|| write_noise(&space, all.iter().rev(), 2));
        scope.spawn(|| write_noise(&space, mib(128, 48).iter(), 3));
        sleep(Duration::from_millis(20));
        write_out(capture)
    });
    check_noise(&saved.restore(Paging::SharedImage), all.iter(), 1);
    check_noise(&space, all.iter(), 2);
    assert_eq!(space.audit().unwrap(), None);
}

#[test]
fn the_file_shrinks_to_twice_its_live_bytes_wherever_those_lie() {
    let kept: [fn(Gfn) -> bool; 3] =
        [|page| page.get() % 5 == 0, |page| page >= mib(52, 1).first(), |page| page.get() / 300 % 4 == 3];
    for is_kept in kept {
        let (space, file) = (build(&config()), tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        space.attach_cold_store(file.try_clone().unwrap(), |stall| panic!("{stall:?}")).unwrap();
        write_noise(&space, mib(0, 64).iter(), 1);
        evict(&space);
        assert!(file.metadata().unwrap().len() > 64 << 20);
        space.arena(A).inflate(&Vec::from_iter(mib(0, 64).iter().filter(|&page| !is_kept(page))));
        let live = mib(0, 64).iter().filter(|&page| is_kept(page)).count() as u64 * 4096;
        eventually("the file has shrunk", || file.metadata().unwrap().len() <= 2 * live);
        assert_eq!(space.stats().unwrap().refaults, 0);
        check_noise(&space, mib(0, 64).iter().filter(|&page| is_kept(page)), 1);
    }
}

#[test]
fn a_store_whose_limit_has_become_small_takes_twice_its_live_bytes_at_most() {
    use std::os::unix::fs::MetadataExt;
    let (space, file) = (build(&config()), tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    space.attach_cold_store(file.try_clone().unwrap(), |stall| panic!("{stall:?}")).unwrap();
    write_noise(&space, mib(0, 64).iter(), 1);
    evict(&space);
    space.set_limit(Some(ByteSize::from_mib(4))).unwrap();
    space.arena(A).inflate(&Vec::from_iter(mib(0, 64).iter().filter(|page| !page.get().is_multiple_of(4))));
    eventually("it has shrunk", || file.metadata().unwrap().blocks() * 512 <= 32 << 20);
    check_noise(&space, mib(0, 64).iter().step_by(4), 1);
}

#[test]
fn i6_a_full_store_holds_faults_up_until_the_limit_is_raised() {
    let (space, (tell, told)) = (build(&config()), mpsc::channel());
    let file = File::from(memfd_create("cold", MemfdFlags::ALLOW_SEALING).unwrap());
    space.attach_cold_store(file.try_clone().unwrap(), move |stall| tell.send(stall).unwrap()).unwrap();
    space.set_limit(Some(ByteSize::from_mib(32))).unwrap();
    write_noise(&space, mib(0, 40).iter(), 1);
    fcntl_add_seals(&file, SealFlags::GROW).unwrap();
    scope(|scope| {
        let writer = scope.spawn(|| write_noise(&space, mib(40, 40).iter(), 1));
        assert_eq!(told.recv().unwrap(), Some(Stall::Unwritable(libc::EPERM)));
        assert!(matches!(space.arena(A).populate(mib(128, 16)), Err(Error::ColdStore(_))));
        assert!(matches!(space.evict_all(drop), Err(Error::ColdStore(_))));
        assert!(!writer.is_finished() && space.host_resident().unwrap().mib() <= 32);
        space.set_limit(Some(ByteSize::from_mib(256))).unwrap();
    });
    eventually("the stall is over", || space.stall().is_none());
    assert_eq!(told.iter().find(Option::is_none), Some(None));
    check_noise(&space, mib(0, 80).iter(), 1);
    assert_eq!(space.audit().unwrap(), None);
}

/// The bytes of the file that hold the record of a page of noise, where those have been evicted in order.
fn place_of(number: u64) -> std::ops::Range<usize> {
    const RECORD: usize = 4096 + 16;
    const PER_SEGMENT: usize = (1 << 20) / RECORD;
    let start = 4096 + ((number as usize / PER_SEGMENT) << 20) + number as usize % PER_SEGMENT * RECORD;
    start..start + RECORD
}

/// A space whose store can be tampered with.
struct Exposed {
    space: Checked,
    file: tempfile::NamedTempFile,
    stalls: mpsc::Receiver<Option<Stall>>,
}

impl Exposed {
    /// With `pages` of noise in the file.
    fn new(pages: PageRange) -> Self {
        let (tell, stalls) = mpsc::channel();
        let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        // The records then lie in the order of their pages.
        let mut config = config();
        config.reclaim_threads = Some(NonZeroUsize::MIN);
        let space = build(&config);
        space.attach_cold_store(file.reopen().unwrap(), move |stall| _ = tell.send(stall)).unwrap();
        write_noise(&space, pages.iter(), 1);
        evict(&space);
        Self { space, file, stalls }
    }

    fn stored(&self) -> Vec<u8> {
        std::fs::read(&self.file).unwrap()
    }

    fn put(&self, at: usize, bytes: &[u8]) {
        self.file.as_file().write_all_at(bytes, at as u64).and(self.file.as_file().sync_all()).unwrap();
    }

    /// A reader of `page` waits until `repair` has run, and then finds the noise of `stamp`.
    fn stalls_until(&self, page: Gfn, stamp: u64, repair: impl FnOnce()) {
        let space = &self.space;
        scope(|scope| {
            let reader = scope.spawn(|| check_noise(space, [page], stamp));
            assert_eq!(self.stalls.recv().unwrap(), Some(Stall::Damaged(page.gpa())));
            assert!(!reader.is_finished());
            repair();
            assert_eq!(self.stalls.recv().unwrap(), None);
        });
    }
}

#[test]
fn i1_a_damaged_page_is_never_handed_out_and_its_neighbours_are() {
    let store = Exposed::new(mib(0, 2));
    let (victim, place) = (mib(0, 2).iter().nth(100).unwrap(), place_of(100).start);
    let byte = store.stored()[place];
    store.put(place, &[!byte]);

    check_noise(&store.space, mib(0, 2).iter().filter(|&page| page != victim), 1);
    let unsaved = store.space.capture(Pace::Paused).unwrap().write(&empty_file(), drop);
    assert!(matches!(unsaved, Err(Error::ColdStore(Stall::Damaged(at))) if at == victim.gpa()));
    store.stalls_until(victim, 1, || store.put(place, &[byte]));
}

#[test]
fn i12_a_record_of_another_page_of_another_store_or_of_an_earlier_eviction_is_refused() {
    let [store, twin] = [(); 2].map(|()| Exposed::new(mib(0, 1)));
    let page = |number| mib(0, 1).iter().nth(number as usize).unwrap();
    let refuses = |number, stamp, record: &[u8]| {
        let (place, stored) = (place_of(number), store.stored());
        store.put(place.start, record);
        store.stalls_until(page(number), stamp, || store.put(place.start, &stored[place]));
    };
    let earlier = store.stored();
    refuses(10, 1, &earlier[place_of(11)]);
    refuses(100, 1, &twin.stored()[place_of(100)]);

    write_noise(&store.space, mib(0, 1).iter(), 2);
    eventually("the file is empty", || store.space.stats().unwrap().store_file == ByteSize::ZERO);
    evict(&store.space);
    refuses(200, 2, &earlier[place_of(200)]);
}

#[test]
fn the_file_shows_nothing_of_a_page_and_not_that_two_are_equal() {
    let store = Exposed::new(mib(0, 2));
    let content = noise(mib(0, 2).first(), 1);
    let mut seen = std::collections::HashSet::<[u8; 16]>::from_iter(content.as_chunks().0.iter().copied());
    for _ in 0..2 {
        mib(0, 4).iter().for_each(|page| store.space.host_memory().write_slice(&content, page.gpa().into()).unwrap());
        eventually("the file is empty", || store.space.stats().unwrap().store_file == ByteSize::ZERO);
        evict(&store.space);
        let stored = store.stored();
        let mut pieces = (0..1024).flat_map(|number| stored[place_of(number)].as_chunks().0);
        assert!(pieces.all(|&piece| seen.insert(piece)));
    }
}

#[test]
fn i13_compaction_moves_all_but_damaged_records_and_a_repair_in_place_brings_those_back() {
    // The first segment is compacted for its garbage, and the last to shorten the file.
    for first in [0, 15 * 255] {
        let (store, all) = (Exposed::new(mib(0, 15)), mib(0, 15));
        let is_kept = |page: &Gfn| page.get().is_multiple_of(5) && !(15..255).contains(&page.get());
        let victim = all.iter().nth(first).unwrap();
        let damage = place_of(victim.get()).start..place_of(victim.get() + 14).end;
        let stored = store.stored();
        store.put(damage.start, &vec![0; damage.len()]);
        store.space.arena(A).inflate(&Vec::from_iter(all.iter().filter(|page| !is_kept(page))));
        // The file cannot shrink while its end is damaged.
        eventually("the other records have moved", || match first {
            0 => store.space.stats().unwrap().store_file <= ByteSize::from_mib(6),
            _ => store.space.stats().unwrap().staged >= ByteSize::from_mib(2),
        });
        store.stalls_until(victim, 1, || store.put(damage.start, &stored[damage]));
        check_noise(&store.space, all.iter().filter(is_kept), 1);
        assert_eq!(store.space.audit().unwrap(), None);
    }
}

#[test]
fn a_touch_beside_a_block_that_has_yet_to_be_evicted_is_no_stream() {
    let space = with_store(&config());
    write(&space, mib(0, 8).iter(), 1);
    let mut first = Some(mib(0, 2).first());
    space.evict_all(|_| check(&space, first.take(), 1)).unwrap();
    assert_eq!(space.host_resident().unwrap(), ByteSize::PAGE);
}
