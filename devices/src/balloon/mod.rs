//! virtio-balloon: the guest hands pages over on request, reports or hints free ones, and sends statistics.
//!
//! Threads: one for inflate, deflate, statistics and hints, which must see the guest's requests in its
//! order, and one for free page reports, which wait for their discards. A vCPU serves its own inflate
//! or deflate in the place of the first, where that one is idle and the discard may wait.

mod hinting;
mod overlap;
mod pages;
mod reporting;
mod size;
mod statistics;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use guest_mm::ByteSize;
use parking_lot::Mutex;
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;

pub use hinting::{HintRun, Hinting};
pub use statistics::Statistics;

use crate::Counts;
use crate::complaint::complain;
use crate::counts::counts;
use crate::saved::{self, RestoreError};
use crate::threads::Kind;
use crate::virtio::{Device, Features, Interrupt, Memory, Request, Virtqueue, Worker};
use overlap::Overlap;
use size::Size;

const MUST_TELL_HOST: u32 = 0;
const STATISTICS: u32 = 1;
const DEFLATE_ON_OOM: u32 = 2;
const HINTING: u32 = 3;
const PAGE_POISON: u32 = 4;
const REPORTING: u32 = 5;

/// Offsets in the configuration space, whose four fields have 32 bits each.
const TARGET_AT: usize = 0;
const ACTUAL_AT: usize = 4;
const POISON_AT: usize = 12;

/// What a balloon offers its driver.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Options {
    /// The size to ask for from the start.
    pub target: ByteSize,
    /// Lets the guest take pages back rather than kill a process.
    pub deflate_on_oom: bool,
    /// How often to ask for statistics, if at all, for as long as they are [heeded](Balloon::heed_statistics).
    pub statistics_interval: Option<Duration>,
    /// Lets the owner ask for free page hints.
    pub hinting: bool,
    /// Turns free page reporting on, and gives its thread an arena.
    pub reporting: Option<Memory>,
}

counts!(Tally {
    inflate_count,
    deflate_count,
    stats_updates_count,
    stats_update_fails,
    free_page_report_count,
    free_page_report_freed,
    free_page_report_fails,
    free_page_hint_count,
    free_page_hint_freed,
    free_page_hint_fails,
});

/// What the registers, the threads and the owner share.
#[derive(Default)]
struct State {
    size: Size,
    /// Present while the driver is up.
    features: Option<Features>,
    /// What the guest fills free pages with, and expects to find in reported ones.
    poison: u32,
    statistics_interval: Option<Duration>,
    statistics: Statistics,
    /// Ask for them now, whatever the interval.
    statistics_wanted: bool,
    /// How often the interval has passed since somebody has shown an interest in them.
    unheeded_intervals: u32,
    /// The guest's buffer for them, and when it came.
    statistics_buffer: Option<(Request, Instant)>,
    overlap: Overlap,
}

/// The balloon device.
pub struct Balloon {
    offered: Features,
    state: Arc<Mutex<State>>,
    tally: Arc<Tally>,
    interrupt: Arc<Interrupt>,
    hinting: Option<Arc<Hinting>>,
    memory: Memory,
    pages: Worker,
    reporting: Option<Worker>,
}

impl Balloon {
    /// The largest target that the device can express.
    pub const MAX_TARGET: ByteSize = ByteSize::from_pages(u32::MAX as u64);

