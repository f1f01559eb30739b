//! Free page hints. The guest may take a hinted page back at any time, and tells nobody. So the device only collects them, for an
//! owner who knows which pages have been written since the run began (I1).

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use guest_mm::{ByteSize, PageRange};
use parking_lot::{Condvar, Mutex};

use super::Tally;
use crate::complaint::complain;
use crate::virtio::{Fault, Interrupt, Memory, Progress, Request, Side, Virtqueue};

/// The guest has no more hints. Any number but these two names a run.
const STOP: u32 = 0;
/// The guest is to take the hinted pages back.
const DONE: u32 = 1;
/// Further ones are dropped. Linux hints 4 MiB at a time.
const MOST_WAITING: usize = 1 << 16;

/// The number of one round of hints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HintRun(u32);

#[derive(Default)]
struct State {
    host_command: u32,
    guest_command: Option<u32>,
    /// The number of the latest run.
    latest: u32,
    /// Whether the owner takes its hints still.
    is_open: bool,
    acknowledges: bool,
    /// The guest's end of the run, which shows only once the owner is through.
    has_ended: bool,
    waiting: VecDeque<PageRange>,
    waiting_size: ByteSize,
}

impl State {
    fn is_in(&self, run: HintRun) -> bool {
        self.is_open && self.latest == run.0
    }

    fn is_hinting(&self) -> bool {
        self.is_open && !self.has_ended && self.guest_command == Some(self.latest)
    }

    fn close(&mut self, host_command: u32) {
        let guest_command = if self.has_ended { Some(STOP) } else { self.guest_command };
        *self = Self { host_command, guest_command, latest: self.latest, ..Self::default() };
    }
}

/// A balloon's hints.
pub struct Hinting {
    state: Mutex<State>,
    changed: Condvar,
    tally: Arc<Tally>,
    interrupt: Arc<Interrupt>,
}

impl Hinting {
    pub(super) fn new(tally: Arc<Tally>, interrupt: Arc<Interrupt>) -> Self {
        Self { state: Mutex::default(), changed: Condvar::new(), tally, interrupt }
    }

    fn change<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let (before, result) = (state.host_command, change(&mut state));
        let is_news = state.host_command != before && state.host_command != STOP;
        drop(state);
        self.changed.notify_all();
        if is_news {
            self.interrupt.config_changed();
        }
        result
    }

    /// Asks the guest for hints, in the place of any earlier run. Unless it `acknowledges` the run's end, the guest keeps the pages
    /// free until [`Self::stop`].
    pub fn start(&self, acknowledges: bool) -> HintRun {
        self.change(|state| {
            let latest = state.latest.wrapping_add(1).max(DONE + 1);
            *state = State { host_command: latest, latest, is_open: true, acknowledges, ..State::default() };
            HintRun(latest)
        })
    }

    /// Ends the run, and lets the guest have the pages back.
    pub fn stop(&self) {
        self.change(|state| state.close(DONE));
    }

    /// What the device has last asked for, and what the guest has last said.
    pub fn commands(&self) -> (u32, Option<u32>) {
        let state = self.state.lock();
        (state.host_command, state.guest_command)
    }

    /// Waits within `patience` for hints of so much `size`, and gives at most that. The caller has dealt with all earlier ones, so
    /// after the last this ends the run. `None` once it is over.
    pub fn take(&self, run: HintRun, size: ByteSize, patience: Duration) -> Option<Vec<PageRange>> {
        let is_short = |state: &mut State| state.is_in(run) && !state.has_ended && state.waiting_size < size;
        self.changed.wait_while_for(&mut self.state.lock(), is_short, patience);
        self.change(|state| {
            if state.is_in(run) && state.has_ended && state.waiting.is_empty() {
                state.close(if state.acknowledges { DONE } else { run.0 });
            }
            state.is_in(run).then(|| take_front(state, size))
        })
    }

    /// Notes that so much of the hints has been freed.
    pub fn count_freed(&self, size: ByteSize) {
        self.tally.free_page_hint_freed.add(size.bytes());
    }

    pub(super) fn reset(&self) {
        self.change(|state| *state = State { latest: state.latest, ..State::default() });
    }

    /// A guest ignores a run whose number it has had last.
    pub(super) fn save(&self) -> u32 {
        self.state.lock().latest
    }

    /// No run goes on, since nobody knows what has been written.
    pub(super) fn restore(&self, latest: u32) {
        *self.state.lock() = State { host_command: DONE, latest, ..State::default() };
    }

    /// `keeps_contents` is for a guest that expects its poison in free pages.
    pub(super) fn step(&self, memory: &Memory, queue: &mut Virtqueue, keeps_contents: bool) -> Result<Progress, Fault> {
        let Some(request) = queue.pop(memory.arena())? else { return Ok(Progress::Idle(None)) };
        let mut command = [0; 4];
        if request.len(Side::FromGuest) == 0 {
            self.hint(&request, keeps_contents);
        } else if let Err(flaw) = request.read_at(&memory.arena().access(), 0, &mut command) {
            complain!("balloon: ignored the number of a run of hints: {flaw}");
        } else {
            self.change(|state| match u32::from_le_bytes(command) {
                // It may be the end of an earlier run.
                STOP | DONE if state.is_open => state.has_ended |= state.is_hinting(),
                command => state.guest_command = Some(command),
            });
        }
        queue.complete(memory.arena(), request, 0).map(|()| Progress::Busy)
    }

    fn hint(&self, request: &Request, keeps_contents: bool) {
        for buffer in request.buffers().unwrap_or_default() {
            self.change(|state| {
                if !state.is_hinting() {
                    return;
                }
                self.tally.free_page_hint_count.add(1);
                // Part of a page is never taken for the whole.
                match PageRange::new(buffer.at, buffer.size) {
                    Ok(range) if !keeps_contents && state.waiting.len() < MOST_WAITING => {
                        state.waiting.push_back(range);
                        state.waiting_size = state.waiting_size.saturating_add(range.size());
                    }
                    _ => self.tally.free_page_hint_fails.add(1),
                }
            });
        }
    }
}

fn take_front(state: &mut State, size: ByteSize) -> Vec<PageRange> {
    let (mut taken, mut left) = (Vec::new(), ByteSize::from_pages(size.pages()));
    while let Some(range) = state.waiting.pop_front_if(|_| left > ByteSize::ZERO) {
        let part = PageRange::new(range.start(), range.size().min(left)).expect("it is a part of a range");
        let rest = PageRange::new(part.end(), range.size().saturating_sub(left));
        rest.into_iter().for_each(|rest| state.waiting.push_front(rest));
        (left, state.waiting_size) = (left.saturating_sub(part.size()), state.waiting_size.saturating_sub(part.size()));
        taken.push(part);
    }
    taken
}
