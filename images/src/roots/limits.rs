//! What one root may cost. `docs/images.md` states these numbers.

use anyhow::{Result, ensure};

/// Of all layers together, including files that later ones replace.
pub const BYTES: u64 = 32 << 30;
pub const ENTRIES: u64 = 1_000_000;
/// Of names, link targets and extended attributes, which are held in memory.
pub const METADATA: u64 = 256 << 20;
pub const NAME: usize = 255;
pub const PATH: usize = 4095;
/// Of one file.
pub const XATTRS: usize = 64 << 10;

#[derive(Default)]
pub struct Budget {
    bytes: u64,
    entries: u64,
    metadata: u64,
}

impl Budget {
    pub fn add_bytes(&mut self, bytes: u64) -> Result<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        ensure!(self.bytes <= BYTES, "the files take more than the limit of {} GiB", BYTES >> 30);
        Ok(())
    }

    pub fn add_entry(&mut self) -> Result<()> {
        self.entries += 1;
        ensure!(self.entries <= ENTRIES, "there are more entries than the limit of {ENTRIES}");
        Ok(())
    }

    pub fn add_metadata(&mut self, bytes: usize) -> Result<()> {
        self.metadata += bytes as u64;
        ensure!(self.metadata <= METADATA, "names and attributes take more than the limit of {} MiB", METADATA >> 20);
        Ok(())
    }
}
