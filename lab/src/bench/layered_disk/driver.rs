//! A guest's driver for one disk, on the real device and its thread.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bellows_devices::block::{Block, Disk, Options};
use bellows_devices::driver::{Ring, Transport, VERSION_1, WRITABLE};
use bellows_devices::virtio::Memory;
use guest_mm::{AddressSpace, ArenaId};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_S_OK, VIRTIO_BLK_T_FLUSH};
use vm_memory::{Bytes, GuestAddress};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use super::MIB;

/// The requests that it keeps in flight.
const DEPTH: usize = 16;
/// Each has its header and its status in a page from here on.
const HEADERS: u64 = MIB;
/// The data of all requests lies from here on, one after the other.
pub(super) const DATA: u64 = 2 * MIB;

pub(super) struct Driver {
    space: Arc<AddressSpace>,
    transport: Transport,
    ring: Ring,
}

impl Driver {
    pub(super) fn new(space: &Arc<AddressSpace>, disk: Disk) -> Result<Self> {
        let (mut options, ring) = (Options::default(), Ring::new(0, 64));
        options.flushes = true;
        space.host_memory().write_slice(&[0; Ring::BYTES as usize], GuestAddress(ring.base))?;
        let memory = Memory::new(space.clone(), ArenaId(0), |error| panic!("{error}"));
        let (transport, _) =
            Transport::new(EventFd::new(EFD_NONBLOCK)?, |line| Block::new("d", disk, options, memory, line))?;
        ensure!(transport.start(VERSION_1 | 1 << VIRTIO_BLK_F_FLUSH, &[ring]), "the disk refuses its features");
        Ok(Self { space: space.clone(), transport, ring })
    }

    fn slot(number: usize) -> (GuestAddress, GuestAddress) {
        let header = HEADERS + (number % DEPTH) as u64 * 4096;
        (GuestAddress(header), GuestAddress(header + 16))
    }

    /// The device answers in order.
    fn await_answer(&mut self, number: usize) -> Result<()> {
        let memory = self.space.host_memory();
        while self.ring.take(memory)?.is_none() {
            std::thread::yield_now();
        }
        ensure!(u32::from(memory.read_obj::<u8>(Self::slot(number).1)?) == VIRTIO_BLK_S_OK, "a request has failed");
        Ok(())
    }

    /// Makes a request of this `kind` for each of the `places`, and waits for all.
    pub(super) fn run(&mut self, kind: u32, fills_guest: bool, places: &[Range<u64>]) -> Result<()> {
        let (space, mut data) = (self.space.clone(), DATA);
        for (number, place) in places.iter().enumerate() {
            number.checked_sub(DEPTH).map(|earlier| self.await_answer(earlier)).transpose()?;
            let ((header, status), bytes) = (Self::slot(number), (place.end - place.start) as u32);
            space.host_memory().write_obj(u128::from(place.start / 512) << 64 | u128::from(kind), header)?;
            let payload = (bytes > 0).then_some((data, bytes, if fills_guest { WRITABLE } else { 0 }));
            let chain = [(header.0, 16, 0)].into_iter().chain(payload).chain([(status.0, 1, WRITABLE)]);
            self.ring.submit(space.host_memory(), &Vec::from_iter(chain))?;
            self.transport.notify(0);
            data += u64::from(bytes);
        }
        (places.len().saturating_sub(DEPTH)..places.len()).try_for_each(|number| self.await_answer(number))
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        self.run(VIRTIO_BLK_T_FLUSH, false, std::slice::from_ref(&(0..0)))
    }
}
