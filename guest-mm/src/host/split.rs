//! Whether write protection outlasts the split of a huge page.
//!
//! From Linux 6.12 on, a split replaces the pages that are all zeros with the shared zero page. Until a later fix it
//! forgot their write protection. The host splits at any time, to swap or to move a page, so there a write could pass a
//! live copy unseen.

use std::io;
use std::sync::OnceLock;

use super::mapping::{Advice, BLOCK, Mapping, PAGE};
use super::{FaultScope, Traps, Uffd};

pub(crate) struct SplitProbe {
    /// Opened early, since the process may be confined by the time of the question. It catches no fault of the
    /// kernel's, so a protected page fails a system call and holds nobody up.
    uffd: Uffd,
    verdict: OnceLock<bool>,
}

impl SplitProbe {
    /// `None` where the host has no such descriptors, which are older than the flaw.
    pub(crate) fn new() -> Option<Self> {
        Uffd::open(FaultScope::User).ok().map(|uffd| Self { uffd, verdict: OnceLock::new() })
    }

    /// While the host has no huge page to try it on, the answer is no, and the next call tries again.
    pub(crate) fn keeps_protection(&self) -> bool {
        if self.verdict.get().is_none()
            && let Ok(Some(verdict)) = self.try_split(|_| Ok(()))
        {
            // Another thread may have found the same meanwhile.
            let _ = self.verdict.set(verdict);
        }
        self.verdict.get() == Some(&true)
    }

    fn try_split(&self, after_split: impl FnOnce(&Mapping) -> io::Result<()>) -> io::Result<Option<bool>> {
        let mapping = Mapping::new(BLOCK)?;
        let (block, page) = (mapping.all(), mapping.all().part(0, PAGE));
        block.advise(Advice::HugePages)?;
        page.advise(Advice::PopulateWrite)?;
        if block.pages_in_core()? < (BLOCK / PAGE) as u64 {
            return Ok(None);
        }
        self.uffd.register(block, Traps { write_protect: true, ..Traps::default() })?;
        self.uffd.write_protect(block, true)?;
        page.advise(Advice::Cold)?;
        after_split(&mapping)?;
        match page.advise(Advice::PopulateWrite) {
            Err(error) if error.raw_os_error() == Some(libc::EFAULT) => Ok(Some(true)),
            written => written.map(|()| Some(false)),
        }
    }
}

#[cfg(all(test, not(model)))]
mod tests {
    use super::*;
    use crate::Features;

    #[test]
    fn i4_the_probe_sees_a_protection_that_is_lost() {
        let probe = SplitProbe::new().unwrap();
        let (lose, restore) = [false, true]
            .map(|on| {
                let uffd = &probe.uffd;
                probe.try_split(|mapping| uffd.write_protect(mapping.all(), on)).unwrap()
            })
            .into();
        let expected = if Features::probe().huge_pages { (Some(false), Some(true)) } else { (None, None) };
        assert_eq!((lose, restore), expected);
    }
}
