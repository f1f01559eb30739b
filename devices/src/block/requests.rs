//! Checks each request, has it done, and tells the guest how it went.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use virtio_bindings::virtio_blk::*;

use super::Shared;
use super::disk::{Disk, SECTOR, Writing};
use super::transfer::{Data, Durability, Transfer, Work};
use super::uring::Uring;
use super::zeroing::{self, Zeroing};
use crate::complaint::complain;
use crate::virtio::{BadRequest, Fault, Job, Memory, Progress, Request, Ring, Side, Spans, Virtqueue};

/// The pause after the host had no memory for a submission.
pub(super) const RETRY: Duration = Duration::from_millis(10);
/// The requests that one step hands to io_uring.
const BATCH: usize = 16;
const HEADER_BYTES: usize = 16;
/// What follows the header of a discard or a write-zeroes request: its one range, and flags.
const RANGE_BYTES: usize = 16;

/// Why a request has failed.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Buffers(#[from] BadRequest),
    #[error("it is not whole sectors within the disk")]
    OutsideDisk,
    #[error("the disk is read-only")]
    ReadOnly,
    #[error("its type {0} was not offered")]
    Unsupported(u32),
    #[error("its flags {0:#x} have no meaning")]
    UnknownFlags(u32),
    #[error("it has several ranges, or a longer one than was offered")]
    TooMuchToZero,
    #[error("the host says: {0}")]
    Host(#[from] io::Error),
}

/// A request that waits for its status.
pub(super) struct Ticket {
    request: Request,
    kind: u32,
    sector: u64,
    /// Of its data, or of its range.
    bytes: usize,
    /// Those of its range.
    flags: u32,
}

impl Ticket {
    /// A request whose header cannot be read, or whose status could not be written, is not begun.
    fn new(request: Request, memory: &Memory) -> (Self, Result<(), BadRequest>) {
        let (mut header, access, room) = ([0; HEADER_BYTES], memory.arena().access(), request.len(Side::ToGuest));
        let mut flaw = request
            .read_at(&access, 0, &mut header)
            .and_then(|()| request.check_room(&access, room.max(1) - 1..room.max(1)));
        let header = u128::from_le_bytes(header);
        let (kind, mut sector, mut flags) = (header as u32, (header >> 64) as u64, 0);
        let bytes = match kind {
            _ if flaw.is_err() => 0,
            VIRTIO_BLK_T_IN => room - 1,
            VIRTIO_BLK_T_OUT => request.len(Side::FromGuest) - HEADER_BYTES,
            VIRTIO_BLK_T_GET_ID => (room - 1).min(VIRTIO_BLK_ID_BYTES as usize),
            VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES => {
                let mut range = [0; RANGE_BYTES];
                flaw = request.read_at(&access, HEADER_BYTES, &mut range);
                let range = u128::from_le_bytes(range);
                (sector, flags) = (range as u64, (range >> 96) as u32);
                (range >> 64) as u32 as usize * SECTOR as usize
            }
            _ => 0,
        };
        (Self { request, kind, sector, bytes, flags }, flaw)
    }

    /// The bytes that it reads or changes.
    fn place_on(&self, disk: &Disk) -> Result<Range<u64>, Failure> {
        let (sector, bytes) = (self.sector, self.bytes as u64);
        let fits = bytes.is_multiple_of(SECTOR) && sector.saturating_add(bytes / SECTOR) <= disk.sectors;
        fits.then(|| sector * SECTOR..sector * SECTOR + bytes).ok_or(Failure::OutsideDisk)
    }

    /// What it takes of a bandwidth limit. Zeros count, since the host may have to write them.
    fn cost(&self) -> usize {
        if self.kind == VIRTIO_BLK_T_DISCARD { 0 } else { self.bytes }
    }
}

pub(super) struct Requests {
    pub(super) shared: Arc<Shared>,
    pub(super) uring: Option<Arc<Mutex<Uring>>>,
    pub(super) writes_through: bool,
    pub(super) sends_flushes: bool,
}

