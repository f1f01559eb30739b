//! Tells a restored guest that its connections are gone, by a transport reset event.
//!
//! Linux ends every connection that it has when it gets to the event, even one that is newer. So the
//! guest gets no packet until it has dealt with the event, which shows in its giving the buffer back.

use std::time::{Duration, Instant};

use guest_mm::Arena;

use crate::complaint::complain;
use crate::virtio::{Fault, Ring, Virtqueue};

const TRANSPORT_RESET: [u8; 4] = 0u32.to_le_bytes();
/// For a driver that never gives the buffer back.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(super) enum Severance {
    Untold,
    Told {
        /// The buffers that were left in the event queue.
        spare: usize,
        until: Instant,
    },
    Over,
}

/// Looking past the last buffer also has the driver ring the doorbell for its next.
fn count_buffers(ring: &mut Ring<'_, '_>) -> Result<usize, Fault> {
    let buffers: Vec<_> = (0..ring.size()).map_while(|_| ring.pop().transpose()).collect::<Result<_, _>>()?;
    let count = buffers.len();
    ring.put_back(buffers);
    Ok(count)
}

impl Severance {
    /// Returns the time until which packets for the guest are held back, if they are.
    pub(super) fn step(&mut self, arena: Arena<'_>, events: &mut Virtqueue) -> Result<Option<Instant>, Fault> {
        *self = match *self {
            Self::Untold => Self::tell(arena, events)?,
            Self::Told { spare, until }
                if Instant::now() < until && count_buffers(&mut events.open(arena)?)? <= spare =>
            {
                *self
            }
            _ => Self::Over,
        };
        Ok(if let Self::Told { until, .. } = *self { Some(until) } else { None })
    }

    /// A driver that takes no event learns of each connection's end when it next uses it.
    fn tell(arena: Arena<'_>, events: &mut Virtqueue) -> Result<Self, Fault> {
        let mut ring = events.open(arena)?;
        let Some(buffer) = ring.pop()? else { return Ok(Self::Over) };
        let (next, written) = match buffer.reply(arena, &TRANSPORT_RESET) {
            Ok(()) => (
                Self::Told { spare: count_buffers(&mut ring)?, until: Instant::now() + PATIENCE },
                TRANSPORT_RESET.len(),
            ),
            Err(flaw) => {
                complain!("vsock: cannot use a buffer for an event: {flaw}");
                (Self::Over, 0)
            }
        };
        ring.stage(buffer, written)?;
        ring.publish().map(|()| next)
    }
}
