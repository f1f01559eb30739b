//! What the transport does for every device's snapshot.

use std::time::Duration;

use bellows_devices::entropy::Entropy;
use bellows_devices::limiter::Limits;
use bellows_devices::virtio::Device;
use serde_json::{Value, json};
use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_INTERRUPT_STATUS, VIRTIO_MMIO_QUEUE_NUM};

use crate::driver::{Driver, SCRATCH, VERSION_1, WRITABLE};
use crate::{Guest, HOTPLUG, count, eventually, only};

/// A paused device that has served two of five requests.
fn in_mid_traffic(guest: &Guest) -> (Driver, Value) {
    let (mut driver, device) = Driver::new(guest, |_| Entropy::new(only(2), guest.memory(1)).unwrap());
    assert!(driver.start(VERSION_1, 1));
    (1..=5).for_each(|len| driver.submit(0, &[(SCRATCH, len, WRITABLE)]));
    eventually("two are served", || driver.used(0) == 2);
    device.set_paused(true);
    // The running device has its own size.
    driver.set(VIRTIO_MMIO_QUEUE_NUM, 3);
    let state = driver.save();
    (driver, state)
}

fn unlimited(guest: &Guest) -> Entropy {
    Entropy::new(Limits::default(), guest.memory(2)).unwrap()
}

#[test]
fn a_restored_device_repeats_its_interrupt_and_goes_on_when_it_is_resumed() {
    let guest = Guest::new();
    let (mut driver, state) = in_mid_traffic(&guest);
    let device = driver.restore(state.clone(), |_| unlimited(&guest)).unwrap();
    assert_eq!((driver.line.read().unwrap(), driver.get(VIRTIO_MMIO_INTERRUPT_STATUS)), (1, 1));
    std::thread::sleep(Duration::from_millis(20));
    assert_eq!((driver.used(0), driver.save()), (2, state));
    device.set_paused(false);
    assert_eq!([(); 5].map(|()| driver.take(0).1), [1, 2, 3, 4, 5]);
    assert_eq!(count(&*device, "entropy_event_count"), 3);
}

#[test]
fn i5_a_restored_ring_in_unplugged_memory_fails_the_device_until_it_is_reset() {
    let guest = Guest::new();
    let (mut driver, mut state) = in_mid_traffic(&guest);
    state["live_queues"][0]["used_ring"] = HOTPLUG.into();
    let device = driver.restore(state, |_| unlimited(&guest)).unwrap();
    device.set_paused(false);
    eventually("the device gives up", || driver.needs_reset());
    device.set_paused(true);
    let device = driver.restore(driver.save(), |_| unlimited(&guest)).unwrap();
    device.set_paused(false);
    assert!(driver.needs_reset() && driver.start(VERSION_1, 1));
    driver.call(0, &[(SCRATCH, 8, WRITABLE)]);
}

#[test]
fn an_inconsistent_state_is_refused_with_its_cause() {
    let guest = Guest::new();
    let (mut driver, state) = in_mid_traffic(&guest);
    for (field, value, cause) in [
        ("/device_type", json!(2), "another kind"),
        ("/device", json!({ "kind": "vsock", "host_calls": 0 }), "another kind"),
        ("/driver_features", json!(VERSION_1 | 8), "features 0x8"),
        ("/status", json!(4), "impossible status"),
        ("/status", json!(0), "has 1 queues, where it needs 0"),
        ("/queues", json!([]), "has 0 queues"),
        ("/live_queues", json!([]), "has 0 queues"),
        ("/live_queues/0/size", json!(0), "queue 0"),
        ("/live_queues/0/descriptors", json!(1), "queue 0"),
    ] {
        let mut state = state.clone();
        *state.pointer_mut(field).unwrap() = value;
        let error = driver.restore(state, |_| unlimited(&guest)).err().unwrap().to_string();
        assert!(error.contains(cause), "{field}: {error}");
    }
}
