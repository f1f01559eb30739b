//! Faults against discards. A test that hangs has found an unanswered fault.

use std::sync::Barrier;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use rustix::event::{PollFd, PollFlags, poll};

use super::*;

/// Both wait before the handler starts, so it reads the fault first and its fill is refused.
#[test]
fn a_lone_fault_behind_a_lone_discard_is_answered() {
    let (_, file) = memory_file();
    for touched in [3, 4] {
        let monitor = Monitor::new();
        std::thread::scope(|scope| {
            scope.spawn(|| monitor.discard(3, 1));
            poll(&mut [PollFd::new(&monitor.uffd(), PollFlags::IN)], None).unwrap();
            let (monitor, handler) = (&monitor, monitor.handler(&file));
            let reader = scope.spawn(move || monitor.read(touched));
            std::thread::sleep(std::time::Duration::from_millis(50));
            let _serving = Serving::start(handler);
            assert_eq!(reader.join().unwrap(), if touched == 3 { 0 } else { saved(4) });
        });
    }
}

#[test]
fn a_page_that_one_fault_and_one_discard_race_for_ends_as_zeros() {
    let (monitor, turn) = (Monitor::new(), Barrier::new(2));
    let _serving = Serving::start(monitor.handler(&memory_file().1));
    let contested = || (0..PAGES).step_by(11);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for page in contested() {
                turn.wait();
                monitor.discard(page, 1);
            }
        });
        for page in contested() {
            turn.wait();
            monitor.read(page);
        }
    });
    contested().for_each(|page| assert_eq!(monitor.read(page), 0, "page {page}"));
}

#[test]
fn every_thread_faults_while_pages_are_discarded() {
    let (_, file) = memory_file();
    let set = working_set::record(&file, (0..PAGES).step_by(3));
    for seed in 0..8 {
        let (monitor, mut rng) = (Monitor::new(), fastrand::Rng::with_seed(seed));
        let mut handler = monitor.handler(&file);
        if seed % 2 == 1 {
            handler.prefetch(working_set::open(&set, &file), Result::unwrap);
        }
        let _serving = Serving::start(handler);
        let flags = || Vec::from_iter((0..PAGES).map(|_| AtomicBool::new(false)));
        let (begun, done) = (flags(), flags());
        let touch = |page: u64| {
            let (was_done, value) = (done[page as usize].load(SeqCst), monitor.read(page));
            let allowed = value == 0 && begun[page as usize].load(SeqCst) || value == saved(page) && !was_done;
            assert!(allowed, "seed {seed}: page {page} reads as {value}");
        };
        std::thread::scope(|scope| {
            for mut rng in [(); 4].map(|()| rng.fork()) {
                scope.spawn(move || {
                    for _ in 0..200 {
                        let (first, longest) = (rng.u64(..PAGES), if rng.u8(..20) == 0 { 3000 } else { 4 });
                        (first..PAGES.min(first + rng.u64(1..longest))).for_each(touch);
                    }
                });
            }
            for _ in 0..400 {
                let first = rng.u64(..PAGES);
                let count = rng.u64(1..24).min(HALF - first % HALF);
                let mark = |flags: &[AtomicBool]| {
                    flags[first as usize..][..count as usize].iter().for_each(|flag| flag.store(true, SeqCst));
                };
                mark(&begun);
                monitor.discard(first, count);
                mark(&done);
                touch(first);
            }
        });
        (0..PAGES).for_each(touch);
    }
}