    /// A balloon that no driver has started yet.
    pub fn new(options: Options, memory: Memory, interrupt: Arc<Interrupt>) -> io::Result<Self> {
        let offered = Features::default()
            .with(MUST_TELL_HOST, true)
            .with(PAGE_POISON, true)
            .with(STATISTICS, options.statistics_interval.is_some())
            .with(DEFLATE_ON_OOM, options.deflate_on_oom)
            .with(HINTING, options.hinting)
            .with(REPORTING, options.reporting.is_some());
        let size = Size::new(options.target);
        let state = State { size, statistics_interval: options.statistics_interval, ..State::default() };
        let tally = Arc::<Tally>::default();
        Ok(Self {
            offered,
            state: Arc::new(Mutex::new(state)),
            hinting: options.hinting.then(|| Hinting::new(tally.clone(), interrupt.clone()).into()),
            tally,
            interrupt,
            pages: Worker::new(Kind::Memory, "balloon".into(), memory.clone())?,
            reporting: options
                .reporting
                .map(|memory| Worker::new(Kind::Memory, "page reports".into(), memory))
                .transpose()?,
            memory,
        })
    }

    /// Whether the guest's driver is up.
    pub fn is_driven(&self) -> bool {
        self.state.lock().features.is_some()
    }

    /// Asks the guest for a size, of at most [`Self::MAX_TARGET`].
    pub fn set_target(&self, target: ByteSize) {
        self.state.lock().size.request(target);
        self.interrupt.config_changed();
    }

    /// The size that was asked for.
    pub fn target(&self) -> ByteSize {
        self.state.lock().size.requested()
    }

    /// The size that the guest works towards: less than the target once it has run out of memory.
    pub fn goal(&self) -> ByteSize {
        ByteSize::from_pages(self.state.lock().size.shown.into())
    }

    /// The size that the guest says it has reached.
    pub fn actual(&self) -> ByteSize {
        self.state.lock().size.actual()
    }

    /// Asks for statistics now, and this often from then on. Has no effect if they were not offered.
    pub fn set_statistics_interval(&self, interval: Duration) {
        let mut state = self.state.lock();
        (state.statistics_interval, state.statistics_wanted, state.unheeded_intervals) = (Some(interval), true, 0);
        self.pages.wake();
    }

    /// Asks for statistics now. Has no effect if they were not offered.
    pub fn ask_for_statistics(&self) {
        self.state.lock().statistics_wanted = true;
        self.pages.wake();
    }

    /// Keeps the statistics coming, which stop after three intervals without this call, so that an idle guest is left alone. Says
    /// whether they are overdue for that, in which case new ones are on their way.
    pub fn heed_statistics(&self) -> bool {
        let mut state = self.state.lock();
        let have_stopped = std::mem::take(&mut state.unheeded_intervals) >= statistics::UNHEEDED_INTERVALS;
        have_stopped.then(|| self.pages.wake());
        have_stopped && state.statistics.age() >= state.statistics_interval
    }

    /// The largest free page report around the time of the latest statistics, which may count its pages as used.
    pub fn largest_report(&self) -> ByteSize {
        self.state.lock().overlap.largest()
    }

    /// Whether the guest's driver takes pages back rather than kill a process.
    pub fn yields(&self) -> bool {
        self.state.lock().features.is_some_and(|features| features.has(DEFLATE_ON_OOM))
    }

    /// Present if hints were offered.
    pub fn hinting(&self) -> Option<&Arc<Hinting>> {
        self.hinting.as_ref()
    }

    /// Whether the guest's driver gives hints.
    pub fn gives_hints(&self) -> bool {
        self.state.lock().features.is_some_and(|features| features.has(HINTING))
    }

    /// The guest's latest figures.
    pub fn statistics(&self) -> Statistics {
        self.state.lock().statistics
    }
}

impl Device for Balloon {
    fn kind(&self) -> u32 {
        VIRTIO_ID_BALLOON
    }

    fn features(&self) -> Features {
        self.offered
    }

    fn queue_count(&self, features: Features) -> usize {
        pages::QUEUES + [STATISTICS, HINTING, REPORTING].into_iter().filter(|&feature| features.has(feature)).count()
    }

    fn config(&self) -> Vec<u8> {
        let command = self.hinting.as_ref().map_or(0, |hinting| hinting.commands().0);
        let state = self.state.lock();
        [state.size.shown, state.size.actual, command, state.poison].map(u32::to_le_bytes).concat()
    }

