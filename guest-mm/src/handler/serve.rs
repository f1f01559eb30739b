//! One monitor's loop: events first, then faults, then one block that nobody has asked for yet.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, poll};

use super::fill::{Filler, Halt};
use super::prefetch::Prefetch;
use super::regions::{self, Placement};
use super::{HandlerError, MappedRegion, MemoryFile, Recorder, pages};
use crate::addr::BlockId;
use crate::host::{Event, Message, PAGE, Uffd};
use crate::mask::Mask;
use crate::memory_file::Recording;
use crate::sync::Backoff;
use crate::{ByteSize, Gfn, WorkingSet};

/// What a [`Handler`] did for its monitor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Served {
    /// The faults that were answered.
    pub faults: u64,
    /// The memory that was put in, asked for or not.
    pub filled: ByteSize,
    /// The sum of the monitor's discards.
    pub removed: ByteSize,
}

/// Serves one monitor.
pub struct Handler {
    filler: Filler,
    regions: Vec<Placement>,
    /// Read, and not yet answered. The kernel tells of each only once.
    faults: VecDeque<Message>,
    /// The blocks to fill ahead of the latest stream.
    ahead: Option<(Placement, Range<u64>)>,
    prefetch: Option<Prefetch>,
    recording: Option<Arc<Recording>>,
    answered: u64,
    removed: ByteSize,
}

impl Handler {
    /// Checks the monitor's regions against the file. `uffd` must tell of discards, if there are any.
    pub fn new(file: &MemoryFile, uffd: OwnedFd, regions: &[MappedRegion]) -> Result<Self, HandlerError> {
        let uffd = Uffd::adopt(uffd).map_err(HandlerError::Descriptor)?;
        if file.0.has_changed() {
            return Err(HandlerError::Changed);
        }
        Ok(Self {
            filler: Filler::new(file.clone(), uffd),
            regions: regions::place(regions, file.size())?,
            faults: VecDeque::new(),
            ahead: None,
            prefetch: None,
            recording: None,
            answered: 0,
            removed: ByteSize::ZERO,
        })
    }

    /// Has [`Self::serve`] bring in `set` between faults, and then call `on_end`, unless the monitor goes
    /// first. After an error the guest is unharmed, and faults on the rest.
    pub fn prefetch(&mut self, set: WorkingSet, on_end: impl FnOnce(io::Result<()>) + Send + 'static) {
        self.prefetch = Some(Prefetch::new(set, Box::new(on_end)));
    }

    /// Fills one page for each fault and notes it, for as long as the recorder lives.
    pub fn record(&mut self) -> Recorder {
        let recording = self.recording.insert(Arc::new(Recording::new())).clone();
        Recorder { file: self.filler.file.clone(), recording }
    }

    /// Serves until the monitor's process has ended, or nothing is left to do and `stop` is readable or
    /// hung up. Pass a pidfd, since the userfaultfd of an idle monitor does not tell of its end.
    pub fn serve(mut self, stop: BorrowedFd<'_>) -> Result<Served, HandlerError> {
        let mut backoff = Backoff::default();
        loop {
            if self.read_events()? {
                backoff = Backoff::default();
            }
            match self.answer_faults().and_then(|()| self.work_ahead()) {
                Ok(false) if !self.wait(stop)? => break,
                Ok(_) | Err(Halt::Unmapped) => {}
                // The discard's thread may have been answered already, and only needs to run.
                Err(Halt::Busy) => backoff.wait(),
                Err(Halt::Gone) => break,
                Err(Halt::Failed(error)) => return Err(error),
            }
        }
        Ok(Served { faults: self.answered, filled: self.filler.target.filled, removed: self.removed })
    }

