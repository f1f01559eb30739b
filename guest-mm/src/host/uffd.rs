//! The userfaultfd calls that the pager and the handler need.

// Wraps ioctls.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use vmm_sys_util::ioctl::{_IOC_READ, _IOC_WRITE, ioctl_expr};

use super::mapping::{Bytes, Span};
use crate::Paging;

const MAGIC: u32 = 0xaa;
const USER_MODE_ONLY: libc::c_int = 1;
const MESSAGE_BYTES: usize = 32;
const MESSAGE_FAULT: u8 = 0x12;
const MESSAGE_REMOVE: u8 = 0x15;
const FAULT_FLAG_WP: u64 = 1 << 1;

pub(super) const FEATURE_WRITE_PROTECT: u64 = 1 << 0;
pub(super) const EVENT_REMOVE: u64 = 1 << 3;
pub(super) const FEATURE_MINOR_SHMEM: u64 = 1 << 10;
/// The second came with the mode of CONTINUE that protects, which has no bit of its own.
pub(super) const FEATURES_WRITE_PROTECT_SHMEM: u64 = 1 << 12 | 1 << 13;
pub(super) const FEATURE_POISON: u64 = 1 << 14;
pub(super) const FEATURE_MOVE: u64 = 1 << 16;

/// The requests. The kernel's argument for each is a row of 64-bit words.
#[derive(Clone, Copy)]
enum Request {
    Register = 0x00,
    Unregister = 0x01,
    Wake = 0x02,
    Copy = 0x03,
    ZeroPage = 0x04,
    Move = 0x05,
    WriteProtect = 0x06,
    Continue = 0x07,
    Poison = 0x08,
    Api = 0x3f,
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
    /// The request's last word comes back as a length, or as a negative error number.
    fn new(last_word: u64, error: io::Error) -> Self {
        Self { done: (last_word as i64).max(0) as usize, error }
    }
}

#[derive(Debug)]
pub(crate) struct Uffd {
    file: File,
    /// What the kernel supports.
    pub(super) features: u64,
}

impl Uffd {
    /// With no events: the ioctls that are used here need no opt-in.
    pub(crate) fn open(scope: FaultScope) -> io::Result<Self> {
        Self::open_for(scope, 0)
    }

