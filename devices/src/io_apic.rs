//! An I/O APIC that turns each line into a message, for machines whose APIC ids are too wide for KVM's own.
//!
//! It only keeps the table. KVM delivers by the routes that follow from that, so no interrupt passes through here. All lines are edges.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::Registers;
use crate::bus::{read_part, with_part};
use crate::saved::{self, RestoreError};

/// The inputs.
pub const LINES: usize = 24;

/// Offsets in its page: the number of a register, and the window to that.
const SELECT: u64 = 0;
const WINDOW: u64 = 0x10;

const ID: u8 = 0;
const VERSION: u8 = 1;
const TABLE: u8 = 0x10;

const MASKED: u64 = 1 << 16;
/// An entry's delivery status and remote IRR, which are never set.
const READ_ONLY: u64 = 1 << 12 | 1 << 14;

/// A message-signalled interrupt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    /// Bits 12 to 19 are the low part of the APIC id, and bits 5 to 11 the rest.
    pub address: u64,
    /// The vector, and the mode of delivery.
    pub data: u32,
}

impl Message {
    /// `None` while the line is masked.
    fn of(entry: u64) -> Option<Self> {
        let (destination, is_logical) = (entry >> 49, entry >> 11 & 1);
        (entry & MASKED == 0)
            .then_some(Self { address: 0xfee0_0000 | destination << 5 | is_logical << 2, data: entry as u32 & 0x7ff })
    }
}

/// What delivers the interrupts.
pub trait Router: Send + Sync {
    /// From now on each line sends its message, if it has one.
    fn route(&self, lines: [Option<Message>; LINES]);
    /// Sends one now.
    fn send(&self, message: Message);
}

struct State {
    selected: u8,
    id: u8,
    entries: [u64; LINES],
}

/// The device.
pub struct IoApic {
    router: Arc<dyn Router>,
    state: Mutex<State>,
}

impl State {
    /// The line whose entry is selected, and where that half starts in it.
    fn half(&self) -> Option<(usize, u32)> {
        let place = self.selected.checked_sub(TABLE)?;
        Some((usize::from(place / 2), u32::from(place % 2) * 32)).filter(|&(line, _)| line < LINES)
    }

    fn register(&self) -> u32 {
        match self.selected {
            ID => u32::from(self.id) << 24,
            VERSION => (LINES as u32 - 1) << 16 | 0x11,
            _ => self.half().map_or(0, |(line, shift)| (self.entries[line] >> shift) as u32),
        }
    }
}

impl IoApic {
    /// With every line masked.
    pub fn new(router: Arc<dyn Router>) -> Self {
        Self { router, state: Mutex::new(State { selected: 0, id: 0, entries: [MASKED; LINES] }) }
    }

    /// Its registers.
    pub fn save(&self) -> saved::IoApic {
        let State { selected, id, entries } = *self.state.lock();
        saved::IoApic { selected, id, entries: entries.into() }
    }

    /// Takes those over.
    pub fn restore(&self, saved: &saved::IoApic) -> Result<(), RestoreError> {
        let entries: [_; LINES] =
            saved.entries[..].try_into().map_err(|_| RestoreError::Impossible("number of lines"))?;
        *self.state.lock() = State { selected: saved.selected, id: saved.id, entries };
        self.router.route(entries.map(Message::of));
        Ok(())
    }
}

impl Registers for IoApic {
    fn read(&self, offset: u64, data: &mut [u8]) {
        match (self.state.lock(), offset) {
            (state, SELECT) => read_part(state.selected.into(), 0, data),
            (state, WINDOW) => read_part(state.register(), 0, data),
            _ => {}
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        let mut state = self.state.lock();
        let word = with_part(state.register(), 0, data);
        match (offset, state.half()) {
            (SELECT, _) => state.selected = word as u8,
            (WINDOW, None) if state.selected == ID => state.id = (word >> 24) as u8 & 0xf,
            (WINDOW, Some((line, shift))) => {
                let entry = &mut state.entries[line];
                let before = Message::of(*entry);
                *entry = (*entry & !(0xffff_ffff << shift) | u64::from(word) << shift) & !READ_ONLY;
                let after = Message::of(*entry);
                if before != after {
                    self.router.route(state.entries.map(Message::of));
                }
                // Linux masks a line while it moves it, and an edge that came meanwhile would be lost. One too many does no harm.
                after.filter(|_| before.is_none()).into_iter().for_each(|message| self.router.send(message));
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Witness {
        routes: Mutex<[Option<Message>; LINES]>,
        sent: Mutex<Vec<Message>>,
    }

    impl Router for Witness {
        fn route(&self, lines: [Option<Message>; LINES]) {
            *self.routes.lock() = lines;
        }

        fn send(&self, message: Message) {
            self.sent.lock().push(message);
        }
    }

    fn set(device: &IoApic, register: u8, word: u32) -> u32 {
        let mut data = [0; 4];
        device.write(SELECT, &[register]);
        device.write(WINDOW, &word.to_le_bytes());
        device.read(WINDOW, &mut data);
        u32::from_le_bytes(data)
    }

    #[test]
    fn a_line_reaches_a_wide_id_loses_no_edge_to_its_mask_and_survives_a_save() {
        let witness = Arc::new(Witness::default());
        let (device, line) = (IoApic::new(witness.clone()), TABLE + 2 * 5);
        // The APIC id is 0x3fe.
        set(&device, line + 1, 0xfe06_0000);
        assert_eq!(*witness.routes.lock(), [None; LINES]);
        let message = Message { address: 0xfeef_e060, data: 0x31 };
        for (low, routed, sent) in
            [(0x31, Some(message), 1), (0x1_0031, None, 1), (0x31, Some(message), 2), (0x31, Some(message), 2)]
        {
            assert_eq!(set(&device, line, low), low);
            assert_eq!((witness.routes.lock()[5], witness.sent.lock().clone()), (routed, vec![message; sent]));
        }
        let later = Arc::new(Witness::default());
        IoApic::new(later.clone()).restore(&device.save()).unwrap();
        assert_eq!(*later.routes.lock(), *witness.routes.lock());
    }

    #[test]
    fn i9_every_register_takes_any_word() {
        let device = IoApic::new(Arc::new(Witness::default()));
        let read = Vec::from_iter((0..=u8::MAX).map(|register| set(&device, register, u32::MAX)));
        assert_eq!(read[..3], [0xf00_0000, 0x17_0011, 0]);
        assert_eq!(read[0x3e..0x41], [0xffff_afff, u32::MAX, 0]);
    }
}
