//! Which pages to evict.
//!
//! The host does not say which resident pages are used, so the evidence comes from faults. A page that is
//! new, or was cold for long, is *on probation*. One that comes back before another limit's worth has been
//! evicted is *proven*. Pages on probation go first, oldest first, so a scan of any length passes through
//! without touching the proven ones. Those go, oldest first too, only when they leave probation less than
//! a sixteenth of the limit, and prove themselves again if they are still in use. The measure is the refault
//! distance of Linux's page cache.
//!
//! A fault for each page would stop a dense hot set for seconds. So while probation has a quarter of the
//! limit, a block with a few proven pages is guessed to be hot as a whole. Guessed blocks are the first of the
//! proven to go, and then prove themselves page by page.

use std::collections::VecDeque;

use super::{Guess, Shelf};
use crate::addr::{BLOCK_PAGES, BlockId};
use crate::host::Advice;
use crate::space::Core;
use crate::sync::atomic::Ordering::Relaxed;
use crate::table::{Flags, Mask};

#[derive(Clone, Copy)]
pub(super) struct Victim {
    pub(super) block: BlockId,
    /// When the pages that are to go last gained one.
    since: u64,
    pages: u64,
    is_proven: bool,
    is_guessed: bool,
}

#[derive(Default)]
pub(super) struct Victims {
    queue: VecDeque<Victim>,
    /// Blocks that are wholly proven, and have small pages.
    splintered: Vec<BlockId>,
    /// The victims since the last survey that were in use again, less those that were not.
    spared: i64,
    /// Most blocks are in use all the time, so none is spared for that.
    is_strict: bool,
}

impl Victims {
    pub(super) fn peek(&mut self, core: &Core, limit: u64) -> Option<Victim> {
        if self.queue.is_empty() {
            self.survey(core, limit);
        }
        self.queue.front().copied()
    }

    /// Is done with the first, and gives its pages. Call it under the block's lock.
    pub(super) fn take(&mut self, flags: &Flags, shelf: Option<&Shelf>) -> Mask {
        let victim = self.queue.pop_front().expect("it has been peeked at");
        let (proven, proven_at) = shelf.map_or((Mask::NONE, 0), |shelf| (shelf.proven, shelf.proven_at));
        let (pages, since) = if victim.is_proven { (Mask::ALL, proven_at) } else { (!proven, flags.filled_at) };
        self.spared += if since == victim.since { -1 } else { 1 };
        if since == victim.since || self.is_strict { pages } else { Mask::NONE }
    }

    fn survey(&mut self, core: &Core, limit: u64) {
        let [mut probation, mut proven] = [Vec::new(), Vec::new()];
        (self.is_strict, self.spared) = (self.spared > 0, 0);
        self.splintered.clear();
        for (block, _) in core.table.existing(core.layout.extent()) {
            core.table.inspect(block, |pages, flags, shelf| {
                let (idle, kept) =
                    (pages.resident & !(pages.busy() | pages.pending), shelf.map_or(Mask::NONE, |it| it.proven));
                let mut add = |is_proven, since, pages: Mask| {
                    let list = if is_proven { &mut proven } else { &mut probation };
                    let is_guessed = is_proven && shelf.is_some_and(|shelf| shelf.guess == Guess::Standing);
                    list.extend(pages.any().then(|| Victim {
                        block,
                        since,
                        pages: pages.count(),
                        is_proven,
                        is_guessed,
                    }));
                };
                add(false, flags.filled_at, idle & !kept);
                add(true, shelf.map_or(0, |shelf| shelf.proven_at), idle & kept);
                if kept.is_full() && !flags.huge && shelf.is_some_and(|shelf| !shelf.is_collapsed) {
                    self.splintered.push(block);
                }
            });
        }
        let (on_probation, least) = (probation.iter().map(|victim| victim.pages).sum::<u64>(), limit / 16);
        core.store().affords_guesses.store(on_probation > limit / 4, Relaxed);
        let (mut chosen, mut wanted) =
            if on_probation > least || proven.is_empty() { (probation, on_probation / 2) } else { (proven, least / 2) };
        chosen.sort_by_key(|victim| (!victim.is_guessed, victim.since));
        wanted = wanted.max(1);
        let is_wanted = |victim: &Victim| {
            let rest = wanted.saturating_sub(victim.pages);
            std::mem::replace(&mut wanted, rest) > 0
        };
        self.queue = chosen.into_iter().take_while(is_wanted).collect();
    }

    /// Gives one block of the hot set the huge page back that it lost in proving itself. The host copies
    /// it, and so needs room for it twice.
    pub(super) fn mend_one(&mut self, core: &Core) {
        let arena = core.drain_arena();
        let Some(block) = self.splintered.pop().filter(|_| core.host.transparent) else { return };
        if !core.budget.try_charge_reserve(BLOCK_PAGES) {
            return;
        }
        let _no_drain = core.shootdowns.hold_drains();
        let is_whole = core.table.update_shelf(arena, block, |pages, _, shelf| {
            shelf.iter_mut().for_each(|shelf| shelf.is_collapsed = true);
            (pages.resident & !pages.busy()).is_full()
        });
        if is_whole && core.host.span(block.range()).advise(Advice::Collapse).is_ok() {
            core.table.update(arena, block, |_, flags| (flags.huge, flags.has_host_table) = (true, false));
        }
        core.budget.refund(arena, BLOCK_PAGES);
    }
}