    pub(super) fn open_for(scope: FaultScope, events: u64) -> io::Result<Self> {
        let scope = if scope == FaultScope::User { USER_MODE_ONLY } else { 0 };
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | scope;
        let device = File::options().read(true).write(true).open("/dev/userfaultfd");
        // SAFETY: USERFAULTFD_IOC_NEW takes the flags by value and touches no memory.
        let mut fd = device.map_or(-1, |device| unsafe { libc::ioctl(device.as_raw_fd(), (MAGIC << 8) as _, flags) });
        if fd < 0 {
            // SAFETY: as above.
            fd = unsafe { libc::syscall(libc::SYS_userfaultfd, flags) } as libc::c_int;
        }
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new and ours alone.
        let mut uffd = Self { file: unsafe { File::from_raw_fd(fd) }, features: 0 };
        let mut api = [MAGIC.into(), events, 0];
        uffd.call(Request::Api, &mut api)?;
        uffd.features = api[1];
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

    fn call<const WORDS: usize>(&self, request: Request, words: &mut [u64; WORDS]) -> io::Result<()> {
        let direction =
            if matches!(request, Request::Wake | Request::Unregister) { _IOC_READ } else { _IOC_READ | _IOC_WRITE };
        let number = ioctl_expr(direction, MAGIC, request as u32, size_of_val(words) as u32);
        // SAFETY: (1) the request number encodes the size of `words`, so the kernel refuses a
        // mismatch; (2) every address in it comes from a `Span`, which no reference covers, or from
        // `Bytes` that are only read, or is a monitor's, where the kernel fills only absent pages of the
        // ranges that were registered for that.
        if unsafe { libc::ioctl(self.file.as_raw_fd(), number as _, words.as_mut_ptr()) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(())
    }

    pub(super) fn has(&self, features: u64) -> bool {
        self.features & features == features
    }

    pub(crate) fn register(&self, span: Span<'_>, paging: Paging, write_protect: bool) -> io::Result<()> {
        let (missing, minor) = (paging != Paging::Kernel, paging == Paging::SharedImage);
        let mode = u64::from(missing) | u64::from(write_protect) << 1 | u64::from(minor) << 2;
        self.call(Request::Register, &mut [span.address() as u64, span.len() as u64, mode, 0])
    }

    pub(crate) fn unregister(&self, span: Span<'_>) -> io::Result<()> {
        self.call(Request::Unregister, &mut [span.address() as u64, span.len() as u64])
    }

    pub(crate) fn wake(&self, span: Span<'_>) -> io::Result<()> {
        self.wake_at(span.address(), span.len())
    }

    /// Like the other calls that take a bare address, this acts on the process that made the descriptor.
    pub(crate) fn wake_at(&self, address: usize, len: usize) -> io::Result<()> {
        self.call(Request::Wake, &mut [address as u64, len as u64])
    }

    /// Sets or clears write protection. Either way the kernel drops the span from the EPT.
    pub(crate) fn write_protect(&self, span: Span<'_>, on: bool) -> io::Result<()> {
        self.call(Request::WriteProtect, &mut [span.address() as u64, span.len() as u64, on.into()])
    }

    /// Makes a real access to an absent page raise SIGBUS, and wakes its waiters.
    pub(crate) fn poison(&self, span: Span<'_>) -> io::Result<()> {
        self.call(Request::Poison, &mut [span.address() as u64, span.len() as u64, 0, 0])
    }

    /// Fills `to` with a copy of the start of `from`, and wakes what it fills.
    pub(crate) fn copy(&self, to: Span<'_>, from: Bytes<'_>, protected: bool) -> Result<(), Partial> {
        self.fill(Request::Copy, to.address(), to.len(), from, u64::from(protected) << 1)
    }

    pub(crate) fn copy_at(&self, address: usize, len: usize, from: Bytes<'_>) -> Result<(), Partial> {
        self.fill(Request::Copy, address, len, from, 0)
    }

    /// Maps the host's shared zero page, which takes no memory until it is written. Not for hugetlb pages.
    pub(crate) fn zero_at(&self, address: usize, len: usize) -> Result<(), Partial> {
        let mut words = [address as u64, len as u64, 0, 0];
        self.call(Request::ZeroPage, &mut words).map_err(|error| Partial::new(words[3], error))
    }

    /// Fills `to` with the very pages at the start of `from`, and wakes what it fills.
    pub(crate) fn move_in(&self, to: Span<'_>, from: Span<'_>) -> Result<(), Partial> {
        self.fill(Request::Move, to.address(), to.len(), from.into(), 0)
    }

    /// Maps the pages that the file behind `to` has there, and wakes nobody.
    pub(crate) fn map_cached(&self, to: Span<'_>, protected: bool) -> Result<(), Partial> {
        const DONT_WAKE: u64 = 1;
        let mut words = [to.address() as u64, to.len() as u64, DONT_WAKE | u64::from(protected) << 1, 0];
        self.call(Request::Continue, &mut words).map_err(|error| Partial::new(words[3], error))
    }

    fn fill(&self, request: Request, to: usize, len: usize, from: Bytes<'_>, mode: u64) -> Result<(), Partial> {
        assert!(from.len >= len, "the fill is longer than its bytes");
        let mut words = [to as u64, from.address as u64, len as u64, mode, 0];
        self.call(request, &mut words).map_err(|error| Partial::new(words[4], error))
    }

    /// Appends the faults that wait, up to a small batch. Does not block.
    pub(crate) fn read(&self, into: &mut Vec<Message>) -> io::Result<()> {
        self.read_events(|event| {
            if let Event::Fault(message) = event {
                into.push(message);
            }
        })
    }

    /// The same with discards, which come only once no fault is left unread.
    pub(crate) fn read_events(&self, mut found: impl FnMut(Event)) -> io::Result<()> {
        let mut buffer = [[0u8; MESSAGE_BYTES]; 16];
        let bytes = match (&self.file).read(buffer.as_flattened_mut()) {
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => 0,
            other => other?,
        };
        for message in &buffer[..bytes / MESSAGE_BYTES] {
            let word = |index: usize| u64::from_ne_bytes(message.as_chunks().0[index]);
            match message[0] {
                MESSAGE_FAULT => found(Event::Fault(Message {
                    address: word(2) as usize,
                    write_protected: word(1) & FAULT_FLAG_WP != 0,
                })),
                MESSAGE_REMOVE => found(Event::Remove(word(1) as usize..word(2) as usize)),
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
