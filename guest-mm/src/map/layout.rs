//! How regions are cut into sections of the index, and the pool into the arenas' parts.

use crate::addr::BLOCK_PAGES;
use crate::{ArenaId, ByteSize, Config, Gfn, PageRange, Region, RegionKind};

/// The least size of a section outside the pool.
const MIN_SECTION: u64 = ByteSize::from_mib(32).pages();

pub(crate) struct Layout {
    pub(crate) regions: Vec<Region>,
    /// The ranges between separators, ascending. All start on a block boundary.
    pub(crate) sections: Vec<PageRange>,
    /// Each arena's own part of the pool. Empty if the pool is too small to divide.
    private: Vec<PageRange>,
    shared: Option<PageRange>,
}

impl Layout {
    pub(crate) fn new(config: &Config) -> Self {
        let (arenas, regions) = (config.arenas.get(), config.regions.clone());
        let mut layout = Self { regions, sections: Vec::new(), private: Vec::new(), shared: None };
        for &Region { range, kind } in &config.regions {
            if kind == RegionKind::Pool {
                layout.private = config.private_parts();
                layout.shared = range.gaps(layout.private.iter().copied()).next();
                layout.sections.extend(layout.private.iter().chain(&layout.shared));
                if !config.mechanisms.arenas {
                    (layout.private, layout.shared) = (Vec::new(), Some(range));
                }
            } else {
                let each = range.pages().div_ceil(arenas as u64).next_multiple_of(BLOCK_PAGES);
                layout.sections.extend(range.chunks(each.max(MIN_SECTION)));
            }
        }
        if !config.mechanisms.separators {
            layout.sections = config.regions.iter().map(|region| region.range).collect();
        }
        layout
    }

    /// From the start of the first region to the end of the last.
    pub(crate) fn extent(&self) -> PageRange {
        PageRange::raw(self.sections[0].start, self.sections[self.sections.len() - 1].end)
    }

    pub(crate) fn region(&self, page: Gfn) -> Option<&Region> {
        self.regions.iter().find(|region| region.range.contains(page))
    }

    pub(crate) fn section(&self, page: Gfn) -> Option<PageRange> {
        self.sections
            .get(self.sections.partition_point(|section| section.end <= page.0))
            .copied()
            .filter(|section| section.contains(page))
    }

    pub(crate) fn pool(&self) -> Option<PageRange> {
        self.regions.iter().find(|region| region.kind == RegionKind::Pool).map(|region| region.range)
    }

    /// Where `arena` allocates, in order of preference.
    pub(crate) fn pools(&self, arena: ArenaId) -> impl Iterator<Item = PageRange> {
        self.private.get(arena.0).copied().into_iter().chain(self.shared)
    }
}
