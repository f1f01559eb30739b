//! One virtio device on the bus: its configuration space, and the registers in its BAR.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::header::*;
use super::msix::Msix;
use super::{Chipset, read_part, with_part};
use crate::saved::{self, RestoreError};
use crate::virtio::common::{Common, Field, Half};
use crate::virtio::interrupt::Cause;
use crate::virtio::{Device, Interrupt, Memory};

const CONFIG_VECTOR: u64 = 0x10;
const QUEUE_COUNT: u64 = 0x12;
const QUEUE_VECTOR: u64 = 0x1a;
const QUEUE_DOORBELL: u64 = 0x1e;

fn field_at(offset: u64) -> Option<Field> {
    let half = if offset & 4 == 0 { Half::Low } else { Half::High };
    Some(match offset {
        0x00 => Field::DeviceFeaturesPage,
        0x04 => Field::DeviceFeatures,
        0x08 => Field::DriverFeaturesPage,
        0x0c => Field::DriverFeatures,
        0x14 => Field::Status,
        0x15 => Field::Generation,
        0x16 => Field::SelectedQueue,
        0x18 => Field::QueueSize,
        0x1c => Field::QueueReady,
        0x20 | 0x24 => Field::Descriptors(half),
        0x28 | 0x2c => Field::AvailableRing(half),
        0x30 | 0x34 => Field::UsedRing(half),
        _ => return None,
    })
}

/// A virtio device behind PCI's registers.
pub struct Function {
    common: Common,
    msix: Arc<Msix>,
    chipset: Arc<dyn Chipset>,
    window: Range<u64>,
    /// The doorbells are connected where it says.
    header: Mutex<Header>,
}

impl Function {
    /// Its BAR answers nowhere yet.
    pub(super) fn new<D: Device>(
        chipset: Arc<dyn Chipset>,
        window: Range<u64>,
        build: impl FnOnce(Arc<Interrupt>) -> io::Result<D>,
    ) -> io::Result<(Self, Arc<D>)> {
        let msix = Arc::new(Msix::new(chipset.clone()));
        let (common, device) = Common::new(msix.clone(), build)?;
        Ok((Self { common, msix, chipset, window, header: Mutex::new(Header::new(0, 0)) }, device))
    }

    /// Whether a driver in the guest has taken it, and has not let go again.
    pub fn has_a_driver(&self) -> bool {
        self.common.has_a_driver()
    }

    fn vectors(&self) -> usize {
        self.common.doorbells.len() + 1
    }

    pub(super) fn base(&self) -> Option<u64> {
        self.header.lock().base(&self.window)
    }

    pub(super) fn change_header(&self, change: impl FnOnce(Header) -> Header) {
        let mut header = self.header.lock();
        let before = header.base(&self.window);
        *header = change(*header);
        let after = header.base(&self.window);
        for (queue, doorbell) in self.common.quiet_doorbells().filter(|_| before != after) {
            let offset = DOORBELLS.start + DOORBELL_BYTES * u64::from(queue);
            before.inspect(|base| self.chipset.disconnect(doorbell, base + offset));
            after.inspect(|base| self.chipset.connect(doorbell, base + offset));
        }
    }

    fn config_word(&self, index: usize) -> u32 {
        self.header.lock().word(index, self.common.device.kind(), self.msix.control(self.vectors()))
    }

    pub(super) fn read_config(&self, offset: u64, data: &mut [u8]) {
        read_part(self.config_word(offset as usize / 4), offset, data);
    }

    /// What a write makes of that `header`.
    fn written(&self, header: Header, offset: u64, data: &[u8]) -> Header {
        match offset as usize / 4 {
            COMMAND => Header::new(with_part(header.command.into(), offset, data) as u16, header.bar),
            BAR => Header::new(header.command, with_part(header.bar, offset, data)),
            _ => header,
        }
    }

