//! The destination in post-copy: memory that is still at the source.
//!
//! Threads: whoever wants pages takes a stream, asks, and reads the answer itself. Faults have streams of their own, and so
//! wait behind no block of the background copy.
//! Guarantee: once the guest may run, no fault gets other bytes than the source's. It waits for them instead (I12).

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, OnceLock};
use std::thread::{Builder, scope};

use anyhow::{Context, Result, bail};
use bellows_confine::process::priority;
use guest_mm::{AddressSpace, BlockPages, ByteSize, Gpa, PageRange, PageSet, Parcel, Source, Stock};
use parking_lot::{Condvar, Mutex};

use crate::cargo::{Delivery, Held};
use crate::connection::TICK;
use crate::courtesy::Courtesy;
use crate::custody::Custody;
use crate::message::{Cargo, LAPSE, MOST_STREAMS, Purpose};
use crate::{Migration, Stream};

#[derive(Default)]
struct Lanes {
    bulk: VecDeque<Stream>,
    express: VecDeque<Stream>,
    /// How many of each kind the source has opened before the hand-over.
    counts: [usize; 2],
    /// Those that wait for a stream go before the background copy.
    faults: usize,
    /// What earlier faults have read into.
    rooms: Vec<Held>,
}

pub(crate) struct Remote {
    migration: Migration,
    /// The other pages are zeros.
    pub(crate) awaited: OnceLock<PageSet>,
    pub(crate) stock: OnceLock<Stock>,
    lanes: Mutex<Lanes>,
    freed: Condvar,
}

impl Remote {
    pub(crate) fn new(migration: Migration) -> Self {
        Self {
            migration,
            awaited: OnceLock::new(),
            stock: OnceLock::new(),
            lanes: Mutex::default(),
            freed: Condvar::new(),
        }
    }

    pub(crate) fn add(&self, mut stream: Stream, purpose: Purpose) {
        stream.wait_for(LAPSE);
        stream.courtesy = (purpose == Purpose::Bulk).then(Courtesy::default);
        if self.migration.lock().custody == Custody::Receiving {
            self.lanes.lock().counts[usize::from(purpose == Purpose::Express)] += 1;
        }
        self.give_back(stream, purpose);
    }

    /// The latest is taken first, since an older one may be broken.
    fn give_back(&self, stream: Stream, purpose: Purpose) {
        let lanes = &mut *self.lanes.lock();
        let idle = if purpose == Purpose::Express { &mut lanes.express } else { &mut lanes.bulk };
        idle.push_front(stream);
        idle.truncate(MOST_STREAMS);
        self.freed.notify_all();
    }

    /// `None` after a while without one.
    fn take(&self, is_fault: bool) -> Option<(Stream, Purpose)> {
        let mut lanes = self.lanes.lock();
        let (is_shared, mut found) = (lanes.counts[1] == 0, None);
        lanes.faults += usize::from(is_fault);
        let look = |lanes: &mut Lanes| {
            found = match is_fault {
                true if !is_shared => lanes.express.pop_front().zip(Some(Purpose::Express)),
                false if is_shared && lanes.faults > 0 => None,
                _ => lanes.bulk.pop_front().zip(Some(Purpose::Bulk)),
            };
            found.is_none()
        };
        self.freed.wait_while_for(&mut lanes, look, TICK);
        lanes.faults -= usize::from(is_fault);
        found
    }

