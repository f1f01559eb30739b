//! The pages of a save, for a destination that need not be sent those again.

use std::fs::File;
use std::io;
use std::sync::Arc;

use super::{Image, Restore};
use crate::host::PAGE;
use crate::{BlockPages, Error, Manifest, PageSet, Region};

/// Memory files, one over the other. Nothing is checked, so whoever reads must compare the bytes with what it wants.
#[derive(Debug, Default)]
pub struct Stock {
    /// From the highest on.
    images: Vec<Image>,
}

impl Stock {
    /// Lays the file that a save of these `regions` has written below the others.
    pub fn add_below(&mut self, file: File, manifest: Arc<Manifest>, regions: &[Region]) -> Result<(), Error> {
        manifest.check(regions)?;
        self.images.extend(Restore::new(manifest, Some(file.into())).image(regions));
        Ok(())
    }

    /// Those for which it has data.
    pub fn pages(&self) -> PageSet {
        let mut pages = PageSet::default();
        self.images.iter().for_each(|image| pages.unite(&image.data));
        pages
    }

    /// Appends the data that it has for any of `pages`, in no particular order.
    pub fn read(&self, BlockPages { block, mut mask }: BlockPages, into: &mut Vec<u8>) -> io::Result<()> {
        for image in &self.images {
            let (held, start) = (mask & image.data_of(block), into.len());
            into.resize(start + held.count() as usize * PAGE, 0);
            held.any().then(|| image.read_packed(block, held, &mut into[start..])).transpose()?;
            mask &= !held;
        }
        Ok(())
    }
}
