//! Sharing again what a restored or forked guest has copied and not changed. The search runs beside the guest, which pauses for each batch.

use std::time::{Duration, Instant};

use guest_mm::{BlockPages, ByteSize};

use super::Vm;
use crate::Error;

/// A pause ends after the block with which it reaches either.
const BATCH: ByteSize = ByteSize::from_mib(1);
const MOST_BLOCKS: usize = 32;
/// Nobody has asked for these pauses, so none waits longer for a vCPU or a device.
const PATIENCE: Duration = Duration::from_millis(50);
/// Between two, the guest runs for so many times as long.
const RESPITE: u32 = 9;

impl Vm {
    /// Returns how much it has freed. `None` if the VM would not pause at once, which leaves the rest as it is.
    pub(crate) fn share_again(&self) -> Result<Option<ByteSize>, Error> {
        let mut found = self.space.needless_copies().take_while(|_| !self.has_ended());
        let (mut freed, mut next) = (ByteSize::ZERO, Instant::now());
        loop {
            let mut batch = Vec::<BlockPages>::new();
            while batch.len() < MOST_BLOCKS && batch.iter().map(|pages| pages.size()).sum::<ByteSize>() < BATCH {
                let Some(pages) = found.next() else { break };
                batch.push(pages?);
            }
            if batch.is_empty() {
                return Ok(Some(freed));
            }
            std::thread::sleep(next.saturating_duration_since(Instant::now()));
            let Some(hold) = self.hold_within(PATIENCE) else { return Ok(None) };
            self.check_memory_file()?;
            for pages in batch {
                freed = freed.saturating_add(self.space.share_again(pages)?);
            }
            next = Instant::now() + hold.end() * RESPITE;
        }
    }
}
