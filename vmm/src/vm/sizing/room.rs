//! The port that tells the guest's agent whether more memory will come, so that it can make programs wait for it.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use bellows_agent::protocol::AT_FULL_SIZE;
use bellows_devices::Registers;
use guest_mm::ByteSize;

#[derive(Clone, Copy)]
pub(in crate::vm) enum Room {
    /// Auto size is off.
    Fixed,
    /// All that can be plugged is.
    Full,
    /// The guest grows as it needs to. It may count on what it has available, or on so much of that.
    Elastic(Option<ByteSize>),
}

impl Room {
    fn encode(self) -> u32 {
        let (least, most) = (AT_FULL_SIZE + 1, u32::MAX - 1);
        match self {
            Self::Fixed => u32::MAX,
            Self::Full => AT_FULL_SIZE,
            Self::Elastic(None) => most,
            Self::Elastic(Some(size)) => size.mib().clamp(least.into(), most.into()) as u32,
        }
    }
}

/// Relaxed: a stale value only costs a further press of the key, or a tick.
pub(in crate::vm) struct RoomPort {
    room: AtomicU32,
    last_read: AtomicU32,
}

impl RoomPort {
    pub(in crate::vm) fn new(auto_size: bool) -> Self {
        let room = if auto_size { Room::Elastic(None) } else { Room::Fixed };
        Self { room: room.encode().into(), last_read: Room::Fixed.encode().into() }
    }

    pub(super) fn announce(&self, room: Room) {
        self.room.store(room.encode(), Relaxed);
    }

    /// Whether the agent has yet to learn that auto size is on. Until then it does not look.
    pub(super) fn is_news(&self) -> bool {
        [&self.last_read, &self.room].map(|it| it.load(Relaxed) == Room::Fixed.encode()) == [true, false]
    }
}

impl Registers for RoomPort {
    fn read(&self, _: u64, data: &mut [u8]) {
        let room = self.room.load(Relaxed);
        self.last_read.store(room, Relaxed);
        data.iter_mut().zip(room.to_le_bytes()).for_each(|(byte, value)| *byte = value);
    }

    fn write(&self, _: u64, _: &[u8]) {}
}