    fn config_read(&self, offset: usize, config: &[u8]) {
        if let (TARGET_AT, Some(&target)) = (offset, config.first_chunk()) {
            self.state.lock().size.seen = u32::from_le_bytes(target);
        }
    }

    fn write_config(&self, offset: usize, data: &[u8]) {
        let Ok(value) = data.try_into().map(u32::from_le_bytes) else { return };
        let mut state = self.state.lock();
        match offset {
            ACTUAL_AT => {
                let may_yield = state.features.is_some_and(|features| features.has(DEFLATE_ON_OOM));
                if state.size.report(value, may_yield) {
                    complain!("the guest ran out of memory, and takes some back from its balloon");
                }
                if state.size.is_reached() {
                    self.memory.space().reclaim_soon();
                }
            }
            POISON_AT => state.poison = value,
            _ => {}
        }
    }

    fn start(&self, features: Features, mut queues: Vec<Virtqueue>) {
        self.state.lock().features = Some(features);
        // Linux numbers only the queues that it uses, so reports come last whatever is before them.
        if let Some(worker) = self.reporting.as_ref().filter(|_| features.has(REPORTING)) {
            let job = reporting::Reports {
                state: self.state.clone(),
                tally: self.tally.clone(),
                poisons: features.has(PAGE_POISON),
            };
            worker.start(job, queues.split_off(queues.len() - 1));
        }
        let hinting = self.hinting.clone().filter(|_| features.has(HINTING));
        self.pages.start(pages::Pages::new(self.state.clone(), self.tally.clone(), features, hinting), queues);
    }

    fn reset(&self) {
        self.workers().into_iter().for_each(Worker::stop);
        self.hinting.iter().for_each(|hinting| hinting.reset());
        let mut state = self.state.lock();
        let (size, statistics_interval) = (Size::new(state.size.requested()), state.statistics_interval);
        let was_driven =
            std::mem::replace(&mut *state, State { size, statistics_interval, ..State::default() }).features;
        drop(state);
        if was_driven.is_some() {
            self.memory.space().reset_balloon();
        }
    }

    fn workers(&self) -> Vec<&Worker> {
        std::iter::once(&self.pages).chain(&self.reporting).collect()
    }

    fn brief_worker(&self, queue: usize) -> Option<&Worker> {
        (queue < pages::QUEUES).then_some(&self.pages)
    }

    fn save(&self) -> saved::Device {
        let state = self.state.lock();
        saved::Device::Balloon(saved::Balloon {
            requested_pages: state.size.requested,
            shown_pages: state.size.shown,
            seen_pages: state.size.seen,
            actual_pages: state.size.actual,
            poison: state.poison,
            statistics: state.statistics.iter().map(|(name, value)| (name.into(), value)).collect(),
            statistics_wanted: state.statistics_wanted,
            statistics_buffer: state.statistics_buffer.as_ref().map(|(request, _)| request.head()),
            hint_run: self.hinting.as_ref().map(|hinting| hinting.save()),
        })
    }

    fn restore(&self, state: &saved::Device, _: bool) -> Result<(), RestoreError> {
        let saved::Device::Balloon(saved) = state else { return Err(RestoreError::OtherKind) };
        self.hinting.iter().for_each(|hinting| hinting.restore(saved.hint_run.unwrap_or_default()));
        let mut state = self.state.lock();
        state.size = Size {
            requested: saved.requested_pages,
            shown: saved.shown_pages,
            seen: saved.seen_pages,
            actual: saved.actual_pages,
        };
        (state.poison, state.statistics_wanted) = (saved.poison, saved.statistics_wanted);
        state.statistics = Statistics::from_names(&saved.statistics);
        state.statistics_buffer = saved.statistics_buffer.map(|head| (Request::spent(head), Instant::now()));
        Ok(())
    }

    fn counts(&self) -> Counts {
        self.tally.read()
    }
}
