//! A layered disk that a VM has open: locked, and kept shallow.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{Builder, JoinHandle};

use bellows_confine::broker::DiskFolder;
use bellows_devices::block::Medium;
use bellows_layers::{NextTop, Stack, TOO_DEEP, View};
use parking_lot::Mutex;

use super::Digest;
use super::layer_sums::LayerSums;
use super::lock::Lock;
use crate::Error;
use crate::config::DriveConfig;
use crate::error::unusable;

enum Layers {
    Writable(Arc<Stack>),
    ReadOnly(Arc<View>),
}

pub(crate) struct LayeredImage {
    pub(crate) folder: Arc<DiskFolder>,
    /// The folder, open. It holds the lock.
    pub(super) handle: Arc<File>,
    layers: Layers,
    sums: Arc<LayerSums>,
    merger: Mutex<Option<JoinHandle<()>>>,
    /// Relaxed: the join that follows orders all else.
    is_merge_cancelled: Arc<AtomicBool>,
    _lock: Lock,
}

/// A merge may take away the one layer whose digest is known, so that is carried up first.
fn merge(stack: &Stack, sums: &LayerSums, go_on: &dyn Fn() -> io::Result<()>) -> io::Result<()> {
    let before = stack.sealed();
    let digest = sums.if_cheap(&before, go_on)?;
    stack.merge(go_on)?;
    let after = stack.sealed();
    digest.filter(|_| after.highest() == before.highest()).inspect(|&digest| sums.note(&after, digest));
    Ok(())
}

impl LayeredImage {
    pub(super) fn start(drive: &DriveConfig, handle: File) -> Result<Arc<Self>, Error> {
        let (lock, path) = (Lock::take(drive, &handle)?, &drive.path_on_host);
        let (handle, sums) = (Arc::new(handle), Arc::default());
        let folder = Arc::new(DiskFolder::opened(path, handle.clone()));
        let layers = if drive.is_read_only {
            View::open(&*folder).map(|view| Layers::ReadOnly(view.into()))
        } else {
            Stack::open(folder.clone()).map(|stack| Layers::Writable(stack.into()))
        };
        let layers = layers.map_err(|flaw| unusable("disk", path, flaw))?;
        let (merger, is_merge_cancelled) = Default::default();
        let image = Self { folder, handle, layers, sums, merger, is_merge_cancelled, _lock: lock };
        // A disk that has just been sealed opens at once, as it must in a migration's pause.
        image.make_room(TOO_DEEP + 1).map_err(|flaw| unusable("disk", path, flaw))?;
        Ok(image.into())
    }

    fn stack(&self) -> Option<&Arc<Stack>> {
        if let Layers::Writable(stack) = &self.layers { Some(stack) } else { None }
    }

    pub(super) fn medium(&self) -> Medium {
        self.stack().map_or_else(|| Medium::View(self.sealed()), |stack| Medium::Stack(stack.clone()))
    }

    pub(crate) fn sealed(&self) -> Arc<View> {
        match &self.layers {
            Layers::Writable(stack) => stack.sealed(),
            Layers::ReadOnly(view) => view.clone(),
        }
    }

    /// How much data its private layer has.
    pub(crate) fn private_bytes(&self) -> u64 {
        self.stack().map_or(0, |stack| stack.private_bytes())
    }

    /// Of one of its own views.
    pub(crate) fn digest(&self, view: &View) -> io::Result<Digest> {
        self.sums.of(view)
    }

    /// For a disk whose merges in the background have not kept up, so that it has this many layers.
    fn make_room(&self, too_deep: usize) -> io::Result<()> {
        let stack = self.stack().filter(|stack| stack.sealed().layers().len() >= too_deep);
        stack.map_or(Ok(()), |stack| merge(stack, &self.sums, &|| Ok(())))
    }

    /// `None` if it is read-only.
    pub(crate) fn prepare_seal(&self) -> io::Result<Option<NextTop<'_>>> {
        self.make_room(TOO_DEEP)?;
        self.stack().map(|stack| stack.prepare_seal()).transpose()
    }

    /// Starts a merge if it has more layers than `depth`. The thread has the caller's rights, which must be the API's.
    pub(crate) fn merge_if_deeper_than(&self, depth: usize, path: &Path) {
        let mut merger = self.merger.lock();
        let is_idle = merger.as_ref().is_none_or(JoinHandle::is_finished);
        let Some(stack) = self.stack().filter(|stack| is_idle && stack.sealed().layers().len() > depth) else { return };
        let (stack, sums, is_cancelled, path) =
            (stack.clone(), self.sums.clone(), self.is_merge_cancelled.clone(), path.to_owned());
        let body = move || {
            let go_on = || if is_cancelled.load(Relaxed) { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) };
            if let (Err(error), Ok(())) = (merge(&stack, &sums, &go_on), go_on()) {
                tracing::warn!("cannot merge the layers of the disk {path:?}, which stays as it is: {error}");
            }
        };
        // If the host refuses, a later seal does the work.
        *merger = Builder::new().name("merge".into()).spawn(body).ok();
    }

    /// Gives up a merge that is under way.
    pub(crate) fn cancel_merge(&self) {
        let mut merger = self.merger.lock();
        self.is_merge_cancelled.store(true, Relaxed);
        // A panic there has been reported already.
        let _ = merger.take().map(JoinHandle::join);
        self.is_merge_cancelled.store(false, Relaxed);
    }

    /// For a guest that has ended.
    pub(crate) fn finish(&self) -> io::Result<()> {
        self.cancel_merge();
        self.stack().map_or(Ok(()), |stack| stack.finish())
    }
}

impl Drop for LayeredImage {
    fn drop(&mut self) {
        self.cancel_merge();
    }
}
