//! The PCI transport, under a driver that finds its registers as Linux does.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bellows_devices::Registers;
use bellows_devices::driver::Ring;
use bellows_devices::entropy::Entropy;
use bellows_devices::limiter::Limits;
use bellows_devices::virtio::Device;
use bellows_devices::virtio::pci::{Chipset, PciBus};
use parking_lot::Mutex;
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use crate::driver::{SCRATCH, WRITABLE};
use crate::{Guest, MIB, eventually};

const WINDOW: Range<u64> = 0xc100_0000..0xc200_0000;
const SLOT: u8 = 3;
const MESSAGE: (u64, u32) = (0xfee0_1000, 0x41);

#[derive(Debug, Default)]
struct Machine {
    messages: Mutex<Vec<(u64, u32)>>,
    doorbells: Mutex<BTreeSet<u64>>,
}

impl Chipset for Machine {
    fn send_message(&self, address: u64, data: u32) {
        self.messages.lock().push((address, data));
    }

    fn connect(&self, _: &EventFd, address: u64) {
        assert!(WINDOW.contains(&address) && self.doorbells.lock().insert(address));
    }

    fn disconnect(&self, _: &EventFd, address: u64) {
        assert!(self.doorbells.lock().remove(&address));
    }
}

struct Rig {
    guest: Guest,
    machine: Arc<Machine>,
    bus: Arc<PciBus>,
    line: EventFd,
    device: Arc<Entropy>,
    ring: Ring,
}

impl Rig {
    fn new(guest: &Guest) -> Self {
        let (machine, line) = (Arc::new(Machine::default()), EventFd::new(EFD_NONBLOCK).unwrap());
        let bus = Arc::new(PciBus::new(machine.clone(), WINDOW, line.try_clone().unwrap()));
        let (_, device) = bus.insert(SLOT, |_| Entropy::new(Limits::default(), guest.memory(1))).unwrap();
        Self { guest: guest.clone(), machine, bus, line, device, ring: Ring::new(MIB, 16) }
    }

    fn address(&self, slot: u8, offset: u32) {
        self.bus.write(0, &(1 << 31 | u32::from(slot) << 11 | offset).to_le_bytes());
    }

    fn config_of(&self, slot: u8, offset: u32) -> u32 {
        let mut word = [0; 4];
        self.address(slot, offset);
        self.bus.read(4, &mut word);
        u32::from_le_bytes(word)
    }

    fn config(&self, offset: u32) -> u32 {
        self.config_of(SLOT, offset)
    }

    fn configure(&self, offset: u32, bytes: &[u8]) {
        self.address(SLOT, offset & !3);
        self.bus.write(4 + u64::from(offset % 4), bytes);
    }

    /// The first capability whose first word has these bits under the `mask`.
    fn capability(&self, mask: u32, bits: u32) -> u32 {
        let mut all = std::iter::successors(Some(self.config(0x34)), |&at| {
            Some(self.config(at) >> 8 & 0xff).filter(|&it| it > 0)
        });
        all.find(|&at| self.config(at) & mask == bits).unwrap()
    }

    fn in_the_bar(&self, offset: u32) -> u64 {
        u64::from(self.config(0x10) + offset)
    }

    /// Where a `kind` of virtio's registers lies.
    fn part(&self, kind: u32) -> u64 {
        self.in_the_bar(self.config(self.capability(0xff00_00ff, kind << 24 | 9) + 8))
    }

    fn msix(&self) -> u32 {
        self.capability(0xff, 0x11)
    }

    fn put(&self, at: u64, bytes: &[u8]) {
        self.bus.clone().window_for_vcpu(self.guest.memory(0)).write(at - WINDOW.start, bytes);
    }

    fn get(&self, at: u64) -> u8 {
        let mut byte = [0];
        self.bus.clone().window_for_vcpu(self.guest.memory(0)).read(at - WINDOW.start, &mut byte);
        byte[0]
    }

    /// Of the queue's vector, which is the second.
    fn mask(&self, is_masked: bool) {
        self.put(self.in_the_bar(self.config(self.msix() + 4)) + 28, &u32::from(is_masked).to_le_bytes());
    }

    fn start(&mut self) {
        let (common, table) = (self.part(1), self.in_the_bar(self.config(self.msix() + 4)));
        self.configure(0x04, &[2]);
        self.put(common + 0x14, &[0]);
        self.guest.write(MIB, &[0; Ring::BYTES as usize]);
        self.ring = Ring::new(MIB, 16);
        self.configure(self.msix() + 3, &[0x80]);
        self.put(table + 16, &MESSAGE.0.to_le_bytes());
        self.put(table + 24, &u64::from(MESSAGE.1).to_le_bytes());
        let rings = [(0x20, self.ring.base), (0x28, self.ring.available_at()), (0x30, self.ring.used_at())];
        let before = [(0x08, 1, 4), (0x0c, 1, 4), (0x14, 0b1011, 1), (0x16, 0, 2), (0x18, 16, 2), (0x1a, 1, 2)];
        let steps =
            before.into_iter().chain(rings.map(|(at, ring)| (at, ring, 8))).chain([(0x1c, 1, 2), (0x14, 0b1111, 1)]);
        steps.for_each(|(at, value, width)| self.put(common + at, &value.to_le_bytes()[..width]));
        assert_eq!(self.get(common + 0x14), 0b1111);
    }

    /// The messages that one request has caused.
    fn ask(&mut self) -> Vec<(u64, u32)> {
        self.ring.submit(&self.guest.access(), &[(SCRATCH, 8, WRITABLE)]).unwrap();
        self.put(self.part(2), &[0, 0]);
        eventually("the request comes back", || self.ring.is_answered(&self.guest.access()).unwrap());
        [true, false].into_iter().for_each(|paused| self.device.set_paused(paused));
        self.messages()
    }

