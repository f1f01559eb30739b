//! Which pages to evict.
//!
//! The host does not say which resident pages are used, so the evidence comes from faults. A page that is new, or was
//! cold for long, is *inactive*. One that comes back before another limit's worth has been evicted is *active*.
//! Inactive pages go first, oldest first, so a scan of any length passes through without touching the active ones.
//! Those go, oldest first too, only when they leave the inactive ones less than a sixteenth of the limit, and become
//! active again if they are still in use. The words and the measure, the refault distance, are those of Linux's page
//! cache.
//!
//! A fault for each page would stop a dense hot set for seconds. So while a quarter of the limit is inactive, a block
//! with a few active pages is guessed to be hot as a whole. Guessed blocks are the first of the active ones to go,
//! and then become active page by page.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use crate::PageRange;
use crate::addr::BlockId;
use crate::cold::{ColdBlock, HotGuess, Store, Table};
use crate::mask::Mask;
use crate::table::Flags;

/// Fewer take less time than starting a thread.
const PAGES_PER_THREAD: u64 = 64;

#[derive(Clone, Copy)]
struct Victim {
    block: BlockId,
    /// When the pages that are to go last gained one.
    since: u64,
    pages: u64,
    is_active: bool,
    is_guessed: bool,
}

/// The pages that the active and the inactive ones share.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub(super) limit: u64,
    /// What that leaves for resident pages at rest. Fills and writes that are under way take some of it for a moment, and the
    /// inactive pages pay for those.
    pub(super) resident: u64,
}

#[derive(Default)]
pub(super) struct Victims {
    queue: VecDeque<Victim>,
    /// Blocks that are wholly active, and have small pages.
    to_collapse: Vec<BlockId>,
    /// The victims since the last survey that were in use again, less those that were not. Relaxed: it is read between rounds.
    spared: AtomicI64,
    /// Most blocks are in use all the time, so none is spared for that.
    is_strict: bool,
    /// This share of the oldest goes last.
    passed_over: f64,
}

impl Victims {
    pub(super) fn passing_over(share: f64) -> Self {
        Self { passed_over: share, ..Self::default() }
    }

    /// How many of the next, up to `most`, are worth a thread each. It is 0 only if there is none.
    pub(super) fn line_up(&mut self, table: &Table, store: &Store, all: PageRange, room: Room, most: usize) -> usize {
        if self.queue.is_empty() {
            self.survey(table, store, all, room);
        }
        let large = self.queue.iter().take(most).take_while(|victim| victim.pages >= PAGES_PER_THREAD).count();
        large.max(1).min(self.queue.len())
    }

    /// Takes them one by one, each with what gives its pages under the block's lock.
    pub(super) fn take(&mut self) -> impl Iterator<Item = (BlockId, impl FnOnce(&Flags, Option<&ColdBlock>) -> Mask)> {
        let (queue, spared, is_strict) = (&mut self.queue, &self.spared, self.is_strict);
        std::iter::from_fn(|| queue.pop_front()).map(move |victim| {
            let choose = move |flags: &Flags, cold: Option<&ColdBlock>| {
                let (active, activated_at) = cold.map_or((Mask::NONE, 0), |cold| (cold.active, cold.activated_at));
                let (pages, since) =
                    if victim.is_active { (Mask::ALL, activated_at) } else { (!active, flags.filled_at) };
                spared.fetch_add(if since == victim.since { -1 } else { 1 }, Relaxed);
                if since == victim.since || is_strict { pages } else { Mask::NONE }
            };
            (victim.block, choose)
        })
    }

    fn survey(&mut self, table: &Table, store: &Store, all: PageRange, Room { limit, resident }: Room) {
        let [mut inactive, mut active] = [Vec::new(), Vec::new()];
        self.is_strict = std::mem::take(self.spared.get_mut()) > 0;
        self.to_collapse.clear();
        for (block, _) in table.existing(all) {
            table.inspect(block, |pages, flags, cold| {
                let idle = pages.private() & !(pages.busy() | pages.pending);
                let kept = cold.map_or(Mask::NONE, |it| it.active);
                let mut add = |is_active, since, pages: Mask| {
                    let list = if is_active { &mut active } else { &mut inactive };
                    let is_guessed = is_active && cold.is_some_and(|cold| cold.guess == HotGuess::Standing);
                    list.extend(pages.any().then(|| Victim {
                        block,
                        since,
                        pages: pages.count(),
                        is_active,
                        is_guessed,
                    }));
                };
                add(false, flags.filled_at, idle & !kept);
                add(true, cold.map_or(0, |cold| cold.activated_at), idle & kept);
                if kept.is_full() && !flags.huge && cold.is_some_and(|cold| !cold.is_collapsed) {
                    self.to_collapse.push(block);
                }
            });
        }
        let [inactive_pages, active_pages] =
            [&inactive, &active].map(|list| list.iter().map(|victim| victim.pages).sum::<u64>());
        let least = limit / 16;
        store.set_affords_guesses(inactive_pages > limit / 4);
        let is_crowded = active_pages + least > resident && inactive_pages <= least;
        let (mut chosen, mut wanted) = if inactive.is_empty() || is_crowded && !active.is_empty() {
            (active, least / 2)
        } else {
            (inactive, inactive_pages / 2)
        };
        chosen.sort_by_key(|victim| (!victim.is_guessed, victim.since));
        let first = (chosen.len() as f64 * self.passed_over) as usize;
        chosen.rotate_left(first);
        wanted = wanted.max(1);
        let is_wanted = |victim: &Victim| {
            let rest = wanted.saturating_sub(victim.pages);
            std::mem::replace(&mut wanted, rest) > 0
        };
        self.queue = chosen.into_iter().take_while(is_wanted).collect();
    }

    /// A block that is worth a huge page again.
    pub(super) fn pop_to_collapse(&mut self) -> Option<BlockId> {
        self.to_collapse.pop()
    }
}