    /// Where its BAR would answer after such a write.
    pub(super) fn base_after(&self, offset: u64, data: &[u8]) -> Option<u64> {
        self.written(*self.header.lock(), offset, data).base(&self.window)
    }

    pub(super) fn write_config(&self, offset: u64, data: &[u8]) {
        if offset as usize / 4 == MSIX_CONTROL {
            self.msix.set_control((with_part(self.config_word(MSIX_CONTROL), offset, data) >> 16) as u16);
        } else {
            self.change_header(|header| self.written(header, offset, data));
        }
    }

    /// `None` if the device lacks that queue.
    fn selected(&self) -> Option<usize> {
        Some(self.common.get(Field::SelectedQueue) as usize).filter(|&queue| queue < self.common.doorbells.len())
    }

    fn register(&self, offset: u64) -> u32 {
        match offset {
            CONFIG_VECTOR => self.msix.vector_of(Cause::Config).into(),
            QUEUE_COUNT => self.common.doorbells.len() as u32,
            QUEUE_VECTOR => self.selected().map_or(u16::MAX, |queue| self.msix.vector_of(Cause::Queue(queue))).into(),
            QUEUE_DOORBELL => self.selected().unwrap_or(0) as u32,
            _ if STATUS.contains(&offset) => self.msix.take_reasons(),
            _ if MSIX_TABLE.contains(&offset) => self.msix.table_word((offset - MSIX_TABLE.start) as usize / 4),
            _ if MSIX_PENDING.contains(&offset) => (self.msix.pending() >> (8 * (offset - MSIX_PENDING.start))) as u32,
            _ => field_at(offset).map_or(0, |field| self.common.get(field)),
        }
    }

    fn set_register(&self, memory: &Memory, offset: u64, value: u32) {
        let choose = |cause| self.msix.choose(cause, value as u16, self.vectors());
        match offset {
            CONFIG_VECTOR => choose(Cause::Config),
            QUEUE_VECTOR => self.selected().into_iter().map(Cause::Queue).for_each(choose),
            _ if DOORBELLS.contains(&offset) => {
                self.common.notify(Some(memory), ((offset - DOORBELLS.start) / DOORBELL_BYTES) as u32)
            }
            _ if MSIX_TABLE.contains(&offset) => {
                self.msix.set_table_word((offset - MSIX_TABLE.start) as usize / 4, value)
            }
            _ => field_at(offset).into_iter().for_each(|field| self.common.set(field, value)),
        }
    }

    /// In its BAR. An access of 8 bytes is two of 4.
    pub(super) fn read(&self, offset: u64, data: &mut [u8]) {
        if DEVICE.contains(&offset) {
            return self.common.read_config((offset - DEVICE.start) as usize, data);
        }
        (offset..).step_by(4).zip(data.chunks_mut(4)).for_each(|(at, part)| read_part(self.register(at), 0, part));
    }

    /// The same, by the vCPU that has `memory`.
    pub(super) fn write(&self, memory: &Memory, offset: u64, data: &[u8]) {
        if DEVICE.contains(&offset) {
            return self.common.device.write_config((offset - DEVICE.start) as usize, data);
        }
        (offset..)
            .step_by(4)
            .zip(data.chunks(4))
            .for_each(|(at, part)| self.set_register(memory, at, with_part(0, 0, part)));
    }

    /// The state of a paused device. Changes nothing.
    pub fn save(&self) -> saved::Virtio {
        let Header { command, bar } = *self.header.lock();
        saved::Virtio {
            pci: Some(saved::Pci { command, bar, msix: self.msix.save(self.vectors()) }),
            ..self.common.save()
        }
    }

    pub(super) fn restore(&self, state: &saved::Virtio) -> Result<(), RestoreError> {
        let pci = state.pci.as_ref().ok_or(RestoreError::Impossible("transport"))?;
        self.change_header(|_| Header::new(pci.command, pci.bar));
        self.msix.restore(&pci.msix);
        self.common.restore(state)
    }
}
