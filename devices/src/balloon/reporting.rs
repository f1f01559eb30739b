//! Free page reports. The guest reuses a reported page without asking, so the discard is done
//! before the report goes back (I2).

use std::sync::Arc;

use guest_mm::PageRange;
use parking_lot::Mutex;

use super::State;
use crate::Operation;
use crate::complaint::complain;
use crate::virtio::{Fault, Job, Memory, Progress, Request, Virtqueue};

pub(super) struct Reports {
    pub(super) state: Arc<Mutex<State>>,
    /// Whether the guest expects free pages to keep its poison value.
    pub(super) poisons: bool,
}

impl Reports {
    fn discard(&self, memory: &Memory, request: &Request) {
        if self.poisons && self.state.lock().poison != 0 {
            return complain!("balloon: reported pages stay resident, because the guest poisons its free memory");
        }
        let buffers = match request.buffers() {
            Ok(buffers) => buffers,
            Err(flaw) => return complain!("balloon: ignored a free page report: {flaw}"),
        };
        // Part of a page is never taken for the whole.
        let ranges: Vec<_> = buffers.iter().filter_map(|buffer| PageRange::new(buffer.at, buffer.size).ok()).collect();
        match memory.observe(Operation::Report, |arena| arena.discard(&ranges), |_| ranges.clone()) {
            Ok(0) if ranges.len() == buffers.len() => {}
            Ok(_) => complain!("balloon: ignored reported ranges that are not whole pages of the guest's memory"),
            Err(error) => memory.fail(error),
        }
    }
}

impl Job for Reports {
    fn step(&mut self, memory: &Memory, queues: &mut [Virtqueue]) -> Result<Progress, Fault> {
        let Some(request) = queues[0].pop(memory.arena())? else { return Ok(Progress::Idle(None)) };
        self.discard(memory, &request);
        queues[0].complete(memory.arena(), request, 0)?;
        Ok(Progress::Busy)
    }
}
