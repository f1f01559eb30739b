//! A disk that a snapshot holds. It is only ever read.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bellows_confine::broker::DiskFolder;
use bellows_layers::View;

use super::Digest;
use super::layer_sums::{self, LayerSums};
use crate::SnapshotError;
use crate::error::unusable;

const ROLE: &str = "snapshot's disk";

pub(crate) struct HeldDisk {
    path: PathBuf,
    pub(crate) view: Arc<View>,
    saved: Digest,
}

impl HeldDisk {
    /// It reads the layers' tables, and none of their data.
    pub(crate) fn open(path: &Path, saved: Digest) -> Result<Self, SnapshotError> {
        let open = || View::open(&DiskFolder::held(path)?);
        Ok(Self { path: path.into(), view: open().map_err(|flaw| unusable(ROLE, path, flaw))?.into(), saved })
    }

    fn judge(&self, found: io::Result<Digest>) -> Result<(), SnapshotError> {
        match found {
            Ok(found) if found == self.saved => Ok(()),
            Ok(_) => Err(unusable(ROLE, &self.path, "it is damaged, has been written to, or is another snapshot's")),
            Err(flaw) => Err(unusable(ROLE, &self.path, flaw)),
        }
    }

    /// Checks every byte (I12). That takes a pass over the layers that are not known.
    pub(crate) fn check(&self) -> Result<(), SnapshotError> {
        self.judge(LayerSums::default().of(&self.view))
    }

    /// The same, and it reads known layers too, which their disk may have damaged since.
    pub(crate) fn verify(&self) -> Result<(), SnapshotError> {
        self.judge(layer_sums::read_all(&self.view))
    }

    /// Makes a disk of the empty `folder`, with a private layer over these.
    pub(crate) fn copy_to(&self, folder: &DiskFolder) -> io::Result<()> {
        let shared = self.view.share(&self.path, folder, &|| Ok(()))?;
        if !Arc::ptr_eq(&shared, &self.view) {
            layer_sums::remember(&shared, self.saved);
        }
        shared.add_top(folder).map(drop)
    }
}
