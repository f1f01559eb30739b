//! Saves, restores and forks, beside the plain way of doing each. Every run checks its data.

pub(super) mod fork;
pub(super) mod layers;
pub(super) mod save;
pub(super) mod stream;
pub(super) mod working_set;

use std::fs::File;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use guest_mm::index::Design;
use guest_mm::{Config, Pace, Paging, RegionKind, Restore};

use super::contents::{Memory, demand, size, sized};
use super::{Sample, disk};
use crate::program::Span;
use crate::vcpus::native;

pub(super) fn milliseconds(since: Instant) -> Sample {
    (since.elapsed().as_secs_f64() * 1e3).into()
}

fn config(ram: Span, index: Design) -> Config {
    native::config([(ram, RegionKind::Ram)], 1, index.into())
}

/// A save in which every page has its pattern.
struct Snapshot {
    file: Arc<File>,
    config: Config,
}

impl Snapshot {
    fn new(file: File, ram: Span, index: Design) -> Result<Self> {
        let (mut config, file) = (config(ram, index), Arc::new(file));
        let space = native::space(&config)?;
        space.fill(ram);
        let manifest = space.capture(Pace::Paused)?.write(&file, drop)?;
        // No run should meet its writeback.
        file.sync_all()?;
        config.restore = Some(Restore::new(manifest.into(), Some(file.clone())));
        Ok(Self { file, config })
    }

    fn config(&self, paging: Paging) -> Config {
        let mut config = self.config.clone();
        config.paging = Some(paging);
        config
    }
}
