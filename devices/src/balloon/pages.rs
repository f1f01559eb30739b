//! The inflate and deflate queues.

use std::sync::Arc;

use guest_mm::{Arena, ByteSize, Gfn, PageRange};
use parking_lot::Mutex;

use super::statistics::Poller;
use super::{Hinting, MUST_TELL_HOST, PAGE_POISON, STATISTICS, State, Tally};
use crate::Operation;
use crate::complaint::complain;
use crate::virtio::{Fault, Features, Job, Memory, Progress, Request, Virtqueue};

/// Inflate and deflate, which come first. The queues of statistics and of hints follow them.
pub(super) const QUEUES: usize = 2;

/// The longest list of page numbers that is read. Linux sends 1 KiB.
const LONGEST: ByteSize = ByteSize::new(64 << 10);

pub(super) struct Pages {
    /// Whether the guest deflates a page before it uses it again. Only then may a discard wait (I2).
    tells_host: bool,
    /// Whether it expects free pages to keep its poison value.
    poisons: bool,
    statistics: Option<Poller>,
    hinting: Option<Arc<Hinting>>,
    state: Arc<Mutex<State>>,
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
    pub(super) fn new(
        state: Arc<Mutex<State>>,
        tally: Arc<Tally>,
        features: Features,
        hinting: Option<Arc<Hinting>>,
    ) -> Self {
        let statistics = features.has(STATISTICS).then(|| Poller::new(state.clone(), tally.clone()));
        Self {
            tells_host: features.has(MUST_TELL_HOST),
            poisons: features.has(PAGE_POISON),
            statistics,
            hinting,
            state,
            tally,
        }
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
        let (mut progress, mut further) = (Progress::Idle(None), queues.iter_mut().skip(QUEUES));
        if let Some((statistics, queue)) = self.statistics.iter_mut().zip(&mut further).next() {
            progress = statistics.step(memory.arena(), queue)?;
        }
        if let Some((hinting, queue)) = self.hinting.as_ref().zip(further.next()) {
            let keeps_contents = self.poisons && self.state.lock().poison != 0;
            progress = progress.and(hinting.step(memory, queue, keeps_contents)?);
        }
        Ok(progress.and(self.serve(memory, queues)?))
    }

    fn step_briefly(&mut self, memory: &Memory, queues: &mut [Virtqueue]) -> Result<Progress, Fault> {
        if self.tells_host { self.serve(memory, queues) } else { Ok(Progress::Busy) }
    }
}
