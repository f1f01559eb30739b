//! The thread that saves and forks a run's memory, and restores and checks each copy.

use std::fs::File;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use guest_mm::{AddressSpace, Config, Extent, FaultScope, Manifest, Pace, Paging, Region, Restore};

use super::model::Model;
use super::player::Table;
use super::{Action, Failure, Run};
use crate::program::{PAGE, RAM, Span};
use crate::vcpus::mapped::memory_file;
use crate::vcpus::native::range;

/// The most time between one check and the next capture.
const BETWEEN_CAPTURES: Duration = Duration::from_millis(200);
/// The most that a slow live copy lingers over a block, which gives the players time to run into it.
const DAWDLE: Duration = Duration::from_millis(1);
const RESTORES: [Paging; 3] = [Paging::Managed, Paging::SharedImage, Paging::File];

#[derive(Clone)]
struct Saved {
    file: Arc<File>,
    manifest: Arc<Manifest>,
}

struct Saver<'a> {
    run: &'a Run,
    table: &'a Table,
    space: &'a AddressSpace,
    regions: &'a [Region],
    sheet: usize,
    rng: fastrand::Rng,
    /// The last save, with the diffs since then merged in.
    base: Option<Saved>,
}

impl Saver<'_> {
    /// Brings the players to rest, and lets them go as soon as the capture allows.
    fn copy(&mut self, action: Action) -> Result<(Saved, Model), Failure> {
        let live_diff = action == Action::Diff && self.run.settings.forks && self.rng.bool();
        let pace = if action == Action::Fork || live_diff { Pace::Live } else { Pace::Paused };
        let rest = self.table.rest.write();
        self.run.recorder.awaits(self.sheet, "a copy of the memory", None);
        // Boot memory holds the stations and the queues, whose writes nobody notes.
        let (mut model, boot) = (self.table.model(), Span::of(RAM / PAGE));
        model.plugged(boot, false);
        self.space.mark_dirty(range(boot));

        let start = Instant::now();
        let capture = self.space.capture(pace)?;
        let dirty = (action != Action::Fork).then(|| self.space.take_dirty()).flatten();
        let mut rest = Some(rest);
        let mut resume = || {
            if let Some(_rest) = rest.take() {
                let everywhere = self.regions.iter().map(|region| region.range).collect();
                self.run.recorder.record(self.sheet, action, everywhere, start.elapsed());
            }
        };
        let is_slow = capture.is_live() && self.rng.bool();
        if capture.is_live() {
            resume();
        }
        let progress = |_| {
            if is_slow {
                std::thread::sleep(DAWDLE.mul_f64(self.rng.f64()));
            }
        };
        let (manifest, file) = match self.base.clone().filter(|_| action == Action::Diff) {
            Some(base) => (capture.write_diff(&base.file, &base.manifest, dirty.as_ref(), progress)?, base.file),
            None => {
                let file = memory_file(capture.file_size())?;
                (capture.write(&file, progress)?, file.into())
            }
        };
        resume();
        let saved = Saved { file, manifest: manifest.into() };
        if action != Action::Fork {
            self.base = Some(saved.clone());
        }
        Ok((saved, model))
    }

    fn check(&self, mut saved: Saved, mut model: Model, paging: Paging) -> Result<(), Failure> {
        self.run.recorder.awaits(self.sheet, "the check of a copy", None);
        // This mode cannot protect pages, and so refuses a save that has such pages.
        if paging == Paging::File {
            let extents = Arc::make_mut(&mut saved.manifest).extents.iter_mut();
            extents.filter(|extent| extent.1 == Extent::ReadOnly).for_each(|extent| extent.1 = Extent::Ram);
            model.forget_protection();
        }
        let mut config = Config::new(self.regions.to_vec(), NonZeroUsize::MIN);
        (config.paging, config.fault_scope, config.index) = (Some(paging), FaultScope::User, self.run.settings.index);
        config.restore = Some(Restore::new(saved.manifest.clone(), Some(saved.file.clone())));
        let ends = self.run.ends.clone();
        let copy = Arc::new(AddressSpace::new(&config, move |error| _ = ends.send(Err(error.into())))?);
        model.check(&copy, &saved.manifest)?;
        saved.manifest.verify(&saved.file, self.regions, drop)?;
        // With file paging, the host maps the neighbours of a page that is read, plugged or not.
        let flaw = if copy.paging() == Paging::File { None } else { copy.audit()? };
        flaw.map_or(Ok(()), |flaw| Err(Failure::new(flaw.at, flaw.what)))
    }
}

/// However short the run, it makes one capture of each kind.
pub(super) fn work(run: &Run, table: &Table, space: &AddressSpace, regions: &[Region]) -> Result<(), Failure> {
    if let Some(reason) = space.why_not_live().filter(|_| run.settings.forks) {
        return Err(Failure::new(None, format!("--forks needs a live copy, and {reason}")));
    }
    let (sheet, kinds) = (run.recorder.host_thread(1), run.settings.captures());
    let mut saver = Saver { run, table, space, regions, sheet, rng: run.rng(sheet), base: None };
    for (round, paging) in RESTORES.into_iter().cycle().enumerate() {
        if !run.pause(BETWEEN_CAPTURES.mul_f64(saver.rng.f64())) && round >= kinds.len() {
            break;
        }
        let action = kinds[if round < kinds.len() { round } else { saver.rng.usize(..kinds.len()) }];
        let (saved, model) = saver.copy(action)?;
        saver.check(saved, model, paging).map_err(|failure| Failure {
            cause: format!("in a {action}, restored with {paging:?} paging, {}", failure.cause),
            ..failure
        })?;
        run.recorder.idles(sheet);
    }
    Ok(())
}
