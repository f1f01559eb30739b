//! Which sealed layer has each page of a disk.
//!
//! It changes only when a layer is added. So it is a sorted list with an index, and a lookup costs two cache lines.

use crate::Pages;
use crate::extents::{Content, Extents};

/// An entry of the index stands for about so many runs.
const RUNS_PER_BUCKET: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    pub(crate) pages: Pages,
    /// From the lowest.
    pub(crate) layer: u8,
    /// As [`Content::Data`] has it.
    pub(crate) shift: u32,
}

/// The pages of no run are zeros.
#[derive(Clone, Debug, Default)]
pub(crate) struct Runs {
    /// Ascending.
    all: Vec<Run>,
    /// For each bucket of pages, how many runs end before it.
    index: Vec<u32>,
    bucket_bits: u32,
}

impl Runs {
    fn new(all: Vec<Run>) -> Self {
        let end = all.last().map_or(0, |last| last.pages.end);
        let bucket_bits = (end as usize / (all.len() / RUNS_PER_BUCKET).max(1)).max(1).ilog2();
        let mut passed = 0;
        let count_before = |bucket: u32| {
            passed += all[passed..].iter().take_while(|run| run.pages.end <= bucket << bucket_bits).count();
            passed as u32
        };
        Self { index: (0..=end >> bucket_bits).map(count_before).collect(), all, bucket_bits }
    }

    /// These, under a `layer` that has `extents`.
    pub(crate) fn under(&self, layer: u8, extents: &Extents) -> Self {
        let (mut all, mut lower) = (Vec::with_capacity(self.all.len() + 2 * extents.len()), self.all.iter().cloned());
        let mut next = lower.next();
        for (pages, content) in extents.iter() {
            while let Some(run) = next.take_if(|run| run.pages.start < pages.end) {
                if run.pages.start < pages.start {
                    all.push(Run { pages: run.pages.start..run.pages.end.min(pages.start), ..run });
                }
                let rest = pages.end..run.pages.end;
                next = if rest.is_empty() { lower.next() } else { Some(Run { pages: rest, ..run }) };
            }
            if let Content::Data { shift } = *content {
                all.push(Run { pages: pages.clone(), layer, shift });
            }
        }
        all.extend(next.into_iter().chain(lower));
        all.shrink_to_fit();
        Self::new(all)
    }

    /// Each that has one of `pages`, whole.
    pub(crate) fn overlapping(&self, pages: Pages) -> impl Iterator<Item = &Run> {
        let before = |bucket: u32| self.index.get(bucket as usize).map_or(self.all.len(), |&count| count as usize);
        let bucket = pages.start >> self.bucket_bits;
        let (first, last) = (before(bucket), before(bucket + 1));
        let skipped = self.all[first..last].partition_point(|run| run.pages.end <= pages.start);
        self.all[first + skipped..].iter().take_while(move |run| run.pages.start < pages.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_page_is_found_in_the_highest_layer_that_has_it() {
        let mut dice = fastrand::Rng::with_seed(1);
        for size in [1, 7, 300, 5000] {
            let (mut runs, mut plain) = (Runs::default(), vec![None; size as usize]);
            for layer in 0..12 {
                let mut extents = Extents::new();
                for shift in 0..dice.u32(..60) {
                    let (start, is_data, longest) = (dice.u32(..size), dice.u8(..4) > 0, [3, 3, 400][dice.usize(..3)]);
                    let pages = start..size.min(start + dice.u32(1..longest));
                    plain[pages.start as usize..pages.end as usize].fill(is_data.then_some((layer, shift)));
                    extents.insert(pages, if is_data { Content::Data { shift } } else { Content::Zeros });
                }
                runs = runs.under(layer, &extents);
                for page in 0..size {
                    let found = Vec::from_iter(runs.overlapping(page..page + 1).map(|run| (run.layer, run.shift)));
                    assert_eq!(found, plain[page as usize].as_slice(), "page {page} of {size}");
                }
                assert!(runs.overlapping(0..size + 9).eq(&runs.all));
            }
        }
    }
}
