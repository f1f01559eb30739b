//! Threads that help with one piece of work. Where the host refuses one, the caller does its part too.

use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::thread::{Builder, scope};

/// Does each of `jobs` on a thread of its own, of which the caller's is one. The results come in any order. It calls
/// `on_start` when the others have been started.
pub(crate) fn share_out<Job: Send, T: Send>(
    name: &str,
    jobs: Vec<Job>,
    on_start: impl FnOnce(),
    work: impl Fn(Job) -> T + Sync,
) -> Vec<T> {
    if jobs.len() < 2 {
        on_start();
        return jobs.into_iter().map(work).collect();
    }
    let (count, jobs) = (jobs.len(), Mutex::new(jobs.into_iter()));
    let help = || Vec::from_iter(std::iter::from_fn(|| jobs.lock().expect("it only hands out").next()).map(&work));
    scope(|scope| {
        let start = |_| Builder::new().name(name.into()).spawn_scoped(scope, help).ok();
        // Linux may start a thread on its parent's core, and leave another idle. One that has to wait here is woken on an idle one.
        let held = jobs.lock();
        let helpers = Vec::from_iter((1..count).map_while(start));
        drop(held);
        on_start();
        let own = help();
        own.into_iter().chain(helpers.into_iter().flat_map(|helper| helper.join().expect("no job panics"))).collect()
    })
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
    const LEAST_BLOCKS: usize = 32;
    const MOST_THREADS: usize = 8;
    blocks.chunks(blocks.len().div_ceil(cores.get().min(MOST_THREADS)).max(LEAST_BLOCKS))
}
