//! What the host kernel can do, found by trying it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use linux_raw_sys::general::{UFFD_FEATURE_MOVE, UFFD_FEATURE_PAGEFAULT_FLAG_WP, UFFD_FEATURE_POISON};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use super::mapping::{Advice, BLOCK, Mapping, PAGE, discard_vectored};
use super::thp::Policy;
use super::uffd::{FaultScope, Uffd};

/// The optional host features. Each has a fallback, named here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Features {
    /// userfaultfd write protection. Without it `protect` is refused, and each fragment costs a
    /// shootdown of its own.
    pub write_protect: bool,
    /// `UFFDIO_MOVE`. Without it, dense memory is filled by copying small pages.
    pub move_pages: bool,
    /// Transparent huge pages on advice. Without them, the same. It does not promise that one is free: each fault tries.
    pub huge_pages: bool,
    /// Transparent huge pages without advice, as the host's `always` gives them. Without that,
    /// [`PageSize::Adaptive`](crate::PageSize::Adaptive) has small pages wherever no huge frame is moved in.
    pub huge_by_default: bool,
    /// `UFFDIO_POISON`. Without it, an unplugged page that was touched is barred with `mprotect`.
    pub poison: bool,
    /// `process_madvise` discards. Without them, each range takes a system call.
    pub vectored_discard: bool,
    /// Discarding a whole block frees its page table. Without that, a block that once held small
    /// pages never gets a huge one.
    pub frees_page_tables: bool,
    /// io_uring, for short reads from a memory file or the cold store. Without it, threads do them.
    pub async_reads: bool,
}

impl Features {
    /// Everything.
    pub const ALL: Self = Self::uniform(true);
    /// Nothing, which selects every fallback.
    pub const NONE: Self = Self::uniform(false);

    const fn uniform(on: bool) -> Self {
        Self {
            write_protect: on,
            move_pages: on,
            huge_pages: on,
            huge_by_default: on,
            poison: on,
            vectored_discard: on,
            frees_page_tables: on,
            async_reads: on,
        }
    }

    /// What this host offers.
    pub fn probe() -> Self {
        Self { async_reads: super::Ring::new().is_ok(), ..Self::ALL.offered(Policy::read()) }
    }

    /// Those of these features that this host offers.
    pub(crate) fn offered(self, policy: Policy) -> Self {
        let uffd = Uffd::open(FaultScope::User).or_else(|_| Uffd::open(FaultScope::Kernel));
        let has = |feature| uffd.as_ref().is_ok_and(|uffd| uffd.has(feature));
        let works = |probe: fn() -> io::Result<bool>| probe().unwrap_or(false);
        let huge_pages = self.huge_pages && policy != Policy::Never;
        let is_default = || policy == Policy::Always || policy == Policy::Unknown && works(|| takes_huge_page(&[]));
        Self {
            write_protect: self.write_protect && has(UFFD_FEATURE_PAGEFAULT_FLAG_WP),
            move_pages: self.move_pages && has(UFFD_FEATURE_MOVE),
            poison: self.poison && has(UFFD_FEATURE_POISON),
            huge_pages,
            huge_by_default: self.huge_by_default && huge_pages && is_default(),
            frees_page_tables: self.frees_page_tables && policy != Policy::Never && works(frees_page_tables),
            vectored_discard: self.vectored_discard && works(discards_vectored),
            // Only an address space that has a file to read finds out.
            async_reads: self.async_reads,
        }
    }

    pub(crate) fn huge_frames(self) -> bool {
        self.move_pages && self.huge_pages
    }
}

/// Checks that this process may use managed paging.
///
/// # Errors
/// Why a userfaultfd for faults of this `scope` cannot be opened.
pub fn probe_userfaultfd(scope: FaultScope) -> io::Result<()> {
    Uffd::open(scope).map(drop)
}

pub(crate) fn own_pidfd() -> io::Result<OwnedFd> {
    Ok(pidfd_open(getpid(), PidfdFlags::empty())?)
}

/// Whether touching one page of an empty block brings in all of it, after these steps.
fn takes_huge_page(steps: &[Advice]) -> io::Result<bool> {
    let mapping = Mapping::new(BLOCK)?;
    let (block, page) = (mapping.all(), mapping.all().part(0, PAGE));
    for &step in steps.iter().chain(&[Advice::PopulateWrite]) {
        let span = if matches!(step, Advice::PopulateWrite) { page } else { block };
        span.advise(step)?;
    }
    Ok(block.pages_in_core()? == (BLOCK / PAGE) as u64)
}

/// Where even a fresh block gets no huge page just now, nothing is known, and each fault may try.
fn frees_page_tables() -> io::Result<bool> {
    let after_small_page = [Advice::SmallPages, Advice::PopulateWrite, Advice::DontNeed, Advice::HugePages];
    Ok(takes_huge_page(&after_small_page)? || !takes_huge_page(&[Advice::HugePages])?)
}

fn discards_vectored() -> io::Result<bool> {
    let mapping = Mapping::new(PAGE)?;
    mapping.all().advise(Advice::PopulateWrite)?;
    discard_vectored(own_pidfd()?.as_fd(), &[mapping.all()])?;
    Ok(mapping.all().pages_in_core()? == 0)
}
