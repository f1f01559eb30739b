//! An empty hugetlb pool under kernel paging, where no pager sees a fault fail. A cgroup at its limit counts as that.
//!
//! KVM takes such a failure for a slow fault, and has the guest try again for ever. It does report a
//! touch of inaccessible memory. So while the pool is empty, the blocks without a page are made that,
//! and a guest that needs no more runs on.
//!
//! Lock order: the gate, this, the two-level lock.

use std::time::Duration;

use crate::host::{Protection, check_pool};
use crate::space::Core;
use crate::sync::RwLock;
use crate::{Error, PageRange};

/// How often the reclaimer looks at the pool.
pub(crate) const REVIEW: Duration = Duration::from_millis(500);

/// Whether any block is barred.
#[derive(Default)]
pub(crate) struct Drought(RwLock<bool>);

impl Drought {
    pub(crate) fn is_on(&self) -> bool {
        *self.0.read()
    }

    /// Bars the blocks that have no page if the pool is empty, and lifts the bars if it is not.
    pub(crate) fn review(&self, core: &Core) -> Result<(), Error> {
        let mut barred = self.0.write();
        if !*barred && check_pool().is_ok() {
            return Ok(());
        }
        let _all = core.modes.global_read();
        let (plugged, mut absent) = (core.entries(), Vec::new());
        for block in plugged.iter().flat_map(|(range, _)| range.blocks()) {
            if !core.host.in_core(block)?.any() {
                absent.push(block.range());
            }
        }
        // Asked after the search, since a drain may have returned a page that it found absent.
        if check_pool().is_err() {
            *barred |= !absent.is_empty();
            return absent.into_iter().try_for_each(|block| core.host.protect(block, Protection::None));
        }
        plugged.into_iter().try_for_each(|(range, _)| core.host.protect(range, Protection::ReadWrite))?;
        *barred = false;
        Ok(())
    }

    /// Backs `pages` of one region. No review that saw them absent bars them afterwards.
    pub(crate) fn populate(&self, core: &Core, pages: PageRange) -> Result<(), Error> {
        let attempt = || {
            let _no_review = self.0.read();
            core.host.populate(pages)
        };
        attempt().or_else(|_| self.review(core).and_then(|()| attempt()))
    }
}
