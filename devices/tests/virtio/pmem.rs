use std::fs::File;

use bellows_devices::pmem::Pmem;
use bellows_devices::virtio::Device;

use crate::driver::{Driver, SCRATCH, VERSION_1, WRITABLE};
use crate::{Guest, MIB, count, eventually, only, range};

/// Returns the driver, with a request of each of these kinds in its queue.
fn asked(file: File, kinds: &[u32]) -> (Driver, std::sync::Arc<Pmem>) {
    let (guest, place) = (Guest::new(), range(1 << 40, 2 * MIB));
    let (mut driver, device) =
        Driver::new(&guest, |_| Pmem::new("a", place, Some(file.into()), only(2), guest.memory(1)).unwrap());
    assert!(driver.start(VERSION_1, 1) && device.config() == [1 << 40, 2 * MIB].map(u64::to_le_bytes).concat());
    for (at, kind) in (SCRATCH..).step_by(8).zip(kinds) {
        guest.write(at, &[kind.to_le_bytes(), [0xee; 4]].concat());
        driver.submit(0, &[(at, 4, 0), (at + 4, 4, WRITABLE)]);
    }
    (driver, device)
}

#[test]
fn only_flushes_succeed_and_within_the_limit() {
    let (mut driver, device) = asked(tempfile::tempfile().unwrap(), &[0, 1, 0]);
    assert_eq!([(); 2].map(|()| driver.take(0).1), [4; 2]);
    eventually("the third is held back", || count(&*device, "rate_limiter_throttled_events") > 0);
    assert_eq!([4, 12, 20].map(|offset| driver.guest.read(SCRATCH + offset)), [[0; 4], [1, 0, 0, 0], [0xee; 4]]);
    device.limit(only(0));
    driver.take(0);
    assert_eq!(driver.guest.read(SCRATCH + 20), [0; 4]);
}

#[test]
fn a_flush_that_the_host_refuses_fails() {
    let (mut driver, _device) = asked(File::open("/dev/null").unwrap(), &[0]);
    driver.take(0);
    assert_eq!(driver.guest.read(SCRATCH + 4), [1, 0, 0, 0]);
}
