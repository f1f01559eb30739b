//! An interface's queue for commands, of which there is one: on how many pairs of queues the driver receives.

use std::sync::atomic::Ordering::SeqCst;

use virtio_bindings::virtio_net::{VIRTIO_NET_CTRL_MQ, VIRTIO_NET_CTRL_MQ_VQ_PAIRS_SET, VIRTIO_NET_ERR, VIRTIO_NET_OK};

use super::Shared;
use crate::virtio::{Fault, Memory, Progress, Ring};

const SET_PAIRS: [u8; 2] = [VIRTIO_NET_CTRL_MQ as u8, VIRTIO_NET_CTRL_MQ_VQ_PAIRS_SET as u8];

impl Shared {
    /// Has the host put frames only into those of the tap's queues that somebody reads.
    pub(super) fn steer(&self) {
        let active = usize::from(self.active_pairs.load(SeqCst));
        self.taps.iter().enumerate().skip(1).for_each(|(pair, tap)| tap.set_receiving(pair < active));
    }

    /// For a driver that has set up so many `pairs`.
    pub(super) fn obey(&self, ring: &mut Ring<'_, '_>, memory: &Memory, pairs: u16) -> Result<Progress, Fault> {
        let Some(request) = ring.pop()? else { return Ok(Progress::Idle(None)) };
        let mut command = [0; 4];
        let is_read = request.read_at(&memory.arena().access(), 0, &mut command).is_ok();
        let wanted = u16::from_le_bytes([command[2], command[3]]);
        let is_valid = is_read && command[..2] == SET_PAIRS && (1..=pairs).contains(&wanted);
        if is_valid {
            self.active_pairs.store(wanted, SeqCst);
            self.steer();
        }
        let status = if is_valid { VIRTIO_NET_OK } else { VIRTIO_NET_ERR };
        let written = request.reply(memory.arena(), &[status as u8]).map_or(0, |()| 1);
        ring.stage(request, written).map(|()| Progress::Busy)
    }
}
