//! Hibernation's memory of what the guest used last, which comes back at once when it wakes.
//!
//! The host does not say which resident pages are used. But after a hibernation, all that is resident at the next one has been touched
//! or prefetched. A prefetch therefore leaves out a few of its blocks each time, in turn, and what is no longer used drops out.
//!
//! Lock order: nothing is taken under the state's lock.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Evictor;
use crate::addr::BlockId;
use crate::mask::Mask;
use crate::{ByteSize, PageSet};

/// Nothing is known before the first hibernation, so that keeps this much of what was filled last.
const FIRST_GUESS: ByteSize = ByteSize::from_mib(64);
/// One in so many prefetched blocks must prove that it is used.
const TRIALS: u64 = 32;
/// How long a prefetch waits for a higher limit.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
struct State {
    /// What has yet to come back.
    wanted: PageSet,
    /// What the latest wake has brought back.
    prefetched: PageSet,
    hibernations: u64,
    /// Since when the guest has been waking.
    woken: Option<Instant>,
}

/// Not modelled, since no model hibernates.
#[derive(Default)]
pub(crate) struct Sleep {
    /// Relaxed: a stale value leaves the wake to the next input.
    is_asleep: AtomicBool,
    state: Mutex<State>,
}

impl Sleep {
    pub(crate) fn is_asleep(&self) -> bool {
        self.is_asleep.load(Relaxed)
    }

    /// Says whether the guest was asleep. It writes nothing otherwise (I8).
    pub(crate) fn end(&self) -> bool {
        let was_asleep = self.is_asleep() && self.is_asleep.swap(false, Relaxed);
        was_asleep.then(|| self.state.lock().woken = Some(Instant::now())).is_some()
    }

    /// What a waking guest has yet to get.
    pub(crate) fn owed(&self) -> ByteSize {
        let state = self.state.lock();
        state.woken.map_or(ByteSize::ZERO, |_| state.wanted.size())
    }
}

impl Evictor {
    /// Before all memory is evicted.
    pub(super) fn fall_asleep(&self) {
        let used = |(block, _): (BlockId, Mask)| {
            let (pages, flags) = self.table.read(block);
            (block, pages.private() & !pages.pending, flags.filled_at)
        };
        let mut used = Vec::from_iter(self.table.existing(self.map.layout.extent()).map(used).filter(|it| it.1.any()));
        used.sort_by_key(|it| Reverse(it.2));
        let mut state = self.sleep.state.lock();
        let mut room = if state.hibernations == 0 { FIRST_GUESS.pages() } else { u64::MAX };
        state.hibernations += u64::from(!self.sleep.is_asleep.swap(true, Relaxed));
        let prefetched = std::mem::take(&mut state.prefetched);
        for (block, mask, _) in used {
            let is_on_trial = (block.0 + state.hibernations).is_multiple_of(TRIALS);
            let Some(left) = room.checked_sub(mask.count()) else { break };
            room = left;
            state.wanted.add(block, if is_on_trial { mask & !prefetched.of(block) } else { mask });
        }
        state.woken = None;
    }

    /// Brings back what a waking guest is owed, as far as the limit has room. Returns how long the rest may wait for more.
    pub(super) fn prefetch(&self) -> Option<Duration> {
        let mut state = self.sleep.state.lock();
        let (woken, wanted) = (state.woken.filter(|_| !self.store.is_emptying())?, state.wanted.clone());
        drop(state);
        let left = self.faults.fetch_cold(&wanted);
        let patience = PATIENCE.checked_sub(woken.elapsed()).filter(|_| left.size() > ByteSize::ZERO);
        state = self.sleep.state.lock();
        if state.woken == Some(woken) {
            wanted.blocks().for_each(|(block, mask)| state.prefetched.add(block, mask & !left.of(block)));
            (state.wanted, state.woken) = patience.map(|_| (left, Some(woken))).unwrap_or_default();
        }
        patience
    }
}
