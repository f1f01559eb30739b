//! A request that has passed its checks, and waits for the host.

use std::ffi::c_int;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use self_cell::self_cell;

use super::disk::{Disk, Medium, Writing};
use crate::virtio::{Memory, Spans};

self_cell!(
    /// Spans that can outlive a step.
    pub(super) struct Data {
        owner: Memory,
        #[not_covariant]
        dependent: Spans,
    }
);

/// How long a write lasts once it has been answered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Durability {
    /// The guest sends a flush if it cares.
    UntilFlushed,
    /// As long as the host's cache does.
    Cached,
    Durable,
}

impl Durability {
    /// The `RWF_` flags that give it to a write to a raw image.
    pub(super) fn flags(self) -> c_int {
        if self == Self::Durable { libc::RWF_DSYNC } else { 0 }
    }

    /// Gives it to any other change.
    pub(super) fn settle(self, disk: &Disk) -> io::Result<()> {
        match self {
            Self::UntilFlushed => {
                disk.start_writeback();
                Ok(())
            }
            Self::Cached => disk.write_tables(),
            Self::Durable => disk.flush(),
        }
    }
}

pub(super) enum Work {
    /// A read or a write, as the data's side says.
    Move {
        data: Data,
        /// The disk's bytes.
        place: Range<u64>,
        durability: Durability,
        /// It ends with the transfer, however that does.
        _writing: Option<Writing>,
    },
    Flush,
}

pub(super) struct Transfer {
    pub(super) disk: Arc<Disk>,
    pub(super) work: Work,
}

impl Transfer {
    /// Whether io_uring can take it. Layers may need several calls, and their tables between those.
    pub(super) fn is_one_call(&self) -> bool {
        matches!(self.disk.medium, Medium::Raw(_))
    }

    /// Does all of it now.
    pub(super) fn run(self) -> io::Result<()> {
        match self.work {
            Work::Flush => self.disk.flush(),
            Work::Move { .. } => self.finish(0),
        }
    }

    /// Takes the result that io_uring has for it.
    pub(super) fn complete(self, moved: io::Result<usize>) -> io::Result<()> {
        // That is how io_uring ends a request for which the host refuses it a thread. Doing one twice does no harm.
        if moved.as_ref().is_err_and(|error| matches!(error.raw_os_error(), Some(libc::ECANCELED | libc::EAGAIN))) {
            return self.run();
        }
        if moved.is_err() && matches!(self.work, Work::Flush) {
            self.disk.report_failed_flush();
        }
        self.finish(moved?)
    }

    /// Does what is left after the host has reported success, with so many bytes.
    fn finish(self, moved: usize) -> io::Result<()> {
        let Work::Move { mut data, place, durability, _writing } = self.work else { return Ok(()) };
        let (is_read, bytes) = (data.with_dependent(|_, spans| spans.fills_guest()), place.clone());
        data.with_dependent_mut(|_, spans| match (&self.disk.medium, is_read) {
            (Medium::Raw(file), _) => {
                let flags = if is_read { 0 } else { durability.flags() };
                spans.exchange(file, bytes, moved, flags)
            }
            (Medium::Stack(stack), true) => stack.read(bytes, spans),
            (Medium::Stack(stack), false) => stack.write(bytes, spans),
            (Medium::View(view), true) => view.read(bytes, spans),
            (Medium::View(_), false) => Err(io::ErrorKind::ReadOnlyFilesystem.into()),
        })?;
        // What follows may wait, so the guards on guest memory go first.
        drop(data);
        match self.disk.medium {
            _ if is_read => self.disk.end_read(place),
            Medium::Raw(_) => Ok(()),
            _ => durability.settle(&self.disk),
        }
    }
}
