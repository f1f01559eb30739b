//! The statistics queue. The device keeps the guest's one buffer, and returns it to ask for more.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use guest_mm::{Arena, ByteSize};
use parking_lot::Mutex;

use super::{State, Tally};
use crate::complaint::complain;
use crate::virtio::{Fault, Progress, Virtqueue};

/// After so many in which nobody has looked at the statistics, the guest is no longer asked.
pub(super) const UNHEEDED_INTERVALS: u32 = 3;

/// By tag, as Firecracker's API names them.
const NAMES: [&str; 16] = [
    "swap_in",
    "swap_out",
    "major_faults",
    "minor_faults",
    "free_memory",
    "total_memory",
    "available_memory",
    "disk_caches",
    "hugetlb_allocations",
    "hugetlb_failures",
    "oom_kill",
    "alloc_stall",
    "async_scan",
    "direct_scan",
    "async_reclaim",
    "direct_reclaim",
];

/// What the guest says about its memory. Amounts are bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    figures: [Option<u64>; NAMES.len()],
    received: Option<Instant>,
}

impl Statistics {
    /// The names of all the figures that a guest may send.
    pub const NAMES: [&str; NAMES.len()] = NAMES;

    /// The figures that the guest has sent, by name.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> {
        NAMES.into_iter().zip(self.figures).filter_map(|(name, value)| Some((name, value?)))
    }

    /// How long ago they came, if any have.
    pub fn age(&self) -> Option<Duration> {
        self.received.map(|at| at.elapsed())
    }

    /// Saved figures, which count as new.
    pub(super) fn from_names(figures: &BTreeMap<String, u64>) -> Self {
        Self {
            figures: NAMES.map(|name| figures.get(name).copied()),
            received: (!figures.is_empty()).then(Instant::now),
        }
    }

    /// Takes entries of a 16-bit tag and a 64-bit value. A newer guest's tags are passed over.
    fn update(&mut self, bytes: &[u8]) {
        self.received = Some(Instant::now());
        for &[low, high, value @ ..] in bytes.as_chunks::<10>().0 {
            if let Some(figure) = self.figures.get_mut(usize::from(u16::from_le_bytes([low, high]))) {
                *figure = Some(u64::from_le_bytes(value));
            }
        }
    }
}

pub(super) struct Poller {
    state: Arc<Mutex<State>>,
    tally: Arc<Tally>,
}

impl Poller {
    pub(super) fn new(state: Arc<Mutex<State>>, tally: Arc<Tally>) -> Self {
        Self { state, tally }
    }

    pub(super) fn step(&mut self, arena: Arena<'_>, queue: &mut Virtqueue) -> Result<Progress, Fault> {
        if let Some(request) = queue.pop(arena)? {
            let bytes = request.read(arena, ByteSize::PAGE);
            if bytes.is_ok() { &self.tally.stats_updates_count } else { &self.tally.stats_update_fails }.add(1);
            match bytes {
                Ok(bytes) => {
                    let mut state = self.state.lock();
                    state.statistics.update(&bytes);
                    state.overlap.statistics_came(Instant::now());
                }
                Err(flaw) => complain!("balloon: ignored a statistics buffer: {flaw}"),
            }
            let earlier = self.state.lock().statistics_buffer.replace((request, Instant::now()));
            if let Some((surplus, _)) = earlier {
                queue.complete(arena, surplus, 0)?;
            }
            return Ok(Progress::Busy);
        }
        let mut state = self.state.lock();
        let is_wanted = std::mem::take(&mut state.statistics_wanted);
        let periodic = state.statistics_interval.filter(|_| state.unheeded_intervals < UNHEEDED_INTERVALS);
        let interval = if is_wanted { Some(Duration::ZERO) } else { periodic };
        let held = &mut state.statistics_buffer;
        let due = held.as_ref().zip(interval).and_then(|((_, since), interval)| since.checked_add(interval));
        let returned = held.take_if(|_| due.is_some_and(|due| due <= Instant::now()));
        state.unheeded_intervals += u32::from(returned.is_some() && !is_wanted);
        drop(state);
        match returned {
            Some((request, _)) => queue.complete(arena, request, 0).map(|()| Progress::Busy),
            None => Ok(Progress::Idle(due)),
        }
    }
}
