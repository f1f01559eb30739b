//! A live queue.
//!
//! Its rings are touched only under a guard on guest memory, which lasts for one step at most. So a
//! device may change the map between two steps, and a ring that is gone by then fails the next (I5).

use std::num::Wrapping;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use guest_mm::{Access, Arena, ByteSize};
use smallvec::SmallVec;
use virtio_queue::{Queue, QueueOwnedT, QueueState, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryError};
use vmm_sys_util::eventfd::EventFd;

use super::interrupt::QueueInterrupt;
use super::request::Buffer;
use super::{Progress, Request, Side};

/// Both rings start with 16 bits of flags and a 16-bit index.
const INDEX_AT: u64 = 2;
const ENTRIES_AT: u64 = 4;

/// Of the used ring: a request's head, and the bytes written into it.
type UsedEntry = [u8; 8];

/// The guest broke a queue. The device serves nothing more until it is reset.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("a ring lies outside plugged memory")]
    RingOutsideMemory,
    #[error(transparent)]
    Ring(#[from] virtio_queue::Error),
}

impl From<GuestMemoryError> for Fault {
    fn from(_: GuestMemoryError) -> Self {
        Self::RingOutsideMemory
    }
}

/// A queue that the driver has set up.
#[derive(Debug)]
pub struct Virtqueue {
    pub(super) ring: Queue,
    /// Readable after the driver has added a request.
    pub(super) doorbell: Arc<EventFd>,
    pub(super) interrupt: QueueInterrupt,
}

impl Virtqueue {
    /// Its place among the device's.
    pub(crate) fn number(&self) -> usize {
        self.interrupt.number
    }

    pub(crate) fn state(&self) -> QueueState {
        self.ring.state()
    }

    /// For a queue that another process serves.
    pub(crate) fn doorbell(&self) -> &EventFd {
        &self.doorbell
    }

    /// The same.
    pub(crate) fn buffers_used(&self) {
        self.interrupt.buffers_used();
    }

    /// Checks the rings once for several requests.
    pub(crate) fn open<'s>(&mut self, arena: Arena<'s>) -> Result<Ring<'_, 's>, Fault> {
        let memory = arena.access();
        if !self.ring.is_valid(&memory) {
            return Err(Fault::RingOutsideMemory);
        }
        Ok(Ring { queue: self, memory, staged: SmallVec::new() })
    }

    /// Calls `serve` until it is idle, or `most` times, and publishes what it has staged.
    pub(crate) fn serve(
        &mut self,
        arena: Arena<'_>,
        most: usize,
        serve: impl FnMut(&mut Ring<'_, '_>) -> Result<Progress, Fault>,
    ) -> Result<Progress, Fault> {
        let mut ring = self.open(arena)?;
        let progress = ring.repeat(most, serve)?;
        ring.publish().map(|()| progress)
    }

    pub(crate) fn pop(&mut self, arena: Arena<'_>) -> Result<Option<Request>, Fault> {
        self.open(arena)?.pop()
    }

    /// Returns a request to the driver, with the number of bytes written into it.
    pub(crate) fn complete(&mut self, arena: Arena<'_>, request: Request, written: usize) -> Result<(), Fault> {
        let mut ring = self.open(arena)?;
        ring.stage(request, written)?;
        ring.publish()
    }
}

/// A queue whose rings stay in memory while this lives.
#[must_use = "the driver sees no staged request until it is published"]
pub(crate) struct Ring<'q, 's> {
    queue: &'q mut Virtqueue,
    memory: Access<'s>,
    staged: SmallVec<[UsedEntry; 32]>,
}

impl Ring<'_, '_> {
    pub(crate) fn size(&self) -> usize {
        self.queue.ring.size().into()
    }

    /// Calls `serve` until it is idle, or `most` times.
    pub(crate) fn repeat(
        &mut self,
        most: usize,
        mut serve: impl FnMut(&mut Self) -> Result<Progress, Fault>,
    ) -> Result<Progress, Fault> {
        (0..most)
            .map(|_| serve(self))
            .find(|progress| !matches!(progress, Ok(Progress::Busy)))
            .unwrap_or(Ok(Progress::Busy))
    }

    /// After `None`, the driver rings the doorbell for its next request.
    pub(crate) fn pop(&mut self) -> Result<Option<Request>, Fault> {
        let (most, memory, ring) = (self.size(), &self.memory, &mut self.queue.ring);
        let mut chain = ring.iter(memory)?.next();
        if chain.is_none() && ring.event_idx_enabled() && ring.enable_notification(memory)? {
            chain = ring.iter(memory)?.next();
        }
        let Some(chain) = chain else { return Ok(None) };
        let (head, mut buffers, mut ended) = (chain.head_index(), SmallVec::new(), false);
        for link in chain.take(most) {
            let side = if link.is_write_only() { Side::ToGuest } else { Side::FromGuest };
            buffers.push(Buffer { at: link.addr().into(), size: ByteSize::new(link.len().into()), side });
            ended = !link.has_next();
        }
        Ok(Some(Request { head, buffers: ended.then_some(buffers) }))
    }

    /// Undoes the latest pops, whose requests these must be.
    pub(crate) fn put_back(&mut self, requests: impl IntoIterator<Item = Request>) {
        requests.into_iter().for_each(|_| self.queue.ring.go_to_previous_position());
    }

    /// Notes a request as done, with the number of bytes written into it.
    pub(crate) fn stage(&mut self, request: Request, written: usize) -> Result<(), Fault> {
        if request.head >= self.queue.ring.size() {
            return Err(virtio_queue::Error::InvalidDescriptorIndex.into());
        }
        self.staged.push((u64::from(written as u32) << 32 | u64::from(request.head)).to_le_bytes());
        Ok(())
    }

    /// Shows the driver what was staged, and interrupts it unless it has asked not to be. The ring is written here
    /// and not by `Queue::add_used`, because the buffers of one frame must appear all at once.
    pub(crate) fn publish(self) -> Result<(), Fault> {
        if self.staged.is_empty() {
            return Ok(());
        }
        let (ring, mut rest) = (&mut self.queue.ring, &self.staged[..]);
        let published = Wrapping(ring.next_used());
        while !rest.is_empty() {
            let slot = ring.next_used() % ring.size();
            let (entries, later) = rest.split_at(rest.len().min((ring.size() - slot).into()));
            let at = ring.used_ring() + ENTRIES_AT + size_of::<UsedEntry>() as u64 * u64::from(slot);
            self.memory.write_slice(entries.as_flattened(), GuestAddress(at))?;
            ring.set_next_used(ring.next_used().wrapping_add(entries.len() as u16));
            rest = later;
        }
        let used = Wrapping(ring.next_used());
        // Release: a driver that sees the index sees the entries and the data.
        self.memory.store(used.0, GuestAddress(ring.used_ring() + INDEX_AT), Ordering::Release)?;
        // The driver writes its wish and then reads the index, so one of us sees the other.
        fence(Ordering::SeqCst);
        let wish_at = GuestAddress(ring.avail_ring() + ENTRIES_AT + 2 * u64::from(ring.size()));
        let is_wanted = !ring.event_idx_enabled()
            || Wrapping(self.memory.load::<u16>(wish_at, Ordering::Relaxed)?) - published < used - published;
        if is_wanted {
            self.queue.interrupt.buffers_used();
        }
        Ok(())
    }
}
