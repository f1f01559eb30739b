//! Threads that help with one piece of work. Where the host refuses one, the caller does its part too.

use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::thread::{Builder, scope};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::config::cores;
use crate::host::core_of_this_thread;

const LEAST_BLOCKS: usize = 32;
const MOST_THREADS: usize = 8;

/// Does each of `jobs` on a thread of its own, of which the caller's is one. The results come in any order. It calls
/// `on_start` when the others have been started.
pub(crate) fn share_out<Job: Send, T: Send>(
    name: &str,
    jobs: Vec<Job>,
    on_start: impl FnOnce(),
    work: impl Fn(Job) -> T + Sync,
) -> Vec<T> {
    share_among(name, jobs.len(), jobs, on_start, work)
}

/// Does `work` on parts of these `blocks`, on each of the cores that is worth a thread. The parts are small, so a thread that
/// starts late holds nobody up.
pub(crate) fn share_blocks<B: Sync, T: Send>(name: &str, blocks: &[B], work: impl Fn(&[B]) -> T + Sync) -> Vec<T> {
    let parts = Vec::from_iter(blocks.chunks(LEAST_BLOCKS));
    share_among(name, cores().get().min(MOST_THREADS).min(parts.len()), parts, || (), work)
}

fn share_among<Job: Send, T: Send>(
    name: &str,
    count: usize,
    jobs: Vec<Job>,
    on_start: impl FnOnce(),
    work: impl Fn(Job) -> T + Sync,
) -> Vec<T> {
    if count < 2 {
        on_start();
        return jobs.into_iter().map(work).collect();
    }
    let jobs = Mutex::new(jobs.into_iter());
    let help = || Vec::from_iter(std::iter::from_fn(|| jobs.lock().expect("it only hands out").next()).map(&work));
    let callers_core = core_of_this_thread();
    scope(|scope| {
        let help_elsewhere = move || {
            leave(callers_core);
            help()
        };
        let start = |_| Builder::new().name(name.into()).spawn_scoped(scope, help_elsewhere).ok();
        let helpers = Vec::from_iter((1..count).map_while(start));
        // Linux may start a thread behind its parent, and leave another core idle until the next tick.
        std::thread::yield_now();
        on_start();
        let own = help();
        own.into_iter().chain(helpers.into_iter().flat_map(|helper| helper.join().expect("no job panics"))).collect()
    })
}

/// Moves this thread off `core`, if it is there and may run elsewhere. It is as free as before afterwards.
fn leave(core: Option<usize>) {
    let Some(core) = core.filter(|&it| it < CpuSet::MAX_CPU && core == core_of_this_thread()) else { return };
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let mut others = allowed;
    others.unset(core);
    // A failure only costs time.
    let _ = sched_setaffinity(None, &others).and_then(|()| sched_setaffinity(None, &allowed));
}

/// Does `theirs` on another thread while the caller does `ours`.
pub(crate) fn beside<A: Send, B>(name: &str, mut theirs: impl FnMut() -> A + Send, ours: impl FnOnce() -> B) -> (A, B) {
    let (done, own) = scope(|scope| {
        let helper = Builder::new().name(name.into()).spawn_scoped(scope, &mut theirs);
        let own = ours();
        (helper.ok().map(|helper| helper.join().expect("no job panics")), own)
    });
    (done.unwrap_or_else(theirs), own)
}

/// Cuts work on these `blocks` into parts, one for each of the `cores` that is worth a thread.
pub(crate) fn shares<T>(blocks: &[T], cores: NonZeroUsize) -> std::slice::Chunks<'_, T> {
    blocks.chunks(blocks.len().div_ceil(cores.get().min(MOST_THREADS)).max(LEAST_BLOCKS))
}

#[cfg(all(test, not(model)))]
mod tests {
    use super::*;

    #[test]
    fn each_block_is_in_one_part_and_no_helper_stays_bound() {
        let (blocks, allowed) = (Vec::from_iter(0..1000), sched_getaffinity(None).unwrap());
        let mut parts = share_blocks("test", &blocks, |part| {
            leave(core_of_this_thread());
            assert!(sched_getaffinity(None).unwrap() == allowed);
            part.to_vec()
        });
        parts.sort();
        assert_eq!(parts.concat(), blocks);
    }
}
