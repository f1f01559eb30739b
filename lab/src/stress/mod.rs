//! Stress runs: players that race at random, an auditor that brings them to rest now and then, and
//! a watch on all of them.
//!
//! A seed fixes what each player would like to do, but not how the players interleave.

mod driver;
mod limit;
mod model;
mod native;
mod player;
mod pool;
mod recorder;
mod report;
mod saver;
mod trap;
mod virtio;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use guest_mm::index::Design;
use guest_mm::{AddressSpace, ByteSize, Config};

pub use native::start_native;
pub use player::{ARENA_CALLS, VIRTIO, start_builtin};
pub use recorder::{Action, Recorder};
pub use report::{Failure, Figures, Report};

use crate::Kind;

/// How often the watch looks up.
const TICK: Duration = Duration::from_millis(100);

/// What the user chooses.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The number of vCPUs.
    pub cpus: usize,
    /// The structure that maps guest-physical ranges.
    pub index: Design,
    /// How long new work is begun, at least.
    pub duration: Duration,
    /// For every random choice.
    pub seed: u64,
    /// Where it runs.
    pub kind: Kind,
    /// How long one operation may take before it counts as stalled.
    pub timeout: Duration,
    /// Whether memory is saved at rest, in full and as diffs. The space must track dirty pages.
    pub saves: bool,
    /// Whether it is copied while the vCPUs run.
    pub forks: bool,
    /// The bound on resident memory, if there is one.
    pub limit: Option<ByteSize>,
}

impl Settings {
    /// What each vCPU keeps so that all together hold more than the limit.
    fn ballast(&self) -> ByteSize {
        ByteSize::from_pages(self.limit.map_or(0, |limit| (limit.pages() / 8 * 9).div_ceil(self.cpus as u64)))
    }

    /// The pool for so many arenas. Half of a pool is divided among them, and each part has room for ballast.
    pub fn pool_size(&self, arenas: usize) -> ByteSize {
        let ballast = self.ballast().pages().next_multiple_of(ByteSize::BLOCK.pages());
        crate::vcpus::pool_size(arenas).saturating_add(ByteSize::from_pages(2 * ballast * arenas as u64))
    }

    /// The kinds of capture that are mixed in.
    pub fn captures(&self) -> Vec<Action> {
        let all = [(Action::Save, self.saves), (Action::Diff, self.saves), (Action::Fork, self.forks)];
        all.into_iter().filter_map(|(action, is_on)| is_on.then_some(action)).collect()
    }
}

/// Makes drains small and frequent, so that they race with everything else.
pub fn hasten_drains(config: &mut Config) {
    (config.drain_age, config.drain_budget) = (Duration::from_millis(10), ByteSize::from_mib(4));
    // Several shards even on one core.
    config.pager_threads = config.pager_threads.max(std::num::NonZeroUsize::new(2));
}

/// What the threads of one run share.
pub struct Run {
    /// As given.
    pub settings: Settings,
    /// What has been done, and what is awaited.
    pub recorder: Arc<Recorder>,
    /// Threads wait for this, so that starting hundreds of them is no part of the run.
    begun: OnceLock<()>,
    over: AtomicBool,
    threads: parking_lot::Mutex<usize>,
    ends: mpsc::Sender<Result<(), Failure>>,
}

/// The caller's end of a run.
pub struct Watch {
    run: Arc<Run>,
    ends: mpsc::Receiver<Result<(), Failure>>,
}

impl Run {
    /// A run with no threads yet.
    pub fn new(settings: Settings) -> (Arc<Self>, Watch) {
        let (ends, receiver) = mpsc::channel();
        let (begun, over, threads) = Default::default();
        let run =
            Arc::new(Self { settings, recorder: Arc::new(Recorder::new(settings.cpus)), begun, over, threads, ends });
        (run.clone(), Watch { run, ends: receiver })
    }

    /// Whether it is time to finish.
    pub fn is_over(&self) -> bool {
        self.over.load(Relaxed)
    }

