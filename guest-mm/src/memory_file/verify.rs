//! Checking a memory file against a manifest.

use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::os::unix::fs::FileExt;
// Relaxed throughout: the counts order nothing, and each thread's result comes through its join.
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::thread::{Builder, available_parallelism, scope};

use super::manifest::checksum;
use super::{FileLayout, frames};
use crate::addr::BlockId;
use crate::host::{BLOCK, PAGE};
use crate::mask::Mask;
use crate::{ByteSize, Gpa, Manifest, PageSet, Region};

/// A pass gets a thread for so many blocks, up to the number of cores.
const BLOCKS_PER_THREAD: usize = 16;
const MOST_THREADS: usize = 8;

/// Why a memory file is not the one that a [`Manifest`] describes.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Damage {
    /// It has another length.
    #[error("it has {} bytes, and should have {}", .found.bytes(), .expected.bytes())]
    Size {
        /// The file's.
        found: ByteSize,
        /// That of the regions.
        expected: ByteSize,
    },
    /// The page or the 2 MiB block at this address has other contents.
    #[error("what it holds for guest address {0} has the wrong checksum")]
    Contents(Gpa),
    /// The page at this address was saved as zeros.
    #[error("it holds data for guest address {0}, where the guest had zeros")]
    NotZeros(Gpa),
    /// The host's reason.
    #[error(transparent)]
    Unreadable(#[from] io::Error),
    /// Nothing need be wrong with the file: what was read of it cannot be written elsewhere.
    #[error(transparent)]
    Uncopied(io::Error),
}

/// A frame that cannot be expanded is damage, and no failure of the host's.
fn unreadable_at(address: Gpa) -> impl Fn(io::Error) -> Damage {
    move |error| if error.kind() == io::ErrorKind::InvalidData { Damage::Contents(address) } else { error.into() }
}

/// Does `work` for each job, with a block's worth of bytes to use, until one fails. `progress` hears the sum
/// of the pages that it has returned.
fn in_parallel<J: Sync>(
    jobs: &[J],
    work: impl Fn(&J, &mut [u8]) -> Result<u64, Damage> + Sync,
    mut progress: impl FnMut(ByteSize),
) -> Result<(), Damage> {
    let (next, done) = (AtomicUsize::new(0), AtomicU64::new(0));
    let share = |progress: &mut dyn FnMut(ByteSize)| {
        let mut bytes = vec![0; BLOCK];
        while let Some(job) = jobs.get(next.fetch_add(1, Relaxed)) {
            let pages = work(job, &mut bytes).inspect_err(|_| next.store(jobs.len(), Relaxed))?;
            progress(ByteSize::from_pages(done.fetch_add(pages, Relaxed) + pages));
        }
        Ok(())
    };
    let cores = available_parallelism().map_or(1, NonZeroUsize::get);
    let threads = (jobs.len() / BLOCKS_PER_THREAD).min(cores).min(MOST_THREADS);
    scope(|scope| {
        // A thread that the host refuses leaves more for the others.
        let start = |_| Builder::new().name("verify".into()).spawn_scoped(scope, || share(&mut drop)).ok();
        let others = Vec::from_iter((1..threads).filter_map(start));
        let own = share(&mut progress);
        others.into_iter().map(|thread| thread.join().expect("a check does not panic")).fold(own, Result::and)
    })
}

