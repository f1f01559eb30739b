//! What to do about a fault. These functions only decide: they take no lock, and change nothing.

use super::window::{self, Stream};
use crate::addr::BLOCK_PAGES;
use crate::backing::{FillRules, FillUnit};
use crate::map::Origin;
use crate::mask::Mask;
use crate::refcache::Weak;
use crate::table::{CopyState, Flags, Pages};
use crate::{Gfn, PageRange};

/// A fault on an absent page, with all that bears on it outside its block.
#[derive(Clone, Copy)]
pub(super) struct Fault {
    pub(super) page: Gfn,
    /// The extent that holds the page. `None` if it is unplugged.
    pub(super) extent: Option<(PageRange, Origin)>,
    pub(super) stream: Option<Stream>,
    /// Whether a working set is being recorded.
    pub(super) is_recorded: bool,
    pub(super) rules: FillRules,
}

/// What absent pages are filled with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Content {
    Zeros,
    /// A copy of the memory file.
    Image,
    /// The shared image's own pages.
    Shared,
    /// A copy of this.
    Source(Weak),
}

impl Content {
    /// Whether getting it may wait for a disk or a network.
    pub(super) fn is_read(self) -> bool {
        matches!(self, Self::Image | Self::Source(_))
    }
}

/// Pages of one block that one fill can serve. Unless they are shared, they are a single run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct FillPlan {
    pub(super) mask: Mask,
    pub(super) content: Content,
    pub(super) protected: bool,
    /// A huge frame is to be moved in.
    pub(super) huge: bool,
    /// They count as resident already.
    pub(super) is_refill: bool,
    /// The stream that it goes on with.
    pub(super) stream: Option<Stream>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Plan {
    Fill(FillPlan),
    /// The page is cold.
    Refault,
    /// The page is busy, and whoever ends that will wake the fault.
    Park,
    /// The message is out of date.
    Stale,
    Forbid,
}

pub(super) fn takes_huge_frame(rules: FillRules, flags: &Flags) -> bool {
    rules.takes_frames && !flags.has_host_table
}

/// What the page at `offset` is filled with, and the pages of its block that one fill can serve with it.
fn content(offset: usize, origin: Origin, rules: FillRules, pages: &Pages) -> (Content, Mask) {
    let is_resident = pages.resident.has(offset);
    let alike = if pages.protected.has(offset) { pages.protected } else { !pages.protected };
    // The host may unmap a shared page at any time, and no private one.
    let shared = rules.shared.filter(|_| origin != Origin::Zeros || is_resident);
    match (shared, origin) {
        (Some(data), _) if data.has(offset) => (Content::Shared, alike & data),
        (Some(_), Origin::Image) if rules.copied.has(offset) && !is_resident => (Content::Image, alike & rules.copied),
        (Some(data), _) => (Content::Zeros, alike & !data & !(rules.copied & !pages.resident)),
        // A resident page has had its source's bytes. If it faults again, it was all zeros.
        _ if is_resident => (Content::Zeros, alike),
        (_, Origin::Zeros) => (Content::Zeros, alike),
        (_, Origin::Image) => (Content::Image, alike),
        (_, Origin::Source(source)) => (Content::Source(source), alike),
    }
}

impl FillPlan {
    pub(super) fn new(mask: Mask, content: Content, protected: bool) -> Self {
        Self { mask, content, protected, huge: false, is_refill: false, stream: None }
    }

    /// Whether the kernel could do this and all later fills of the block as well, as far as the page table knows.
    pub(super) fn suits_the_kernel(&self, pages: &Pages, flags: &Flags) -> bool {
        let is_scattered = self.content == Content::Zeros && self.stream.is_none() && !self.is_refill;
        let is_plain = !(pages.busy() | pages.protected | pages.cold).any();
        let is_steady = flags.copy == CopyState::Done && !flags.protection_locked;
        is_scattered && is_plain && is_steady
    }

    fn in_huge_frame_if_possible(self, rules: FillRules, flags: &Flags) -> Self {
        let fits = self.mask.is_full() && !self.protected && matches!(self.content, Content::Zeros | Content::Image);
        Self { huge: fits && takes_huge_frame(rules, flags), ..self }
    }
}

