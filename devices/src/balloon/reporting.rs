//! Free page reports. The guest reuses a reported page without asking, so the discard is done
//! before the report goes back (I2).

use std::sync::Arc;
use std::time::Instant;

use guest_mm::{ByteSize, PageRange, Paging};
use parking_lot::Mutex;

use super::{State, Tally};
use crate::Operation;
use crate::complaint::complain;
use crate::virtio::{Fault, Job, Memory, Progress, Request, Virtqueue};

pub(super) struct Reports {
    pub(super) state: Arc<Mutex<State>>,
    pub(super) tally: Arc<Tally>,
    /// Whether the guest expects free pages to keep its poison value.
    pub(super) poisons: bool,
}

impl Reports {
    /// Returns the size of the report, if all of it has been discarded.
    fn discard(&self, memory: &Memory, request: &Request) -> Option<ByteSize> {
        if self.poisons && self.state.lock().poison != 0 {
            complain!("balloon: reported pages stay resident, because the guest poisons its free memory");
            return None;
        }
        if self.poisons && (memory.space().paging() == Paging::File || memory.space().has_loans()) {
            complain!(
                "balloon: reported pages stay resident, because the guest expects zeros and would get the snapshot's bytes"
            );
            return None;
        }
        let buffers =
            request.buffers().map_err(|flaw| complain!("balloon: ignored a free page report: {flaw}")).ok()?;
        // Part of a page is never taken for the whole.
        let ranges: Vec<_> = buffers.iter().filter_map(|buffer| PageRange::new(buffer.at, buffer.size).ok()).collect();
        match memory.observe(Operation::Report, |arena| arena.discard(&ranges), |_| ranges.clone()) {
            Ok(0) if ranges.len() == buffers.len() => return Some(ranges.iter().map(|range| range.size()).sum()),
            Ok(_) => complain!("balloon: ignored reported ranges that are not whole pages of the guest's memory"),
            Err(error) => memory.fail(error),
        }
        None
    }
}

impl Job for Reports {
    fn step(&mut self, memory: &Memory, queues: &mut [Virtqueue]) -> Result<Progress, Fault> {
        let Some(request) = queues[0].pop(memory.arena())? else { return Ok(Progress::Idle(None)) };
        self.tally.free_page_report_count.add(1);
        let size = request.buffers().map_or(ByteSize::ZERO, |buffers| buffers.iter().map(|it| it.size).sum());
        self.state.lock().overlap.report_opened(size, Instant::now());
        match self.discard(memory, &request) {
            Some(size) => self.tally.free_page_report_freed.add(size.bytes()),
            None => self.tally.free_page_report_fails.add(1),
        }
        let completed = queues[0].complete(memory.arena(), request, 0);
        self.state.lock().overlap.report_closed(Instant::now());
        completed.map(|()| Progress::Busy)
    }
}