impl Requests {
    /// `None` if the request is done already.
    fn prepare(&self, ticket: &Ticket, memory: &Memory) -> Result<Option<Transfer>, Failure> {
        let (&Ticket { ref request, kind, bytes, .. }, disk) = (ticket, self.shared.disk.lock().clone());
        let (side, start) = match kind {
            VIRTIO_BLK_T_IN => (Side::ToGuest, 0),
            VIRTIO_BLK_T_OUT => (Side::FromGuest, HEADER_BYTES),
            VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES => return self.zero(ticket, &disk).map(|()| None),
            VIRTIO_BLK_T_FLUSH if disk.is_placeholder => return Ok(None),
            VIRTIO_BLK_T_FLUSH => return Ok(Some(Transfer { disk, work: Work::Flush })),
            VIRTIO_BLK_T_GET_ID => return Ok(request.reply(memory.arena(), &disk.serial[..bytes]).map(|()| None)?),
            _ => return Err(Failure::Unsupported(kind)),
        };
        let place = ticket.place_on(&disk)?;
        let mut writing = None;
        if kind == VIRTIO_BLK_T_OUT {
            self.admit_write()?;
            // It may wait, and so comes before the guards on guest memory.
            writing = Writing::begin(&disk, place.clone(), |watcher, bytes| watcher.end_write(bytes))?;
        }
        let data =
            Data::try_new(memory.clone(), |memory| Spans::of(memory.arena(), request, side, start..start + bytes))?;
        Ok(Some(Transfer { disk, work: Work::Move { data, place, durability: self.durability(), _writing: writing } }))
    }

    fn durability(&self) -> Durability {
        match (self.writes_through, self.sends_flushes) {
            (true, _) => Durability::Durable,
            (_, true) => Durability::UntilFlushed,
            _ => Durability::Cached,
        }
    }

    /// For each request that changes the image.
    fn admit_write(&self) -> Result<(), Failure> {
        if self.shared.options.read_only {
            return Err(Failure::ReadOnly);
        }
        if !self.sends_flushes {
            self.shared.flushes.for_guest_without_flushes()?;
        }
        self.shared.flushes.note_write();
        Ok(())
    }

    /// Does a discard or a write-zeroes request, on this thread with either engine.
    fn zero(&self, ticket: &Ticket, disk: &Disk) -> Result<(), Failure> {
        let zeroing = Zeroing::new(ticket.kind, ticket.flags).ok_or(Failure::UnknownFlags(ticket.flags))?;
        let has_one_range = ticket.request.len(Side::FromGuest) == HEADER_BYTES + RANGE_BYTES;
        if !has_one_range || ticket.bytes as u64 / SECTOR > zeroing::MOST_SECTORS.into() {
            return Err(Failure::TooMuchToZero);
        }
        let place = ticket.place_on(disk)?;
        self.admit_write()?;
        disk.zero(zeroing, place)?;
        let settled = self.durability().settle(disk);
        Ok(if self.writes_through { self.shared.flushes.for_guest(settled) } else { settled }?)
    }

    fn count(&self, ticket: &Ticket, result: &Result<(), Failure>) {
        let Shared { name, tally, .. } = &*self.shared;
        match (result, ticket.kind) {
            (Ok(()), VIRTIO_BLK_T_IN) => {
                tally.read_count.add(1);
                tally.read_bytes.add(ticket.bytes as u64);
            }
            (Ok(()), VIRTIO_BLK_T_OUT | VIRTIO_BLK_T_WRITE_ZEROES) => {
                tally.write_count.add(1);
                tally.write_bytes.add(ticket.bytes as u64);
            }
            (Ok(()), VIRTIO_BLK_T_DISCARD) => {
                tally.discard_count.add(1);
                tally.discard_bytes.add(ticket.bytes as u64);
            }
            (Ok(()), kind) => tally.flush_count.add((kind == VIRTIO_BLK_T_FLUSH).into()),
            (Err(Failure::Host(error)), _) => {
                complain!("{name}: the guest gets an I/O error at sector {}: {error}", ticket.sector);
                tally.execute_fails.add(1);
            }
            (Err(failure), _) => {
                complain!("{name}: refused a request: {failure}");
                tally.invalid_reqs_count.add(1);
            }
        }
    }

    fn answer(
        &self,
        ring: &mut Ring<'_, '_>,
        memory: &Memory,
        ticket: Ticket,
        result: Result<(), Failure>,
    ) -> Result<(), Fault> {
        let result = match (ticket.kind, result) {
            (VIRTIO_BLK_T_FLUSH, Ok(())) => self.shared.flushes.for_guest(Ok(())).map_err(Failure::Host),
            (VIRTIO_BLK_T_FLUSH, Err(Failure::Host(error))) => {
                self.shared.flushes.for_guest(Err(error)).map_err(Failure::Host)
            }
            (_, other) => other,
        };
        self.count(&ticket, &result);
        let (status, data) = match result {
            Ok(()) if matches!(ticket.kind, VIRTIO_BLK_T_IN | VIRTIO_BLK_T_GET_ID) => (VIRTIO_BLK_S_OK, ticket.bytes),
            Ok(()) => (VIRTIO_BLK_S_OK, 0),
            Err(Failure::Unsupported(_) | Failure::UnknownFlags(_)) => (VIRTIO_BLK_S_UNSUPP, 0),
            Err(_) => (VIRTIO_BLK_S_IOERR, 0),
        };
        let last = ticket.request.len(Side::ToGuest).saturating_sub(1);
        let written = ticket.request.write_at(&memory.arena().access(), last, &[status as u8]).map_or(0, |()| data + 1);
        ring.stage(ticket.request, written)
    }

