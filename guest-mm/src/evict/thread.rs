//! The thread that makes room.

use std::time::{Duration, Instant};

use super::Evictor;
use super::ahead::Ahead;
use super::victims::{Room, Victims};
use crate::addr::{BLOCK_PAGES, BlockId};
use crate::budget::grain;
use crate::cold::{Compaction, Compactor, Segments};
use crate::host::{IoBuffer, PAGE};
use crate::mask::Mask;
use crate::{ByteSize, Error, Gfn, Stall};

/// The pause before what has failed is tried again.
const RETRY: Duration = Duration::from_millis(200);
/// How often a store that has lost records is looked over for garbage.
const REVIEW: Duration = Duration::from_millis(500);
/// The pause while all that could go is being filled, or is in a pool of huge pages.
const SHORT_RETRY: Duration = Duration::from_millis(1);

/// What one thread can pack in a round. So many segments are written beside the next.
const WRITES_PER_THREAD: usize = 3;

/// How many pages of segments wait in memory for a touch before the oldest is written.
fn staging_share(limit: Option<ByteSize>) -> u64 {
    limit.map_or(BLOCK_PAGES, |limit| (limit.pages() / 16).clamp(grain(limit.pages()), 16 * BLOCK_PAGES))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Done {
    Nothing,
    Work,
    Write,
}

/// What the thread keeps from step to step.
#[derive(Default)]
struct Progress {
    victims: Victims,
    compactor: Compactor,
    ahead: Option<Ahead>,
}

impl Evictor {
    /// Until [`Budget::stop_evictor`](crate::budget::Budget::stop_evictor).
    pub(crate) fn run(&self, on_stall: impl Fn(Option<Stall>), on_failure: &dyn Fn(Error)) {
        let budget = &self.budget;
        let wake = |page: Gfn| self.backings.of(page).wake(page.range()).unwrap_or_else(on_failure);
        let wake_starved = || budget.take_starved().into_iter().for_each(wake);
        let mut progress = Progress::default();
        let mut nap = None;
        while budget.rest(nap) {
            let waking = self.prefetch().inspect(|_| self.note_shortage());
            let mut segments = self.store.segments.lock();
            let done = self.step(&mut progress, &mut segments, &wake_starved);
            drop(segments);
            budget.listen();
            let is_pressed = budget.is_pressed();
            // Only a write, or no more need for one, ends a stall that a write began.
            let unwritten = match done {
                Err(Error::ColdStore(stall)) => Some(stall),
                Ok(Done::Write) => None,
                _ => budget.stall().filter(|stall| stall.is_of_a_write()),
            };
            let stall = self.retry_reads(wake).err().or(unwritten.filter(|_| is_pressed));
            if budget.set_stall(stall) {
                on_stall(stall);
            }
            wake_starved();
            // A capture keeps the segments that it reads.
            if !matches!(done, Ok(Done::Nothing)) || self.copy.is_capturing() {
                self.store.ask_for_review();
            }
            let ahead = progress.ahead.as_ref().map(|ahead| ahead.due().saturating_duration_since(Instant::now()));
            nap = match done {
                Ok(Done::Work | Done::Write) => Some(Duration::ZERO),
                Ok(Done::Nothing) if stall.is_some() => Some(RETRY),
                Ok(Done::Nothing) if is_pressed => Some(SHORT_RETRY),
                Ok(Done::Nothing) => {
                    let ahead = ahead.map(|wait| wait.max(RETRY));
                    [self.store.note_review().then_some(REVIEW), waking, ahead].into_iter().flatten().min()
                }
                Err(Error::ColdStore(_)) => Some(RETRY),
                Err(error) => {
                    on_failure(error);
                    Some(RETRY)
                }
            };
        }
    }

    /// Wakes the faults whose pages can be read by now. It reads them itself, since a paused guest does not.
    fn retry_reads(&self, wake: impl Fn(Gfn)) -> Result<(), Stall> {
        while let Some(page) = self.budget.first_unserved() {
            let block = page.block();
            let wanted = Mask::of(block, page.range());
            let read = self.table.inspect(block, |_, _, cold| self.store.begin_read(self.arena, block, cold, wanted));
            read.read(page.offset()..page.offset() + 1, &mut [0; PAGE], &mut IoBuffer::default())?;
            self.budget.forget_unserved(page);
            wake(page);
        }
        Ok(())
    }

    fn step(
        &self,
        Progress { victims, compactor, ahead }: &mut Progress,
        segments: &mut Segments,
        wake_starved: &dyn Fn(),
    ) -> Result<Done, Error> {
        let Self { store, table, budget, .. } = self;
        let limit = budget.limit();
        let pressing = limit.filter(|_| budget.is_pressed());
        // Whoever evicts all memory does the writes too, and wakes this thread afterwards.
        if store.is_emptying() && pressing.is_none() {
            return Ok(Done::Nothing);
        }
        segments.release_unused(store);
        let pressing = pressing.filter(|_| budget.is_pressed());
        // Unspent credit and what the guest has given back cost nothing to lose, and need no store.
        if pressing.is_some()
            && (self.delegation.recall_all(self.arena)? | self.settle_credit()? || table.pending.sum() > 0)
        {
            self.reclaim.drain_all()?;
            if !budget.is_pressed() {
                budget.lower_ceiling(0);
                return Ok(Done::Work);
            }
        }
        let surplus = segments.surplus(staging_share(limit));
        // A store that fails gets nothing more, and one that is far behind is waited for.
        if surplus > 0 && (pressing.is_none() || budget.stall().is_some() || surplus > WRITES_PER_THREAD * self.threads)
        {
            return self.write(segments);
        }
        // A capture keeps the segments that it has yet to read, so moving their records frees nothing.
        let compaction = if self.copy.is_capturing() {
            *compactor = Compactor::default();
            Compaction::Idle
        } else {
            compactor.step(store, table, segments)?
        };
        let compacted = match compaction {
            Compaction::Idle => Done::Nothing,
            Compaction::Progressed => Done::Work,
            Compaction::NeedsRoom => return self.write(segments),
        };
        let Some(limit) = pressing else {
            budget.lower_ceiling(0);
            return self.evict_ahead(ahead, victims, segments).map(|()| compacted);
        };
        self.note_shortage();
        victims.pop_to_collapse().into_iter().for_each(|block| self.collapse(block));
        let (surplus, staged) = (segments.surplus(staging_share(Some(limit))), segments.staged_pages());
        let evict = |segments: &mut Segments| self.evict_some(victims, segments, limit).inspect(|_| wake_starved());
        let (written, done) = segments.write_while(store, surplus, None, evict);
        let done = done?;
        written?;
        budget.lower_ceiling(staged.saturating_sub(staging_share(Some(limit))));
        match done {
            _ if surplus > 0 => Ok(Done::Write),
            None => self.write(segments),
            Some(Done::Nothing) => Ok(compacted),
            Some(done) => Ok(done),
        }
    }

    /// Takes a step if one is due. What the last has staged goes to the file first, so a store that fails gets no more.
    fn evict_ahead(
        &self,
        ahead: &mut Option<Ahead>,
        for_the_limit: &mut Victims,
        segments: &mut Segments,
    ) -> Result<(), Error> {
        let Self { store, table, budget, .. } = self;
        if !budget.evicts_ahead() {
            *ahead = None;
            return Ok(());
        }
        let (now, stalled) = (Instant::now(), self.stalled_for());
        let ahead = ahead.get_or_insert_with(|| Ahead::new(now, stalled));
        if now < ahead.due() || self.copy.is_capturing() {
            return Ok(());
        }
        segments.write(store, segments.staged(), None)?;
        self.settle_credit()?;
        let mut left = ahead.decide(now, stalled, budget.used());
        // What was lined up for the limit is out of date after this.
        *for_the_limit = Victims::default();
        let mut victims = Victims::passing_over(ahead.passed_over());
        let room = || Room { limit: budget.used(), resident: budget.used().saturating_sub(store.staged().pages()) };
        while left > 0 && victims.line_up(table, store, self.map.layout.extent(), room(), 1) > 0 {
            let Some((block, choose)) = victims.take().next() else { break };
            self.delegation.recall(self.arena, block)?;
            let evicted = self.evict(segments, 1, [(block, choose)].into_iter())?;
            left = evicted.map_or(0, |pages| left.saturating_sub(pages.max(1)));
            // A limit that has come near meanwhile is served by the next step.
            left *= u64::from(!budget.is_pressed());
            segments.write(store, segments.surplus(staging_share(budget.limit())), None)?;
        }
        Ok(())
    }

    /// Evicts half a grain or more. `None` if a segment must be written first.
    fn evict_some(
        &self,
        victims: &mut Victims,
        segments: &mut Segments,
        limit: ByteSize,
    ) -> Result<Option<Done>, Error> {
        let Self { store, table, budget, .. } = self;
        // Each packer leaves a segment that is not full, which should wait for more.
        let threads = self.threads.min((staging_share(Some(limit)) / BLOCK_PAGES).max(1) as usize);
        let room = Room { limit: limit.pages(), resident: budget.mark().saturating_sub(staging_share(Some(limit))) };
        let (staged, mut evicted) = (segments.staged_pages(), 0);
        while evicted < budget.eviction_grain() / 2 {
            let most = victims.line_up(table, store, self.map.layout.extent(), room, threads);
            if most == 0 {
                break;
            }
            match self.evict(segments, most, victims.take())? {
                Some(0) => return Ok(Some(Done::Work)),
                Some(pages) => evicted += pages,
                None => return Ok(None),
            }
        }
        budget.lower_ceiling(evicted.saturating_sub(segments.staged_pages() - staged));
        Ok(Some(if evicted > 0 { Done::Work } else { Done::Nothing }))
    }

    fn write(&self, segments: &mut Segments) -> Result<Done, Error> {
        let staged = segments.staged_pages();
        segments.write(&self.store, segments.staged().min(1), None)?;
        self.budget.lower_ceiling(staged - segments.staged_pages());
        Ok(Done::Write)
    }

    /// Gives a block of the hot set the huge page back that it lost in becoming active. The host copies
    /// it, and so needs room for it twice.
    fn collapse(&self, block: BlockId) {
        let backing = self.backings.of_block(block);
        if !backing.can_collapse() || !self.budget.try_charge_reserve(BLOCK_PAGES) {
            return;
        }
        let _no_drain = self.reclaim.hold_drains();
        let is_whole = self.table.update_attached(self.arena, block, |pages, flags, cold| {
            cold.iter_mut().for_each(|cold| cold.is_collapsed = true);
            (pages.resident & !pages.busy()).is_full() && !flags.is_delegated
        });
        if is_whole && backing.collapse(block) {
            self.table.update(self.arena, block, |_, flags| (flags.huge, flags.has_host_table) = (true, false));
        }
        self.budget.refund(self.arena, BLOCK_PAGES);
    }
}
