//! Memory that is backed by a source, and the source's life.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::thread::scope;

use guest_mm::{Error, Source};

use super::*;

const IMAGE: u64 = 9;

/// Gives each page the stamp [`IMAGE`], after asking `before`. `alive` shows when it is dropped.
struct Image<F> {
    before: F,
    _alive: Arc<()>,
}

impl<F: Fn() -> io::Result<()> + Send + Sync> Source for Image<F> {
    fn read(&self, at: Gpa, into: &mut [u8]) -> io::Result<()> {
        (self.before)()?;
        for (page, bytes) in (at.gfn().get()..).zip(into.chunks_mut(4096)) {
            bytes[..8].copy_from_slice(&(page << 24 | IMAGE).to_ne_bytes());
        }
        Ok(())
    }
}

fn image_that<F: Fn() -> io::Result<()>>(before: F) -> (Image<F>, impl Fn() -> bool) {
    let alive = Arc::new(());
    let watched = Arc::downgrade(&alive);
    (Image { before, _alive: alive }, move || watched.strong_count() > 0)
}

fn image() -> (impl Source, impl Fn() -> bool) {
    image_that(|| Ok(()))
}

#[test]
fn memory_reads_as_its_source_until_it_is_written_or_discarded() {
    for config in every_config().filter(|config| config.paging == Some(Paging::Managed)) {
        let (space, range) = (build(&config), mib(HOTPLUG + 8, 12));
        let arena = space.arena(A);
        // What an unplug has left pending must not show through, nor a stream of zeros run into it.
        arena.plug(mib(HOTPLUG, 20)).unwrap();
        write(&space, mib(HOTPLUG + 10, 1).iter(), 1);
        arena.unplug(range).unwrap();
        arena.plug_from(range, &arena.add_source(image().0)).unwrap();
        write(&space, mib(HOTPLUG, 8).iter(), 1);
        if space.features().write_protect {
            arena.protect(mib(HOTPLUG + 6, 6)).unwrap();
            check(&space, mib(HOTPLUG + 8, 1).iter(), IMAGE);
            arena.unprotect(mib(HOTPLUG + 6, 6)).unwrap();
        }
        arena.discard(&[mib(HOTPLUG + 19, 1)]).unwrap();
        arena.populate(mib(HOTPLUG + 15, 5)).unwrap();
        check(&space, mib(HOTPLUG + 8, 11).iter(), IMAGE);

        write(&space, mib(HOTPLUG + 12, 2).iter(), 2);
        arena.discard(&[mib(HOTPLUG + 12, 1)]).unwrap();
        check(&space, mib(HOTPLUG + 13, 1).iter(), 2);
        assert!([12, 19].into_iter().flat_map(|at| mib(HOTPLUG + at, 1).iter()).all(|page| read(&space, page) == 0));
        assert_eq!(space.audit().unwrap(), None);
    }
}

#[test]
fn a_source_goes_with_its_last_handle_and_extent() {
    for config in every_design() {
        let (space, (image, is_alive)) = (build(&config), image());
        let survives = || space.reclaim().is_ok() && is_alive();
        let handle = space.arena(A).add_source(image);
        assert!(survives());
        space.arena(ArenaId(1)).plug_from(mib(HOTPLUG, 8), &handle).unwrap();
        drop(handle);
        space.arena(ArenaId(2)).unplug(mib(HOTPLUG + 2, 2)).unwrap();
        space.arena(ArenaId(3)).inflate(&Vec::from_iter(mib(HOTPLUG, 2).iter()));
        let last = mib(HOTPLUG + 4, 4).iter().next_back().unwrap();
        let rest = PageRange::new(mib(HOTPLUG + 4, 1).start(), ByteSize::from_pages(1023)).unwrap();
        space.arena(A).discard(&[rest]).unwrap();
        assert!(survives());
        check(&space, [last], IMAGE);
        space.arena(A).unplug(page(last)).unwrap();
        // The pager lets go a moment after it has woken the fault.
        eventually("the source is dropped", || !survives());
    }
}

