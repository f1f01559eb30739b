//! Saves that hold only what differs from a base.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use guest_mm::{Changed, Damage, Extent, Increment, Pace, PageSet};

use super::cold::with_store;
use super::snapshots::{Saved, empty_file, save};
use super::*;

fn increment(space: &AddressSpace, base: &Saved, changed: Changed<'_>) -> (Increment, File) {
    let (changes, file) = (space.capture_changes(Pace::Live, base.manifest.clone(), changed).unwrap(), empty_file());
    (changes.write(&file, &base.file, drop).unwrap(), file)
}

fn start(base: &Saved, increment: &Increment, paging: Paging) -> Config {
    Saved { manifest: increment.start(&base.manifest).into(), ..base.clone() }.config(paging)
}

fn restore(base: &Saved, (increment, file): &(Increment, File), paging: Paging) -> Checked {
    let space = build(&start(base, increment, paging));
    space.apply(increment, file).map(|()| space).unwrap()
}

/// A space that has written 1 to 40 MiB, and its save.
fn based() -> (Checked, Saved) {
    let mut config = config();
    config.track_dirty = true;
    let space = build(&config);
    write(&space, mib(0, 40).iter(), 1);
    let base = save(&space);
    (space, base)
}

#[test]
fn i12_any_line_of_saves_and_restores_keeps_each_page_and_stores_only_the_change() {
    let ((mut space, mut base), mut dice) = (based(), fastrand::Rng::with_seed(1));
    let (mut stamps, mut changed) =
        (BTreeMap::from_iter(mib(0, 40).iter().map(|at| (at, 1))), Some(PageSet::default()));
    let (regions, mut in_base, mut completions) = (config().regions, stamps.clone(), 0);
    for round in 2..32 {
        for at in dice.choose_multiple(mib(0, 64).iter(), if round % 12 == 0 { 5000 } else { 60 }) {
            // Some get their first content again, and some become zeros.
            let stamp = [None, Some(1), Some(round), Some(round)][dice.usize(..4)];
            let word = stamp.map_or(0, |stamp| at.get() << 24 | stamp);
            space.arena(A).access().write_obj(word, at.gpa().into()).unwrap();
            stamps.remove(&at);
            stamps.extend(stamp.map(|stamp| (at, stamp)));
        }
        let dirty = space.take_dirty().unwrap();
        changed.iter_mut().for_each(|changed| changed.unite(&dirty));
        let mut saved = increment(&space, &base, changed.as_ref().map_or(Changed::SinceRestore, Changed::Within));
        let differing = mib(0, 64).iter().filter(|at| stamps.get(at) != in_base.get(at));
        assert_eq!(saved.0.pages(), differing.map(page).collect(), "in round {round}");
        if !saved.0.fits_on(&base.manifest) {
            let manifest = saved.0.complete(&saved.1, (&base.file, &base.manifest), &regions).unwrap();
            manifest.verify(&saved.1, &regions, drop).unwrap();
            let (file, at) = (empty_file(), *stamps.keys().next().unwrap());
            let own = Increment::of_page(at, (&saved.1, &manifest), &file, &regions).unwrap();
            (base, saved) = (Saved { manifest: manifest.into(), file: saved.1.into() }, (own, file));
            (in_base, completions) = (stamps.clone(), completions + 1);
        }
        saved.0.manifest.verify(&saved.1, &regions, drop).unwrap();
        changed = Some(saved.0.pages());

        let paging = [Paging::Managed, Paging::File][dice.usize(..2)];
        let (restored, expected) =
            (restore(&base, &saved, paging), |at: Gfn| stamps.get(&at).map_or(0, |it| at.get() << 24 | it));
        mib(0, 64).iter().for_each(|at| assert_eq!(read(&restored, at), expected(at), "at {}", at.gpa()));
        // This one is untouched, so most of its pages are still the base's.
        if dice.bool() {
            (space, changed) = (restore(&base, &saved, paging), None);
        }
    }
    assert!(completions >= 2, "{completions}");
}

#[test]
fn i1_an_increment_keeps_the_map_the_balloon_and_the_protection() {
    let (space, _) = based();
    let arena = space.arena(A);
    arena.plug(mib(HOTPLUG, 8)).unwrap();
    write(&space, mib(HOTPLUG, 8).iter(), 1);
    let base = save(&space);
    write(&space, mib(HOTPLUG, 2).iter(), 2);
    arena.lock(mib(HOTPLUG, 2)).unwrap().protect(mib(HOTPLUG, 2)).unwrap();
    arena.unplug(mib(HOTPLUG + 4, 4)).unwrap();
    arena.inflate(&Vec::from_iter(mib(8, 3).iter()));
    space.reclaim().unwrap();
    // A guest that tells nobody takes a page back.
    let taken = mib(10, 1).iter().next();
    write(&space, taken, 3);
    let saved = increment(&space, &base, Changed::SinceRestore);

    let restored = restore(&base, &saved, Paging::Managed);
    let (ours, theirs) = (save(&restored).manifest, save(&space).manifest);
    assert!(theirs.extents.contains(&(mib(HOTPLUG, 2), Extent::ReadOnly)));
    assert_eq!((&ours.extents, &ours.ballooned), (&theirs.extents, &theirs.ballooned));
    assert_eq!((&ours.data, &ours.checksums), (&theirs.data, &theirs.checksums));
    assert_eq!(saved.0.data_over(&base.manifest), theirs.data);
    check(&restored, taken, 3);
}

#[test]
fn i7_an_increment_that_is_larger_than_the_limit_is_restored_under_it() {
    let (space, base) = based();
    write(&space, mib(20, 80).iter(), 2);
    let (increment, file) = increment(&space, &base, Changed::SinceRestore);
    let (restored, limit) = (with_store(&start(&base, &increment, Paging::Managed)), ByteSize::from_mib(32));
    restored.set_limit(Some(limit)).unwrap();
    restored.apply(&increment, &file).unwrap();
    assert!(restored.stats().unwrap().resident <= limit);
    check(&restored, mib(0, 20).iter(), 1);
    check(&restored, mib(20, 80).iter(), 2);
}

#[test]
fn i12_damage_in_either_file_reaches_no_guest_and_no_new_base() {
    let ((space, base), regions) = (based(), config().regions);
    write(&space, mib(2, 1).iter(), 2);
    let (increment, file) = increment(&space, &base, Changed::SinceRestore);
    base.file.write_all_at(&[9], 30 << 20 | 99).unwrap();
    assert!(matches!(increment.complete(&file, (&base.file, &base.manifest), &regions), Err(Damage::Contents(_))));
    file.write_all_at(&[9], 2 << 20 | 99).unwrap();
    assert!(matches!(
        build(&start(&base, &increment, Paging::File)).apply(&increment, &file),
        Err(Damage::Contents(_))
    ));
}