    /// Returns whether there were any.
    fn read_events(&mut self) -> Result<bool, HandlerError> {
        let (target, mut any) = (&mut self.filler.target, false);
        let result = target.uffd.read_events(|event| {
            any = true;
            match event {
                // A thread that takes a signal faults again.
                Event::Fault(fault) if self.faults.contains(&fault) => {}
                Event::Fault(fault) => self.faults.push_back(fault),
                Event::Remove(addresses) => {
                    for range in self.regions.iter().filter_map(|region| region.within(&addresses)) {
                        target.pages.remove(range);
                        self.removed = self.removed.saturating_add(range.size());
                    }
                }
            }
        });
        result.map(|()| any).map_err(HandlerError::Descriptor)
    }

    fn answer_faults(&mut self) -> Result<(), Halt> {
        while let Some(&Message { address, write_protected }) = self.faults.front() {
            let found = self.regions.iter().find_map(|&region| Some((region, region.page_at(address)?)));
            let (region, page) =
                found.filter(|_| !write_protected).ok_or(Halt::Failed(HandlerError::Stray(address)))?;
            match self.answer(region, page) {
                // The fault then finds out for itself.
                Err(Halt::Unmapped) => _ = self.filler.target.uffd.wake_at(region.address_of(page), PAGE),
                other => other?,
            }
            self.faults.pop_front();
            self.answered += 1;
        }
        Ok(())
    }

    fn answer(&mut self, region: Placement, page: Gfn) -> Result<(), Halt> {
        let (block, alone) = (page.block(), pages::alone(region, page));
        if let Some(recording) = self.recording.as_ref().filter(|recording| recording.is_on()) {
            if !self.filler.target.pages.of(block).removed.has(page.offset()) {
                recording.note(page);
            }
            return self.filler.fill(region, block, alone);
        }
        let (window, stream) = self.filler.target.pages.window(region, page);
        if let Some(stream) = stream {
            self.filler.target.pages.entry(block).streak = stream.streak;
            self.ahead = Some((region, block.0 + 1..block.0 + stream.frames() as u64));
        }
        match self.filler.fill(region, block, window) {
            // The guest may never need the page that failed.
            Err(Halt::Failed(_) | Halt::Unmapped) if window != alone => self.filler.fill(region, block, alone),
            other => other,
        }
    }

    /// Returns whether there was anything to do.
    fn work_ahead(&mut self) -> Result<bool, Halt> {
        Ok(self.read_ahead()? || self.prefetch_piece()?)
    }

    fn read_ahead(&mut self) -> Result<bool, Halt> {
        let Some((region, blocks)) = self.ahead.as_mut().filter(|ahead| !ahead.1.is_empty()) else { return Ok(false) };
        let (block, pages) = (BlockId(blocks.start), &mut self.filler.target.pages);
        let wanted = pages.of(block).untouched() & Mask::of(block, region.pages);
        if wanted.any() {
            pages.entry(block).streak = pages.of(BlockId(block.0 - 1)).streak.saturating_add(1);
        }
        match self.filler.fill(*region, block, wanted) {
            Ok(()) => blocks.start += 1,
            // It becomes an error if the guest asks for the page.
            Err(Halt::Failed(_) | Halt::Unmapped) => self.ahead = None,
            Err(halt) => return Err(halt),
        }
        Ok(true)
    }

    fn prefetch_piece(&mut self) -> Result<bool, Halt> {
        let Some(prefetch) = &mut self.prefetch else { return Ok(false) };
        let outcome = match prefetch.step(&mut self.filler, &self.regions) {
            Err(Halt::Failed(error)) => Some(Err(io::Error::other(error))),
            Err(Halt::Unmapped) => Some(Ok(())),
            other => other?,
        };
        if let Some(outcome) = outcome {
            (self.prefetch.take().expect("it has just run").on_end)(outcome);
        }
        Ok(true)
    }

    /// Sleeps until there is an event. Returns whether to go on.
    fn wait(&self, stop: BorrowedFd<'_>) -> Result<bool, HandlerError> {
        let mut fds = [stop, self.filler.target.uffd.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        match poll(&mut fds, None) {
            Ok(_) | Err(rustix::io::Errno::INTR) => Ok(fds[0].revents().is_empty()),
            Err(error) => Err(HandlerError::Descriptor(error.into())),
        }
    }
}
