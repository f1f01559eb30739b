//! Which blocks to drop from the EPT together.
//!
//! Discarding a run of mapped pages costs one shootdown. Dropping a whole span from the EPT costs
//! one too, and makes every discard inside it free, but the live pages in it fault again.

use std::ops::Range;

/// The most refaults that saving one shootdown may cost. A refault delays one vCPU by a microsecond
/// or two, and only if the page is used again; a shootdown interrupts all and empties their TLBs.
pub(super) const REFAULTS_PER_SHOOTDOWN: u64 = 64;

/// What a drain has to do in one block.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cost {
    /// The shootdowns that it takes without a span.
    pub(super) shootdowns: u64,
    /// Its live EPT entries. `None` if no span may cover it.
    pub(super) refaults: Option<u64>,
    /// The live EPT entries between the previous block and this one. `None` if no span may cross.
    pub(super) refaults_before: Option<u64>,
}

/// Picks spans, as ranges of positions in `blocks`, each with its price in refaults.
pub(super) fn spans(blocks: &[Cost]) -> Vec<(Range<usize>, u64)> {
    let mut spans = Vec::new();
    let mut start = 0;
    while start < blocks.len() {
        let (mut best, mut shootdowns, mut refaults) = (None, 0, 0);
        // What the span gains, in refaults. It ends where that is highest, and gives up once the
        // blocks since then have cost more than a new span would.
        let mut best_gain = 0;
        for (index, block) in blocks.iter().enumerate().skip(start) {
            let before = if index == start { Some(0) } else { block.refaults_before };
            let Some(price) = block.refaults.zip(before).map(|(own, before)| own + before) else {
                break;
            };
            (shootdowns, refaults) = (shootdowns + block.shootdowns, refaults + price);
            let gain = ((shootdowns * REFAULTS_PER_SHOOTDOWN) as i64) - (REFAULTS_PER_SHOOTDOWN + refaults) as i64;
            if gain > best_gain {
                (best, best_gain) = (Some((start..index + 1, refaults)), gain);
            } else if gain < best_gain - REFAULTS_PER_SHOOTDOWN as i64 {
                break;
            }
        }
        start = best.as_ref().map_or(start + 1, |(span, _)| span.end);
        spans.extend(best);
    }
    spans
}

#[cfg(all(test, not(model)))]
mod tests {
    use super::*;

    fn block(shootdowns: u64, refaults: u64, before: u64) -> Cost {
        Cost { shootdowns, refaults: Some(refaults), refaults_before: Some(before) }
    }

    #[test]
    fn dense_discards_share_a_span_and_sparse_ones_do_not() {
        let (dense, sparse) = (block(96, 128, 0), block(1, 511, 0));
        assert_eq!(spans(&[dense, dense, sparse, dense]), [(0..2, 256), (3..4, 128)]);
        assert_eq!(spans(&[sparse, sparse]), []);
    }

    #[test]
    fn a_single_run_needs_no_span() {
        assert_eq!(spans(&[block(1, 0, 0), block(0, 0, 0)]), []);
    }

    #[test]
    fn a_span_crosses_huge_pages_but_not_many_small_ones() {
        assert_eq!(spans(&[block(1, 0, 0), block(1, 0, 3), block(1, 0, 512)]), [(0..2, 3)]);
    }

    #[test]
    fn a_span_stops_at_a_block_that_it_may_not_cover() {
        let dense = block(96, 128, 0);
        let (barred, cut_off) = (Cost { refaults: None, ..dense }, Cost { refaults_before: None, ..dense });
        assert_eq!(spans(&[dense, barred, dense, cut_off]), [(0..1, 128), (2..3, 128), (3..4, 128)]);
    }
}
