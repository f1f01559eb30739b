//! The userfaultfd calls that the pager and the handler need.

// Wraps ioctls.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use linux_raw_sys::general::*;
use rustix::ioctl::opcode;

use super::mapping::{Bytes, Span};

// These are macros with a cast, which the bindings leave out.
const UFFDIO_WRITEPROTECT_MODE_WP: u64 = 1;
const UFFDIO_CONTINUE_MODE_DONTWAKE: u64 = 1;
const UFFDIO_CONTINUE_MODE_WP: u64 = 2;

fn range(address: usize, len: usize) -> uffdio_range {
    uffdio_range { start: address as u64, len: len as u64 }
}

fn range_of(span: Span<'_>) -> uffdio_range {
    range(span.address(), span.len())
}

fn flag(is_set: bool, bit: impl Into<u64>) -> u64 {
    if is_set { bit.into() } else { 0 }
}

/// Which faults of a range go to the descriptor.
#[derive(Clone, Copy, Default)]
pub(crate) struct Traps {
    pub(crate) missing: bool,
    /// Those on pages that the mapped file has.
    pub(crate) minor: bool,
    pub(crate) write_protect: bool,
}

/// Whose faults a descriptor must catch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FaultScope {
    /// Also those that the kernel takes, as KVM's are. Needs a permission on most hosts.
    #[default]
    Kernel,
    /// Only those of plain threads. Needs no permission, and is useless under KVM.
    User,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Message {
    pub(crate) address: usize,
    pub(crate) write_protected: bool,
}

pub(crate) enum Event {
    Fault(Message),
    /// The discard of these addresses goes ahead once this has been read.
    Remove(Range<usize>),
}

/// A fill that stopped early.
#[derive(Debug)]
pub(crate) struct Partial {
    /// Bytes installed before it stopped.
    pub(crate) done: usize,
    pub(crate) error: io::Error,
}

impl Partial {
    /// `done` is a length, or a negative error number.
    fn new(done: i64, error: io::Error) -> Self {
        Self { done: done.max(0) as usize, error }
    }
}

#[derive(Debug)]
pub(crate) struct Uffd {
    file: File,
    /// What the kernel supports.
    features: u64,
}

impl Uffd {
    /// With no events: the ioctls that are used here need no opt-in.
    pub(crate) fn open(scope: FaultScope) -> io::Result<Self> {
        Self::open_for(scope, 0)
    }

    pub(crate) fn open_for(scope: FaultScope, events: u32) -> io::Result<Self> {
        let scope = if scope == FaultScope::User { UFFD_USER_MODE_ONLY as libc::c_int } else { 0 };
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | scope;
        let device = File::options().read(true).write(true).open("/dev/userfaultfd");
        let new = opcode::none(USERFAULTFD_IOC as u8, 0);
        // SAFETY: USERFAULTFD_IOC_NEW takes the flags by value and touches no memory.
        let mut fd = device.map_or(-1, |device| unsafe { libc::ioctl(device.as_raw_fd(), new as _, flags) });
        if fd < 0 {
            // SAFETY: as above.
            fd = unsafe { libc::syscall(libc::SYS_userfaultfd, flags) } as libc::c_int;
        }
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new and ours alone.
        let mut uffd = Self { file: unsafe { File::from_raw_fd(fd) }, features: 0 };
        let mut api = uffdio_api { api: UFFD_API.into(), features: events.into(), ioctls: 0 };
        uffd.call(_UFFDIO_API, &mut api)?;
        uffd.features = api.features;
        Ok(uffd)
    }

