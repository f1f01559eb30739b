//! The bus: which function has each slot, the ports to their configuration, and the window that their BARs lie in.
//!
//! Threads: any vCPU's. They share only words that they read, and the lock of the slot that they use.

use std::io;
use std::ops::Range;
use std::sync::Arc;
// Relaxed: the guest orders its own accesses, and a slot's lock orders the rest.
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use parking_lot::RwLock;
use vmm_sys_util::eventfd::EventFd;

use super::header::{BAR_BYTES, Header};
use super::{Chipset, Function, SLOTS, Slots, read_part};
use crate::Registers;
use crate::saved::{self, RestoreError};
use crate::virtio::{Device, Interrupt, Memory};

/// The ports are an address, and then the word that it names.
const DATA: u64 = 4;
/// The enable bit, and a bus and a function of zero.
const OURS: (u32, u32) = (0xffff_0700, 0x8000_0000);
/// Red Hat's generic one. Linux trusts the ports only if it finds a host bridge.
const HOST_BRIDGE: [u32; 3] = [0x0008_1b36, 0, 0x0600_0000];

#[derive(Default)]
#[repr(align(64))]
struct Slot(RwLock<Option<Arc<Function>>>);

/// Its registers are the ports of configuration mechanism 1.
pub struct PciBus {
    chipset: Arc<dyn Chipset>,
    window: Range<u64>,
    address: AtomicU32,
    slots: [Slot; SLOTS],
    /// Where each slot's BAR answers, or zero.
    bases: [AtomicU64; SLOTS],
    hotplug: Arc<Slots>,
}

impl PciBus {
    /// `window` lies below 4 GiB. Writing to `line` must have the guest read the registers of [`Self::hotplug`].
    pub fn new(chipset: Arc<dyn Chipset>, window: Range<u64>, line: EventFd) -> Self {
        let (address, slots, bases) = Default::default();
        Self { chipset, window, address, slots, bases, hotplug: Slots::new(line).into() }
    }

    /// What tells the guest of a change.
    pub fn hotplug(&self) -> &Arc<Slots> {
        &self.hotplug
    }

    /// `None` if it is empty.
    pub fn function(&self, slot: u8) -> Option<Arc<Function>> {
        self.slots.get(usize::from(slot))?.0.read().clone()
    }

    /// Those that can take a function, ascending.
    pub fn free_slots(&self) -> impl Iterator<Item = u8> {
        (1..SLOTS as u8).filter(|&slot| self.function(slot).is_none())
    }

    fn note_base(&self, slot: u8, function: &Function) {
        self.bases[usize::from(slot)].store(function.base().unwrap_or(0), Relaxed);
    }

    /// Silences whichever other function answers at `base`. Linux leaves one enabled that it has let go of, and gives its
    /// address to the next.
    fn make_room(&self, slot: u8, base: u64) {
        for other in (0..SLOTS as u8).filter(|&it| it != slot && self.bases[usize::from(it)].load(Relaxed) == base) {
            if let Some(function) = self.function(other) {
                function.change_header(|header| Header::new(0, header.bar));
                self.note_base(other, &function);
            }
        }
    }

    /// Has `build` make a device, and puts it into a free `slot`. The owner changes one slot at a time.
    pub fn insert<D: Device>(
        &self,
        slot: u8,
        build: impl FnOnce(Arc<Interrupt>) -> io::Result<D>,
    ) -> io::Result<(Arc<Function>, Arc<D>)> {
        if self.free_slots().all(|free| free != slot) {
            return Err(io::Error::other(format!("PCI slot {slot} is not free")));
        }
        let (function, device) = Function::new(self.chipset.clone(), self.window.clone(), build)?;
        // It answers nowhere until the guest enables it. The guest may be about to give this address to another
        // function, whose notifications would then ring this one's doorbells.
        function.change_header(|_| Header::new(0, self.window.start as u32 + u32::from(slot) * BAR_BYTES));
        Ok((self.slots[usize::from(slot)].0.write().insert(function.into()).clone(), device))
    }

    /// Empties a slot. No vCPU may run.
    pub fn remove(&self, slot: u8) {
        if let Some(function) = self.slots[usize::from(slot)].0.write().take() {
            function.change_header(|_| Header::new(0, 0));
            self.note_base(slot, &function);
        }
    }

    /// Its window, for the vCPU that has `memory`. That serves its own requests where they only change the map.
    pub fn window_for_vcpu(self: Arc<Self>, memory: Memory) -> impl Registers {
        Window { bus: self, memory }
    }

    /// What it has beside its functions.
    pub fn save(&self) -> saved::PciBus {
        let [leaving, arrived] = self.hotplug.unread();
        saved::PciBus { address: self.address.load(Relaxed), leaving, arrived }
    }

    /// Takes that over. The interrupt controllers must have their own state already, and each function then needs its own.
    pub fn restore(&self, state: &saved::PciBus) {
        self.address.store(state.address, Relaxed);
        self.hotplug.tell([state.leaving, state.arrived]);
    }

    /// Gives a new function its saved state, and leaves it paused.
    pub fn restore_function(&self, slot: u8, state: &saved::Virtio) -> Result<(), RestoreError> {
        let function = self.function(slot).ok_or(RestoreError::Impossible("slot"))?;
        function.restore(state).map(|()| self.note_base(slot, &function))
    }

    /// The slot and the offset that an access to the ports names.
    fn addressed(&self, offset: u64) -> Option<(u8, u64)> {
        let (address, within) = (self.address.load(Relaxed), offset.checked_sub(DATA)?);
        (address & OURS.0 == OURS.1).then(|| ((address >> 11) as u8 % SLOTS as u8, u64::from(address & 0xfc) + within))
    }
}

impl Registers for PciBus {
    fn read(&self, offset: u64, data: &mut [u8]) {
        match self.addressed(offset).map(|(slot, at)| (slot, self.function(slot), at)) {
            _ if (offset, data.len()) == (0, 4) => read_part(self.address.load(Relaxed), 0, data),
            Some((0, _, at)) => read_part(HOST_BRIDGE.get(at as usize / 4).copied().unwrap_or(0), at, data),
            Some((_, Some(function), at)) => function.read_config(at, data),
            _ => data.fill(0xff),
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        if let (0, Ok(word)) = (offset, data.try_into()) {
            self.address.store(u32::from_le_bytes(word), Relaxed);
        } else if let Some((slot, at)) = self.addressed(offset)
            && let Some(function) = self.function(slot)
        {
            function.base_after(at, data).inspect(|&base| self.make_room(slot, base));
            function.write_config(at, data);
            self.note_base(slot, &function);
        }
    }
}

struct Window {
    bus: Arc<PciBus>,
    memory: Memory,
}

impl Window {
    fn find(&self, offset: u64) -> Option<(Arc<Function>, u64)> {
        let (address, within) = (self.bus.window.start + offset, offset % u64::from(BAR_BYTES));
        let slot = self.bus.bases.iter().position(|base| base.load(Relaxed) == address - within)?;
        Some((self.bus.function(slot as u8)?, within))
    }
}

impl Registers for Window {
    /// An empty place reads as zeros. Linux would wait for ever for the reset of a device whose status is all ones.
    fn read(&self, offset: u64, data: &mut [u8]) {
        self.find(offset).into_iter().for_each(|(function, at)| function.read(at, data));
    }

    fn write(&self, offset: u64, data: &[u8]) {
        self.find(offset).into_iter().for_each(|(function, at)| function.write(&self.memory, at, data));
    }
}
