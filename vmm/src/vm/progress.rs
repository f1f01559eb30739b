//! How far a save or a fork has come, and how long others wait for one.

use std::time::{Duration, Instant};

use guest_mm::ByteSize;
use parking_lot::Mutex;

use super::Vm;

#[derive(Default)]
struct State {
    done: ByteSize,
    total: ByteSize,
    /// When the copy last got on.
    moved: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Progress(Mutex<State>);

impl Progress {
    fn set(&self, done: ByteSize, total: ByteSize) {
        let mut state = self.0.lock();
        if (state.done, state.total) != (done, total) {
            *state = State { done, total, moved: Some(Instant::now()) };
        }
    }

    fn note_step(&self) {
        self.0.lock().moved = Some(Instant::now());
    }

    /// Waits with `wait_until` for something that the copy holds. Gives up once the copy has stood still for `timeout`.
    pub(super) fn wait<T>(&self, timeout: Duration, mut wait_until: impl FnMut(Instant) -> Option<T>) -> Option<T> {
        let mut since = Instant::now();
        loop {
            if let Some(got) = wait_until(since + timeout) {
                return Some(got);
            }
            since = self.0.lock().moved.filter(|&moved| moved > since)?;
        }
    }
}

impl Vm {
    /// Begins a copy of `total`, and returns what to tell how much of it is done.
    pub(crate) fn report_progress(&self, total: ByteSize) -> impl Fn(ByteSize) {
        self.progress.set(ByteSize::ZERO, total);
        move |done| self.progress.set(done, total)
    }

    /// Says that a copy which has no figures here has got on.
    pub(crate) fn note_step_of_a_copy(&self) {
        self.progress.note_step();
    }

    /// How much of its memory the latest save or fork has copied, and how much that is in all.
    pub fn copy_progress(&self) -> (ByteSize, ByteSize) {
        let state = self.progress.0.lock();
        (state.done, state.total)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn i13_a_wait_ends_one_timeout_after_the_last_step_of_the_copy() {
        let (progress, timeout, mut deadlines) = (Progress::default(), Duration::from_secs(10), Vec::new());
        let got = progress.wait::<()>(timeout, |deadline| {
            while Instant::now() + timeout <= deadline {}
            // The copy takes two steps, and then only repeats its figures, once with a step beside them.
            progress.set(ByteSize::from_pages(deadlines.len().min(1) as u64), ByteSize::from_mib(1));
            deadlines.push(deadline);
            (deadlines.len() == 3).then(|| progress.note_step());
            None
        });
        assert_eq!((got, deadlines.len()), (None, 4));
        assert_eq!(deadlines[3], progress.0.lock().moved.unwrap() + timeout);
    }
}
