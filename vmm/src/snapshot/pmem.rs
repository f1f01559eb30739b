//! Finds the images of a saved guest's pmem devices, and checks them (I12).

use std::path::{Path, PathBuf};

use bellows_confine::broker::{self, Request};

use super::State;
use crate::config::PmemConfig;
use crate::disk::PmemImage;
use crate::error::{file_call, unusable};
use crate::{Error, SnapshotError};

const ROLE: &str = "pmem image";

impl State {
    /// The snapshot's own file for a device, if it has one. `path` is that of the state file.
    pub(crate) fn held_pmem(&self, section: &PmemConfig, path: &Path) -> Option<PathBuf> {
        let held = self.moment.pmem.get(&section.id).filter(|_| section.read_only)?.held_beside(path);
        broker::open::<std::fs::File>(Request::Image(held.clone().into())).is_ok().then_some(held)
    }

    /// Points each device at the snapshot's own file, if there is one. With `rereads` it believes nothing that is known of a file.
    pub(crate) fn open_pmem(&self, path: &Path, rereads: bool) -> Result<(Vec<PmemConfig>, Vec<PmemImage>), Error> {
        let open = |saved: &PmemConfig| {
            let path_on_host = self.held_pmem(saved, path).unwrap_or(saved.path_on_host.clone());
            let section = PmemConfig { path_on_host, ..saved.clone() };
            let (image, path) = (PmemImage::open(&section)?, &section.path_on_host);
            let found = if section.read_only && !rereads { image.digest() } else { image.read_digest() };
            if self.moment.pmem.get(&section.id) != Some(&found.map_err(file_call("read the pmem image", path))?) {
                let flaw: SnapshotError =
                    unusable(ROLE, path, "it has changed since the snapshot: put a copy from then in its place");
                return Err(flaw.into());
            }
            Ok((section, image))
        };
        self.moment.config.pmem.iter().map(open).collect()
    }
}
