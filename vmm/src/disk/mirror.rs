//! Makes layers of a raw image while its guest writes to it.
//!
//! It notes the sum of each chunk that it copies. Where that differs from the image's ledger, it copies again. So a
//! pause reads only what the guest has written since the round before. And the next mirror goes on from this one's layers,
//! with a layer for what has changed since.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use bellows_confine::broker::DiskFolder;
use bellows_layers::{DEEP, Folder, Name, Operation, Overlay, Stamp, View, check_size, write_sparsely};
use rustix::fs::ioctl_ficlone;

use super::digest::{self, PIECE};
use super::ledger::Ledger;
use super::{RawImage, layer_sums};

/// A guest that writes faster than they are copied has to be paused for the rest.
const MOST_ROUNDS: usize = 4;
/// So little is left for the pause.
const SMALL_REST: u64 = 8 << 20;
const MOST_REFLECTIONS: usize = 3;

/// Hears before each batch of how far a round has come, and may end it with an error.
pub(crate) type Progress<'a> = &'a dyn Fn(u64) -> io::Result<()>;

/// What an earlier mirror has left. It keeps no file open, so the layers still go with their last user.
pub(crate) struct Reflection {
    folders: Vec<PathBuf>,
    highest: Name,
    stamps: Vec<Stamp>,
    ledger: Ledger,
}

fn stamps(view: &View) -> Option<Vec<Stamp>> {
    view.layers().iter().map(|layer| layer.stamp()).collect()
}

impl Reflection {
    /// Its layers, and a folder that still has them as they were.
    fn find(&self) -> Option<(Arc<View>, &PathBuf)> {
        self.folders.iter().find_map(|folder| {
            let view = View::open_from(&DiskFolder::new(folder), self.highest).ok()?;
            (stamps(&view)? == self.stamps).then(|| (view.into(), folder))
        })
    }
}

enum Target {
    /// A raw layer, which the file system makes out of the image's own blocks.
    Reflink(File),
    /// A raw layer.
    Copy(File),
    /// A layer over those of an earlier mirror.
    Changes(Box<Overlay>),
}

pub(crate) struct Mirror {
    image: Arc<RawImage>,
    target: Target,
    /// Of what that holds.
    ledger: Ledger,
}

impl Mirror {
    /// Does most of the work while the guest runs, in an empty folder.
    pub(crate) fn approach(image: Arc<RawImage>, folder: &DiskFolder, progress: Progress<'_>) -> io::Result<Self> {
        check_size(image.bytes())?;
        let file = folder.get(Operation::Create(Name::Unfinished))?;
        if ioctl_ficlone(&file, image.file()).is_ok() {
            return Ok(Self { image, target: Target::Reflink(file), ledger: Ledger::new(0) });
        }
        let mut mirror = match Self::go_on(&image, folder, progress)? {
            Some(mirror) => mirror,
            None => {
                let mut mirror = Self { image, target: Target::Copy(file), ledger: Ledger::new(0) };
                mirror.copy_all(progress).map(|()| mirror)?
            }
        };
        for _ in 0..MOST_ROUNDS {
            mirror.image.catch_up()?;
            if mirror.copy_differences(&mirror.image.tracker.ledger_so_far(), progress)? <= SMALL_REST {
                break;
            }
        }
        Ok(mirror)
    }

    /// From the latest reflection that is still there.
    fn go_on(image: &Arc<RawImage>, folder: &DiskFolder, progress: Progress<'_>) -> io::Result<Option<Self>> {
        let mut reflections = image.reflections.lock();
        while let Some(latest) = reflections.last() {
            let Some((view, from)) = latest.find().filter(|(view, _)| view.bytes() == image.bytes()) else {
                reflections.pop();
                continue;
            };
            let mut below = view.share(from, folder, &|| progress(0))?;
            if below.layers().len() > DEEP {
                below = below.merge(folder, &|| progress(0))?;
            }
            let target = Target::Changes(Overlay::new(folder, below)?.into());
            return Ok(Some(Self { image: image.clone(), target, ledger: latest.ledger.clone() }));
        }
        Ok(None)
    }

