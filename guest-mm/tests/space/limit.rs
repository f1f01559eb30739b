//! The limit on resident memory, and what stays under it.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::scope;

use guest_mm::Error;

use super::cold::{check_noise, with_store, write_noise};
use super::*;

fn limited(mib: u64) -> Checked {
    let space = with_store(&config());
    space.set_limit(Some(ByteSize::from_mib(mib))).unwrap();
    space
}

#[test]
fn a_limit_that_cannot_hold_is_refused_with_the_reason() {
    let (limit, refusal) = (Some(ByteSize::from_mib(64)), |result: Result<(), Error>| result.unwrap_err().to_string());
    assert!(refusal(build(&config()).set_limit(limit)).contains("needs a cold store"));
    assert!(refusal(limited(32).set_limit(Some(ByteSize::from_mib(1)))).contains("at least 2 MiB"));
    let (mut kernel, mut bare) = (config(), config());
    (kernel.paging, bare.features) = (Some(Paging::Kernel), Features::NONE);
    for (config, reason) in [(kernel, "needs managed paging"), (bare, "write protection")] {
        let space = build(&config);
        assert!(refusal(space.attach_cold_store(tempfile::tempfile().unwrap(), drop)).contains(reason));
        assert!(refusal(space.set_limit(limit)).contains(reason));
        space.set_limit(None).unwrap();
    }
}

#[test]
fn i7_i1_many_threads_stay_under_the_limit_and_keep_their_writes() {
    crowd(32, 8);
}

#[test]
fn i7_i1_they_do_so_under_the_least_limit_too() {
    crowd(AddressSpace::MIN_LIMIT.mib(), 1);
}

/// This limit has a reserve for two of them.
#[test]
fn i7_i1_evictions_side_by_side_stay_under_the_limit_and_keep_every_write() {
    crowd(256, 24);
}

/// Sixteen threads each rewrite a `share` of so many MiB. A count of the host's takes time, so they stand still for each.
fn crowd(limit: u64, share: u64) {
    let (space, rest, done) = (limited(limit), parking_lot::RwLock::new(()), AtomicBool::new(false));
    space.arena(A).plug(mib(HOTPLUG, 256)).unwrap();
    let (space, rest) = (&space, &rest);
    scope(|scope| {
        let work = |thread: u64| {
            scope.spawn(move || {
                let start = thread % 2 * HOTPLUG + thread / 2 * share;
                for (stamp, part) in (1..4).flat_map(|stamp| (0..share).map(move |part| (stamp, mib(start + part, 1))))
                {
                    let _moving = rest.read();
                    (stamp > 1).then(|| check_noise(space, part.iter(), stamp - 1));
                    write_noise(space, part.iter(), stamp);
                }
            })
        };
        let workers = Vec::from_iter((0..16).map(work));
        while !done.swap(workers.iter().all(|worker| worker.is_finished()), SeqCst) {
            std::thread::sleep(Duration::from_millis(10));
            let _still = rest.write();
            assert!(space.host_resident().unwrap().mib() < limit);
        }
    });
    assert!(space.stats().unwrap().evicted.mib() > 2 * (16 * share - limit) + 8);
    assert_eq!(space.audit().unwrap(), None);
}

#[test]
fn i1_no_write_is_lost_to_an_eviction_or_to_a_change_of_protection_beside_it() {
    let (space, done, pages) = (with_store(&config()), AtomicBool::new(false), || mib(0, 2).iter().step_by(2));
    scope(|scope| {
        scope.spawn(|| {
            while !done.load(SeqCst) {
                space.evict_all(drop).unwrap();
            }
        });
        scope.spawn(|| {
            let between = page(mib(0, 2).iter().nth(255).unwrap());
            while !done.load(SeqCst) {
                space.arena(A).protect(between).and_then(|()| space.arena(A).unprotect(between)).unwrap();
            }
        });
        let counted = scope.spawn(|| {
            write(&space, pages(), 1);
            for stamp in (1..).take_while(|_| space.stats().unwrap().evicted.mib() < 40) {
                check(&space, pages(), stamp);
                write(&space, pages(), stamp + 1);
            }
        });
        let counted = counted.join();
        done.store(true, SeqCst);
        counted.unwrap();
    });
}

