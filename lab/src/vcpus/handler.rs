//! The baseline for a pager: one thread that answers each fault with a copy of 4 KiB from a mapping of
//! the memory file, as Firecracker's example handler does. It shares no code with guest-mm.

// Wraps userfaultfd.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::mm::{UserfaultfdFlags, userfaultfd};
use vmm_sys_util::ioctl::{_IOC_READ, _IOC_WRITE, ioctl_expr};

use super::kernel::Anonymous;
use super::mapped::Mapped;
use crate::program::PAGE;

const MAGIC: u32 = 0xaa;
const REGISTER: u32 = 0x00;
const COPY: u32 = 0x03;
const API: u32 = 0x3f;
const USER_MODE_ONLY: UserfaultfdFlags = UserfaultfdFlags::from_bits_retain(1);
const MISSING: u64 = 1;

struct Handler<'a> {
    uffd: File,
    memory: &'a Anonymous,
    image: &'a Mapped,
    /// How long each read takes.
    latency: Duration,
}

impl<'a> Handler<'a> {
    fn new(memory: &'a Anonymous, image: &'a Mapped, latency: Duration) -> io::Result<Self> {
        // SAFETY: the descriptor affects only the memory that is registered below.
        let uffd = unsafe { userfaultfd(UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK | USER_MODE_ONLY) }?;
        let (handler, place) = (Self { uffd: uffd.into(), memory, image, latency }, memory.place());
        handler.call(API, [MAGIC.into(), 0, 0])?;
        handler.call(REGISTER, [place.start, place.pages * PAGE, MISSING, 0]).map(|()| handler)
    }

    fn call<const WORDS: usize>(&self, request: u32, mut words: [u64; WORDS]) -> io::Result<()> {
        let number = ioctl_expr(_IOC_READ | _IOC_WRITE, MAGIC, request, size_of_val(&words) as u32);
        // SAFETY: (1) the request number encodes the size of `words`, so the kernel refuses a mismatch;
        // (2) it writes only to `memory`, which is used as atomics.
        let result = unsafe { libc::ioctl(self.uffd.as_raw_fd(), number as _, words.as_mut_ptr()) };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    /// However it ends, the descriptor closes, so no fault waits for ever.
    fn serve(self, stop: PipeReader) -> io::Result<()> {
        let mut message = [[0; 8]; 4];
        loop {
            let mut fds = [stop.as_fd(), self.uffd.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            retry_on_intr(|| poll(&mut fds, None))?;
            if !fds[0].revents().is_empty() {
                return Ok(());
            }
            let served = (&self.uffd).read_exact(message.as_flattened_mut()).and_then(|()| {
                let to = u64::from_ne_bytes(message[2]) & !(PAGE - 1);
                let from = self.image.page(to - self.memory.place().start).as_ptr().expose_provenance();
                std::thread::sleep(self.latency);
                self.call(COPY, [to, from as u64, PAGE, 0, 0])
            });
            // A signal withdraws a fault, or repeats it.
            served.or_else(|error| match error.kind() {
                io::ErrorKind::WouldBlock | io::ErrorKind::AlreadyExists => Ok(()),
                _ => Err(error),
            })?;
        }
    }
}

/// Runs `work` while untouched `memory` is filled from `image`, whose reads have this `latency`.
pub(crate) fn serving<T>(
    memory: &Anonymous,
    image: &Mapped,
    latency: Duration,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let handler = Handler::new(memory, image, latency).context("cannot set up the baseline's userfaultfd")?;
    let (stop, running) = io::pipe()?;
    std::thread::scope(|scope| {
        let (thread, running) = (scope.spawn(|| handler.serve(stop)), running);
        let result = work();
        drop(running);
        thread.join().expect("it does not panic").context("the baseline's handler has failed").and(result)
    })
}
