//! Tells the guest of functions that come and go. Its ACPI tables have the code for these three registers.

use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use vmm_sys_util::eventfd::EventFd;

use super::{read_part, with_part};
use crate::Registers;

/// Reading either clears it.
const LEAVING: u64 = 0;
const ARRIVED: u64 = 4;
/// The guest writes the bit of a slot that it has let go of.
const EJECTED: u64 = 8;

/// Each has a bit for each slot.
#[derive(Default)]
struct News {
    leaving: u32,
    arrived: u32,
    ejected: u32,
}

/// The bus's hotplug controller.
pub struct Slots {
    line: EventFd,
    news: Mutex<News>,
    changed: Condvar,
}

impl Slots {
    pub(super) fn new(line: EventFd) -> Self {
        Self { line, news: Mutex::default(), changed: Condvar::new() }
    }

    /// What the guest has yet to read: the slots that it is to let go of, and those that have a new function.
    pub(super) fn unread(&self) -> [u32; 2] {
        let news = self.news.lock();
        [news.leaving, news.arrived]
    }

    pub(super) fn tell(&self, [leaving, arrived]: [u32; 2]) {
        let mut news = self.news.lock();
        (news.leaving, news.arrived) = (news.leaving | leaving, news.arrived | arrived);
        news.ejected &= !leaving;
        if leaving | arrived != 0 {
            // Fails only if the eventfd is full, and then an edge is on its way already.
            let _ = self.line.write(1);
        }
    }

    /// Has the guest look at a new function.
    pub fn announce(&self, slot: u8) {
        self.tell([0, 1 << slot]);
    }

    /// Asks it to let go of one, or to forget one that has gone.
    pub fn dismiss(&self, slot: u8) {
        self.tell([1 << slot, 0]);
    }

    /// After that, says whether it has done so by the `deadline`. If not, a request that it has not read is taken back.
    pub fn await_ejection(&self, slot: u8, deadline: Instant) -> bool {
        let (mut news, bit) = (self.news.lock(), 1 << slot);
        self.changed.wait_while_until(&mut news, |news| news.ejected & bit == 0, deadline);
        news.leaving &= !bit;
        news.ejected & bit != 0
    }
}

impl Registers for Slots {
    fn read(&self, offset: u64, data: &mut [u8]) {
        match offset {
            LEAVING => read_part(std::mem::take(&mut self.news.lock().leaving), 0, data),
            ARRIVED => read_part(std::mem::take(&mut self.news.lock().arrived), 0, data),
            _ => {}
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        if offset == EJECTED {
            self.news.lock().ejected |= with_part(0, 0, data);
            self.changed.notify_all();
        }
    }
}
