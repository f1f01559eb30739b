//! Freeing what the guest hints as free.
//!
//! The guest may take a hinted page back before the hint is even read. It cannot use the page without writing to it, and writes are
//! logged from before the run is asked for. So a page goes only if it is not in that log, or is all zeros, which a discard does not
//! change (I1). Linux writes those zeros as it takes a page to hint, if it has `init_on_alloc`.
//!
//! The VM pauses for each batch, from the reading of the log until the discard is done.

use std::sync::{Arc, Weak};
use std::thread::Builder;
use std::time::Duration;

use bellows_confine::process::one_line;
use bellows_devices::balloon::{HintRun, Hinting};
use guest_mm::{AddressSpace, Arena, ArenaId, ByteSize, Gfn, PageRange, PageSet, Paging};
use vm_memory::Bytes;

use super::Vm;
use crate::Error;
use crate::config::ConfigError;
use crate::error::host_call;

const LEAST_BATCH: ByteSize = ByteSize::from_mib(64);
/// Each reads the whole log, so a large guest has larger ones.
const MOST_BATCHES: u64 = 256;
/// How long a batch may take to fill, and the time between looks at a paused VM.
const PATIENCE: Duration = Duration::from_millis(200);
const PAGE: usize = ByteSize::PAGE.bytes() as usize;

/// The parts of `hint` that hold nothing of the guest's, whether or not it has taken them back.
fn unused(arena: Arena<'_>, hint: PageRange, written: &PageSet, trusts_zeros: bool) -> Vec<PageRange> {
    let mut bytes = [0; PAGE];
    let mut is_zeros =
        |page: Gfn| arena.access().read_slice(&mut bytes, page.gpa().into()).is_ok() && bytes == [0; PAGE];
    let pages = Vec::from_iter(hint.iter().filter(|&page| !written.contains(page) || trusts_zeros && is_zeros(page)));
    let range_of = |run: &[Gfn]| PageRange::new(run[0].gpa(), ByteSize::from_pages(run.len() as u64));
    let runs = pages.chunk_by(|page, next| page.gpa().get() + PAGE as u64 == next.gpa().get());
    runs.map(|run| range_of(run).expect("it is part of a range")).collect()
}

/// Until the run is over, or the VM has gone.
fn serve(vm: &Weak<Vm>, hinting: &Hinting, run: HintRun, batch: ByteSize) -> Option<()> {
    let mut put_off = None;
    while let Some(hints) = put_off.take().or_else(|| hinting.take(run, batch, PATIENCE)) {
        let freed = vm.upgrade()?.free_hinted(run, &hints);
        match freed {
            Ok(Some(freed)) => hinting.count_freed(freed),
            Ok(None) => {
                put_off = Some(hints);
                std::thread::sleep(PATIENCE);
            }
            Err(error) => tracing::warn!("hinted pages stay resident: {}", one_line(&error)),
        }
    }
    let vm = vm.upgrade()?;
    vm.end_log_for_hints(&mut vm.lineage().log, run);
    Some(())
}

impl Vm {
    pub(crate) fn hinting(&self) -> Result<&Arc<Hinting>, Error> {
        self.balloon()?.hinting().ok_or(Error::NoDevice("free page hinting (free_page_hinting)"))
    }

    /// Asks the guest for its free pages, and returns at once. The thread that frees them has the caller's rights.
    pub(crate) fn start_hinting(self: &Arc<Self>, acknowledges: bool) -> Result<(), Error> {
        let hinting = self.hinting()?.clone();
        if !self.balloon()?.gives_hints() {
            return Err(Error::NoDriver("virtio_balloon"));
        }
        if self.space.has_untrapped_faults() {
            self.recall(AddressSpace::trap_all_faults)?;
        }
        if self.space.paging() == Paging::File {
            let flaw = "a freed page would read as the snapshot's, since no userfaultfd can take this memory over: see `bellows doctor`";
            return Err(ConfigError::Value(flaw.into()).into());
        }
        let mut lineage = self.lineage();
        let run = self.log_for_hints(&mut lineage.log, || hinting.start(acknowledges))?;
        let (vm, theirs) = (Arc::downgrade(self), hinting.clone());
        let batch = LEAST_BATCH.max(ByteSize::from_pages(self.memory_file_size().pages() / MOST_BATCHES));
        let thread = Builder::new().name("hints".into()).spawn(move || _ = serve(&vm, &theirs, run, batch));
        thread.map(drop).map_err(|error| {
            hinting.stop();
            self.end_log_for_hints(&mut lineage.log, run);
            host_call("start a thread")(error)
        })
    }

    /// Returns how much it has freed. `None` while the owner has the VM paused, since two saves of one pause must be equal.
    fn free_hinted(&self, run: HintRun, hints: &[PageRange]) -> Result<Option<ByteSize>, Error> {
        if hints.is_empty() {
            return Ok(Some(ByteSize::ZERO));
        }
        let mut lineage = self.lineage();
        let free = |was_running: bool| {
            if !was_running {
                return Ok(None);
            }
            // Another run has begun, and with it another log.
            let Some(written) = self.written_during(&mut lineage.log, run)? else { return Ok(Some(ByteSize::ZERO)) };
            let arena = self.space.arena(ArenaId(0));
            // A cold page takes no memory, and reading it might wait for the store.
            let has_cold_pages = |hint| self.space.occupancy(hint).is_ok_and(|it| it.cold > ByteSize::ZERO);
            // A handler may fill a discarded page from its file again.
            let trusts_zeros = |hint| self.space.paging() != Paging::External && !has_cold_pages(hint);
            let unused =
                Vec::from_iter(hints.iter().flat_map(|&hint| unused(arena, hint, written, trusts_zeros(hint))));
            let refused = ByteSize::from_pages(arena.discard(&unused)?);
            Ok(Some(unused.iter().map(|range| range.size()).sum::<ByteSize>().saturating_sub(refused)))
        };
        self.at_rest(free)?
    }
}