impl Manifest {
    /// Checks the file's length and the witnesses, which takes a few small reads. That finds a diff
    /// that was not merged to its end, and most other files, but not damage to any page.
    pub fn spot_check(&self, file: &File, regions: &[Region]) -> Result<(), Damage> {
        let (layout, frames) = (FileLayout::of(regions), self.frames_by_block());
        let expected = self.frames.as_deref().map_or(layout.size(), |frames| ByteSize::new(frames::file_size(frames)));
        let found = ByteSize::new(file.metadata()?.len());
        if found != expected {
            return Err(Damage::Size { found, expected });
        }
        self.witnesses.iter().try_for_each(|&(page, sum)| {
            let (block, mut bytes) = (page.block(), [0; PAGE]);
            match &frames {
                Some(frames) => {
                    frames.read(file, block, Mask::of(block, page.range()), |_, it| bytes.copy_from_slice(it))
                }
                None => file.read_exact_at(&mut bytes, layout.offset(page)),
            }
            .map_err(unreadable_at(page.gpa()))?;
            if crc32fast::hash(&bytes) == sum { Ok(()) } else { Err(Damage::Contents(page.gpa())) }
        })
    }

    /// Checks every byte: the data by its checksums, and that all else is zeros. It reads no hole that
    /// the file system tells of. `progress` hears how much of the data is done.
    pub fn verify(&self, file: &File, regions: &[Region], progress: impl FnMut(ByteSize)) -> Result<(), Damage> {
        self.spot_check(file, regions)?;
        let layout = FileLayout::of(regions);
        self.read_data(file, &layout, |_, _, _| Ok(()), progress)?;
        // No guest ever reads what lies between frames.
        if self.frames.is_some() { Ok(()) } else { check_zeros(file, &layout, &layout.places(&self.data)) }
    }

    /// Copies the data from one memory file to an empty file, and checks it on the way. The copy is raw, and has holes
    /// for all else, whatever `from` has there. It is that of [`Self::of_copy`].
    pub fn copy(&self, from: &File, to: &File, regions: &[Region]) -> Result<(), Damage> {
        self.spot_check(from, regions)?;
        let layout = FileLayout::of(regions);
        to.set_len(layout.size().bytes()).map_err(Damage::Uncopied)?;
        let write = |block, mask, bytes: &[u8]| layout.write_block(to, block, mask, bytes).map_err(Damage::Uncopied);
        self.read_data(from, &layout, write, drop)
    }

    /// Gives `take` each block of data that has its checksum.
    pub(crate) fn read_data(
        &self,
        file: &File,
        layout: &FileLayout,
        take: impl Fn(BlockId, Mask, &[u8]) -> Result<(), Damage> + Sync,
        progress: impl FnMut(ByteSize),
    ) -> Result<(), Damage> {
        let frames = self.frames_by_block();
        let read = |&((block, mask), &sum): &((BlockId, Mask), &u32), bytes: &mut [u8]| {
            match &frames {
                Some(frames) => {
                    frames.read(file, block, mask, |at, page| bytes[at * PAGE..][..PAGE].copy_from_slice(page))
                }
                None => layout.read_block(file, block, mask, bytes),
            }
            .map_err(unreadable_at(block.range().start()))?;
            if checksum(bytes, mask) != sum {
                return Err(Damage::Contents(block.range().start()));
            }
            take(block, mask, bytes).map(|()| mask.count())
        };
        in_parallel(&Vec::from_iter(self.data.blocks().zip(&self.checksums)), read, progress)
    }
}

/// Of all but the `data`, which is given by its places in the file.
fn check_zeros(file: &File, layout: &FileLayout, data: &PageSet) -> Result<(), Damage> {
    let stored = PageSet::stored_in(file)?;
    let spare = stored.blocks().map(|(block, mask)| (block, mask & !data.of(block))).filter(|spare| spare.1.any());
    let read = |&(block, mask): &(BlockId, Mask), bytes: &mut [u8]| {
        for run in mask.ranges(block) {
            let bytes = &mut bytes[..run.size().bytes() as usize];
            file.read_exact_at(bytes, run.start().get())?;
            if let Some((place, _)) = run.iter().zip(bytes.as_chunks().0).find(|(_, page)| **page != [0; PAGE]) {
                return Err(Damage::NotZeros(layout.address(place.gpa().get())));
            }
        }
        Ok(0)
    };
    in_parallel(&Vec::from_iter(spare), read, drop)
}
