//! Saves, diffs and restores, in every paging mode that needs no other process.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use guest_mm::{Damage, Error, Manifest, Pace, PageSet, Restore, WorkingSet};
use rustix::fs::{MemfdFlags, memfd_create};

use super::*;

pub const RESTORED: [Paging; 3] = [Paging::Managed, Paging::SharedImage, Paging::File];

#[derive(Clone)]
pub struct Saved {
    pub file: Arc<File>,
    pub manifest: Arc<Manifest>,
}

pub fn empty_file() -> File {
    let file = File::from(memfd_create("image", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(768 << 20).unwrap();
    file
}

pub fn file_on_disk() -> File {
    tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

pub fn write_out(capture: guest_mm::Capture<'_>) -> Saved {
    let file = empty_file();
    Saved { manifest: capture.write(&file, drop).unwrap().into(), file: file.into() }
}

pub fn save(space: &AddressSpace) -> Saved {
    write_out(space.capture(Pace::Paused).unwrap())
}

impl Saved {
    pub fn config(&self, paging: Paging) -> Config {
        let mut config = config();
        (config.paging, config.track_dirty) = (Some(paging), true);
        config.restore = Some(Restore::new(self.manifest.clone(), Some(self.file.clone())));
        config
    }

    pub fn restore(&self, paging: Paging) -> Checked {
        let space = build(&self.config(paging));
        assert_eq!(space.paging(), paging);
        space
    }

    pub fn copied_to(&self, file: File) -> Self {
        self.manifest.copy(&self.file, &file, &config().regions).unwrap();
        Self { file: file.into(), manifest: self.manifest.clone() }
    }

    fn on_disk(&self) -> ByteSize {
        ByteSize::new(self.file.metadata().unwrap().blocks() * 512)
    }
}

/// Leaves 6 MiB of data with the stamp 1, beside every kind of page that takes no space.
fn furnish(space: &AddressSpace) {
    let arena = space.arena(A);
    arena.plug(mib(HOTPLUG, 8)).unwrap();
    [mib(0, 8), mib(HOTPLUG, 4)].into_iter().for_each(|range| write(space, range.iter(), 1));
    arena.inflate(&Vec::from_iter(mib(4, 2).iter().chain(mib(6, 2).iter().step_by(2))));
    arena.unplug(mib(HOTPLUG + 2, 2)).unwrap();
    arena.discard(&[mib(3, 1)]).unwrap();
    mib(16, 4).iter().for_each(|page| assert_eq!(read(space, page), 0));
}

fn data() -> impl Iterator<Item = Gfn> {
    mib(0, 3).iter().chain(mib(6, 2).iter().skip(1).step_by(2)).chain(mib(HOTPLUG, 2).iter())
}

pub fn furnished() -> Saved {
    let space = build(&config());
    furnish(&space);
    save(&space)
}

pub fn mappings(space: &AddressSpace) -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let starts = maps.lines().map(|line| usize::from_str_radix(line.split_once('-').unwrap().0, 16).unwrap());
    starts.filter(|&start| space.guest_address(start).is_some()).count()
}

#[test]
fn a_save_is_sparse_and_faults_nothing_in() {
    for config in every_config() {
        let space = build(&config);
        furnish(&space);
        space.reclaim().unwrap();
        let (resident, saved) = (space.host_resident().unwrap(), save(&space));
        assert_eq!([saved.on_disk(), saved.manifest.data.size()], [ByteSize::from_mib(6); 2]);
        assert_eq!(space.host_resident().unwrap(), resident);
        // The hotplug region follows RAM at once.
        let mut word = [0; 8];
        saved.file.read_exact_at(&mut word, 256 << 20).unwrap();
        assert_eq!(u64::from_ne_bytes(word), mib(HOTPLUG, 1).first().get() << 24 | 1);
        saved.manifest.verify(&saved.file, &config.regions, drop).unwrap();
    }
}

#[test]
fn a_restore_has_the_data_and_the_map_and_is_saved_without_a_fault() {
    let saved = furnished();
    for paging in RESTORED {
        let space = saved.restore(paging);
        assert_eq!(save(&space).manifest, saved.manifest);
        assert_eq!(space.host_resident().unwrap(), ByteSize::ZERO);
        assert_eq!(space.stats().unwrap().ballooned, ByteSize::from_mib(3));
        check(&space, data(), 1);
        assert!(mib(3, 1).iter().all(|page| read(&space, page) == 0));
        assert!(space.arena(A).query(mib(HOTPLUG + 2, 1).first()).is_none());
        assert_eq!(save(&space).manifest, saved.manifest);
    }
}

#[test]
fn balloon_and_hotplug_free_restored_memory_and_split_no_mapping() {
    let saved = furnished();
    for paging in RESTORED {
        let (space, other) = (saved.restore(paging), saved.restore(paging));
        let (arena, before) = (space.arena(A), mappings(&space));
        write(&space, data(), 2);
        arena.inflate(&Vec::from_iter(mib(0, 2).iter().step_by(2)));
        arena.unplug(mib(HOTPLUG, 2)).unwrap();
        assert_eq!(space.reclaim().unwrap(), ByteSize::from_mib(3));
        arena.plug(mib(HOTPLUG + 128, 2)).unwrap();
        write(&space, mib(HOTPLUG + 128, 2).iter(), 3);
        check(&space, mib(0, 2).iter().skip(1).step_by(2), 2);
        // Only a block that is left to the kernel is one of its own.
        let delegated = space.stats().unwrap().delegated.mib() as usize / 2;
        assert_eq!((mappings(&space), space.audit().unwrap()), (before + delegated, None));

        arena.discard(&[mib(2, 1)]).unwrap();
        assert_eq!(read(&space, mib(2, 1).first()) == 0, paging != Paging::File);
        check(&other, data(), 1);
    }
}

#[test]
fn one_fault_maps_a_whole_block_of_a_shared_image() {
    let space = furnished().restore(Paging::SharedImage);
    check(&space, data(), 1);
    assert_eq!(space.stats().unwrap().faults, 4);
}

#[test]
fn a_stream_from_the_file_gets_huge_frames() {
    let space = build(&config());
    write(&space, mib(0, 64).iter().filter(|page| page.get() % 100 != 7), 1);
    let space = save(&space).restore(Paging::Managed);
    for page in mib(0, 80).iter() {
        let has_data = page.get() % 100 != 7 && mib(0, 64).contains(page);
        assert_eq!(read(&space, page), if has_data { page.get() << 24 | 1 } else { 0 });
    }
    let features = space.features();
    assert_eq!(space.stats().unwrap().huge_frames > 16, features.move_pages && features.huge_pages);
}

/// One change of the kinds that a diff must notice.
fn change(space: &AddressSpace, rng: &mut fastrand::Rng) {
    let (arena, start) = (space.arena(A), (rng.choice([0, HOTPLUG]).unwrap() << 8) + rng.u64(..2048));
    let range = PageRange::new(Gpa::new(start << 12), ByteSize::from_pages(rng.u64(1..700))).unwrap();
    let block = mib(HOTPLUG + 2 * rng.u64(..5), 2);
    let (pages, mut owned) = (Vec::from_iter(range.iter()), range.iter().filter(|&page| arena.query(page).is_some()));
    match rng.u8(..8) {
        0 => _ = arena.inflate(&pages),
        1 => arena.deflate(&pages),
        2 => _ = arena.discard(&[range]).unwrap(),
        3 => arena.plug(block).or_else(|_| arena.unplug(block)).unwrap(),
        kind => {
            arena.deflate(&pages);
            let value = if kind == 4 { 0 } else { rng.u64(..) };
            let touch = |page: Gfn| match kind {
                5 => arena.access().read_obj::<u64>(page.gpa().into()).map(drop),
                _ => arena.access().write_obj(value, page.gpa().into()),
            };
            owned.try_for_each(touch).unwrap();
        }
    }
}

#[test]
fn a_base_and_its_diffs_equal_a_full_save() {
    let first = furnished();
    let booted = [Paging::Managed, Paging::Kernel].map(|paging| {
        let mut config = config();
        (config.paging, config.track_dirty) = (Some(paging), true);
        config
    });
    let mut untracked = first.config(Paging::Managed);
    untracked.track_dirty = false;
    for (seed, config) in
        (0..).zip(RESTORED.map(|paging| first.config(paging)).into_iter().chain(booted).chain([untracked]))
    {
        let (space, mut rng) = (build(&config), fastrand::Rng::with_seed(seed));
        let Saved { file: merged, manifest: mut base } = save(&space);
        for _ in 0..60 {
            (0..rng.u8(..5)).for_each(|_| change(&space, &mut rng));
            let (capture, dirty) = (space.capture(Pace::Paused).unwrap(), space.take_dirty());
            let (diff, earlier) = (empty_file(), base);
            base = capture.write_diff(&diff, &earlier, dirty.as_ref(), drop).unwrap().into();
            let written = base.written_since(&earlier, dirty.as_ref(), &config.regions);
            assert_eq!(written, PageSet::stored_in(&diff).unwrap());
            for run in written.ranges() {
                let (mut bytes, at) = (vec![0; run.size().bytes() as usize], run.start().get());
                diff.read_exact_at(&mut bytes, at).and(merged.write_all_at(&bytes, at)).unwrap();
            }
            let full = save(&space);
            assert_eq!((&base.data, &base.checksums), (&full.manifest.data, &full.manifest.checksums));
            for offset in [0, 256 << 20] {
                let [mut ours, mut theirs] = [vec![0; 12 << 20], vec![0; 12 << 20]];
                merged.read_exact_at(&mut ours, offset).and(full.file.read_exact_at(&mut theirs, offset)).unwrap();
                assert!(ours == theirs, "the files differ");
            }
            base.verify(&merged, &config.regions, drop).unwrap();
        }
    }
}

#[test]
fn a_diff_holds_only_what_changed_and_is_no_snapshot_alone() {
    let base = furnished();
    let (space, diff) = (base.restore(Paging::File), empty_file());
    check(&space, data(), 1);
    write(&space, mib(1, 1).iter(), 2);
    space.mark_dirty(mib(1, 1));
    let (capture, dirty) = (space.capture(Pace::Paused).unwrap(), space.take_dirty());
    let manifest = capture.write_diff(&diff, &base.manifest, dirty.as_ref(), drop).unwrap();
    assert_eq!((diff.metadata().unwrap().blocks() * 512, space.take_dirty()), (1 << 20, Some(PageSet::default())));
    for file in [&diff, &base.file] {
        assert!(matches!(manifest.spot_check(file, &config().regions), Err(Damage::Contents(_))));
    }
}

#[test]
fn i12_a_flipped_bit_is_found_in_data_and_in_holes_and_never_copied() {
    let (space, regions) = (build(&config()), config().regions);
    furnish(&space);
    // So many blocks are checked on several threads.
    write(&space, mib(64, 128).iter().step_by(256), 1);
    let (saved, mut rng) = (save(&space), fastrand::Rng::with_seed(12));
    let flip = |at: u64| {
        let mut byte = [0];
        saved.file.read_exact_at(&mut byte, at).and(saved.file.write_all_at(&[byte[0] ^ 4], at)).unwrap();
    };
    let places = saved.manifest.written_since(&Manifest::default(), None, &regions);
    let of_data = places.ranges().step_by(17).map(|run| run.end().get() - 1);
    for at in Vec::from_iter(of_data.chain([(768 << 20) - 1]).chain((0..20).map(|_| rng.u64(..300 << 20)))) {
        let (is_data, copy) = (places.contains(Gpa::new(at).gfn()), tempfile::tempfile().unwrap());
        flip(at);
        match saved.manifest.verify(&saved.file, &regions, drop).unwrap_err() {
            Damage::Contents(_) => assert!(is_data),
            Damage::NotZeros(page) => {
                let mut all = regions.iter().flat_map(|region| region.range.iter());
                assert_eq!(Some(page.gfn()), all.nth(at as usize >> 12));
            }
            other => panic!("{other}"),
        }
        let copied = saved.manifest.copy(&saved.file, &copy, &regions);
        assert_eq!(copied.and_then(|()| saved.manifest.verify(&copy, &regions, drop)).is_err(), is_data);
        flip(at);
    }
    saved.manifest.verify(&saved.file, &regions, drop).unwrap();
}

#[test]
fn i12_a_space_that_has_moved_to_a_copy_outlives_its_file() {
    for paging in RESTORED {
        let (saved, copy) = (furnished(), if paging == Paging::SharedImage { empty_file() } else { file_on_disk() });
        let (space, written) = (saved.restore(paging), || mib(1, 2).iter().chain(mib(33, 4).iter().step_by(3)));
        check(&space, mib(0, 1).iter().step_by(2), 1);
        write(&space, written(), 2);
        let before = mappings(&space);
        space.replace_memory_file(saved.copied_to(copy).file).unwrap();
        saved.file.set_len(0).unwrap();
        assert_eq!(mappings(&space), before);
        for space in [save(&space).restore(Paging::File), space] {
            check(&space, data().filter(|&page| !mib(1, 2).contains(page)), 1);
            check(&space, written(), 2);
        }
    }
}

#[test]
fn damage_is_named() {
    let (saved, regions) = (furnished(), config().regions);
    saved.file.write_all_at(b"x", (2 << 20) + 77).unwrap();
    let damage = saved.manifest.verify(&saved.file, &regions, drop).unwrap_err();
    assert_eq!(damage.to_string(), "what it holds for guest address 0x200000 has the wrong checksum");
    saved.file.set_len(4096).unwrap();
    assert!(matches!(saved.manifest.spot_check(&saved.file, &regions), Err(Damage::Size { .. })));
    let mut smaller = saved.config(Paging::File);
    smaller.regions.truncate(1);
    assert!(AddressSpace::new(&smaller, drop).err().unwrap().to_string().contains("lies in no region"));
}

#[test]
fn a_recorded_working_set_spares_later_restores_their_faults() {
    let (saved, file) = (furnished(), tempfile::tempfile().unwrap());
    let touched = || data().step_by(3);
    let mut config = saved.config(Paging::Managed);
    config.restore.as_mut().unwrap().record = true;
    let recorded = build(&config);
    // The set keeps the file's bytes, and not what the guest made of them.
    write(&recorded, touched().chain(mib(32, 1).iter()), 2);
    assert_eq!(recorded.finish_recording(&file, 7).unwrap(), ByteSize::from_mib(2));

    let open = |tag| WorkingSet::open(file.try_clone().unwrap(), tag);
    for paging in [Paging::Managed, Paging::File] {
        let space = saved.restore(paging);
        let (early, gone) = (mib(0, 1).first(), mib(HOTPLUG, 2));
        write(&space, [early], 3);
        space.arena(A).unplug(gone).unwrap();
        let brought = space.prefetch(&open(7).unwrap()).unwrap();
        // A monitor goes on to touch these, and a pager would refuse an unplugged one.
        let is_left = |page| paging == Paging::Managed && (page == early || gone.contains(page));
        assert!(touched().all(|page| brought.contains(page) != is_left(page)));
        let faults = space.stats().unwrap().faults;
        assert!(
            space.host_resident().unwrap().pages() >= touched().filter(|&page| !gone.contains(page)).count() as u64
        );
        check(&space, touched().skip(1).filter(|&page| !gone.contains(page)), 1);
        check(&space, [early], 3);
        assert_eq!(space.stats().unwrap().faults, faults);
        assert!(paging == Paging::File || space.audit().unwrap().is_none());
    }

    assert_eq!(open(8).unwrap_err().to_string(), "it was recorded from another snapshot");
    file.write_all_at(b"x", 9000).unwrap();
    let space = saved.restore(Paging::Managed);
    assert!(matches!(space.prefetch(&open(7).unwrap()), Err(Error::WorkingSet(_))));
    check(&space, data(), 1);
    // As a list it brings the memory file's pages, whatever it holds.
    let space = saved.restore(Paging::Managed);
    space.prefetch(&WorkingSet::open_as_list(file.try_clone().unwrap()).unwrap().trust_if(8)).unwrap();
    check(&space, touched(), 1);
    assert_eq!(space.stats().unwrap().faults, 0);
    file.set_len(9000).unwrap();
    assert_eq!(open(7).unwrap_err().to_string(), "it is truncated or damaged");
}
