//! A request that was copied out of a queue, and the bytes of its buffers.

use std::ops::Range;

use guest_mm::{Access, Arena, ByteSize, Gpa};
use smallvec::SmallVec;
use vm_memory::{Bytes, GuestMemory, Permissions};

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

/// A request has two strings of bytes, which the driver may cut into buffers anywhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    FromGuest,
    ToGuest,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Buffer {
    pub(crate) at: Gpa,
    pub(crate) size: ByteSize,
    pub(super) side: Side,
}

/// A descriptor chain, copied once, so that the guest cannot change it between check and use.
#[derive(Debug)]
#[must_use = "the guest waits for the request to come back"]
pub(crate) struct Request {
    pub(super) head: u16,
    /// `None` if the chain loops or leaves the table.
    pub(super) buffers: Option<SmallVec<[Buffer; 1]>>,
}

impl Request {
    /// One that was taken before a snapshot, and has only to go back.
    pub(crate) fn spent(head: u16) -> Self {
        Self { head, buffers: Some(SmallVec::new()) }
    }

    /// Its first descriptor.
    pub(crate) fn head(&self) -> u16 {
        self.head
    }

    pub(crate) fn buffers(&self) -> Result<&[Buffer], BadRequest> {
        self.buffers.as_deref().ok_or(BadRequest::BrokenChain)
    }

    fn side(&self, side: Side) -> impl Iterator<Item = &Buffer> {
        self.buffers.iter().flatten().filter(move |buffer| buffer.side == side)
    }

    /// A broken chain has no bytes.
    pub(crate) fn len(&self, side: Side) -> usize {
        self.side(side).map(|buffer| buffer.size.bytes() as usize).sum()
    }

    /// Visits the places of `bytes`, each with its offsets among them, until `visit` refuses one.
    pub(super) fn visit(
        &self,
        side: Side,
        bytes: Range<usize>,
        mut visit: impl FnMut(Gpa, Range<usize>) -> bool,
    ) -> Result<(), BadRequest> {
        self.buffers()?;
        if bytes.end > self.len(side) {
            return Err(BadRequest::TooShort);
        }
        let mut end = 0;
        for buffer in self.side(side) {
            let start = end;
            end += buffer.size.bytes() as usize;
            let part = start.max(bytes.start)..end.min(bytes.end);
            let at = Gpa::new(buffer.at.get().saturating_add((part.start - start) as u64));
            if !part.is_empty() && !visit(at, part.start - bytes.start..part.end - bytes.start) {
                return Err(BadRequest::OutsideMemory(buffer.at));
            }
        }
        Ok(())
    }

    /// Fills `bytes` with what the guest wrote from `offset` on.
    pub(crate) fn read_at(&self, memory: &Access<'_>, offset: usize, bytes: &mut [u8]) -> Result<(), BadRequest> {
        let range = offset..offset + bytes.len();
        self.visit(Side::FromGuest, range, |at, part| memory.read_slice(&mut bytes[part], at.into()).is_ok())
    }

    pub(crate) fn write_at(&self, memory: &Access<'_>, offset: usize, bytes: &[u8]) -> Result<(), BadRequest> {
        let range = offset..offset + bytes.len();
        self.visit(Side::ToGuest, range, |at, part| memory.write_slice(&bytes[part], at.into()).is_ok())
    }

    /// Checks that `bytes` of the reply can be written, and keeps that so for as long as `memory` lives.
    pub(crate) fn check_room(&self, memory: &Access<'_>, bytes: Range<usize>) -> Result<(), BadRequest> {
        self.visit(Side::ToGuest, bytes, |at, part| memory.check_range(at.into(), part.len(), Permissions::Write))
    }

    /// All that the guest wrote, if that is at most `limit`.
    pub(crate) fn read(&self, arena: Arena<'_>, limit: ByteSize) -> Result<Vec<u8>, BadRequest> {
        let size = ByteSize::new(self.len(Side::FromGuest) as u64);
        if size > limit {
            return Err(BadRequest::TooLong(size));
        }
        let mut bytes = vec![0; size.bytes() as usize];
        self.read_at(&arena.access(), 0, &mut bytes).map(|()| bytes)
    }

    pub(crate) fn reply(&self, arena: Arena<'_>, bytes: &[u8]) -> Result<(), BadRequest> {
        self.write_at(&arena.access(), 0, bytes)
    }
}
