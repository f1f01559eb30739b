//! Finds the device behind a port or an address.

use std::ops::Range;
use std::sync::Arc;

/// A device as a vCPU sees it. The guest chooses the offset and the width of an access.
pub trait Registers: Send + Sync {
    /// Fills `data`, which arrives zeroed.
    fn read(&self, offset: u64, data: &mut [u8]);
    /// Takes `data`.
    fn write(&self, offset: u64, data: &[u8]);
}

/// Gives a read its part of a register.
pub(crate) fn read_part(register: u32, offset: u64, data: &mut [u8]) {
    data.iter_mut().zip(&register.to_le_bytes()[offset as usize % 4..]).for_each(|(to, from)| *to = *from);
}

/// What a write makes of one.
pub(crate) fn with_part(register: u32, offset: u64, data: &[u8]) -> u32 {
    let mut bytes = register.to_le_bytes();
    bytes[offset as usize % 4..].iter_mut().zip(data).for_each(|(to, from)| *to = *from);
    u32::from_le_bytes(bytes)
}

/// One address space of devices. It is fixed before the vCPUs start, so they share no lock.
#[derive(Clone, Default)]
pub struct Bus {
    devices: Vec<(Range<u64>, Arc<dyn Registers>)>,
}

impl Bus {
    /// Adds a device.
    ///
    /// # Panics
    /// If another device has part of the range.
    pub fn insert(&mut self, range: Range<impl Into<u64>>, device: Arc<dyn Registers>) {
        let range = range.start.into()..range.end.into();
        let apart = |other: &Range<u64>| other.end <= range.start || range.end <= other.start;
        assert!(self.devices.iter().all(|(other, _)| apart(other)), "two devices at {range:#x?}");
        self.devices.push((range, device));
    }

    fn find(&self, address: u64) -> Option<(u64, &dyn Registers)> {
        let (range, device) = self.devices.iter().find(|(range, _)| range.contains(&address))?;
        Some((address - range.start, &**device))
    }

    /// Reads from a device. An empty place reads as all ones, as on a PC.
    pub fn read(&self, address: u64, data: &mut [u8]) {
        match self.find(address) {
            Some((offset, device)) => {
                data.fill(0);
                device.read(offset, data);
            }
            None => data.fill(0xff),
        }
    }

    /// Writes to a device, if there is one.
    pub fn write(&self, address: u64, data: &[u8]) {
        if let Some((offset, device)) = self.find(address) {
            device.write(offset, data);
        }
    }
}
