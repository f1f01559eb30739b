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
/// Of the headers that describe one entry of an archive.
pub const HEADERS: u64 = 1 << 20;
/// The names that are looked up to find all entries. Symbolic links let a short path take thousands.
pub const LOOKUPS: usize = 32_000_000;
/// In one path.
pub const SYMLINKS: usize = 40;
/// Of an index, a manifest or a configuration.
pub const JSON: u64 = 4 << 20;
pub const LAYERS: usize = 500;
pub const NESTED_INDEXES: usize = 4;

#[derive(Default)]
pub struct Budget {
    bytes: u64,
    entries: u64,
    headers: u64,
    lookups: usize,
    metadata: u64,
}

fn count(entries: &mut u64) -> Result<()> {
    *entries += 1;
    ensure!(*entries <= ENTRIES, "there are more entries than the limit of {ENTRIES}");
    Ok(())
}

impl Budget {
    pub fn add_bytes(&mut self, bytes: u64) -> Result<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        ensure!(self.bytes <= BYTES, "the files take more than the limit of {} GiB", BYTES >> 30);
        Ok(())
    }

    /// Of a directory, whether an archive names it or only implies it.
    pub fn add_entry(&mut self) -> Result<()> {
        count(&mut self.entries)
    }

    /// Of an archive, even if it adds nothing to the tree.
    pub fn add_header(&mut self) -> Result<()> {
        count(&mut self.headers)
    }

    pub fn add_lookups(&mut self, names: usize) -> Result<()> {
        self.lookups += names;
        ensure!(self.lookups <= LOOKUPS, "the paths pass through more names than the limit of {LOOKUPS}");
        Ok(())
    }

    pub fn add_metadata(&mut self, bytes: usize) -> Result<()> {
        self.metadata += bytes as u64;
        ensure!(self.metadata <= METADATA, "names and attributes take more than the limit of {} MiB", METADATA >> 20);
        Ok(())
    }
}