    fn ask<'h>(&self, stream: &mut Stream, held: &'h mut Held, pages: BlockPages) -> Result<Parcel<'h>> {
        self.stock.get().map(|stock| held.offer(stream, stock, pages)).transpose()?;
        stream.send(&Cargo::Wanted(pages.to_bytes()), &[])?;
        match held.receive(stream)? {
            Delivery::Parcel(parcel, sent) if parcel.pages() == pages => {
                self.migration.lock().status.memory_bytes += sent;
                Ok(parcel)
            }
            _ => bail!("the source has sent other pages than were asked for"),
        }
    }

    /// Gives `take` what `pages` hold, however many connections that needs. It does not if `is_pointless` comes first.
    fn fetch<T>(
        &self,
        (pages, is_fault): (BlockPages, bool),
        held: &mut Held,
        is_pointless: impl Fn() -> bool,
        take: impl FnOnce(&Parcel<'_>) -> T,
    ) -> Option<T> {
        while !is_pointless() {
            let Some((mut stream, purpose)) = self.take(is_fault) else { continue };
            match self.ask(&mut stream, held, pages) {
                Ok(parcel) => {
                    // `take` may wait for a fault, which may need this stream.
                    self.give_back(stream, purpose);
                    return Some(take(&parcel));
                }
                // Before the VM is whole that ends the migration. Later the source dials another.
                Err(error) => _ = self.migration.fail(&error),
            }
        }
        None
    }

    /// Brings in all that the guest has not touched, while that runs.
    pub(crate) fn fetch_all(&self, space: &AddressSpace) -> Result<()> {
        let queue = Mutex::new(self.awaited.get().into_iter().flat_map(PageSet::by_block));
        let next = || queue.lock().next();
        let work = || {
            priority::make_way();
            let (mut held, is_halted) = (Held::default(), || self.migration.is_halted());
            while let Some(pages) = next() {
                if let Some(lacking) = space.lacking(pages) {
                    let supplied = self.fetch((lacking, false), &mut held, is_halted, |parcel| space.supply(parcel));
                    supplied.context("the VM has been stopped")??;
                }
                // The last byte stays until the sources have been let go.
                let status = &mut self.migration.lock().status;
                status.remaining_bytes = status.remaining_bytes.saturating_sub(pages.size().bytes()).max(1);
            }
            anyhow::Ok(())
        };
        let streams = self.lanes.lock().counts[0].min(MOST_STREAMS);
        scope(|scope| {
            let start = |_| Builder::new().name("migration".into()).spawn_scoped(scope, work).ok();
            let helpers = Vec::from_iter((1..streams).map_while(start));
            helpers.into_iter().fold(work(), |all, helper| all.and(helper.join().expect("a panic ends the process")))
        })?;
        space.stop_awaiting();
        self.migration.change(|state| state.status.remaining_bytes = 0);
        Ok(())
    }

    /// Closes the streams.
    pub(crate) fn clear(&self) {
        let lanes = &mut *self.lanes.lock();
        (lanes.bulk, lanes.express, lanes.rooms) = Default::default();
    }
}

/// What the address space reads.
pub(crate) struct RemoteSource(pub(crate) Arc<Remote>);

impl Source for RemoteSource {
    fn read(&self, at: Gpa, into: &mut [u8]) -> io::Result<()> {
        let (remote, range) =
            (&self.0, PageRange::new(at, ByteSize::new(into.len() as u64)).map_err(io::Error::other)?);
        // A VM that is dropped has never run. Once nothing lacks, a page that still comes here is zeros, or has been given back.
        let is_pointless = || {
            let state = remote.migration.lock();
            state.custody == Custody::Dropped || !state.lacks_memory()
        };
        into.fill(0);
        let mut held = remote.lanes.lock().rooms.pop().unwrap_or_default();
        for pages in remote.awaited.get().into_iter().flat_map(|awaited| awaited.within(range)) {
            let part = pages.block().intersect(range).expect("its pages lie there");
            let into = &mut into[(part.start().get() - at.get()) as usize..][..part.size().bytes() as usize];
            let read = |parcel: &Parcel<'_>| parcel.read(part.start(), into);
            remote.fetch((pages, true), &mut held, is_pointless, read).transpose()?;
        }
        // A fault that outlasts the streams leaves nothing behind.
        let lanes = &mut *remote.lanes.lock();
        if lanes.rooms.len() < lanes.express.len() + lanes.bulk.len() {
            lanes.rooms.push(held);
        }
        Ok(())
    }
}