    fn copy_chunks(&mut self, chunks: impl IntoIterator<Item = usize>) -> io::Result<()> {
        let mut buffer = [0; PIECE];
        for chunk in chunks {
            let is_blank = self.ledger.sum(chunk) == 0;
            let write = |offset, piece: &[u8]| match &mut self.target {
                Target::Changes(overlay) => overlay.update(offset, piece),
                Target::Copy(file) | Target::Reflink(file) if is_blank => write_sparsely(file, offset, piece),
                Target::Copy(file) | Target::Reflink(file) => file.write_all_at(piece, offset),
            };
            let sum = digest::read(self.image.file(), self.ledger.chunks.bytes(chunk), &mut buffer, write)?;
            self.ledger.set(chunk, sum);
        }
        Ok(())
    }

    /// Trusts no ledger, and so also finds what another process has written.
    fn copy_all(&mut self, progress: Progress<'_>) -> io::Result<()> {
        self.ledger = Ledger::new(self.image.file().seek(SeekFrom::End(0))?);
        let chunks = self.ledger.chunks;
        if let Target::Copy(file) = &self.target {
            file.set_len(chunks.disk_bytes)?;
        }
        while self.ledger.is_in_first_pass() {
            let batch = self.image.tracker.next_data(chunks, self.ledger.first_unread);
            progress(chunks.bytes(batch.start).start.min(chunks.disk_bytes))?;
            self.ledger.first_unread = batch.end;
            self.copy_chunks(batch)?;
        }
        Ok(())
    }

    /// Returns how much that was.
    fn copy_differences(&mut self, theirs: &Ledger, progress: Progress<'_>) -> io::Result<u64> {
        let chunks = self.ledger.chunks;
        if theirs.chunks != chunks {
            return Err(io::Error::other("its size has changed meanwhile"));
        }
        let differing = Vec::from_iter((0..chunks.count()).filter(|&it| theirs.sum(it) != self.ledger.sum(it)));
        for batch in differing.chunks(chunks.per_batch()) {
            progress(chunks.disk_bytes)?;
            self.copy_chunks(batch.iter().copied())?;
        }
        Ok(differing.len() as u64 * chunks.chunk_bytes)
    }

    /// Makes the layers equal to the image, whose device must be paused.
    pub(crate) fn finish(&mut self, progress: Progress<'_>) -> io::Result<()> {
        let theirs = self.image.tracker.with_ledger(Ledger::clone)?;
        if let Target::Reflink(file) = &self.target {
            self.ledger = theirs;
            return Ok(ioctl_ficlone(file, self.image.file())?);
        }
        self.copy_differences(&theirs, progress)?;
        if self.ledger.digest() != theirs.digest() {
            self.image.tracker.suspect();
            return Err(io::Error::other("another process has written to it"));
        }
        Ok(())
    }

    /// Seals the layers in their `folder`. A later mirror looks for them there, and in the `others` that are to share them.
    pub(crate) fn seal(self, folder: &DiskFolder, others: impl Iterator<Item = PathBuf>) -> io::Result<Arc<View>> {
        let Self { image, target, ledger } = self;
        let view = match target {
            Target::Reflink(file) | Target::Copy(file) => View::of_raw(folder, file)?.into(),
            Target::Changes(overlay) => overlay.seal(folder)?,
        };
        layer_sums::remember(&view, ledger.digest());
        if let Some((highest, stamps)) = view.highest().zip(stamps(&view)) {
            let mut reflections = image.reflections.lock();
            let spare = (reflections.len() + 1).saturating_sub(MOST_REFLECTIONS);
            reflections.drain(..spare);
            reflections.push(Reflection { folders: others.chain([folder.path()]).collect(), highest, stamps, ledger });
        }
        Ok(view)
    }
}
