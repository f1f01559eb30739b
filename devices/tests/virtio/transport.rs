use bellows_devices::Registers;
use guest_mm::ByteSize;
use virtio_bindings::virtio_mmio::*;

use crate::balloon::balloon;
use crate::driver::{SCRATCH, VERSION_1};
use crate::{FREE, eventually};

#[test]
fn features_that_were_not_offered_and_legacy_drivers_are_refused() {
    let (mut driver, device) = balloon(0);
    assert!(!driver.start(VERSION_1 | 1 << 3, 2) && !driver.start(1, 2) && !device.is_driven());
}

#[test]
fn a_start_with_a_queue_missing_demands_a_reset() {
    let (mut driver, device) = balloon(0);
    driver.start(VERSION_1, 1);
    assert!(driver.needs_reset() && !device.is_driven());
}

#[test]
fn an_index_that_runs_ahead_of_the_ring_demands_a_reset() {
    let (driver, _device) = balloon(0);
    driver.guest.write(driver.rings[0].available_at() + 2, &1000u16.to_le_bytes());
    driver.set(VIRTIO_MMIO_QUEUE_NOTIFY, 0);
    eventually("the device gives up", || driver.needs_reset());
}

#[test]
fn i9_the_device_works_after_random_register_accesses() {
    let (mut driver, _device) = balloon(0);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200_000 {
        let offset = if random.bool() { random.u64(..0x48) * 4 } else { random.u64(..0x1000) };
        let mut data = (random.u64(..) >> random.u32(..64)).to_le_bytes();
        let data = &mut data[..[4, 4, 4, 1, 2, 8][random.usize(..6)]];
        if random.bool() { driver.mmio.read(offset, data) } else { driver.mmio.write(offset, data) }
    }
    assert!(driver.start(VERSION_1 | 1, 2));
    driver.guest.write(SCRATCH, &((FREE >> 12) as u32).to_le_bytes());
    driver.call(0, &[(SCRATCH, 4, 0)]);
    assert_eq!(driver.guest.stats().ballooned, ByteSize::PAGE);
}
