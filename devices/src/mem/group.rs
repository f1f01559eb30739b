//! Several devices behind one size. Linux keeps one request in flight per device, so this is what
//! lets it plug and unplug in parallel.

use std::num::NonZeroUsize;
use std::sync::Arc;

use guest_mm::ByteSize;

use super::Mem;

/// Deals `size` out to so many devices, a `slot` at a time. No share shrinks when `size` grows.
pub fn split(size: ByteSize, slot: ByteSize, devices: NonZeroUsize) -> impl Iterator<Item = ByteSize> {
    let (slot, devices) = (slot.bytes(), devices.get() as u64);
    let (rounds, rest) = (size.bytes() / slot / devices, size.bytes() % slot.saturating_mul(devices));
    (0..devices).map(move |index| ByteSize::new(rounds * slot + rest.saturating_sub(index * slot).min(slot)))
}

/// All of a guest's hotplug memory.
#[derive(Clone)]
pub struct Hotplug {
    devices: Vec<Arc<Mem>>,
    slot: ByteSize,
}

impl Hotplug {
    /// The devices' regions have the sizes that [`split`] gives for their sum.
    pub fn new(devices: Vec<Arc<Mem>>, slot: ByteSize) -> Self {
        Self { devices, slot }
    }

    /// Whether the guest's driver is up on every device.
    pub fn is_driven(&self) -> bool {
        self.devices.iter().all(|device| device.state.lock().driven)
    }

    /// Asks the guest for a size: a multiple of the block size, and at most that of all regions.
    pub fn request(&self, size: ByteSize) {
        let Some(count) = NonZeroUsize::new(self.devices.len()) else { return };
        for (device, share) in self.devices.iter().zip(split(size, self.slot, count)) {
            device.request(share);
        }
    }

    /// The size that was asked for.
    pub fn requested(&self) -> ByteSize {
        self.devices.iter().map(|device| device.state.lock().requested).sum()
    }

    /// The size that the guest has plugged.
    pub fn plugged(&self) -> ByteSize {
        self.devices.iter().map(|device| device.state.lock().plugged).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_add_up_and_never_shrink() {
        let shares = |mib| {
            let shares = split(ByteSize::from_mib(mib), ByteSize::from_mib(128), NonZeroUsize::new(3).unwrap());
            shares.map(ByteSize::mib).collect::<Vec<_>>()
        };
        assert_eq!(shares(514), [256, 130, 128]);
        for mib in (2..2048).step_by(2) {
            assert_eq!(shares(mib).iter().sum::<u64>(), mib);
            assert!(shares(mib).iter().zip(shares(mib - 2)).all(|(now, before)| *now >= before));
        }
    }
}
