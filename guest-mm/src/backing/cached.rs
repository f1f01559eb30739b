//! Finding and mapping the pages of a memory file that the host has in its cache.
//!
//! Both go by samples, since going through each page takes longer than the guest's own faults would. A wrong guess only costs a slower touch.

use vm_memory::VolatileMemory;

use super::{Backing, Backings};
use crate::PageRange;
use crate::addr::BlockId;
use crate::helpers::share_blocks;
use crate::host::{PAGE, Span, faults_of_this_thread};
use crate::mask::Mask;

/// The pages that Linux maps for one fault on a cached file, unless it maps a larger folio whole.
pub(super) const FAULT_AROUND: u64 = 16;
/// The distances between loads that [`Backings::touch`] tries.
const STRIDES: [usize; 4] = [128, 64, 32, FAULT_AROUND as usize];
/// It goes no finer if fewer than one in so many further loads fault.
const RARELY: usize = 64;
/// One block in so many stands for the others.
const SAMPLE_BLOCKS: usize = 8;
/// A block counts as cached if so many of its first pages are.
const SAMPLE_PAGES: u64 = 32;

pub(super) fn hull(block: BlockId, mask: Mask) -> PageRange {
    block.pages(mask.hull().expect("a set has no empty block"))
}

/// Asks the host about one block after another, and only now and then while all are cached.
#[derive(Default)]
pub(crate) struct CacheSurvey {
    cached_in_a_row: usize,
}

impl CacheSurvey {
    /// `view` maps the region's part of the file.
    pub(crate) fn is_cached(&mut self, backing: &Backing, view: Span<'_>, block: BlockId, mask: Mask) -> bool {
        self.guess(|| {
            let hull = hull(block, mask);
            let pages = hull.pages().min(SAMPLE_PAGES);
            let sample = view.part((hull.start - backing.range().start) as usize * PAGE, pages as usize * PAGE);
            sample.pages_in_core().is_ok_and(|count| count == pages)
        })
    }

    fn guess(&mut self, ask: impl FnOnce() -> bool) -> bool {
        let is_trusted = self.cached_in_a_row > SAMPLE_BLOCKS && !self.cached_in_a_row.is_multiple_of(SAMPLE_BLOCKS);
        let is_cached = is_trusted || ask();
        self.cached_in_a_row = if is_cached { self.cached_in_a_row + 1 } else { 0 };
        is_cached
    }
}

impl Backings {
    /// Maps cached pages by their faults, which takes a third as long as advice. `hold` gives what keeps a range plugged, if it is.
    ///
    /// Its threads make no call that takes the lock on the process's map. One that slept there would, in a virtual machine, often be
    /// woken on the other's core, since Linux takes a halted vCPU for a busy one.
    pub(crate) fn touch<G>(&self, blocks: &[(BlockId, Mask)], hold: impl Fn(PageRange) -> Option<G> + Sync) {
        share_blocks("prefetch", blocks, |share| self.touch_share(share, &hold));
    }

    fn touch_share<G>(&self, blocks: &[(BlockId, Mask)], hold: impl Fn(PageRange) -> Option<G>) {
        let touch = |stride: usize, &(block, mask): &(BlockId, Mask)| {
            let (Some(_held), Some(offsets)) = (hold(hull(block, mask)), mask.hull()) else { return 0 };
            let (first, pages) = (offsets.start, self.of_block(block).span(block.pages(offsets)).volatile());
            let load = |offset: usize| pages.get_ref::<u8>((offset - first) * PAGE).expect("it is in the hull").load();
            mask.lowest_of_each(stride).inspect(|&offset| _ = load(offset)).count()
        };
        let mut coarser = None;
        for stride in STRIDES {
            let before = faults_of_this_thread();
            let loads: usize = blocks.iter().step_by(SAMPLE_BLOCKS).map(|block| touch(stride, block)).sum();
            let faults = faults_of_this_thread() - before;
            if coarser.replace(loads).is_some_and(|coarser| faults * RARELY < loads.saturating_sub(coarser)) {
                return;
            }
            blocks.chunks(SAMPLE_BLOCKS).flat_map(|chunk| &chunk[1..]).for_each(|block| _ = touch(stride, block));
        }
    }
}

#[cfg(all(test, not(model)))]
mod tests {
    use super::*;

    #[test]
    fn a_survey_asks_seldom_while_all_is_cached_and_soon_finds_where_that_ends() {
        let (mut survey, mut asked) = (CacheSurvey::default(), 0);
        let mut ask = |block: usize| {
            asked += 1;
            block < 800
        };
        let guesses = Vec::from_iter((0..900).map(|block| survey.guess(|| ask(block))));
        let wrong = guesses.iter().enumerate().filter(|&(block, &guess)| guess != (block < 800));
        assert!(wrong.count() < SAMPLE_BLOCKS);
        assert_eq!(asked, 800 / SAMPLE_BLOCKS + SAMPLE_BLOCKS - 1 + 100);
    }
}
