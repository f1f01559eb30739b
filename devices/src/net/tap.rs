//! The host's end of an interface.

#![allow(unsafe_code)] // The tap's ioctls.

use std::ffi::{c_int, c_uint, c_ulong};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use virtio_bindings::virtio_net::*;

use super::HEADER_BYTES;
use crate::virtio::Features;

/// Work that one side leaves to the other: its feature bit in each direction, and the tap's flag.
pub(super) struct Offload {
    pub(super) from_guest: u32,
    pub(super) to_guest: u32,
    flag: c_uint,
}

pub(super) const OFFLOADS: [Offload; 4] = [
    Offload { from_guest: VIRTIO_NET_F_CSUM, to_guest: VIRTIO_NET_F_GUEST_CSUM, flag: libc::TUN_F_CSUM },
    Offload { from_guest: VIRTIO_NET_F_HOST_TSO4, to_guest: VIRTIO_NET_F_GUEST_TSO4, flag: libc::TUN_F_TSO4 },
    Offload { from_guest: VIRTIO_NET_F_HOST_TSO6, to_guest: VIRTIO_NET_F_GUEST_TSO6, flag: libc::TUN_F_TSO6 },
    Offload { from_guest: VIRTIO_NET_F_HOST_UFO, to_guest: VIRTIO_NET_F_GUEST_UFO, flag: libc::TUN_F_UFO },
];

/// A descriptor that never blocks, and that carries one frame with its virtio header in each call.
#[derive(Debug)]
pub struct Tap {
    pub(super) file: File,
}

fn check(result: c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

impl Tap {
    /// The most bytes in an interface's name.
    pub const LONGEST_NAME: usize = libc::IFNAMSIZ - 1;

    /// Attaches to the tap `name`. One that does not exist is made, which takes `CAP_NET_ADMIN`.
    pub fn open(name: &str) -> io::Result<Self> {
        Self::attach(name, 0)
    }

    /// Gives a tap that has several queues a further one. Any number of processes can.
    pub fn open_queue(name: &str) -> io::Result<Self> {
        Self::attach(name, libc::IFF_MULTI_QUEUE)
    }

    fn attach(name: &str, flags: c_int) -> io::Result<Self> {
        if !(1..=Self::LONGEST_NAME).contains(&name.len()) || name.contains('\0') {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let file = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
        let mut letters = name.bytes();
        // SAFETY: zeros are a valid request, and each ioctl gets a pointer to the type that it reads.
        unsafe {
            let mut request: libc::ifreq = std::mem::zeroed();
            request.ifr_name = std::array::from_fn(|_| letters.next().unwrap_or(0) as _);
            request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR | flags) as _;
            check(libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &mut request))?;
            check(libc::ioctl(file.as_raw_fd(), libc::TUNSETVNETHDRSZ, &(HEADER_BYTES as c_int)))?;
        }
        // A tap keeps the offloads of its last user, and would queue frames that this guest cannot take.
        let tap = Self { file };
        tap.set_offloads(Features::default()).map(|()| tap)
    }

    /// What to write to a tap so that switches learn where `mac` is: a broadcast request of reverse ARP, which nobody answers.
    pub fn announcement(mac: [u8; 6]) -> Vec<u8> {
        const REQUEST: [u8; 10] = [0x80, 0x35, 0, 1, 8, 0, 6, 4, 0, 3];
        [&[0; HEADER_BYTES][..], &[0xff; 6], &mac, &REQUEST, &mac, &[0; 4], &mac, &[0; 22]].concat()
    }

    /// For one of several queues. It can send either way.
    pub(super) fn set_receiving(&self, is_receiving: bool) {
        // SAFETY: as in `attach`.
        unsafe {
            let mut request: libc::ifreq = std::mem::zeroed();
            request.ifr_ifru.ifru_flags =
                if is_receiving { libc::IFF_ATTACH_QUEUE } else { libc::IFF_DETACH_QUEUE } as _;
            // It fails if that is so already, or the tap has gone.
            libc::ioctl(self.file.as_raw_fd(), libc::TUNSETQUEUE, &mut request);
        }
    }

    /// Whether a read would certainly find no frame, and no error either.
    pub(super) fn is_empty(&self) -> bool {
        poll(&mut [PollFd::new(&self.file, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
    }

    /// Lets the host leave undone what a driver with these features will do.
    pub(super) fn set_offloads(&self, features: Features) -> io::Result<()> {
        let taken =
            OFFLOADS.iter().filter(|offload| features.has(offload.to_guest) && features.has(VIRTIO_NET_F_GUEST_CSUM));
        let flags = taken.fold(0, |flags, offload| flags | offload.flag);
        // SAFETY: the request takes its flags by value.
        check(unsafe { libc::ioctl(self.file.as_raw_fd(), libc::TUNSETOFFLOAD, c_ulong::from(flags)) })
    }
}

impl From<OwnedFd> for Tap {
    fn from(descriptor: OwnedFd) -> Self {
        Self { file: descriptor.into() }
    }
}

impl From<Tap> for OwnedFd {
    fn from(tap: Tap) -> Self {
        tap.file.into()
    }
}
