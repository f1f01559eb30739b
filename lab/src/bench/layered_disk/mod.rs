//! Layered disks beside raw images: what a fork of one costs, and what its guest pays. Every run checks its data.

mod driver;
pub(super) mod fork;
pub(super) mod io;

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bellows_layers::{Folder, Local, Name, Operation, PAGE, Stack, View};
use tempfile::TempDir;

use super::{Settings, disk};

const MIB: u64 = 1 << 20;

/// Says for each page of a disk how often it has been written. Each word of a page has its number and that count.
#[derive(Clone)]
struct Versions(Vec<u8>);

fn word(page: u64, version: u8) -> [u8; 8] {
    (page << 8 | u64::from(version) | 1 << 63).to_le_bytes()
}

impl Versions {
    fn bytes(&self) -> u64 {
        self.0.len() as u64 * PAGE
    }

    fn content(&self, bytes: Range<u64>) -> Vec<u8> {
        let pages = bytes.start / PAGE..bytes.end / PAGE;
        Vec::from_iter(pages.map(|page| word(page, self.0[page as usize]).repeat(PAGE as usize / 8))).concat()
    }

    /// What a write to these bytes is to hold.
    fn advance(&mut self, bytes: Range<u64>) -> Vec<u8> {
        self.0[(bytes.start / PAGE) as usize..(bytes.end / PAGE) as usize]
            .iter_mut()
            .for_each(|it| *it = it.wrapping_add(1));
        self.content(bytes)
    }

    fn pieces(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        (0..self.bytes()).step_by(MIB as usize).map(|start| start..start + MIB)
    }

    fn write_all(&self, file: &File) -> Result<()> {
        self.pieces().try_for_each(|piece| file.write_all_at(&self.content(piece.clone()), piece.start))?;
        // No run should meet its writeback.
        Ok(file.sync_all()?)
    }

    fn check(&self, read: impl Fn(Range<u64>, &mut [u8]) -> std::io::Result<()>) -> Result<()> {
        let mut found = vec![0; MIB as usize];
        self.pieces().try_for_each(|piece| {
            read(piece.clone(), &mut found)?;
            ensure!(found == self.content(piece.clone()), "the disk has wrong data at {:#x}", piece.start);
            Ok(())
        })
    }

    fn check_stack(&self, stack: &Stack) -> Result<()> {
        self.check(|bytes, mut into| stack.read(bytes, &mut into))
    }

    /// Writes a random hundredth of the pages.
    fn scribble(&mut self, stack: &Stack, dice: &mut fastrand::Rng) -> Result<()> {
        for page in dice.choose_multiple(0..self.0.len() as u64, self.0.len() / 100) {
            let bytes = page * PAGE..(page + 1) * PAGE;
            stack.write(bytes.clone(), &mut &self.advance(bytes)[..])?;
        }
        Ok(())
    }
}

/// Where a benchmark's disks lie.
struct Scratch(TempDir);

impl Scratch {
    fn new(settings: &Settings) -> Result<Self> {
        disk::file(settings)?;
        Ok(Self(TempDir::new_in(&settings.scratch)?))
    }

    /// An empty one, in the place of the last of this name.
    fn folder(&self, name: &str) -> Result<Arc<Local>> {
        let folder = Local(self.0.path().join(name));
        let _ = folder.remove();
        Ok(fs::create_dir(&folder.0).map(|()| folder.into())?)
    }

    /// A disk whose one layer is a raw image that is full of data.
    fn base(&self, versions: &Versions) -> Result<(Arc<Local>, Arc<View>)> {
        let folder = self.folder("base")?;
        let file = folder.get(Operation::Create(Name::Unfinished))?;
        versions.write_all(&file)?;
        let view = View::of_raw(&*folder, file)?;
        Ok((folder, view.into()))
    }

    /// What a fork and its clone do with a `view` that lies in `from`.
    fn copy(&self, name: &str, from: &Local, view: &Arc<View>) -> Result<(Arc<Local>, Stack)> {
        let folder = self.folder(name)?;
        view.share(&from.0, &*folder, &|| Ok(()))?.add_top(&*folder)?;
        Ok((folder.clone(), Stack::open(folder)?))
    }
}
