//! Counts the cache lines that would move between processors.
//!
//! One thread plays every vCPU in turn, and says with [`Trace::play`] which one it is. Each atomic,
//! lock and index node that it touches goes through a model of coherent caches without a size
//! limit. A line is *shared* each time that a vCPU writes it while another holds it, or reads it
//! after another wrote it. What a lock guards counts as far as it lies beside the lock; the
//! allocator and other threads are not seen.

pub(crate) mod primitives;

use std::cell::RefCell;
use std::marker::PhantomData;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

/// The most vCPUs that benchmarks play. The threads that serve them get further numbers.
pub const MAX_VCPUS: usize = 512;
const LINE: usize = 64;

/// What the vCPUs have done together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Lines that moved between vCPUs.
    pub shared: u64,
    /// How often the line that moved most has done so. Those moves cannot overlap.
    pub hottest: u64,
    /// Distinct lines that each turn touched, summed over the turns.
    pub touched: u64,
}

#[derive(Default)]
struct Line {
    /// Ascending.
    holders: SmallVec<[u16; 8]>,
    moves: u64,
    written: bool,
    last_turn: u64,
}

#[derive(Default)]
struct Caches {
    lines: FxHashMap<usize, Line>,
    vcpu: u16,
    turn: u64,
    counts: Counts,
}

impl Caches {
    fn access(&mut self, line: usize, write: bool) {
        let line = self.lines.entry(line).or_default();
        let moves = if write {
            let others = line.holders.iter().any(|&holder| holder != self.vcpu);
            (line.holders, line.written) = (smallvec![self.vcpu], true);
            others
        } else {
            let missed = line.holders.binary_search(&self.vcpu).map_err(|place| line.holders.insert(place, self.vcpu));
            missed.is_err() && line.written
        };
        line.moves += u64::from(moves);
        self.counts.shared += u64::from(moves);
        self.counts.hottest = self.counts.hottest.max(line.moves);
        self.counts.touched += u64::from(std::mem::replace(&mut line.last_turn, self.turn) != self.turn);
    }
}

thread_local! {
    static CACHES: RefCell<Option<Caches>> = const { RefCell::new(None) };
}

fn record(address: usize, len: usize, write: bool) {
    CACHES.with_borrow_mut(|caches| {
        if let Some(caches) = caches {
            (address / LINE..(address + len).div_ceil(LINE)).for_each(|line| caches.access(line, write));
        }
    });
}

/// Counts a write of `place`, for a baseline that is built from ordinary atomics and locks.
pub fn note_write<T>(place: &T) {
    primitives::note_write(place);
}

/// Traces the current thread until it is dropped.
pub struct Trace(PhantomData<*const ()>);

impl Trace {
    /// Begins with empty caches, as vCPU 0.
    ///
    /// # Panics
    /// If this thread is being traced already.
    pub fn begin() -> Self {
        assert!(CACHES.replace(Some(Caches::default())).is_none(), "one trace at a time");
        Self(PhantomData)
    }

    /// Begins a turn of this vCPU.
    ///
    /// # Panics
    /// From 65,536 on.
    pub fn play(&self, vcpu: usize) {
        let vcpu = vcpu.try_into().expect("there are not so many");
        self.with(|caches| (caches.vcpu, caches.turn) = (vcpu, caches.turn + 1));
    }

    /// The counts since the last call. The caches stay warm.
    pub fn take(&self) -> Counts {
        self.with(|caches| {
            caches.lines.values_mut().for_each(|line| line.moves = 0);
            std::mem::take(&mut caches.counts)
        })
    }

    /// Does `work` without counting it.
    pub fn unseen<R>(&self, work: impl FnOnce() -> R) -> R {
        let (caches, result) = (CACHES.take(), work());
        CACHES.set(caches);
        result
    }

    fn with<R>(&self, work: impl FnOnce(&mut Caches) -> R) -> R {
        CACHES.with_borrow_mut(|caches| work(caches.as_mut().expect("the trace has begun")))
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        CACHES.set(None);
    }
}
