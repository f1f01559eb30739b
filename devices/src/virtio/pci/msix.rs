//! MSI-X: a message for each cause of an interrupt, which the device's own thread sends.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU16};

use parking_lot::Mutex;

use super::Chipset;
use crate::saved::{self, MsixVector};
use crate::virtio::MOST_LANES;
use crate::virtio::common::Half;
use crate::virtio::interrupt::{Cause, Vectors};

/// An interface's queues, its queue for commands, and the configuration.
const MOST_VECTORS: usize = 2 * MOST_LANES + 2;
const NO_VECTOR: u16 = 0xffff;
const ENABLED: u16 = 1 << 15;
const ALL_MASKED: u16 = 1 << 14;
const CONFIG_CHANGED: u32 = 2;

/// No two queues share a cache line for it.
#[derive(Debug, Default)]
#[repr(align(64))]
struct Entry(Mutex<MsixVector>);

#[derive(Debug)]
pub(super) struct Msix {
    chipset: Arc<dyn Chipset>,
    /// It is read under an entry's lock, and every entry is looked at after it has changed. So no pending message is missed.
    control: AtomicU16,
    table: [Entry; MOST_VECTORS],
    /// The configuration's vector, and then each queue's.
    chosen: [AtomicU16; MOST_VECTORS],
    has_config_changed: AtomicBool,
}

impl Msix {
    pub(super) fn new(chipset: Arc<dyn Chipset>) -> Self {
        let (table, chosen) = (std::array::from_fn(|_| Entry::default()), [const { AtomicU16::new(NO_VECTOR) }; _]);
        Self { chipset, control: 0.into(), table, chosen, has_config_changed: false.into() }
    }

    fn change(&self, entry: &Entry, change: impl FnOnce(&mut MsixVector)) {
        let mut vector = entry.0.lock();
        change(&mut vector);
        if vector.is_pending && vector.is_unmasked && self.control.load(SeqCst) == ENABLED {
            vector.is_pending = false;
            self.chipset.send_message(vector.address, vector.data);
        }
    }

    /// The register, for a table of so many `vectors`.
    pub(super) fn control(&self, vectors: usize) -> u16 {
        self.control.load(SeqCst) | (vectors - 1) as u16
    }

    pub(super) fn set_control(&self, control: u16) {
        self.control.store(control & (ENABLED | ALL_MASKED), SeqCst);
        self.table.iter().for_each(|entry| self.change(entry, |_| {}));
    }

    fn choice(&self, cause: Cause) -> Option<&AtomicU16> {
        self.chosen.get(if let Cause::Queue(number) = cause { number + 1 } else { 0 })
    }

    pub(super) fn vector_of(&self, cause: Cause) -> u16 {
        self.choice(cause).map_or(NO_VECTOR, |vector| vector.load(SeqCst))
    }

    /// The driver reads it back, and so learns of one that is not among the `vectors`.
    pub(super) fn choose(&self, cause: Cause, vector: u16, vectors: usize) {
        self.choice(cause)
            .inspect(|it| it.store(if usize::from(vector) < vectors { vector } else { NO_VECTOR }, SeqCst));
    }

    pub(super) fn table_word(&self, index: usize) -> u32 {
        let Some(vector) = self.table.get(index / 4).map(|entry| *entry.0.lock()) else { return 0 };
        [Half::Low.of(vector.address), Half::High.of(vector.address), vector.data, (!vector.is_unmasked).into()]
            [index % 4]
    }

    pub(super) fn set_table_word(&self, index: usize, word: u32) {
        let Some(entry) = self.table.get(index / 4) else { return };
        self.change(entry, |vector| match index % 4 {
            0 => Half::Low.set(&mut vector.address, word),
            1 => Half::High.set(&mut vector.address, word),
            2 => vector.data = word,
            _ => vector.is_unmasked = word & 1 == 0,
        });
    }

    pub(super) fn pending(&self) -> u64 {
        self.table.iter().rev().fold(0, |bits, entry| bits << 1 | u64::from(entry.0.lock().is_pending))
    }

    /// Reads the status register, which clears it.
    pub(super) fn take_reasons(&self) -> u32 {
        if self.has_config_changed.swap(false, SeqCst) { CONFIG_CHANGED } else { 0 }
    }

    pub(super) fn save(&self, vectors: usize) -> saved::Msix {
        saved::Msix {
            control: self.control.load(SeqCst),
            table: self.table[..vectors].iter().map(|entry| *entry.0.lock()).collect(),
            chosen: self.chosen[..vectors].iter().map(|vector| vector.load(SeqCst)).collect(),
        }
    }

    pub(super) fn restore(&self, state: &saved::Msix) {
        self.table.iter().zip(&state.table).for_each(|(entry, saved)| *entry.0.lock() = *saved);
        self.chosen.iter().zip(&state.chosen).for_each(|(vector, saved)| vector.store(*saved, SeqCst));
        self.set_control(state.control);
    }
}

impl Vectors for Msix {
    fn raise(&self, cause: Cause) {
        if cause == Cause::Config {
            self.has_config_changed.store(true, SeqCst);
        }
        if let Some(entry) = self.table.get(usize::from(self.vector_of(cause))) {
            self.change(entry, |vector| vector.is_pending = true);
        }
    }

    /// A queue's message has reached its processor by the time that the device is paused, so it needs no reason.
    fn reasons(&self) -> u32 {
        if self.has_config_changed.load(SeqCst) { CONFIG_CHANGED } else { 0 }
    }

    fn repeat(&self, reasons: u32) {
        if reasons & CONFIG_CHANGED != 0 {
            self.raise(Cause::Config);
        }
    }

    fn reset(&self) {
        self.take_reasons();
        self.chosen.iter().for_each(|vector| vector.store(NO_VECTOR, SeqCst));
        self.table.iter().for_each(|entry| entry.0.lock().is_pending = false);
    }
}
