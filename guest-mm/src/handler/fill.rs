//! Putting pages into a monitor's memory.

use std::io;

use super::file::Loaded;
use super::pages::Pages;
use super::regions::Placement;
use super::{HandlerError, MemoryFile};
use crate::addr::BlockId;
use crate::host::install;
use crate::host::{PAGE, Partial, Uffd};
use crate::mask::Mask;
use crate::{ByteSize, PageRange};

/// Linux 7.3 calls a hugetlb page present also when the pool has none for it, and the fault then comes again and again.
/// A page that is present gets one late fault from each thread at most.
const MAX_SKIPS: u16 = 2048;

/// Why a fill has ended early.
pub(super) enum Halt {
    /// A discard is under way. Read the events, and choose the fill afresh.
    Busy,
    /// The monitor has unmapped the pages, as it may on its way out.
    Unmapped,
    /// The monitor's process has ended.
    Gone,
    Failed(HandlerError),
}

/// The monitor's side of a fill.
pub(super) struct Target {
    pub(super) uffd: Uffd,
    pub(super) pages: Pages,
    pub(super) filled: ByteSize,
}

pub(super) struct Filler {
    pub(super) file: MemoryFile,
    pub(super) target: Target,
    buffer: Vec<u8>,
}

impl Filler {
    pub(super) fn new(file: MemoryFile, uffd: Uffd) -> Self {
        Self { file, target: Target { uffd, pages: Pages::default(), filled: ByteSize::ZERO }, buffer: Vec::new() }
    }

    /// Gives each of the `wanted` pages what it should read as now. They are whole host pages of `region`.
    pub(super) fn fill(&mut self, region: Placement, block: BlockId, wanted: Mask) -> Result<(), Halt> {
        let (file, removed) = (&*self.file.0, self.target.pages.of(block).removed);
        let data = file.image.data.of(block);
        let data = wanted & !removed & if region.is_huge() && data.any() { Mask::ALL } else { data };
        // The guest may have taken back only the page that it touched, so the others must cost no memory.
        let shared = if region.is_huge() { Mask::NONE } else { wanted & removed };
        for run in data.ranges(block) {
            let bytes = file.load(run, &mut self.buffer).map_err(|source| unreadable(run.start().get(), source))?;
            self.target.put(region, run, Some(bytes))?;
        }
        for run in (wanted & !data & !shared).ranges(block) {
            self.target.put(region, run, Some(Loaded::Mapped(file.zeros.all())))?;
        }
        shared.ranges(block).try_for_each(|run| self.target.put(region, run, None))
    }
}

impl Target {
    /// Fills a run within one block with `bytes`, or else with the shared zero page, and wakes its faults.
    pub(super) fn put(&mut self, region: Placement, run: PageRange, bytes: Option<Loaded<'_>>) -> Result<(), Halt> {
        let (address, len) = (region.address_of(run.first()), run.size().bytes() as usize);
        let (mut reached, mut filled) = (0, 0);
        let result = install(len, region.page_bytes, |offset, len| {
            let result = match bytes {
                Some(bytes) => self.uffd.copy_at(address + offset, len, bytes.after(offset)),
                None => self.uffd.zero_at(address + offset, len),
            };
            reached = offset;
            filled += result.as_ref().map_or_else(|partial| partial.done, |()| len);
            result.map_err(|Partial { done, error }| match error.raw_os_error() {
                // Without its number it is not retried, which would never end before the event is read.
                Some(libc::EAGAIN) => Partial { done, error: io::ErrorKind::WouldBlock.into() },
                _ => Partial { done, error },
            })
        });
        let (block, first) = (run.first().block(), run.first().offset());
        let known = self.pages.entry(block);
        known.skips = if region.is_huge() && matches!(result, Ok(true)) { known.skips.saturating_add(1) } else { 0 };
        let result = if known.skips > MAX_SKIPS { Err(io::Error::from_raw_os_error(libc::ENOMEM)) } else { result };
        known.resident |= Mask::span(first..first + if result.is_ok() { len } else { reached } / PAGE);
        self.filled = self.filled.saturating_add(ByteSize::new(filled as u64));
        let woken = result.and_then(|skipped| if skipped { self.uffd.wake_at(address, len) } else { Ok(()) });
        woken.map_err(|source| match source.raw_os_error() {
            None if source.kind() == io::ErrorKind::WouldBlock => Halt::Busy,
            Some(libc::ENOENT) => Halt::Unmapped,
            Some(libc::ESRCH) => Halt::Gone,
            Some(libc::EFAULT) => {
                unreadable(run.start().get() + reached as u64, io::Error::other("it has shrunk, or its disk fails"))
            }
            _ => Halt::Failed(HandlerError::Fill { address: address + reached, source }),
        })
    }
}

fn unreadable(offset: u64, source: io::Error) -> Halt {
    Halt::Failed(HandlerError::Read { offset, source })
}
