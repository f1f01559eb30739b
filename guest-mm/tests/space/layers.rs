//! Forks whose clones run on layers, while those are still being written.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc;
use std::thread::scope;

use guest_mm::{Error, Layers, NewLayer, Pace, PageSet, Restore};

use super::*;

/// A space, and the stamp of each page that is not zeros.
struct Vm {
    space: Checked,
    stamps: BTreeMap<Gfn, u64>,
    latest: Layers,
}

fn tracking() -> Config {
    let mut config = config();
    config.track_dirty = true;
    config
}

fn config_on(layer: &mut NewLayer<'_>, paging: Paging) -> (Config, Layers) {
    // Both ways of keeping a clone from writing take turns.
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let reopen = |file: &File| match COUNT.fetch_add(1, SeqCst) % 2 {
        0 => File::open(format!("/proc/self/fd/{}", file.as_raw_fd())),
        _ => Err(io::ErrorKind::NotFound.into()),
    };
    let (mut config, files) =
        (tracking(), Vec::from_iter(layer.share(reopen).unwrap().iter().map(|it| it.try_clone().unwrap())));
    let is_writable = |file: &File| file.write_all_at(&[1], 0).is_ok() || file.set_len(0).is_ok();
    assert!(!files.iter().any(is_writable), "a clone could change its siblings' memory");
    let layers = Layers::open(files, Some(layer.add_clone().unwrap()), &config.regions).unwrap();
    (config.paging, config.restore) =
        (Some(paging), Some(Restore::on_layers(layer.manifest().clone().into(), layers.clone())));
    (config, layers)
}

impl Vm {
    fn new(size: u64) -> Self {
        let mut vm = Self { space: build(&tracking()), stamps: BTreeMap::new(), latest: Layers::default() };
        vm.write(mib(0, size).iter(), 1);
        vm
    }

    /// As KVM's log would have it.
    fn write(&mut self, pages: impl Iterator<Item = Gfn>, stamp: u64) {
        for at in pages {
            write(&self.space, [at], stamp);
            self.space.mark_dirty(page(at));
            self.stamps.insert(at, stamp);
        }
    }

    #[track_caller]
    fn check(&self) {
        let expected = |at: Gfn| self.stamps.get(&at).map_or(0, |stamp| at.get() << 24 | stamp);
        mib(0, 64).iter().rev().for_each(|at| assert_eq!(read(&self.space, at), expected(at), "at {}", at.gpa()));
        assert_eq!(self.space.audit().unwrap(), None);
    }

    /// The clone checks all of its memory while that is copied.
    fn fork(&mut self, paging: Paging) -> Self {
        let mut layer = self.space.capture_layer(Pace::Live, &self.latest, &self.space.take_dirty().unwrap()).unwrap();
        let ((config, latest), stamps) = (config_on(&mut layer, paging), self.stamps.clone());
        scope(|scope| {
            let clone = scope.spawn(move || {
                let clone = Self { space: build(&config), stamps, latest };
                clone.check();
                clone
            });
            self.latest = layer.write(|_| Ok(()), drop).unwrap();
            clone.join().unwrap()
        })
    }
}

#[test]
fn i12_generations_of_clones_and_their_parents_keep_their_own_memory_on_a_bounded_stack() {
    let (mut vms, mut dice, mut depths) = (vec![Vm::new(40)], fastrand::Rng::with_seed(1), Vec::new());
    for round in 2..42 {
        let (place, paging) = (
            dice.usize(..vms.len()),
            [Paging::SharedImage, Paging::Managed, Paging::File][dice.usize(..5).saturating_sub(2)],
        );
        let vm = &mut vms[place];
        let some = |dice: &mut fastrand::Rng, count| dice.choose_multiple(mib(0, 64).iter(), count);
        vm.write(some(&mut dice, if round == 30 { 9000 } else { 60 }).into_iter(), round);
        for at in some(&mut dice, 20) {
            vm.space.arena(A).access().write_obj(0u64, at.gpa().into()).unwrap();
            vm.stamps.remove(&at);
        }
        // What is given back comes back with any content, so it is written.
        let given_back = mib(dice.u64(..60), 3);
        vm.space.arena(A).inflate(&Vec::from_iter(given_back.iter().step_by(50)));
        vm.space.reclaim().unwrap();
        vm.space.arena(A).deflate(&Vec::from_iter(given_back.iter().step_by(50)));
        vm.write(given_back.iter().step_by(50), round);

        let clone = vm.fork(paging);
        depths.push(vm.latest.depth());
        vm.write(some(&mut dice, 10).into_iter(), 100 + round);
        vms.push(clone);
        vms.iter().for_each(Vm::check);
        if vms.len() > 2 {
            vms.remove(dice.usize(..2));
        }
    }
    // It has merged the upper layers, and has started anew after the large change.
    assert!(depths.iter().max() == Some(&Layers::MOST) && depths[8..].contains(&2) && depths[28] == 1, "{depths:?}");
}

