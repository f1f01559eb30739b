//! Accesses to the transport's registers, and what must hold after each.

use bellows_devices::Registers;
use bellows_devices::driver::{Ring, Transport, VERSION_1};
use bellows_devices::virtio::Device;
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK as DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK as FEATURES_OK,
};
use virtio_bindings::virtio_mmio::*;

use crate::guest::{DRIVER, PAGE, place};
use crate::input::Input;

/// All below the configuration space, but those that a restore may advance.
pub(super) fn all(transport: &Transport) -> Vec<u32> {
    let is_fixed = |register: &u32| ![VIRTIO_MMIO_INTERRUPT_STATUS, VIRTIO_MMIO_CONFIG_GENERATION].contains(register);
    (0..VIRTIO_MMIO_CONFIG).step_by(4).filter(is_fixed).map(|register| transport.get(register)).collect()
}

fn access(transport: &Transport, device: &dyn Device, input: &mut Input<'_>) {
    match input.below(16) {
        0 | 1 => transport.set(VIRTIO_MMIO_STATUS, input.pick(&[0b1011, 0b1111, 0b1111, 0, 0b100, 0xff, 0x40])),
        2 | 3 => {
            let features = input.mostly(device.features().0 | VERSION_1, 8) & !input.mostly(0, 4);
            for page in 0..2 {
                transport.set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, input.mostly(page, 16) as u32);
                transport.set(VIRTIO_MMIO_DRIVER_FEATURES, (features >> (32 * page)) as u32);
            }
        }
        4..8 => {
            let queue = input.below(5);
            transport.set(VIRTIO_MMIO_QUEUE_SEL, queue as u32);
            transport.set(VIRTIO_MMIO_QUEUE_NUM, input.mostly(16, 4) as u32);
            let parts = [VIRTIO_MMIO_QUEUE_DESC_LOW, VIRTIO_MMIO_QUEUE_AVAIL_LOW, VIRTIO_MMIO_QUEUE_USED_LOW];
            for (register, page) in parts.into_iter().zip(0..) {
                let at = if input.one_in(6) { place(input) } else { DRIVER.start + queue * Ring::BYTES + page * PAGE };
                transport.set(register, at as u32);
                transport.set(register + 4, (at >> 32) as u32);
            }
            transport.set(VIRTIO_MMIO_QUEUE_READY, input.mostly(1, 8) as u32);
        }
        kind => {
            let offset = if input.one_in(4) { input.below(PAGE) } else { 4 * input.below(0x50) };
            let (mut data, width) = (input.number().to_le_bytes(), input.pick(&[4, 4, 4, 4, 1, 2, 3, 8]));
            match kind {
                8..11 => transport.mmio.read(offset, &mut data[..width]),
                _ => transport.mmio.write(offset, &data[..width]),
            }
        }
    }
}

pub(super) fn touch(transport: &Transport, device: &dyn Device, input: &mut Input<'_>) {
    let before = transport.get(VIRTIO_MMIO_STATUS);
    access(transport, device, input);
    let identity = [VIRTIO_MMIO_MAGIC_VALUE, VIRTIO_MMIO_VERSION, VIRTIO_MMIO_DEVICE_ID].map(|it| transport.get(it));
    assert_eq!(identity, [u32::from_le_bytes(*b"virt"), 2, device.kind()]);
    assert!([0, 256].contains(&transport.get(VIRTIO_MMIO_QUEUE_NUM_MAX)));

    let status = transport.get(VIRTIO_MMIO_STATUS);
    assert!(status == 0 || status & before == before, "the status went from {before:#x} to {status:#x}");
    assert_ne!(status & (DRIVER_OK | FEATURES_OK), DRIVER_OK, "the device runs without features");
    if status == 0 && before != 0 {
        assert_eq!([VIRTIO_MMIO_QUEUE_READY, VIRTIO_MMIO_INTERRUPT_STATUS].map(|it| transport.get(it)), [0, 0]);
    }
    if status & !before & FEATURES_OK != 0 {
        let taken = serde_json::to_value(transport.mmio.save()).unwrap()["driver_features"].as_u64().unwrap();
        let [offered, required] = [device.features(), device.required_features()].map(|it| it.0 | VERSION_1);
        assert_eq!((taken & !offered, required & !taken), (0, 0), "the device has taken wrong features");
        input.reach("features taken");
    }
    if status & !before & DRIVER_OK != 0 {
        input.reach(if transport.needs_reset() { "a start refused" } else { "a start by registers" });
    }
}
