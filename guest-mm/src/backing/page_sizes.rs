//! Which pages a configuration gets on this host.

use super::mode::maps_a_file;
use crate::host::Advice;
use crate::{Features, PageSize, Paging};

pub(super) struct Sizing {
    pub(super) page_size: PageSize,
    /// Whether anonymous memory may hold transparent huge pages.
    pub(super) transparent: bool,
    /// Without one, the host's policy decides.
    pub(super) advice: Option<Advice>,
}

impl Sizing {
    /// No page is smaller than the host would make it for a monitor that only maps the memory. `may_be_huge` says
    /// that such memory gets huge pages here, or that this cannot be ruled out.
    pub(super) fn choose(
        wanted: PageSize,
        paging: Paging,
        is_restore: bool,
        features: Features,
        may_be_huge: bool,
    ) -> Self {
        let (page_size, advice) = match (wanted, paging) {
            (PageSize::Hugetlb, _) => return Self { page_size: wanted, transparent: false, advice: None },
            (_, Paging::SharedImage) => (PageSize::Adaptive, Some(Advice::SmallPages)),
            (PageSize::Transparent, Paging::File) => (PageSize::Adaptive, Some(Advice::HugePages)),
            // The host then maps a huge page of its cache at once. What the guest writes is copied in small pages.
            (_, Paging::File) => (wanted, None),
            (PageSize::Transparent, _) => (wanted, Some(Advice::HugePages)),
            (_, Paging::Managed) if features.huge_frames() => (wanted, Some(Advice::HugePages)),
            // A pager that cannot move a huge frame in copies the block and collapses it. A mapped memory file would
            // have small pages, so a restore reads no more than it needs.
            (_, Paging::Managed) if features.huge_by_default && !is_restore => {
                (PageSize::Transparent, Some(Advice::HugePages))
            }
            _ => (wanted, (!may_be_huge).then_some(Advice::SmallPages)),
        };
        Self { page_size, transparent: !maps_a_file(paging) && !matches!(advice, Some(Advice::SmallPages)), advice }
    }
}
