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
use guest_mm::{ByteSize, Layers, PageSet};
use parking_lot::MutexGuard;
use serde::de::IgnoredAny;

use super::Vm;
use super::write_log::WriteLog;

/// One living clone is reason enough to keep the layers, so only the latest are watched.
const MOST_WATCHED: usize = 64;

#[derive(Default)]
pub(crate) struct Lineage {
    /// Those that the VM has started from.
    own: Layers,
    pub(super) latest: Layers,
    /// What may have changed since the latest, as of the last reading of the log.
    pub(super) dirty: PageSet,
    pub(super) log: WriteLog,
    /// Each is closed when its clone ends.
    clones: VecDeque<Arc<Channel>>,
    is_watched: bool,
}

impl Lineage {
    pub(super) fn starting_from(own: Layers) -> Self {
        Self { latest: own.clone(), log: WriteLog::new(own.depth() > 0), own, ..Self::default() }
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

    /// Goes back to those that it needs itself.
    fn let_layers_go(&self, lineage: &mut Lineage) {
        let kept = lineage.latest.shared_with(&lineage.own);
        lineage.dirty.unite(&lineage.latest.changes_above(kept.depth()));
        if kept.depth() == 0 {
            lineage.dirty = PageSet::default();
            self.end_log_for_forks(&mut lineage.log);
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