    /// Takes one request, and does it or leaves it to `uring`.
    fn begin(&self, ring: &mut Ring<'_, '_>, memory: &Memory, uring: Option<&mut Uring>) -> Result<Progress, Fault> {
        let Some(request) = ring.pop()? else { return Ok(Progress::Idle(None)) };
        let ((ticket, flaw), tally) = (Ticket::new(request, memory), &self.shared.tally);
        let wait = if uring.as_ref().is_some_and(|uring| uring.is_full()) {
            Some((&tally.io_engine_throttled_events, None))
        } else {
            self.shared
                .limiter
                .admit(ticket.cost())
                .err()
                .map(|then| (&tally.rate_limiter_throttled_events, Some(then)))
        };
        if let Some((count, until)) = wait {
            count.add(1);
            ring.put_back([ticket.request]);
            return Ok(Progress::Idle(until));
        }
        match (flaw.map_err(Failure::from).and_then(|()| self.prepare(&ticket, memory)), uring) {
            (Ok(Some(transfer)), Some(uring)) if transfer.is_one_call() => uring.push(ticket, transfer),
            (Ok(Some(transfer)), _) => self.answer(ring, memory, ticket, transfer.run().map_err(Failure::from))?,
            (result, _) => self.answer(ring, memory, ticket, result.map(drop))?,
        }
        Ok(Progress::Busy)
    }

    fn reap(&self, ring: &mut Ring<'_, '_>, memory: &Memory, uring: &mut Uring) -> Result<Progress, Fault> {
        let mut progress = Progress::Idle(None);
        while let Some((ticket, result)) = uring.reap() {
            self.answer(ring, memory, ticket, result.map_err(Failure::from))?;
            progress = Progress::Busy;
        }
        Ok(progress)
    }

    fn batch(&self, ring: &mut Ring<'_, '_>, memory: &Memory, uring: &mut Uring) -> Result<Progress, Fault> {
        let mut progress = ring.repeat(BATCH, |ring| self.begin(ring, memory, Some(uring)))?;
        if let Err(error) = uring.submit(false) {
            complain!("{}: io_uring takes no requests just now: {error}", self.shared.name);
            progress = progress.and(Progress::Idle(Some(Instant::now() + RETRY)));
        }
        Ok(progress.and(self.reap(ring, memory, uring)?))
    }

    /// Nobody will reap what is in flight on a broken queue, so it ends here and lets go of guest memory.
    fn with_ring<T>(
        &self,
        memory: &Memory,
        queue: &mut Virtqueue,
        work: impl FnOnce(&mut Ring<'_, '_>, Option<&mut Uring>) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let mut uring = self.uring.as_ref().map(|uring| uring.lock());
        let result = queue.open(memory.arena()).and_then(|mut ring| {
            let result = work(&mut ring, uring.as_deref_mut())?;
            ring.publish().map(|()| result)
        });
        result.inspect_err(|_| uring.iter_mut().for_each(|uring| uring.abandon()))
    }
}

impl Job for Requests {
    fn step(&mut self, memory: &Memory, queues: &mut [Virtqueue]) -> Result<Progress, Fault> {
        self.with_ring(memory, &mut queues[0], |ring, uring| match uring {
            Some(uring) => self.batch(ring, memory, uring),
            None => self.begin(ring, memory, None),
        })
    }

    fn has_requests_in_flight(&self) -> bool {
        self.uring.as_ref().is_some_and(|uring| !uring.lock().is_idle())
    }

    fn settle(&mut self, memory: &Memory, queues: &mut [Virtqueue]) -> Result<(), Fault> {
        self.with_ring(memory, &mut queues[0], |ring, uring| {
            let Some(uring) = uring else { return Ok(()) };
            while !uring.is_idle() {
                uring.submit(true).unwrap_or_else(|_| std::thread::sleep(RETRY));
                self.reap(ring, memory, uring)?;
            }
            Ok(())
        })
    }
}
