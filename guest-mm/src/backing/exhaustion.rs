//! An empty hugetlb pool under kernel paging, where no pager sees a fault fail. A cgroup at its limit counts as that.
//!
//! KVM takes such a failure for a slow fault, and has the guest try again for ever. It does report a
//! touch of inaccessible memory. So while the pool is empty, the blocks without a page are made that,
//! and a guest that needs no more runs on.
//!
//! Lock order: the gate, this, the two-level lock.

use std::time::Duration;

use super::Backings;
use crate::host::{Protection, check_pool};
use crate::map::Map;
use crate::sync::RwLock;
use crate::{Error, PageRange};

/// Whether any block is barred.
#[derive(Default)]
pub(super) struct HugetlbExhaustion(RwLock<bool>);

impl Backings {
    /// How often [`Self::review`] must be called, if at all.
    pub(crate) fn review_period(&self) -> Option<Duration> {
        self.exhaustion.as_ref().map(|_| Duration::from_millis(500))
    }

    pub(super) fn is_exhausted(&self) -> bool {
        self.exhaustion.as_ref().is_some_and(|exhaustion| *exhaustion.0.read())
    }

    /// Fails if memory comes from the hugetlb pool, and that is empty or was at the last review.
    pub(crate) fn check_hugetlb_pool(&self) -> Result<(), Error> {
        if self.is_exhausted() {
            return Err(Error::NoHugePages);
        }
        if self.mode().is_hugetlb() { check_pool() } else { Ok(()) }
    }

    /// Bars the blocks that have no page if the pool is empty, and lifts the bars if it is not.
    pub(crate) fn review(&self, map: &Map) -> Result<(), Error> {
        let Some(exhaustion) = &self.exhaustion else { return Ok(()) };
        let mut barred = exhaustion.0.write();
        if !*barred && check_pool().is_ok() {
            return Ok(());
        }
        let _all = map.two_level.global_read();
        let plugged = map.entries();
        let mut absent = Vec::new();
        for block in plugged.iter().flat_map(|(range, _)| range.blocks()) {
            if !self.of_block(block).in_core(block)?.any() {
                absent.push(block.range());
            }
        }
        let protect = |range: PageRange, protection| self.of(range.first()).protect(range, protection);
        // Asked after the search, since a drain may have returned a page that it found absent.
        if check_pool().is_err() {
            *barred |= !absent.is_empty();
            return absent.into_iter().try_for_each(|block| protect(block, Protection::None));
        }
        plugged.into_iter().try_for_each(|(range, _)| protect(range, Protection::ReadWrite))?;
        *barred = false;
        Ok(())
    }

    /// Has the host kernel back `pages` of one region that is not trapped. No review that saw them absent bars them
    /// afterwards.
    pub(crate) fn populate(&self, map: &Map, pages: PageRange) -> Result<(), Error> {
        let backing = self.of(pages.first());
        let Some(exhaustion) = &self.exhaustion else { return backing.populate(pages) };
        let attempt = || {
            let _no_review = exhaustion.0.read();
            backing.populate(pages)
        };
        attempt().or_else(|_| self.review(map).and_then(|()| attempt()))
    }
}
