use std::sync::Arc;

use bellows_devices::mem::{Hotplug, Mem};
use bellows_devices::virtio::Device;
use guest_mm::{ArenaId, ByteSize};
use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_CONFIG, VIRTIO_MMIO_CONFIG_GENERATION, VIRTIO_MMIO_QUEUE_NOTIFY};

use crate::driver::{Driver, SCRATCH, VERSION_1, WRITABLE};
use crate::{Guest, HOTPLUG, MIB, eventually, range};

const FEATURES: u64 = VERSION_1 | 2;
const PLUG: u64 = 0;
const UNPLUG: u64 = 1;
const UNPLUG_ALL: u64 = 2;
const STATE: u64 = 3;
const ACK: u8 = 0;
const NACK: u8 = 1;
const ERROR: u8 = 3;
const REPLY: u64 = SCRATCH + 64;

/// A started device of which 8 MiB are requested.
fn mem() -> (Driver, Hotplug) {
    let guest = Guest::new();
    let build = |line| Mem::new(range(HOTPLUG, 256 * MIB), ByteSize::BLOCK, guest.memory(1), line).unwrap();
    let (mut driver, device): (_, Arc<Mem>) = Driver::new(&guest, build);
    let hotplug = Hotplug::new(vec![device], ByteSize::from_mib(128));
    assert!(!hotplug.is_driven() && driver.start(FEATURES, 1) && hotplug.is_driven());
    hotplug.request(ByteSize::from_mib(8));
    (driver, hotplug)
}

fn prepare(driver: &Driver, kind: u64, at: u64, blocks: u64) -> [(u64, u32, u16); 2] {
    driver.guest.write(SCRATCH, &[kind, at, blocks].map(u64::to_le_bytes).concat());
    driver.guest.write(REPLY, &[0xff; 10]);
    [(SCRATCH, 24, 0), (REPLY, 10, WRITABLE)]
}

fn ask(driver: &mut Driver, kind: u64, at: u64, blocks: u64) -> u8 {
    driver.call(0, &prepare(driver, kind, at, blocks));
    driver.guest.read::<1>(REPLY)[0]
}

fn state(driver: &mut Driver, at: u64, blocks: u64) -> &'static str {
    assert_eq!(ask(driver, STATE, at, blocks), ACK);
    ["plugged", "unplugged", "mixed"][usize::from(driver.guest.read::<1>(REPLY + 8)[0])]
}

#[test]
fn blocks_are_plugged_queried_and_unplugged() {
    let (mut driver, hotplug) = mem();
    let generation = driver.get(VIRTIO_MMIO_CONFIG_GENERATION);
    assert_eq!(ask(&mut driver, PLUG, HOTPLUG, 4), ACK);
    assert_ne!(driver.get(VIRTIO_MMIO_CONFIG_GENERATION), generation);
    assert_eq!(u64::from(driver.get(VIRTIO_MMIO_CONFIG + 40)), 8 * MIB);
    driver.guest.write(HOTPLUG, b"data");
    assert_eq!(ask(&mut driver, UNPLUG, HOTPLUG, 1), ACK);
    let states = [(0, 1), (0, 2), (2, 3)].map(|(mib, blocks)| state(&mut driver, HOTPLUG + mib * MIB, blocks));
    assert_eq!((states, hotplug.plugged().mib()), (["unplugged", "mixed", "plugged"], 6));
    eventually("the page is freed", || driver.guest.stats().freed == ByteSize::PAGE);
    assert_eq!(ask(&mut driver, UNPLUG_ALL, 0, 0), ACK);
    assert_eq!((state(&mut driver, HOTPLUG, 128), hotplug.plugged()), ("unplugged", ByteSize::ZERO));
}

#[test]
fn a_vcpu_serves_its_own_plug_and_unplug_once_the_thread_is_idle() {
    let (mut driver, hotplug) = mem();
    eventually("the vCPU serves both", || {
        [(PLUG, 2), (UNPLUG, 0)].map(|(kind, mib)| {
            let was_on_vcpu = driver.call_as_vcpu(0, &prepare(&driver, kind, HOTPLUG, 1));
            assert_eq!((driver.guest.read(REPLY), hotplug.plugged().mib()), ([ACK], mib));
            was_on_vcpu
        }) == [true; 2]
    });
}

