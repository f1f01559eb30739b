//! Messages between the monitor and its broker, its clones or its successor. Only the last may be another binary.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::*;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::poll::is_ready_within;

/// Enough for the longest path that the kernel takes, as JSON.
const LONGEST: usize = 20 << 10;
const ONE_DESCRIPTOR: usize = rustix::cmsg_space!(ScmRights(1));

/// One end. Each message arrives whole, and may carry a descriptor.
pub struct Channel(pub(super) OwnedFd);

impl From<OwnedFd> for Channel {
    fn from(end: OwnedFd) -> Self {
        Self(end)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<Channel> for OwnedFd {
    fn from(channel: Channel) -> Self {
        channel.0
    }
}

fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    Some(serde_json::to_vec(message)?).filter(|json| json.len() <= LONGEST).ok_or(Errno::NAMETOOLONG.into())
}

impl Channel {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (one, other) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((Self(one), Self(other)))
    }

    /// Every thread's filter allows this.
    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let json = encode(message)?;
        Ok(retry_on_intr(|| send(&self.0, &json, SendFlags::NOSIGNAL)).map(drop)?)
    }

    pub fn send_with(&self, message: &impl Serialize, descriptor: BorrowedFd<'_>) -> io::Result<()> {
        crate::socket::send_with(&self.0, &encode(message)?, descriptor)
    }

    /// Sends no more, and waits until the other end is closed.
    pub fn hang_up(&self) {
        let _ = shutdown(&self.0, Shutdown::Write);
        while self.receive::<serde::de::IgnoredAny>().is_ok() {}
    }

    /// Waits for no longer than `time` until the other end is closed, and says whether it is.
    pub fn is_closed_within(&self, time: Duration) -> bool {
        is_ready_within(&self.0, PollFlags::empty(), time)
    }

    /// Fails once the other end is closed.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Option<OwnedFd>)> {
        let (mut json, mut space) = (vec![0; LONGEST], [MaybeUninit::uninit(); ONE_DESCRIPTOR]);
        let mut extras = RecvAncillaryBuffer::new(&mut space);
        let received = retry_on_intr(|| {
            recvmsg(&self.0, &mut [IoSliceMut::new(&mut json)], &mut extras, RecvFlags::CMSG_CLOEXEC)
        })?;
        let descriptor = extras.drain().find_map(|extra| match extra {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        if received.bytes == 0 {
            return Err(Errno::PIPE.into());
        }
        Ok((serde_json::from_slice(&json[..received.bytes])?, descriptor))
    }
}
