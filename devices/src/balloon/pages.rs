//! The inflate and deflate queues.

use std::sync::Arc;

use guest_mm::{Arena, ByteSize, Gfn, PageRange};
use parking_lot::Mutex;

use super::statistics::Poller;
use super::{State, Tally};
use crate::Operation;
use crate::complaint::complain;
use crate::virtio::{Fault, Job, Memory, Progress, Request, Virtqueue};

/// Inflate and deflate, which come first. The queue of the statistics follows them.
pub(super) const QUEUES: usize = 2;

/// The longest list of page numbers that is read. Linux sends 1 KiB.
const LONGEST: ByteSize = ByteSize::new(64 << 10);

pub(super) struct Pages {
    /// Whether the guest deflates a page before it uses it again. Only then may a discard wait (I2).
    tells_host: bool,
    statistics: Poller,
    tally: Arc<Tally>,
}

fn page_numbers(bytes: &[u8]) -> Vec<Gfn> {
    bytes.as_chunks().0.iter().map(|&number| u32::from_le_bytes(number).into()).collect()
}

/// The pages as ascending runs.
fn runs(pages: &[Gfn]) -> Vec<PageRange> {
    let mut pages = pages.to_vec();
    pages.sort_unstable();
    pages.dedup();
    let range = |run: &[Gfn]| PageRange::new(run[0].gpa(), ByteSize::from_pages(run.len() as u64));
    pages.chunk_by(|a, b| a.get() + 1 == b.get()).map(|run| range(run).expect("32-bit page numbers fit")).collect()
}

impl Pages {
    pub(super) fn new(state: Arc<Mutex<State>>, tally: Arc<Tally>, tells_host: bool) -> Self {
        Self { tells_host, statistics: Poller::new(state, tally.clone()), tally }
    }

    fn inflate(&self, memory: &Memory, request: &Request) {
        self.tally.inflate_count.add(1);
        let pages = match request.read(memory.arena(), LONGEST) {
            Ok(bytes) => page_numbers(&bytes),
            Err(flaw) => return complain!("balloon: ignored an inflate request: {flaw}"),
        };
        let inflate =
            |arena: Arena<'_>| if self.tells_host { Ok(arena.inflate(&pages)) } else { arena.discard(&runs(&pages)) };
        match memory.observe(Operation::Inflate, inflate, |_| runs(&pages)) {
            Ok(0) => {}
            Ok(refused) => complain!("balloon: ignored {refused} pages that are not the guest's to give"),
            Err(error) => memory.fail(error),
        }
    }

    fn deflate(&self, memory: &Memory, request: &Request) {
        self.tally.deflate_count.add(1);
        match request.read(memory.arena(), LONGEST) {
            Ok(bytes) => {
                let pages = page_numbers(&bytes);
                memory.observe(Operation::Deflate, |arena| arena.deflate(&pages), |()| runs(&pages));
            }
            Err(flaw) => {
                // The guest is about to use some pages, and there is no telling which (I1).
                complain!("balloon: gave every page back for a deflate request: {flaw}");
                memory.space().reset_balloon();
            }
        }
    }

    /// Serves a request of each queue.
    fn serve(&self, memory: &Memory, queues: &mut [Virtqueue]) -> Result<Progress, Fault> {
        let mut progress = Progress::Idle(None);
        for (queue, serve) in queues.iter_mut().zip([Self::inflate, Self::deflate]) {
            if let Some(request) = queue.pop(memory.arena())? {
                serve(self, memory, &request);
                queue.complete(memory.arena(), request, 0)?;
                progress = Progress::Busy;
            }
        }
        Ok(progress)
    }
}

impl Job for Pages {
    fn step(&mut self, memory: &Memory, queues: &mut [Virtqueue]) -> Result<Progress, Fault> {
        let progress = match queues.get_mut(QUEUES) {
            Some(queue) => self.statistics.step(memory.arena(), queue)?,
            None => Progress::Idle(None),
        };
        Ok(progress.and(self.serve(memory, queues)?))
    }

    fn step_briefly(&mut self, memory: &Memory, queues: &mut [Virtqueue]) -> Result<Progress, Fault> {
        if self.tells_host { self.serve(memory, queues) } else { Ok(Progress::Busy) }
    }
}