#[test]
fn i1_a_page_that_is_the_lowest_layers_again_is_not_shared_from_under_a_higher_one() {
    for paging in [Paging::SharedImage, Paging::File] {
        let mut parent = Vm::new(8);
        let _first = parent.fork(paging);
        parent.write(mib(0, 1).iter().take(10), 2);
        let mut second = parent.fork(paging);
        assert_eq!(second.latest.depth(), 2);
        second.write(mib(0, 1).iter(), 1);
        assert_eq!(super::sharing::share_again(&second.space, || ()), 256 - 10);
        check(&super::snapshots::save(&second.space).restore(Paging::Managed), mib(0, 8).iter(), 1);
        second.check();
    }
}

#[test]
fn a_second_fork_stores_only_what_differs_however_much_was_logged() {
    let mut parent = Vm::new(48);
    let _first = parent.fork(Paging::SharedImage);
    parent.write(mib(0, 48).iter().step_by(100), 2);
    parent.space.mark_dirty(mib(0, 48));
    let unplugged = mib(HOTPLUG, 2);
    parent.space.arena(A).plug(unplugged).unwrap();
    write(&parent.space, unplugged.iter(), 3);
    let mut second = parent.fork(Paging::SharedImage);
    let size = |vm: &Vm| (vm.latest.depth(), vm.latest.size().pages());
    assert_eq!(size(&parent), (2, 48 * 256 + 123 + 512));
    check(&second.space, unplugged.iter(), 3);

    // What has gone since is gone in the clone's clone too.
    second.space.arena(A).unplug(unplugged).and_then(|()| second.space.arena(A).plug(unplugged)).unwrap();
    second.space.arena(A).unplug(unplugged).and_then(|()| second.space.reclaim()).unwrap();
    let third = second.fork(Paging::SharedImage);
    third.space.arena(A).plug(unplugged).unwrap();
    assert_eq!((size(&second), read(&third.space, unplugged.first())), ((3, size(&parent).1), 0));
}

#[test]
fn a_clone_gets_the_block_that_it_waits_for_before_the_rest_is_copied() {
    let parent = Vm::new(64);
    let mut layer = parent.space.capture_layer(Pace::Live, &Layers::default(), &PageSet::default()).unwrap();
    let clone = build(&config_on(&mut layer, Paging::SharedImage).0);
    scope(|scope| {
        let reader = scope.spawn(|| check(&clone, mib(62, 2).iter(), 1));
        let mut left = ByteSize::ZERO;
        // Each block takes a while for as long as the clone waits.
        let progress = |done: ByteSize| {
            if !reader.is_finished() {
                left = ByteSize::from_mib(64).saturating_sub(done);
                std::thread::sleep(Duration::from_millis(200));
            }
        };
        layer.write(|_| Ok(()), progress).unwrap();
        assert!(left > ByteSize::ZERO);
    });
}

#[test]
fn i12_a_clone_whose_parent_gives_up_is_stopped_and_reads_no_zeros() {
    let parent = Vm::new(16);
    let mut layer = parent.space.capture_layer(Pace::Live, &Layers::default(), &PageSet::default()).unwrap();
    let ((config, layers), (failed, failure)) = (config_on(&mut layer, Paging::SharedImage), mpsc::channel());
    let clone = AddressSpace::new(&config, move |error| _ = failed.send(error)).unwrap();
    let admit = |holds| if holds < ByteSize::from_mib(8) { Ok(()) } else { Err(io::Error::other("no room")) };
    assert!(matches!(layer.write(admit, drop), Err(Error::Output(_))));
    assert!(layers.await_whole().unwrap_err().to_string().contains("before its memory was copied"));
    assert!(matches!(clone.arena(A).populate(mib(14, 2)), Err(Error::Orphaned(_))) && failure.try_recv().is_err());
    // The parent's writes are free again.
    write(&parent.space, mib(0, 16).iter(), 2);
}