/// One stripe goes in one batch, so the second write cannot end while a part of the drain is still to come.
#[test]
fn what_was_given_back_goes_before_anything_is_evicted() {
    let space = limited(64);
    write_noise(&space, mib(0, 32).iter(), 1);
    space.arena(A).inflate(&Vec::from_iter(mib(0, 32).iter()));
    write_noise(&space, mib(64, 32).iter(), 1);
    let stats = space.stats().unwrap();
    assert_eq!((stats.freed.mib(), stats.evicted), (32, ByteSize::ZERO));
}

#[test]
fn a_limit_can_be_set_lowered_and_lifted_under_a_running_guest() {
    let (space, all) = (with_store(&config()), mib(0, 128));
    write_noise(&space, all.iter(), 1);
    for limit in [96, 32] {
        space.set_limit(Some(ByteSize::from_mib(limit))).unwrap();
        eventually("it is down to the limit", || {
            check_noise(&space, all.iter().step_by(97), 1);
            space.host_resident().unwrap().mib() < limit
        });
    }
    space.set_limit(None).unwrap();
    check_noise(&space, all.iter(), 1);
    check_noise(&space, all.iter(), 1);
    assert!(space.host_resident().unwrap() >= all.size());
    assert_eq!(space.audit().unwrap(), None);
}

/// As one range, as pages between the scan's own, and as most of the limit. Each follows the one before,
/// whose pages must make way.
#[test]
fn a_hot_set_stays_resident_beside_a_scan() {
    let (space, scanned) = (limited(64), mib(0, 256));
    space.arena(A).plug(mib(HOTPLUG, 128)).unwrap();
    write(&space, scanned.iter().chain(mib(HOTPLUG, 128).iter()), 1);
    let whole = |range: PageRange| Vec::from_iter(range.iter());
    for hot in [whole(mib(HOTPLUG, 32)), scanned.iter().step_by(8).collect(), whole(mib(HOTPLUG + 64, 44))] {
        let mut quiet = 0;
        for part in (0..256).step_by(8).cycle().take(32 * 12) {
            check(&space, mib(part, 8).iter(), 1);
            let before = space.stats().unwrap().faults;
            check(&space, hot.iter().copied(), 1);
            quiet = if space.stats().unwrap().faults == before { quiet + 1 } else { 0 };
            if quiet == 40 {
                break;
            }
        }
        assert_eq!(quiet, 40, "a hot set of {} pages did not last through a lap of the scan", hot.len());
    }
}

#[test]
fn a_dense_hot_set_proves_itself_in_few_faults() {
    let (space, scanned, mut hot) = (limited(64), mib(0, 128), Vec::from_iter(mib(128, 16).iter()));
    write(&space, scanned.iter().chain(hot.iter().copied()), 1);
    fastrand::Rng::with_seed(1).shuffle(&mut hot);
    let mut refaults = 0;
    for part in (0..128).step_by(4) {
        check(&space, mib(part, 4).iter(), 1);
        let before = space.stats().unwrap().refaults;
        check(&space, hot.iter().copied(), 1);
        refaults += space.stats().unwrap().refaults - before;
    }
    assert!((1..hot.len() as u64 / 4).contains(&refaults), "{refaults} refaults for {} pages", hot.len());
}

#[test]
fn a_watch_hears_of_the_next_fill_and_of_no_other() {
    let (space, (tell, heard)) = (limited(8), std::sync::mpsc::channel());
    space.on_fill(move || tell.send(()).unwrap());
    write(&space, mib(0, 1).iter(), 1);
    space.evict_all(drop).unwrap();
    assert_eq!(heard.try_iter().count(), 0);
    space.watch_for_a_fill();
    check(&space, mib(0, 1).iter(), 1);
    write(&space, mib(32, 16).iter(), 1);
    assert_eq!(heard.try_iter().count(), 1);
}