    /// Takes over a monitor's descriptor, which is set up already.
    pub(crate) fn adopt(fd: OwnedFd) -> io::Result<Self> {
        let kind = std::fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd()));
        // Without /proc, the first read tells.
        if kind.is_ok_and(|kind| kind.as_os_str() != "anon_inode:[userfaultfd]") {
            return Err(io::Error::other("it is no userfaultfd"));
        }
        // One that blocks cannot be polled.
        rustix::io::ioctl_fionbio(&fd, true)?;
        Ok(Self { file: fd.into(), features: 0 })
    }

    fn call<T>(&self, request: u32, argument: &mut T) -> io::Result<()> {
        let has_result = ![_UFFDIO_WAKE, _UFFDIO_UNREGISTER].contains(&request);
        let number = if has_result { opcode::read_write::<T> } else { opcode::read::<T> }(UFFDIO as u8, request as u8);
        // SAFETY: (1) the number encodes the size of `argument`, so the kernel refuses a mismatch, and `argument` is
        // plain integers; (2) every address in it comes from a `Span`, which no reference covers, or from `Bytes`
        // that are only read, or is a monitor's, where the kernel fills only absent pages of the ranges that were
        // registered for that.
        if unsafe { libc::ioctl(self.file.as_raw_fd(), number as _, std::ptr::from_mut(argument)) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(())
    }

    pub(crate) fn has(&self, features: u32) -> bool {
        self.features & u64::from(features) == u64::from(features)
    }

    pub(crate) fn register(&self, span: Span<'_>, traps: Traps) -> io::Result<()> {
        let mode = flag(traps.missing, UFFDIO_REGISTER_MODE_MISSING)
            | flag(traps.minor, UFFDIO_REGISTER_MODE_MINOR)
            | flag(traps.write_protect, UFFDIO_REGISTER_MODE_WP);
        self.call(_UFFDIO_REGISTER, &mut uffdio_register { range: range_of(span), mode, ioctls: 0 })
    }

    pub(crate) fn unregister(&self, span: Span<'_>) -> io::Result<()> {
        self.call(_UFFDIO_UNREGISTER, &mut range_of(span))
    }

    pub(crate) fn wake(&self, span: Span<'_>) -> io::Result<()> {
        self.wake_at(span.address(), span.len())
    }

    /// Like the other calls that take a bare address, this acts on the process that made the descriptor.
    pub(crate) fn wake_at(&self, address: usize, len: usize) -> io::Result<()> {
        self.call(_UFFDIO_WAKE, &mut range(address, len))
    }

    /// Sets or clears write protection. Either way the kernel drops the span from the EPT.
    pub(crate) fn write_protect(&self, span: Span<'_>, on: bool) -> io::Result<()> {
        let mode = flag(on, UFFDIO_WRITEPROTECT_MODE_WP);
        self.call(_UFFDIO_WRITEPROTECT, &mut uffdio_writeprotect { range: range_of(span), mode })
    }

    /// Makes a real access to an absent page raise SIGBUS, and wakes its waiters.
    pub(crate) fn poison(&self, span: Span<'_>) -> Result<(), Partial> {
        let mut request = uffdio_poison { range: range_of(span), mode: 0, updated: 0 };
        self.call(_UFFDIO_POISON, &mut request).map_err(|error| Partial::new(request.updated, error))
    }

    /// Fills `to` with a copy of the start of `from`, and wakes what it fills.
    pub(crate) fn copy(&self, to: Span<'_>, from: Bytes<'_>, protected: bool) -> Result<(), Partial> {
        self.copy_with(to.address(), to.len(), from, flag(protected, UFFDIO_COPY_MODE_WP))
    }

    /// The same unprotected, and it wakes nobody.
    pub(crate) fn copy_quietly(&self, to: Span<'_>, from: Bytes<'_>) -> Result<(), Partial> {
        self.copy_with(to.address(), to.len(), from, UFFDIO_COPY_MODE_DONTWAKE.into())
    }

    pub(crate) fn copy_at(&self, address: usize, len: usize, from: Bytes<'_>) -> Result<(), Partial> {
        self.copy_with(address, len, from, 0)
    }

    fn copy_with(&self, to: usize, len: usize, from: Bytes<'_>, mode: u64) -> Result<(), Partial> {
        assert!(from.len >= len, "the fill is longer than its bytes");
        let mut request = uffdio_copy { dst: to as u64, src: from.address as u64, len: len as u64, mode, copy: 0 };
        self.call(_UFFDIO_COPY, &mut request).map_err(|error| Partial::new(request.copy, error))
    }

    /// Maps the host's shared zero page, which takes no memory until it is written. Not for hugetlb pages.
    pub(crate) fn zero_at(&self, address: usize, len: usize) -> Result<(), Partial> {
        let mut request = uffdio_zeropage { range: range(address, len), mode: 0, zeropage: 0 };
        self.call(_UFFDIO_ZEROPAGE, &mut request).map_err(|error| Partial::new(request.zeropage, error))
    }

    /// Fills `to` with the very pages at the start of `from`, and wakes what it fills.
    pub(crate) fn move_in(&self, to: Span<'_>, from: Span<'_>) -> Result<(), Partial> {
        assert!(from.len() >= to.len(), "the fill is longer than its pages");
        let uffdio_range { start: dst, len } = range_of(to);
        let mut request = uffdio_move { dst, src: from.address() as u64, len, mode: 0, move_: 0 };
        self.call(_UFFDIO_MOVE, &mut request).map_err(|error| Partial::new(request.move_, error))
    }

    /// Maps the pages that the file behind `to` has there, and wakes nobody.
    pub(crate) fn map_cached(&self, to: Span<'_>, protected: bool) -> Result<(), Partial> {
        let mode = UFFDIO_CONTINUE_MODE_DONTWAKE | flag(protected, UFFDIO_CONTINUE_MODE_WP);
        let mut request = uffdio_continue { range: range_of(to), mode, mapped: 0 };
        self.call(_UFFDIO_CONTINUE, &mut request).map_err(|error| Partial::new(request.mapped, error))
    }

    /// Finds the faults that wait, up to a small batch. Does not block.
    pub(crate) fn read_faults(&self, mut found: impl FnMut(Message)) -> io::Result<()> {
        self.read_events(|event| {
            if let Event::Fault(message) = event {
                found(message);
            }
        })
    }

    /// The same with discards, which come only once no fault is left unread.
    pub(crate) fn read_events(&self, mut found: impl FnMut(Event)) -> io::Result<()> {
        let mut buffer = [MaybeUninit::<uffd_msg>::uninit(); 16];
        // SAFETY: the kernel writes no more than the buffer's size.
        let bytes = unsafe { libc::read(self.file.as_raw_fd(), buffer.as_mut_ptr().cast(), size_of_val(&buffer)) };
        let bytes = match usize::try_from(bytes).map_err(|_| io::Error::last_os_error()) {
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => 0,
            other => other?,
        };
        for message in &buffer[..bytes / size_of::<uffd_msg>()] {
            // SAFETY: the kernel has written all of it, and each member of the union is plain integers.
            let (event, fault, remove) = unsafe {
                let message = message.assume_init();
                (message.event, message.arg.pagefault, message.arg.remove)
            };
            match event.into() {
                UFFD_EVENT_PAGEFAULT => found(Event::Fault(Message {
                    address: fault.address as usize,
                    write_protected: fault.flags & u64::from(UFFD_PAGEFAULT_FLAG_WP) != 0,
                })),
                UFFD_EVENT_REMOVE => found(Event::Remove(remove.start as usize..remove.end as usize)),
                _ => {}
            }
        }
        Ok(())
    }
}

impl AsFd for Uffd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
