//! What a run has done and what it waits for: latencies, a journal, and deadlines.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::time::{Duration, Instant};

use bellows_devices::{Observer, Operation};
use crossbeam_utils::CachePadded;
use guest_mm::{ArenaId, Gpa, PageRange, Stats};
use hdrhistogram::Histogram;
use parking_lot::Mutex;

use super::Failure;

/// Journal entries, dealt evenly to the sheets.
const JOURNAL: usize = 1 << 18;
/// The entries that a failure shows.
const SHOWN: usize = 12;
/// Sheets after the vCPUs' own, for device threads and for those that steer the run.
const SPARE_SHEETS: usize = 12;

/// What a run counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    /// A vCPU wrote a pattern, with the faults that this took.
    Write,
    /// It read one back.
    Check,
    /// A device served a request.
    Device(Operation),
    /// All memory was saved.
    Save,
    /// What had changed was merged into the last save.
    Diff,
    /// All memory was copied while the vCPUs ran.
    Fork,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self {
            Self::Device(operation) => format!("{operation:?}"),
            other => format!("{other:?}"),
        };
        f.pad(&name.to_lowercase())
    }
}

struct Entry {
    at: Instant,
    action: Action,
    ranges: Vec<PageRange>,
}

/// One thread's part.
#[derive(Default)]
struct ThreadRecord {
    /// In nanoseconds, to two digits.
    latencies: BTreeMap<Action, Histogram<u64>>,
    journal: VecDeque<Entry>,
    awaited: Option<(Instant, &'static str, Option<Gpa>)>,
}

/// The records of one run. Sheets are numbered as arenas are: first the vCPUs, then the devices.
pub struct Recorder {
    start: Instant,
    cpus: usize,
    sheets: Box<[CachePadded<Mutex<ThreadRecord>>]>,
    /// How many audits have passed, and the figures of the last.
    audits: Mutex<(u64, Stats)>,
}

impl Recorder {
    pub(super) fn new(cpus: usize) -> Self {
        let sheets = (0..cpus + SPARE_SHEETS).map(|_| CachePadded::default()).collect();
        Self { start: Instant::now(), cpus, sheets, audits: Mutex::default() }
    }

    /// The sheet of one of three threads that steer the run.
    pub fn host_thread(&self, number: usize) -> usize {
        self.sheets.len() - 1 - number
    }

    /// Notes a finished action.
    pub fn record(&self, sheet: usize, action: Action, ranges: Vec<PageRange>, took: Duration) {
        let mut sheet = self.sheets[sheet].lock();
        let latencies = sheet.latencies.entry(action).or_insert_with(|| Histogram::new(2).expect("a valid precision"));
        latencies.record(took.as_nanos() as u64).expect("it grows as needed");
        if sheet.journal.len() >= JOURNAL / self.sheets.len() {
            sheet.journal.pop_front();
        }
        sheet.journal.push_back(Entry { at: Instant::now(), action, ranges });
    }

    /// Says what this sheet's thread waits for from now on. The run fails if that takes too long.
    pub fn awaits(&self, sheet: usize, what: &'static str, at: Option<Gpa>) {
        self.sheets[sheet].lock().awaited = Some((Instant::now(), what, at));
    }

    /// It waits for nothing.
    pub fn idles(&self, sheet: usize) {
        self.sheets[sheet].lock().awaited = None;
    }

    fn owner(&self, sheet: usize) -> String {
        if sheet < self.cpus { format!("vCPU {sheet}") } else { "the host".into() }
    }

    /// The oldest wait, since the others may be waiting for it.
    pub(super) fn stall(&self, timeout: Duration) -> Option<Failure> {
        let waits = self.sheets.iter().enumerate().filter_map(|(number, sheet)| Some((sheet.lock().awaited?, number)));
        let ((since, what, at), sheet) = waits.min()?;
        let waited = since.elapsed();
        (waited > timeout)
            .then(|| Failure::new(at, format!("stalled: {} has waited {waited:.0?} for {what}", self.owner(sheet))))
    }

    pub(super) fn audited(&self, stats: Stats) {
        let mut audits = self.audits.lock();
        *audits = (audits.0 + 1, stats);
    }

    pub(super) fn audits(&self) -> (u64, Stats) {
        *self.audits.lock()
    }

    pub(super) fn operations(&self) -> u64 {
        self.sheets.iter().map(|sheet| sheet.lock().latencies.values().map(Histogram::len).sum::<u64>()).sum()
    }

    pub(super) fn latencies(&self, action: Action) -> Histogram<u64> {
        let mut all = Histogram::new(2).expect("a valid precision");
        for sheet in &self.sheets {
            sheet.lock().latencies.get(&action).inspect(|&some| all += some);
        }
        all
    }

    pub(super) fn has_run(&self, action: Action) -> bool {
        self.sheets.iter().any(|sheet| sheet.lock().latencies.contains_key(&action))
    }

    /// An action that never ran, or a vCPU that never checked anything.
    pub(super) fn missing(&self, required: &[Action]) -> Option<Failure> {
        let never = required.iter().filter(|&&action| !self.has_run(action)).map(Action::to_string);
        let idle = (0..self.cpus).find(|&cpu| !self.sheets[cpu].lock().latencies.contains_key(&Action::Check));
        let mut never: Vec<_> = never.collect();
        never.extend(idle.filter(|_| never.is_empty()).map(|cpu| format!("a check on vCPU {cpu}")));
        (!never.is_empty())
            .then(|| Failure::new(None, format!("never ran: {}; allow more --seconds", never.join(", "))))
    }

    /// The latest entries about an address, oldest first.
    pub(super) fn history(&self, at: Gpa) -> Vec<String> {
        let mut found = Vec::new();
        for (number, sheet) in self.sheets.iter().enumerate() {
            for entry in &sheet.lock().journal {
                let range = entry.ranges.iter().find(|range| range.contains(at.gfn()));
                found.extend(range.map(|&range| (entry.at - self.start, entry.action, range, number)));
            }
        }
        found.sort();
        let line = |(time, action, range, sheet): (Duration, Action, PageRange, usize)| {
            format!("{:11.6} s  {action:<9} {range} by {}", time.as_secs_f64(), self.owner(sheet))
        };
        found.drain(found.len().saturating_sub(SHOWN)..).map(line).collect()
    }
}

impl Observer for Recorder {
    fn served(&self, arena: ArenaId, operation: Operation, ranges: Vec<PageRange>, took: Duration) {
        self.record(arena.0, Action::Device(operation), ranges, took);
    }
}
