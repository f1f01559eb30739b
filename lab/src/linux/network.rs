//! A network of a benchmark's own, so that the machine's is neither used nor changed.

#![allow(unsafe_code)] // A namespace, and an interface's ioctls.

use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// Does `work` on a thread that has a new network namespace, as have the processes that it starts.
pub(super) fn isolated<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let enter = || {
        // SAFETY: a network namespace changes nothing that other threads share with this one.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }
            .context("cannot make a network namespace (pass --host emulated, or leave the row net out)")?;
        work()
    };
    std::thread::scope(|scope| scope.spawn(enter).join().expect("a panic ends the process"))
}

/// Gives an interface an address, with the mask of its class, and brings it up.
pub(super) fn bring_up(name: &str, address: Ipv4Addr) -> io::Result<()> {
    let (socket, mut letters) = (UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?, name.bytes());
    let ifr_name = std::array::from_fn(|_| letters.next().unwrap_or(0) as _);
    let set = |request, ifr_ifru| {
        // SAFETY: both requests read one `ifreq`, and of its union only the field that is set.
        let result =
            unsafe { libc::ioctl(socket.as_raw_fd(), request as libc::Ioctl, &libc::ifreq { ifr_name, ifr_ifru }) };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    };
    let mut bytes = [0, 0].into_iter().chain(address.octets());
    let sa_data = std::array::from_fn(|_| bytes.next().unwrap_or(0) as _);
    set(
        libc::SIOCSIFADDR,
        libc::__c_anonymous_ifr_ifru { ifru_addr: libc::sockaddr { sa_family: libc::AF_INET as _, sa_data } },
    )?;
    set(libc::SIOCSIFFLAGS, libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as _ })
}