#[test]
fn wrong_requests_change_nothing() {
    let (mut driver, hotplug) = mem();
    assert_eq!(ask(&mut driver, PLUG, HOTPLUG, 1), ACK);
    assert_eq!(ask(&mut driver, PLUG, HOTPLUG + 2 * MIB, 4), NACK);
    let wrong = [
        (PLUG, HOTPLUG, 2),
        (UNPLUG, HOTPLUG, 2),
        (UNPLUG, 16 * MIB, 1),
        (PLUG, HOTPLUG + 3 * MIB, 1),
        (PLUG, HOTPLUG + 2 * MIB, 0),
        (STATE, HOTPLUG + 254 * MIB, 2),
        (PLUG, u64::MAX - (2 * MIB - 1), 1),
        (9, HOTPLUG, 1),
    ];
    for (kind, at, blocks) in wrong {
        assert_eq!(ask(&mut driver, kind, at, blocks), ERROR, "request {kind} for {blocks} at {at:#x}");
    }
    assert_eq!((hotplug.plugged().mib(), driver.guest.stats().plugged.mib()), (2, 66));
}

#[test]
fn i5_a_buffer_in_unplugged_memory_fails_the_request_alone() {
    let (mut driver, hotplug) = mem();
    let [request, reply] = prepare(&driver, PLUG, HOTPLUG, 1);
    driver.call(0, &[request, (HOTPLUG, 10, WRITABLE)]);
    driver.call(0, &[(HOTPLUG, 24, 0), reply]);
    assert_eq!((driver.guest.read(REPLY), hotplug.plugged()), ([ERROR], ByteSize::ZERO));
    assert_eq!(ask(&mut driver, PLUG, HOTPLUG, 1), ACK);
}

#[test]
fn i5_a_queue_in_unplugged_memory_breaks_the_device_until_its_reset() {
    let (mut driver, _hotplug) = mem();
    assert_eq!(ask(&mut driver, PLUG, HOTPLUG, 1), ACK);
    let home = std::mem::replace(&mut driver.rings[0].base, HOTPLUG);
    assert!(driver.start(FEATURES, 1));
    // The request takes its own ring away, and cannot be returned.
    let request = prepare(&driver, UNPLUG, HOTPLUG, 1);
    driver.submit(0, &request);
    eventually("the device gives up", || driver.needs_reset());
    assert!(driver.guest.0.arena(ArenaId(0)).query(range(HOTPLUG, 4096).first()).is_none());

    assert!(driver.start(FEATURES, 1));
    driver.set(VIRTIO_MMIO_QUEUE_NOTIFY, 0);
    eventually("the device gives up again", || driver.needs_reset());
    driver.rings[0].base = home;
    assert!(driver.start(FEATURES, 1));
    assert_eq!((ask(&mut driver, PLUG, HOTPLUG, 1), driver.guest.stats().refused_faults), (ACK, 0));
}

#[test]
fn i1_a_reset_keeps_plugged_blocks_and_their_contents() {
    let (mut driver, _hotplug) = mem();
    assert_eq!(ask(&mut driver, PLUG, HOTPLUG, 1), ACK);
    driver.guest.write(HOTPLUG, b"data");
    assert!(driver.start(FEATURES, 1));
    driver.guest.0.reclaim().unwrap();
    assert_eq!((state(&mut driver, HOTPLUG, 1), &driver.guest.read(HOTPLUG)), ("plugged", b"data"));
}

#[test]
fn a_driver_that_may_read_unplugged_memory_is_turned_away() {
    let (mut driver, hotplug) = mem();
    assert!(!driver.start(VERSION_1, 1) && !hotplug.is_driven());
}

#[test]
fn a_restored_device_plugs_only_what_is_left_of_the_request() {
    let (mut driver, _saved) = mem();
    assert_eq!(ask(&mut driver, PLUG, HOTPLUG, 3), ACK);
    let (guest, state) = (driver.guest.clone(), driver.save());
    let build = |line| Mem::new(range(HOTPLUG, 256 * MIB), ByteSize::BLOCK, guest.memory(2), line).unwrap();
    let mut too_large = state.clone();
    too_large["device"]["plugged_bytes"] = (258 * MIB).into();
    assert!(driver.restore(too_large, build).err().unwrap().to_string().contains("plugged size"));
    let device = driver.restore(state, build).unwrap();
    device.set_paused(false);
    assert_eq!([2, 1].map(|blocks| ask(&mut driver, PLUG, HOTPLUG + 6 * MIB, blocks)), [NACK, ACK]);
    assert!(Hotplug::new(vec![device], ByteSize::from_mib(128)).is_driven());
}
