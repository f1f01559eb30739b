//! Transfers in flight, through io_uring.

#![allow(unsafe_code)] // The kernel uses a submission's buffers after the call has returned.

use std::io;
use std::os::fd::{AsRawFd, RawFd};

use io_uring::register::Restriction;
use io_uring::types::{Fd, FsyncFlags};
use io_uring::{IoUring, opcode};

use super::requests::Ticket;
use super::transfer::{Transfer, Work};

/// The most that are in flight.
const DEPTH: usize = 64;

pub(super) struct Uring {
    ring: IoUring,
    /// By the number that the kernel returns. A transfer stays here until the kernel is done with it.
    flying: Vec<Option<(Ticket, Transfer)>>,
}

impl Uring {
    pub(super) fn new() -> io::Result<Self> {
        let build = || {
            let ring: IoUring = IoUring::builder().setup_r_disabled().build(DEPTH as u32)?;
            // seccomp does not see what a ring does, so this one can do nothing else.
            let mut allowed = [opcode::Readv::CODE, opcode::Writev::CODE, opcode::Fsync::CODE].map(Restriction::sqe_op);
            ring.submitter().register_restrictions(&mut allowed)?;
            ring.submitter().register_enable_rings().map(|()| ring)
        };
        let explain = |error: io::Error| {
            io::Error::new(error.kind(), format!("this host refuses io_uring ({error}): use the io_engine Sync"))
        };
        Ok(Self { ring: build().map_err(explain)?, flying: std::iter::repeat_with(|| None).take(DEPTH).collect() })
    }

    pub(super) fn is_full(&self) -> bool {
        self.flying.iter().all(Option::is_some)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.flying.iter().all(Option::is_none)
    }

    /// There must be room. Nothing happens before [`Self::submit`].
    pub(super) fn push(&mut self, ticket: Ticket, transfer: Transfer) {
        let (file, slot) = (Fd(transfer.disk.file.as_raw_fd()), self.flying.iter().position(Option::is_none));
        let entry = match &transfer.work {
            Work::Flush => opcode::Fsync::new(file).flags(FsyncFlags::DATASYNC).build(),
            Work::Move { data, place, durability, .. } => data.with_dependent(|_, spans| {
                let (vector, count) = (spans.vector().as_ptr(), spans.vector().len() as u32);
                if spans.fills_guest() {
                    opcode::Readv::new(file, vector, count).offset(place.start).build()
                } else {
                    opcode::Writev::new(file, vector, count).offset(place.start).rw_flags(durability.flags()).build()
                }
            }),
        };
        let slot = slot.expect("the caller has checked for room");
        self.flying[slot] = Some((ticket, transfer));
        // SAFETY: the transfer keeps the file open, the vector in its place on the heap, and guest
        // memory plugged. It is dropped only after its completion, which `drop` waits for.
        unsafe { self.ring.submission().push(&entry.user_data(slot as u64)) }
            .expect("the ring has a place for each slot");
    }

    /// Hands the kernel what was pushed, and if it `waits`, returns only once something has ended.
    /// After an error, what is left goes with the next call.
    pub(super) fn submit(&mut self, waits: bool) -> io::Result<()> {
        while waits || !self.ring.submission().is_empty() {
            match self.ring.submit_and_wait(waits.into()) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Ok(_) if !waits => {}
                result => return result.map(drop),
            }
        }
        Ok(())
    }

    /// One transfer that has ended.
    pub(super) fn reap(&mut self) -> Option<(Ticket, io::Result<()>)> {
        let entry = self.ring.completion().next()?;
        let (ticket, transfer) = self.flying[entry.user_data() as usize].take().expect("each entry ends once");
        let moved = usize::try_from(entry.result()).map_err(|_| io::Error::from_raw_os_error(-entry.result()));
        Some((ticket, transfer.complete(moved)))
    }

    /// Waits until the kernel has let go of guest memory, and tells nobody of the results.
    pub(super) fn abandon(&mut self) {
        while !self.is_idle() {
            if self.reap().is_none() && self.submit(true).is_err() {
                std::thread::sleep(super::requests::RETRY);
            }
        }
    }
}

impl AsRawFd for Uring {
    /// Readable while there is something to reap.
    fn as_raw_fd(&self) -> RawFd {
        self.ring.as_raw_fd()
    }
}

impl Drop for Uring {
    fn drop(&mut self) {
        self.abandon();
    }
}