/// For a fault in a block that has these `pages` and `flags`.
pub(super) fn plan_fault(fault: &Fault, pages: &Pages, flags: &Flags) -> Plan {
    let &Fault { page, rules, .. } = fault;
    let offset = page.offset();
    if pages.busy().has(offset) {
        return Plan::Park;
    }
    if flags.is_delegated {
        return Plan::Stale;
    }
    let is_resident = pages.resident.has(offset);
    // The discard of an unplugged page waits for a live copy, which may have yet to read it.
    let is_uncopied = is_resident && flags.copy != CopyState::Done;
    let Some((extent, origin)) = fault.extent.or(is_uncopied.then(|| (page.range(), Origin::Zeros))) else {
        return if is_resident { Plan::Stale } else { Plan::Forbid };
    };
    // The host has no page for it, or a plug has yet to lift the bar.
    if (pages.barred & !pages.protected).has(offset) {
        return Plan::Stale;
    }
    if pages.cold.has(offset) {
        return Plan::Refault;
    }

    let (content, alike) = content(offset, origin, rules, pages);
    // A page that a live copy has yet to read must come back as protected as it went.
    let protected = pages.unwritable().has(offset) || is_uncopied;
    let fill = |mask| FillPlan { is_refill: is_resident, ..FillPlan::new(mask, content, protected) };
    let free = pages.vacant() & !pages.ballooned & alike & Mask::of(page.block(), extent);
    let stream = fault.stream.or((rules.unit == FillUnit::FreeBlock).then_some(Stream { streak: 0 }));
    // A page that is not free is filled alone. If it is resident already, the copy finds
    // that out, or else restores the zeros that the host dropped on splitting a huge page.
    let alone = offset..offset + 1;
    Plan::Fill(match content {
        _ if rules.unit == FillUnit::Block => fill(Mask::ALL),
        Content::Image if fault.is_recorded => fill(Mask::span(alone)),
        // These cost no memory, so all of the block's are mapped.
        Content::Shared if free.has(offset) => fill(free),
        _ if stream.is_some() && free.is_full() => {
            FillPlan { stream, ..fill(free) }.in_huge_frame_if_possible(rules, flags)
        }
        _ if extent.pages() <= window::SMALL_EXTENT => fill(Mask::span(free.run_at(offset).unwrap_or(alone))),
        _ => fill(Mask::span(window::small(offset, pages.resident, free))),
    })
}

/// For a caller that wants the `absent` pages from `first` on, which lies in `extent` and is not cold.
pub(super) fn plan_run(
    first: Gfn,
    absent: Mask,
    (extent, origin): (PageRange, Origin),
    rules: FillRules,
    pages: &Pages,
    flags: &Flags,
) -> FillPlan {
    let (content, alike) = content(first.offset(), origin, rules, pages);
    let alike = alike & Mask::of(first.block(), extent);
    // What a touch would bring, or else the block would keep small pages.
    let is_whole = rules.unit == FillUnit::FreeBlock && (pages.vacant() & !pages.ballooned & alike).is_full();
    let run = if is_whole { Some(0..BLOCK_PAGES as usize) } else { (absent & alike).run_at(first.offset()) };
    FillPlan::new(Mask::span(run.expect("it is like itself")), content, pages.protected.has(first.offset()))
        .in_huge_frame_if_possible(rules, flags)
}

#[cfg(all(test, not(model)))]
mod tests {
    use super::*;

    const RULES: FillRules = FillRules { unit: FillUnit::Page, takes_frames: true, shared: None, copied: Mask::NONE };
    const FAULT: Fault = Fault { page: Gfn(100), extent: None, stream: None, is_recorded: false, rules: RULES };

    fn on(origin: Origin) -> Fault {
        Fault { extent: Some((PageRange::raw(0, 4096), origin)), ..FAULT }
    }

    #[track_caller]
    fn fill(fault: Fault, pages: Pages) -> (u64, Content, bool) {
        let Plan::Fill(fill) = plan_fault(&fault, &pages, &Flags::default()) else { panic!("no fill") };
        assert!(fill.mask.has(100));
        (fill.mask.count(), fill.content, fill.huge)
    }

    #[test]
    fn i5_i6_only_a_plugged_idle_page_is_filled() {
        let page = Mask::span(100..101);
        let plan = |fault, pages| plan_fault(&fault, &pages, &Flags::default());
        assert_eq!(plan(FAULT, Pages::default()), Plan::Forbid);
        assert_eq!(plan(FAULT, Pages { resident: page, ..Pages::default() }), Plan::Stale);
        assert_eq!(plan(on(Origin::Zeros), Pages { discarding: page, ..Pages::default() }), Plan::Park);
        assert_eq!(plan(on(Origin::Zeros), Pages { cold: page, ..Pages::default() }), Plan::Refault);
    }

    #[test]
    fn a_stream_gets_a_huge_frame_unless_the_block_has_a_hole_or_is_recorded() {
        let stream = Fault { stream: Some(Stream { streak: 3 }), ..on(Origin::Image) };
        assert_eq!(fill(on(Origin::Image), Pages::default()), (1, Content::Image, false));
        assert_eq!(fill(stream, Pages::default()), (512, Content::Image, true));
        assert_eq!(fill(stream, Pages { ballooned: Mask::span(0..1), ..Pages::default() }), (1, Content::Image, false));
        assert_eq!(fill(Fault { is_recorded: true, ..stream }, Pages::default()), (1, Content::Image, false));
    }

    #[test]
    fn i1_a_resident_page_never_gets_the_files_bytes_again_unless_they_are_shared() {
        let resident = Pages { resident: Mask::span(100..101), ..Pages::default() };
        assert_eq!(fill(on(Origin::Image), resident), (1, Content::Zeros, false));
        let shared = Fault { rules: FillRules { shared: Some(Mask::span(90..120)), ..RULES }, ..on(Origin::Image) };
        assert_eq!(fill(shared, resident), (1, Content::Shared, false));
        assert_eq!(fill(shared, Pages::default()), (30, Content::Shared, false));
    }
}
