//! loom's models.

mod counter;
mod delegation;
mod gate;
mod indexes;
mod ldu;
mod paging;
mod range_lock;
mod refcache;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use loom::thread::{Builder, JoinHandle};

use super::assert_caught;
use crate::ArenaId;
use crate::sabotage::Sabotage;
use crate::sync::model::plain_memory;

const A: ArenaId = ArenaId(0);
const B: ArenaId = ArenaId(1);
/// What loom says of a data race.
const RACE: &str = "Causality violation";

/// What it says of a thread that spins for ever.
const ENDLESS: &str = "exceeded maximum number of branches";

fn spawn(body: impl FnOnce() + Send + 'static) -> JoinHandle<()> {
    Builder::new().stack_size(1 << 15).spawn(body).unwrap()
}

/// Runs `body` in every order that has at most so many preemptions.
fn explore(preemptions: usize, body: impl Fn() + Copy + Send + Sync + 'static) {
    let (mut model, orders) = (loom::model::Builder::new(), Arc::new(AtomicUsize::new(0)));
    // LOOM_MAX_PREEMPTIONS asks for a deeper search.
    model.preemption_bound = model.preemption_bound.max(Some(preemptions));
    model.max_branches = 20_000;
    let counted = orders.clone();
    model.check(move || {
        plain_memory::reset();
        counted.fetch_add(1, Relaxed);
        // The first thread's stack is too small.
        spawn(body).join().unwrap();
    });
    println!("{} orders", orders.load(Relaxed));
    assert!(orders.load(Relaxed) > 1, "nothing races");
}

/// Runs the two side by side, and gives back what they shared.
fn race<S: Send + Sync + 'static>(shared: S, one: impl FnOnce(&S) + Send + 'static, other: impl FnOnce(&S)) -> Arc<S> {
    let shared = Arc::new(shared);
    let its = shared.clone();
    let thread = spawn(move || one(&its));
    other(&shared);
    thread.join().unwrap();
    shared
}
