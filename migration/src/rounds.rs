//! The source's rounds: each sends what the guest has written during the one before.
//!
//! Threads: one for each bulk stream and one for the disks. The caller's watches the clock, and alone pauses and slows the guest.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{Builder, scope};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use guest_mm::{AddressSpace, BlockPages, Packer, PageSet};
use parking_lot::Mutex;

use crate::cargo::Hashes;
use crate::connection::TICK;
use crate::message::{Cargo, Order};
use crate::pace::Pace;
use crate::{Migration, Mode, Stream};

/// What a migration does with the guest that leaves.
pub trait Guest {
    /// The pages that may have changed since the last call of this or of [`Self::pause`]. Post-copy does not use them.
    fn take_written(&mut self) -> Result<PageSet>;

    /// Halts its vCPUs and devices, fixes its state, and returns the same.
    fn pause(&mut self) -> Result<PageSet>;

    /// Undoes that.
    fn resume(&mut self);

    /// How long it has been paused.
    fn paused_for(&self) -> Duration;

    /// Holds its vCPUs back, or lets them go on. It waits for nothing.
    fn brake(&self, on: bool);

    /// For post-copy, which reads its memory after the state has been checked.
    fn witness(&self) -> Witness {
        Box::new(|| Ok(()))
    }
}

/// Fails unless all that has been read of a guest's memory so far was the guest's.
pub type Witness = Box<dyn Fn() -> Result<()> + Sync>;

/// Whatever else of a guest's must be at the destination before it runs there.
pub trait Disks: Send {
    /// About how many bytes the next round would send.
    fn backlog(&self) -> u64;

    /// Sends what has changed since the last round, and waits until the destination has it.
    fn send_round(&mut self, stream: &mut Stream) -> Result<()>;
}

/// For a guest that has none.
impl Disks for () {
    fn backlog(&self) -> u64 {
        0
    }

    fn send_round(&mut self, _: &mut Stream) -> Result<()> {
        Ok(())
    }
}

pub(crate) struct Rounds<'a> {
    pub(crate) migration: &'a Migration,
    pub(crate) control: &'a mut Stream,
    /// None in post-copy.
    pub(crate) lanes: Vec<(&'a mut Stream, Packer<'a>)>,
    pub(crate) disks: &'a mut dyn Disks,
    pub(crate) pace: Pace,
    /// The pages for which the destination has a stock.
    pub(crate) stocked: PageSet,
    /// Relaxed: the end of a round's threads orders it.
    pub(crate) parcels: &'a AtomicU64,
}

impl Rounds<'_> {
    /// Returns with the guest paused, and nothing left to send but its state.
    pub(crate) fn run(mut self, space: &AddressSpace, guest: &mut dyn Guest) -> Result<()> {
        let copies_memory = self.migration.lock().status.mode == Mode::PreCopy;
        let wanted = |pages| if copies_memory { pages } else { PageSet::default() };
        guest.take_written()?;
        let mut pages = wanted(space.occupied()?);
        loop {
            self.round(&pages, guest, false)?;
            pages = wanted(guest.take_written()?);
            let mut left = pages.size().bytes() + self.disks.backlog();
            if self.pace.is_time(left) {
                pages.unite(&wanted(guest.pause()?));
                left = pages.size().bytes() + self.disks.backlog();
                if !self.pace.fits(left) {
                    guest.resume();
                } else if self.round(&pages, guest, true)? {
                    return Ok(());
                } else {
                    (pages, left) = (wanted(guest.take_written()?), u64::MAX);
                }
            }
            self.pace.go_on(left)?;
            self.migration.lock().status.throttle_percent = self.pace.throttle_percent();
        }
    }

    /// Says whether the guest has stayed paused. If it `is_paused`, it goes on once the round is late.
    fn round(&mut self, pages: &PageSet, guest: &mut dyn Guest, mut is_paused: bool) -> Result<bool> {
        let Self { migration, control, lanes, disks, pace, stocked, parcels } = self;
        let sent = || {
            let status = &migration.lock().status;
            status.memory_bytes + status.disk_bytes
        };
        let is_first = migration.change(|state| {
            (state.status.rounds, state.status.remaining_bytes) = (state.status.rounds + 1, pages.size().bytes());
            state.status.rounds == 1
        });
        let due = pages.size().bytes() + disks.backlog();
        let (start, before, queue) = (Instant::now(), sent(), Mutex::new(pages.by_block()));
        let next = || queue.lock().next();
        scope(|scope| {
            // Nothing is sent on it. It is closed when all threads are done.
            let (working, work) = mpsc::channel::<()>();
            let (migration, parcels, next, stocked) = (&**migration, &**parcels, &next, is_first.then_some(&*stocked));
            let memory = lanes.iter_mut().map(|(stream, packer)| -> Box<dyn FnOnce() -> Result<()> + Send> {
                Box::new(move || send_memory((stream, packer), next, stocked, (migration, parcels)))
            });
            let disks = || control.send(&Order::Disks, &[]).and_then(|()| disks.send_round(control));
            for job in memory.chain([Box::new(disks) as _]) {
                let working = working.clone();
                let job = move || (job().map_err(|error| migration.fail(&error)), drop(working));
                let started = Builder::new().name("migration".into()).spawn_scoped(scope, job);
                let _ = started.context("cannot start a thread").map_err(|error| migration.fail(&error));
            }
            drop(working);
            let is_done = |within| work.recv_timeout(within) != Err(RecvTimeoutError::Timeout);
            if is_paused && is_done(pace.budget().saturating_sub(guest.paused_for())) {
                return;
            }
            std::mem::take(&mut is_paused).then(|| guest.resume());
            let share = pace.share_of(TICK);
            while !is_done(share) {
                guest.brake(share < TICK);
                is_done(TICK - share);
                guest.brake(false);
            }
        });
        // The first one also covers what need not be sent, which says nothing of later ones.
        pace.note_round(sent() - before, if is_first { 0 } else { due }, start.elapsed());
        if migration.is_halted() { Err(migration.cause()) } else { Ok(is_paused) }
    }
}

/// One stream's share of a round. Only the first has `stocked`, and there the destination's memory is all zeros.
fn send_memory(
    (stream, packer): (&mut Stream, &mut Packer<'_>),
    next: &dyn Fn() -> Option<BlockPages>,
    stocked: Option<&PageSet>,
    (migration, parcels): (&Migration, &AtomicU64),
) -> Result<()> {
    while let Some(pages) = next() {
        let parcel = packer.pack(pages).context("cannot read the guest's memory")?;
        let (has_data, mut sent) = (!parcel.bytes().is_empty(), 0);
        if stocked.is_none() || has_data {
            let may_be_held = stocked.is_some_and(|stocked| stocked.within(pages.block()).next().is_some());
            let hashes = may_be_held.then(|| Hashes::ask(stream, pages)).transpose()?;
            sent = hashes.unwrap_or_default().send(stream, &parcel)?;
            parcels.fetch_add(1, Relaxed);
        }
        let status = &mut migration.lock().status;
        status.memory_bytes += sent;
        status.remaining_bytes -= pages.size().bytes();
    }
    stream.send(&Cargo::EndOfRound, &[])?;
    ensure!(matches!(stream.receive()?.0, Cargo::EndOfRound), "the destination has spoken out of turn");
    Ok(())
}
