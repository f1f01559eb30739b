//! The VM generation ID and VMClock's counter, by which a guest learns that it may be one of several copies.
//!
//! Linux's driver reads the ID when it starts. It reseeds the kernel's random numbers only if it later gets the
//! interrupt and then finds another ID. A guest that was saved before its driver listened misses the interrupt of the
//! restore, and its random numbers may be seeded already. So a restored guest's ID changes once more after the driver's
//! first reading, and the interrupt is repeated until the driver has read again. The guest's exits pace that, so it
//! needs no clock, and a guest that does no I/O has shown its numbers to nobody.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bellows_arch::layout::{GENERATION_ID, GENERATION_IRQ, VMCLOCK};
use bellows_arch::vmclock;
use bellows_devices::Registers;
use guest_mm::{AddressSpace, ArenaId};
use kvm_ioctls::VmFd;
use parking_lot::Mutex;
use vm_memory::Bytes;

use crate::random::random;

pub(super) const ID_BYTES: usize = 16;

type Id = [u8; ID_BYTES];

/// How far the guest's driver is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Driver {
    /// It has read no ID, and the guest has never been restored.
    Absent,
    /// It has read no ID, and the guest has been restored.
    Late,
    /// It knows an ID other than the present one, and the guest has made so many exits since.
    Behind {
        exits: u64,
    },
    Current,
}

struct State {
    id: Id,
    driver: Driver,
}

pub(super) struct Generation {
    state: Mutex<State>,
    /// Whether the driver is behind, which spares other guests' exits the lock (I8). Relaxed: it changes under the
    /// lock, and a stale value only moves a reminder to a later exit.
    is_behind: AtomicBool,
    interrupt: Box<dyn Fn() + Send + Sync>,
}

impl Generation {
    pub(super) fn new(machine: Arc<VmFd>) -> io::Result<Self> {
        // Neither call can fail once the VM has its interrupt controllers.
        Self::with(move || {
            [true, false].into_iter().for_each(|level| _ = machine.set_irq_line(GENERATION_IRQ.get(), level))
        })
    }

    fn with(interrupt: impl Fn() + Send + Sync + 'static) -> io::Result<Self> {
        let state = Mutex::new(State { id: random()?, driver: Driver::Absent });
        Ok(Self { state, is_behind: false.into(), interrupt: Box::new(interrupt) })
    }

    fn set(&self, state: &mut State, driver: Driver) {
        state.driver = driver;
        self.is_behind.store(matches!(driver, Driver::Behind { .. }), Relaxed);
    }

    /// All that a snapshot holds of it.
    pub(super) fn has_been_read(&self) -> bool {
        matches!(self.state.lock().driver, Driver::Behind { .. } | Driver::Current)
    }

    pub(super) fn restore(&self, has_been_read: bool) {
        self.set(&mut self.state.lock(), if has_been_read { Driver::Behind { exits: 0 } } else { Driver::Late });
    }

    /// Tells a restored guest of its ID, and of its `restores` if it has VMClock. One that listens gets the interrupt as soon as it runs.
    pub(super) fn announce(&self, space: &AddressSpace, restores: Option<u64>) -> io::Result<()> {
        let (id, memory) = (self.state.lock().id, space.arena(ArenaId(0)).access());
        // A guest from an older snapshot looks there.
        memory.write_slice(&id, GENERATION_ID).map_err(io::Error::other)?;
        if let Some(restores) = restores {
            memory.write_slice(&vmclock::fields(restores), VMCLOCK).map_err(io::Error::other)?;
        }
        (self.interrupt)();
        Ok(())
    }

    /// For each exit of a vCPU. The reminders thin out, since the guest may never take the interrupt.
    pub(super) fn remind(&self) {
        if self.is_behind.load(Relaxed)
            && let Driver::Behind { exits } = &mut self.state.lock().driver
        {
            *exits += 1;
            if exits.is_power_of_two() {
                (self.interrupt)();
            }
        }
    }
}

impl Registers for Generation {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let mut state = self.state.lock();
        let rest = &state.id[offset as usize..];
        data.iter_mut().zip(rest).for_each(|(byte, of_id)| *byte = *of_id);
        // A reading takes several accesses, in any order, and just one of them has the last byte.
        if data.len() < rest.len() {
            return;
        }
        if state.driver == Driver::Late {
            state.id = state.id.map(|byte| !byte);
            self.set(&mut state, Driver::Behind { exits: 0 });
        } else {
            self.set(&mut state, Driver::Current);
        }
    }

    fn write(&self, _: u64, _: &[u8]) {}
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU32;

    use super::*;

    /// A device, and a way to count the interrupts that so many exits cause.
    fn device(restored: Option<bool>) -> (Arc<Generation>, impl Fn(u32) -> u32) {
        let count = Arc::new(AtomicU32::new(0));
        let counter = count.clone();
        let device = Arc::new(Generation::with(move || _ = counter.fetch_add(1, Relaxed)).unwrap());
        restored.inspect(|&has_been_read| device.restore(has_been_read));
        (device.clone(), move |exits| {
            (0..exits).for_each(|_| device.remind());
            count.swap(0, Relaxed)
        })
    }

    fn read(device: &Generation) -> Id {
        let mut id = Id::default();
        id.chunks_mut(8).zip([0, 8]).for_each(|(half, offset)| device.read(offset, half));
        id
    }

    #[test]
    fn a_guest_that_was_never_restored_keeps_its_id_and_gets_no_interrupt() {
        let (device, interrupts_in) = device(None);
        assert!(!device.has_been_read());
        assert_eq!((read(&device), interrupts_in(100)), (read(&device), 0));
        assert!(device.has_been_read());
    }

    #[test]
    fn a_driver_that_starts_after_the_restore_is_reminded_until_it_has_seen_a_change() {
        let (device, interrupts_in) = device(Some(false));
        assert_eq!(interrupts_in(100), 0);
        let first = read(&device);
        assert_eq!((device.has_been_read(), interrupts_in(1), interrupts_in(1023)), (true, 1, 10));
        let second = read(&device);
        assert_ne!(first, second);
        assert_eq!((interrupts_in(2000), read(&device)), (0, second));
    }

    #[test]
    fn a_driver_that_misses_the_interrupt_of_the_restore_is_reminded() {
        let (device, interrupts_in) = device(Some(true));
        assert_eq!(interrupts_in(4), 3);
        assert_eq!((read(&device), interrupts_in(100)), (read(&device), 0));
    }
}
