//! Reading from a Unix socket together with the descriptors, and the process, that came with the bytes.

#![allow(unsafe_code)] // rustix cannot represent the pid 0 of a sender outside this namespace.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::process::Pid;

pub struct Received {
    pub len: usize,
    pub descriptors: Vec<OwnedFd>,
    /// Needs `SO_PASSCRED`. It is not the socket's peer where one process connects for another.
    pub sender: Option<Pid>,
}

pub fn receive(socket: &UnixStream, into: &mut [u8]) -> io::Result<Received> {
    let mut vector = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
    let mut control = [0u64; 16];
    // SAFETY: zeros are a valid header, with no buffers.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    (header.msg_iov, header.msg_iovlen) = (&raw mut vector, 1);
    (header.msg_control, header.msg_controllen) = (control.as_mut_ptr().cast(), size_of_val(&control) as _);
    // SAFETY: both buffers are as long as the header says, and outlive the call.
    let len = unsafe { libc::recvmsg(socket.as_raw_fd(), &mut header, libc::MSG_CMSG_CLOEXEC) };
    let len = usize::try_from(len).map_err(|_| io::Error::last_os_error())?;
    let mut received = Received { len, descriptors: Vec::new(), sender: None };
    // SAFETY: (1) the kernel has written whole, aligned records into `control`, and the macros stay within
    // them; (2) both kinds hold 32-bit words; (3) the descriptors are new and ours alone.
    unsafe {
        let mut record = libc::CMSG_FIRSTHDR(&header);
        while !record.is_null() {
            let count = ((*record).cmsg_len as usize - libc::CMSG_LEN(0) as usize) / size_of::<i32>();
            let words = std::slice::from_raw_parts(libc::CMSG_DATA(record).cast::<i32>(), count);
            match (*record).cmsg_type {
                libc::SCM_RIGHTS => received.descriptors.extend(words.iter().map(|&fd| OwnedFd::from_raw_fd(fd))),
                libc::SCM_CREDENTIALS => received.sender = words.first().and_then(|&pid| Pid::from_raw(pid)),
                _ => {}
            }
            record = libc::CMSG_NXTHDR(&header, record);
        }
    }
    Ok(received)
}

/// The process that listens at the other end, if this one can see it.
pub fn peer(socket: &UnixStream) -> Option<Pid> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the record is as long as `len` says, and any bytes are valid in it. A failure leaves the pid 0.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    Pid::from_raw(peer.pid)
}

/// The same, if a signal has stopped it.
pub fn suspended_peer(socket: &UnixStream) -> Option<Pid> {
    let status = |id: &Pid| std::fs::read_to_string(format!("/proc/{}/status", id.as_raw_nonzero()));
    peer(socket).filter(|id| status(id).is_ok_and(|status| status.contains("\nState:\tT")))
}
