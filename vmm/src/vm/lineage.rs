//! The layers of memory that a VM's next fork can build on, and what has changed since.
//!
//! A parent keeps a fork's layers only while one of its clones lives, since they are then in memory anyway. For as long, KVM
//! logs the guest's writes. A clone always has the layers that it has started from.
//!
//! Lock order: the history, the lineage, and then the run state.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::thread::Builder;

use bellows_confine::broker::Channel;
use bellows_devices::balloon::HintRun;
use guest_mm::{ByteSize, Layers, PageSet};
use parking_lot::MutexGuard;
use serde::de::IgnoredAny;

use super::{Vm, slots};
use crate::Error;
use crate::error::host_call;

/// One living clone is reason enough to keep the layers, so only the latest are watched.
const MOST_WATCHED: usize = 64;

#[derive(Default)]
pub(crate) struct Lineage {
    /// Those that the VM has started from.
    own: Layers,
    pub(super) latest: Layers,
    /// What may have changed since the latest, as of the last reading of the log.
    pub(super) dirty: PageSet,
    /// Whether writes are logged for its sake.
    is_tracked: bool,
    /// Or for that of incremental saves, which never ends.
    serves_saves: bool,
    /// Or for that of a run of free page hints, with what has been written since it began.
    hints: Option<(HintRun, PageSet)>,
    /// What a run of hints has taken out of the log, and the next save or fork has yet to learn.
    unclaimed: PageSet,
    /// Each is closed when its clone ends.
    clones: VecDeque<Arc<Channel>>,
    is_watched: bool,
}

impl Lineage {
    pub(super) fn starting_from(own: Layers) -> Self {
        Self { latest: own.clone(), is_tracked: own.depth() > 0, own, ..Self::default() }
    }

    pub(super) fn has_log(&self) -> bool {
        self.is_tracked || self.serves_saves || self.hints.is_some()
    }

    /// Takes in a fork that has succeeded.
    pub(crate) fn extend(&mut self, layers: Layers, clones: impl IntoIterator<Item = Channel>) {
        (self.latest, self.dirty) = (layers, PageSet::default());
        self.clones.extend(clones.into_iter().map(Arc::new));
        self.clones.drain(..self.clones.len().saturating_sub(MOST_WATCHED));
    }
}

/// Until the last clone has ended.
fn watch(vm: &Weak<Vm>) -> Option<()> {
    loop {
        let latest = {
            let vm = vm.upgrade()?;
            let mut lineage = vm.lineage.lock();
            let latest = lineage.clones.back().cloned();
            if latest.is_none() {
                lineage.is_watched = false;
                vm.let_layers_go(&mut lineage);
            }
            latest?
        };
        while latest.receive::<IgnoredAny>().is_ok() {}
        vm.upgrade()?.lineage.lock().clones.retain(|clone| !Arc::ptr_eq(clone, &latest));
    }
}

impl Vm {
    /// For a fork, which holds it to its end, and then [settles](Self::settle_lineage) it.
    pub(crate) fn lineage(&self) -> MutexGuard<'_, Lineage> {
        self.lineage.lock()
    }

    /// The number and the size of each layer that the VM keeps in memory, once all are whole. Some may come twice.
    pub(super) fn kept_layers(&self) -> Option<Vec<(u64, ByteSize)>> {
        let [own, latest] = self.layers.lock().each_ref().map(Layers::census);
        Some([own?, latest?].concat())
    }

    fn log_writes(&self, lineage: &Lineage, on: bool) -> Result<(), Error> {
        if self.config.lock().machine.track_dirty_pages || lineage.has_log() {
            return Ok(());
        }
        slots::map_all(&self.machine, &self.space, on).map_err(host_call("have KVM log the guest's writes"))?;
        self.space.track_dirty(on);
        Ok(())
    }

    /// Before a fork's pause, since KVM then splits the EPT's huge pages. The log counts only from that pause on.
    pub(super) fn track_lineage(&self, lineage: &mut Lineage) -> Result<(), Error> {
        self.log_writes(lineage, true).map(|()| lineage.is_tracked = true)
    }

    /// The same before an incremental save.
    pub(crate) fn track_for_saves(&self) -> Result<(), Error> {
        let mut lineage = self.lineage();
        self.log_writes(&lineage, true).map(|()| lineage.serves_saves = true)
    }

    /// The same for the run that `start` begins, which it calls in a pause.
    pub(super) fn track_hints(&self, lineage: &mut Lineage, start: impl FnOnce() -> HintRun) -> Result<HintRun, Error> {
        self.log_writes(lineage, true)?;
        let begun = self.at_rest(|_| self.peek_at_log(lineage).map(|()| start())).flatten();
        match begun {
            Ok(run) => lineage.hints = Some((run, PageSet::default())),
            // A log that stays on only costs time.
            Err(_) => _ = self.log_writes(lineage, false),
        }
        begun
    }

    pub(super) fn untrack_hints(&self, lineage: &mut Lineage, run: HintRun) {
        if lineage.hints.take_if(|(tracked, _)| *tracked == run).is_some() {
            let _ = self.log_writes(lineage, false);
        }
    }

    /// All that has been written since `run` began, unless that is not the latest. The VM is at rest.
    pub(super) fn written_during<'l>(
        &self,
        lineage: &'l mut Lineage,
        run: HintRun,
    ) -> Result<Option<&'l PageSet>, Error> {
        if lineage.hints.as_ref().is_none_or(|(tracked, _)| *tracked != run) {
            return Ok(None);
        }
        self.peek_at_log(lineage)?;
        Ok(lineage.hints.as_ref().map(|(_, written)| written))
    }

    fn peek_at_log(&self, lineage: &mut Lineage) -> Result<(), Error> {
        let read = slots::take_dirty_log(&self.machine, &self.space, |range| self.space.mark_dirty(range));
        read.map_err(host_call("read KVM's log of written pages"))?;
        let dirty = self.space.take_dirty().expect("it is tracked");
        lineage.hints.iter_mut().for_each(|(_, written)| written.unite(&dirty));
        lineage.unclaimed.unite(&dirty);
        Ok(())
    }

    /// What has been written since the last call. The VM is at rest, and its writes are logged.
    pub(super) fn take_log(&self, lineage: &mut Lineage) -> Result<PageSet, Error> {
        self.peek_at_log(lineage).map(|()| std::mem::take(&mut lineage.unclaimed))
    }

    /// Goes back to those that it needs itself.
    fn let_layers_go(&self, lineage: &mut Lineage) {
        let kept = lineage.latest.shared_with(&lineage.own);
        lineage.dirty.unite(&lineage.latest.changes_above(kept.depth()));
        if kept.depth() == 0 {
            (lineage.dirty, lineage.is_tracked) = (PageSet::default(), false);
            // A log that stays on only costs time.
            let _ = self.log_writes(lineage, false);
        }
        lineage.latest = kept;
        self.layers.lock()[1] = lineage.latest.clone();
    }

    /// Sees to it that the layers go with the last clone. The thread for that has the caller's rights.
    pub(crate) fn settle_lineage(self: &Arc<Self>, lineage: &mut Lineage) {
        self.layers.lock()[1] = lineage.latest.clone();
        if !lineage.is_watched && !lineage.clones.is_empty() {
            let vm = Arc::downgrade(self);
            lineage.is_watched = Builder::new().name("clones".into()).spawn(move || _ = watch(&vm)).is_ok();
        }
        if !lineage.is_watched {
            lineage.clones.clear();
            self.let_layers_go(lineage);
        }
    }
}
