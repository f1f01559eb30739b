//! The base layer that a VM's next incremental save can build on, and what has changed since.
//!
//! It keeps no file open, so the layer goes with the last snapshot that has it.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;

use bellows_confine::content::Stamp;
use bellows_layers::LayerId;
use guest_mm::{Changed, Manifest, PageSet};

/// The layer is looked for in so many of the latest snapshots.
const MOST_FOLDERS: usize = 16;

/// A full memory file that snapshots share.
#[derive(Clone)]
pub(crate) struct BaseLayer {
    pub(crate) id: LayerId,
    pub(crate) stamp: Stamp,
    pub(crate) manifest: Arc<Manifest>,
}

pub(crate) struct Footing {
    pub(crate) layer: BaseLayer,
    /// Those that have had it, the latest first.
    pub(crate) folders: VecDeque<PathBuf>,
    /// As of the last reading of the log. `None` from a restore until the first save, since no writes are logged before that.
    pub(super) changed: Option<PageSet>,
}

impl Footing {
    pub(crate) fn of_restore(layer: BaseLayer, folder: PathBuf) -> Self {
        Self { layer, folders: [folder].into(), changed: None }
    }

    /// After a save into `folder`, which has found memory to differ from `layer` in the pages that have `changed`.
    pub(crate) fn after(earlier: Option<Self>, layer: BaseLayer, folder: PathBuf, changed: PageSet) -> Self {
        let others =
            earlier.into_iter().filter(|earlier| earlier.layer.id == layer.id).flat_map(|earlier| earlier.folders);
        let folders = [folder].into_iter().chain(others).take(MOST_FOLDERS).collect();
        Self { layer, folders, changed: Some(changed) }
    }

    pub(crate) fn changed(&self) -> Changed<'_> {
        self.changed.as_ref().map_or(Changed::SinceRestore, Changed::Within)
    }
}
