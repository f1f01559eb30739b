//! A request that has passed its checks, and waits for the host.

use std::ffi::c_int;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use self_cell::self_cell;

use super::disk::{Disk, Writing};
use crate::virtio::{Memory, Spans};

self_cell!(
    /// Spans that can outlive a step.
    pub(super) struct Data {
        owner: Memory,
        #[not_covariant]
        dependent: Spans,
    }
);

pub(super) enum Work {
    /// A read or a write, as the data's side says. `flags` are `RWF_` flags.
    Move {
        data: Data,
        offset: u64,
        flags: c_int,
        /// The bytes of a read, for the disk's watcher to pass.
        reading: Option<Range<u64>>,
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
    /// Does all of it now.
    pub(super) fn run(self) -> io::Result<()> {
        match self.work {
            Work::Flush => self.disk.flush(),
            Work::Move { .. } => self.finish(0),
        }
    }

    /// Takes the result that io_uring has for it.
    pub(super) fn complete(self, moved: io::Result<usize>) -> io::Result<()> {
        if moved.is_err() && matches!(self.work, Work::Flush) {
            self.disk.report_failed_flush();
        }
        self.finish(moved?)
    }

    /// Does what is left after the host has reported success, with so many bytes.
    fn finish(self, mut moved: usize) -> io::Result<()> {
        let Work::Move { mut data, mut offset, flags, reading, _writing } = self.work else { return Ok(()) };
        data.with_dependent_mut(|_, spans| {
            loop {
                if spans.may_have_lost_data() {
                    return spans.copy_from(&self.disk.file, offset);
                }
                spans.advance(moved);
                offset += moved as u64;
                if spans.is_empty() {
                    return Ok(());
                }
                moved = spans.transfer_at(self.disk.file.as_fd(), offset as i64, flags)?;
                if moved == 0 {
                    return Err(io::Error::other("the file has become shorter"));
                }
            }
        })?;
        // The watcher may wait, so the guards on guest memory go first.
        drop(data);
        reading.map_or(Ok(()), |bytes| self.disk.end_read(bytes))
    }
}
