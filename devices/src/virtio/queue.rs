//! A live queue, and requests copied out of it.
//!
//! Each step takes its own guard on guest memory and drops it again, so a device may change the
//! map between two of them, and a ring or buffer that is gone by then fails the next step (I5).

use std::sync::Arc;

use guest_mm::{Arena, ByteSize, Gpa};
use virtio_queue::{Queue, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestMemory, Permissions};
use vmm_sys_util::eventfd::EventFd;

use super::Interrupt;

/// The guest broke a queue. The device serves nothing more until it is reset.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("a ring lies outside plugged memory")]
    RingOutsideMemory,
    #[error(transparent)]
    Ring(#[from] virtio_queue::Error),
}

/// Why a request's buffers are of no use. The request goes back, and the queue goes on.
#[derive(Debug, thiserror::Error)]
pub(crate) enum BadRequest {
    #[error("it has {0}, which is too long")]
    TooLong(ByteSize),
    #[error("it is too short")]
    TooShort,
    #[error("its descriptors are not a proper chain")]
    BrokenChain,
    #[error("its buffer at {0} lies outside usable memory")]
    OutsideMemory(Gpa),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Buffer {
    pub(crate) at: Gpa,
    pub(crate) size: ByteSize,
    writable: bool,
}

/// A descriptor chain, copied once, so that the guest cannot change it between check and use.
#[derive(Debug)]
#[must_use = "the guest waits for the request to come back"]
pub(crate) struct Request {
    head: u16,
    /// `None` if the chain loops or leaves the table.
    buffers: Option<Vec<Buffer>>,
}

impl Request {
    pub(crate) fn buffers(&self) -> Result<&[Buffer], BadRequest> {
        self.buffers.as_deref().ok_or(BadRequest::BrokenChain)
    }

    fn side(&self, writable: bool) -> Result<impl Iterator<Item = &Buffer>, BadRequest> {
        Ok(self.buffers()?.iter().filter(move |buffer| buffer.writable == writable))
    }

    /// All that the guest wrote, if that is at most `limit`.
    pub(crate) fn read(&self, arena: Arena<'_>, limit: ByteSize) -> Result<Vec<u8>, BadRequest> {
        let size: ByteSize = self.side(false)?.map(|buffer| buffer.size).sum();
        if size > limit {
            return Err(BadRequest::TooLong(size));
        }
        let (memory, mut bytes) = (arena.access(), vec![0; size.bytes() as usize]);
        let mut rest = bytes.as_mut_slice();
        for buffer in self.side(false)? {
            let part = rest.split_off_mut(..buffer.size.bytes() as usize).expect("the sizes add up");
            memory.read_slice(part, buffer.at.into()).map_err(|_| BadRequest::OutsideMemory(buffer.at))?;
        }
        Ok(bytes)
    }

    /// Visits the places for a reply of `len` bytes, until `visit` refuses one.
    fn reply_parts(&self, len: usize, mut visit: impl FnMut(Gpa, usize, usize) -> bool) -> Result<(), BadRequest> {
        let mut done = 0;
        for buffer in self.side(true)? {
            let part = (len - done).min(buffer.size.bytes() as usize);
            if !visit(buffer.at, done, part) {
                return Err(BadRequest::OutsideMemory(buffer.at));
            }
            done += part;
        }
        if done == len { Ok(()) } else { Err(BadRequest::TooShort) }
    }

    /// Checks that a reply of `len` bytes could be written now.
    pub(crate) fn check_reply(&self, arena: Arena<'_>, len: usize) -> Result<(), BadRequest> {
        let memory = arena.access();
        self.reply_parts(len, |at, _, len| memory.check_range(at.into(), len, Permissions::Write))
    }

    pub(crate) fn reply(&self, arena: Arena<'_>, bytes: &[u8]) -> Result<(), BadRequest> {
        let memory = arena.access();
        self.reply_parts(bytes.len(), |at, from, len| memory.write_slice(&bytes[from..][..len], at.into()).is_ok())
    }
}

/// A queue that the driver has set up.
#[derive(Debug)]
pub struct Virtqueue {
    pub(super) ring: Queue,
    /// Readable after the driver has added a request.
    pub(super) doorbell: Arc<EventFd>,
    pub(super) interrupt: Arc<Interrupt>,
}

impl Virtqueue {
    pub(crate) fn pop(&mut self, arena: Arena<'_>) -> Result<Option<Request>, Fault> {
        let (memory, most) = (arena.access(), usize::from(self.ring.size()));
        if !self.ring.is_valid(&memory) {
            return Err(Fault::RingOutsideMemory);
        }
        let Some(chain) = self.ring.iter(&memory)?.next() else { return Ok(None) };
        let (head, mut buffers, mut ended) = (chain.head_index(), Vec::new(), false);
        for link in chain.take(most) {
            let size = ByteSize::new(link.len().into());
            buffers.push(Buffer { at: link.addr().into(), size, writable: link.is_write_only() });
            ended = !link.has_next();
        }
        Ok(Some(Request { head, buffers: ended.then_some(buffers) }))
    }

    /// Returns a request to the driver, with the number of bytes written into it.
    pub(crate) fn complete(&mut self, arena: Arena<'_>, request: Request, written: usize) -> Result<(), Fault> {
        self.ring.add_used(&arena.access(), request.head, written as u32)?;
        self.interrupt.buffers_used();
        Ok(())
    }
}
