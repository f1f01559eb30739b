//! Saves, restores and forks, beside the plain way of doing each. Every run checks its data.

mod disk;
pub(super) mod fork;
mod memory;
pub(super) mod save;
pub(super) mod stream;
pub(super) mod working_set;

use std::fs::File;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use guest_mm::index::Design;
use guest_mm::{ByteSize, Config, Pace, Paging, RegionKind, Restore};

use super::{Row, Sample, Settings};
use crate::crew::native;
use crate::program::Span;
use memory::Memory;

/// So much memory from address 0 on, or the part of it that a quick run takes.
fn sized(settings: &Settings, mib: u64) -> Span {
    Span::of(ByteSize::from_mib(if settings.quick { mib / 16 } else { mib }).pages())
}

fn size(span: Span) -> ByteSize {
    ByteSize::from_pages(span.pages)
}

/// A target holds only for the full size.
fn demand(settings: &Settings, row: Row, ratio: f64) -> Row {
    if settings.quick { row } else { row.at_least(ratio) }
}

fn milliseconds(since: Instant) -> Sample {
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