#[test]
fn a_fault_keeps_its_source_and_the_reclaimer_drops_it_unasked() {
    let mut config = config();
    config.drain_age = Duration::from_millis(1);
    let (space, steps) = (build(&config), Arc::new(Barrier::new(2)));
    let its_steps = steps.clone();
    let (image, is_alive) = image_that(move || {
        (0..2).for_each(|_| _ = its_steps.wait());
        Ok(())
    });
    let (arena, range) = (space.arena(A), mib(HOTPLUG, 2));
    arena.plug_from(range, &arena.add_source(image)).unwrap();
    scope(|scope| {
        scope.spawn(|| read(&space, range.first()));
        steps.wait();
        // The extents go, and nothing is left to drain, so the reclaimer is free to review.
        arena.inflate(&Vec::from_iter(range.iter()));
        arena.deflate(&Vec::from_iter(range.iter()));
        std::thread::sleep(Duration::from_millis(100));
        let kept = is_alive();
        steps.wait();
        assert!(kept);
    });
    eventually("the source is dropped", || !is_alive());
}

#[test]
fn i6_a_read_that_fails_is_reported_and_never_becomes_zeros() {
    static FAILURES: AtomicUsize = AtomicUsize::new(0);
    let on_failure = |error: Error| {
        assert!(error.to_string().starts_with("cannot read the source of 0x1"), "{error}");
        FAILURES.fetch_add(1, SeqCst);
    };
    let (space, reads) = (Checked(AddressSpace::new(&config(), on_failure).unwrap()), AtomicUsize::new(0));
    let (image, _) = image_that(move || match reads.fetch_add(1, SeqCst) {
        0 => Err(io::Error::other("bad")),
        1 => panic!("as this test wants"),
        _ => Ok(()),
    });
    space.arena(A).plug_from(mib(HOTPLUG, 2), &space.arena(A).add_source(image)).unwrap();
    check(&space, mib(HOTPLUG, 2).iter(), IMAGE);
    assert_eq!((FAILURES.load(SeqCst), space.audit().unwrap()), (2, None));
}

/// Each read ends only once all have begun, which one thread could never bring about.
#[test]
fn i6_a_slow_read_holds_up_only_those_who_want_its_page() {
    const READS: usize = 8;
    let (space, all_begun) = (build(&config()), Arc::new(Barrier::new(READS + 1)));
    let its_barrier = all_begun.clone();
    let (image, _) = image_that(move || {
        its_barrier.wait();
        Ok(())
    });
    space.arena(A).plug_from(mib(HOTPLUG, 2), &space.arena(A).add_source(image)).unwrap();
    space.arena(A).plug(mib(HOTPLUG + 2, 2)).unwrap();
    scope(|scope| {
        for page in mib(HOTPLUG, 2).iter().step_by(7).take(READS) {
            let space = &space;
            scope.spawn(move || check(space, [page], IMAGE));
        }
        eventually("every fault is taken", || space.stats().unwrap().faults >= READS as u64);
        write(&space, [mib(HOTPLUG + 2, 2).first()], 1);
        all_begun.wait();
    });
    assert_eq!(space.audit().unwrap(), None);
}

#[test]
fn a_plug_from_a_source_is_refused_with_its_cause() {
    let mut kernel = config();
    kernel.paging = Some(Paging::Kernel);
    let (space, other) = (build(&config()), build(&kernel));
    let [own, foreign] = [&space, &other].map(|space| space.arena(A).add_source(image().0));
    write(&space, mib(0, 1).iter(), 1);
    let cause = |space: &Checked, range, source| space.arena(A).plug_from(range, source).unwrap_err().to_string();
    assert_eq!(cause(&space, mib(0, 1), &own), "0x0..0x100000 is already plugged");
    assert_eq!(cause(&space, mib(HOTPLUG, 1), &foreign), "the source belongs to another address space");
    assert_eq!(cause(&other, mib(HOTPLUG, 1), &foreign), "a source needs managed paging");
    check(&space, mib(0, 1).iter(), 1);
}