    fn messages(&self) -> Vec<(u64, u32)> {
        std::mem::take(&mut self.machine.messages.lock())
    }
}

#[test]
fn a_masked_message_waits_also_through_a_snapshot() {
    let mut rig = Rig::new(&Guest::for_io());
    assert_eq!([0, SLOT, 4].map(|slot| rig.config_of(slot, 0)), [0x0008_1b36, 0x1044_1af4, u32::MAX]);
    rig.start();
    assert_eq!(rig.ask(), [MESSAGE]);
    rig.configure(rig.msix() + 3, &[0xc0]);
    assert_eq!(rig.ask(), []);
    rig.configure(rig.msix() + 3, &[0x80]);
    assert_eq!(rig.messages(), [MESSAGE]);
    rig.mask(true);
    assert_eq!((rig.ask(), rig.get(rig.in_the_bar(rig.config(rig.msix() + 8)))), (vec![], 0b10));

    rig.configure(0x10, &0xc180_0000u32.to_le_bytes());
    rig.bus.hotplug().announce(SLOT);
    rig.device.set_paused(true);
    let mut next = Rig { ring: rig.ring, ..Rig::new(&rig.guest) };
    next.bus.restore(&rig.bus.save());
    next.bus.restore_function(SLOT, &rig.bus.function(SLOT).unwrap().save()).unwrap();
    next.device.set_paused(false);
    assert_eq!((next.messages(), next.line.read().unwrap(), next.config(0x10)), (vec![], 1, 0xc180_0000));
    next.mask(false);
    assert_eq!([next.messages(), next.ask()], [[MESSAGE]; 2]);
}

#[test]
fn the_doorbells_follow_the_bar_and_go_with_the_function() {
    let rig = Rig::new(&Guest::for_io());
    let (doorbells, first) = (|| Vec::from_iter(rig.machine.doorbells.lock().clone()), rig.part(2));
    // Linux may yet give this address to a function that has come just before.
    assert_eq!((rig.get(rig.part(1) + 0x12), doorbells()), (0, vec![]));
    rig.configure(0x04, &[2]);
    assert_eq!(doorbells(), [first]);
    rig.configure(0x10, &[0xff; 4]);
    assert_eq!((rig.config(0x10), doorbells()), (0xffff_c000, vec![]));
    rig.configure(0x10, &0xc140_0000u32.to_le_bytes());
    assert!(doorbells() == [rig.part(2)] && rig.part(2) != first);
    let queues = rig.part(1) + 0x12;
    rig.configure(0x04, &[0]);
    assert_eq!((rig.get(queues), doorbells()), (0, vec![]));
    rig.configure(0x04, &[2]);
    assert_eq!(rig.get(queues), 1);
    rig.bus.remove(SLOT);
    assert_eq!((rig.config(0), rig.get(queues), doorbells()), (u32::MAX, 0, vec![]));
}

#[test]
fn a_function_that_the_guest_has_forgotten_gives_way_to_the_next_at_its_address() {
    let mut rig = Rig::new(&Guest::for_io());
    let (earlier, bar) = (SLOT - 1, rig.config(0x10));
    rig.bus.insert(earlier, |_| Entropy::new(Limits::default(), rig.guest.memory(1))).unwrap();
    for (offset, word) in [(0x10, bar), (0x04, 2)] {
        rig.address(earlier, offset);
        rig.bus.write(4, &word.to_le_bytes());
    }
    assert_eq!(rig.config_of(earlier, 0x04) & 2, 2);
    rig.start();
    assert_eq!((rig.ask(), rig.config_of(earlier, 0x04) & 2), (vec![MESSAGE], 0));
}

#[test]
fn an_earlier_ejection_answers_no_later_request() {
    let rig = Rig::new(&Guest::new());
    let (slots, bit) = (rig.bus.hotplug(), (1u32 << SLOT).to_le_bytes());
    let leaving = || {
        let mut word = [0; 4];
        slots.read(0, &mut word);
        word
    };
    slots.write(8, &bit);
    slots.dismiss(SLOT);
    assert!(!slots.await_ejection(SLOT, Instant::now()) && leaving() == [0; 4]);
    slots.dismiss(SLOT);
    assert_eq!([leaving(), leaving()], [bit, [0; 4]]);
    slots.write(8, &bit);
    assert!(slots.await_ejection(SLOT, Instant::now()));
}

#[test]
fn i9_the_device_works_after_random_accesses() {
    let (mut rig, mut random) = (Rig::new(&Guest::for_io()), fastrand::Rng::with_seed(1));
    let window = rig.bus.clone().window_for_vcpu(rig.guest.memory(0));
    let home = || {
        rig.configure(0x10, &(WINDOW.start as u32).to_le_bytes());
        rig.configure(0x04, &[2]);
    };
    for _ in 0..200_000 {
        let mut data = (random.u64(..) >> random.u32(..64)).to_le_bytes();
        let data = &mut data[..random.usize(1..=8)];
        let (registers, offset): (&dyn Registers, _) = match random.u8(..16) {
            0 => {
                rig.address(random.u8(..5), random.u32(..0x100));
                (&*rig.bus, random.u64(..8))
            }
            1 => (&**rig.bus.hotplug(), random.u64(..12)),
            2 => {
                home();
                (&window, random.u64(..0x8000))
            }
            _ => {
                (&window, [0, 0, 0x100, 0x1000, 0x2000, 0x3000, 0x3200, 0x3800][random.usize(..8)] + random.u64(..0x40))
            }
        };
        if random.bool() { registers.read(offset, data) } else { registers.write(offset, data) }
    }
    home();
    rig.start();
    rig.messages();
    assert_eq!(rig.ask(), [MESSAGE]);
}