    /// Sleeps, but not past the end of the run. Says whether that is still to come.
    pub fn pause(&self, time: Duration) -> bool {
        let start = Instant::now();
        while let Some(rest) = time.checked_sub(start.elapsed()).filter(|_| !self.is_over()) {
            std::thread::sleep(rest.min(Duration::from_millis(50)));
        }
        !self.is_over()
    }

    /// Random choices of their own for each `stream`.
    pub fn rng(&self, stream: usize) -> fastrand::Rng {
        fastrand::Rng::with_seed(fastrand::Rng::with_seed(self.settings.seed).u64(..) ^ stream as u64).fork()
    }

    /// Adds a thread, for which the run waits. Nobody joins it, so it may be stuck when the run fails.
    pub fn spawn(self: &Arc<Self>, name: String, body: impl FnOnce(&Self) -> Result<(), Failure> + Send + 'static) {
        *self.threads.lock() += 1;
        let run = self.clone();
        let work = move || {
            run.begun.wait();
            let _ = run.ends.send(body(&run));
        };
        if let Err(error) = std::thread::Builder::new().name(name).spawn(work) {
            self.fail(Failure::new(None, format!("cannot start a thread: {error}")));
        }
    }

    /// Ends the run.
    pub fn fail(&self, failure: Failure) {
        // Only the first failure has a listener.
        let _ = self.ends.send(Err(failure));
    }

    /// Holds the books of a space at rest against the host's, and against the sizes that the guest
    /// believes to be plugged and ballooned, where those are known.
    pub fn audit(&self, space: &AddressSpace, believed: [Option<ByteSize>; 2]) -> Result<(), Failure> {
        assert_eq!(space.index(), self.settings.index, "the report would name the wrong index");
        if let Some(flaw) = space.audit()? {
            return Err(Failure::new(flaw.at, format!("at rest, {}", flaw.what)));
        }
        let stats = space.stats()?;
        for ((name, counted), believed) in
            [("plugged", stats.plugged), ("ballooned", stats.ballooned)].into_iter().zip(believed)
        {
            if let Some(believed) = believed.filter(|&believed| believed != counted) {
                let [counted, believed] = [counted, believed].map(ByteSize::bytes);
                return Err(Failure::new(
                    None,
                    format!("at rest, {counted} bytes count as {name}, and the guest has {believed}"),
                ));
            }
        }
        self.recorder.audited(stats);
        Ok(())
    }
}

impl Watch {
    /// Lets the threads go, and waits for the end. Each of `required` must have run by then.
    /// On a slow host a rare one may not come up in time, so the run goes on for it, for up to [`Settings::timeout`].
    /// `progress` hears the fraction of the time that has passed, and the operations so far.
    pub fn finish(self, guest: &'static str, required: &[Action], progress: impl Fn(f64, u64)) -> Report {
        let (run, start, mut ended) = (&*self.run, Instant::now(), 0);

        run.begun.get_or_init(|| ());
        let failure = loop {
            let left = run.settings.duration.checked_sub(start.elapsed());
            let is_covered = || required.iter().all(|&action| run.recorder.has_run(action));
            let is_late = start.elapsed().saturating_sub(run.settings.duration) > run.settings.timeout;
            run.over.store(left.is_none() && (is_late || is_covered()), Relaxed);
            match self.ends.recv_timeout(left.map_or(TICK, |left| left.min(TICK))) {
                Ok(Err(failure)) => break Some(failure),
                Ok(Ok(())) => ended += 1,
                Err(_) => {}
            }
            if ended == *run.threads.lock() {
                break run.recorder.missing(required);
            }
            if let Some(stall) = run.recorder.stall(run.settings.timeout) {
                break Some(stall);
            }
            progress(start.elapsed().div_duration_f64(run.settings.duration).min(1.0), run.recorder.operations());
        };
        run.over.store(true, Relaxed);
        Report::new(guest, run, start.elapsed(), required, failure)
    }
}

#[cfg(test)]
mod tests;
