//! Makes layers of a raw image while its guest writes to it.
//!
//! The next mirror goes on from this one's layers, with a layer for what has changed since.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use bellows_confine::broker::DiskFolder;
use bellows_layers::{DEEP, Folder, Name, Operation, Overlay, Stamp, View, check_size, write_sparsely};
use rustix::fs::ioctl_ficlone;

use super::follower::{Follower, Progress};
use super::ledger::Ledger;
use super::{RawImage, layer_sums};

/// A guest that writes faster than they are copied has to be paused for the rest.
const MOST_ROUNDS: usize = 4;
/// So little is left for the pause.
const SMALL_REST: u64 = 8 << 20;
const MOST_REFLECTIONS: usize = 3;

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

impl Target {
    fn write(&mut self, offset: u64, piece: &[u8], is_blank: bool) -> io::Result<()> {
        match self {
            Self::Changes(overlay) => overlay.update(offset, piece),
            Self::Copy(file) | Self::Reflink(file) if is_blank => write_sparsely(file, offset, piece),
            Self::Copy(file) | Self::Reflink(file) => file.write_all_at(piece, offset),
        }
    }
}

pub(crate) struct Mirror {
    follower: Follower,
    target: Target,
}

impl Mirror {
    /// Does most of the work while the guest runs, in an empty folder.
    pub(crate) fn approach(image: Arc<RawImage>, folder: &DiskFolder, progress: Progress<'_>) -> io::Result<Self> {
        check_size(image.bytes())?;
        let file = folder.get(Operation::Create(Name::Unfinished))?;
        if ioctl_ficlone(&file, image.file()).is_ok() {
            return Ok(Self { follower: Follower { image, ledger: Ledger::new(0) }, target: Target::Reflink(file) });
        }
        let Self { mut follower, mut target } = match Self::go_on(&image, folder, progress)? {
            Some(mirror) => mirror,
            None => {
                let follower = Follower::new(image)?;
                file.set_len(follower.digest().bytes)?;
                Self { follower, target: Target::Copy(file) }
            }
        };
        for _ in 0..MOST_ROUNDS {
            if follower.round(&mut |offset, piece, is_blank| target.write(offset, piece, is_blank), progress)?
                <= SMALL_REST
            {
                break;
            }
        }
        Ok(Self { follower, target })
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
            return Ok(Some(Self {
                follower: Follower { image: image.clone(), ledger: latest.ledger.clone() },
                target,
            }));
        }
        Ok(None)
    }

    /// Makes the layers equal to the image, whose device must be paused.
    pub(crate) fn finish(&mut self, progress: Progress<'_>) -> io::Result<()> {
        let Self { follower, target } = self;
        if let Target::Reflink(file) = target {
            follower.ledger = follower.image.tracker.with_ledger(Ledger::clone)?;
            return Ok(ioctl_ficlone(file, follower.image.file())?);
        }
        follower.finish(&mut |offset, piece, is_blank| target.write(offset, piece, is_blank), progress)
    }

    /// Seals the layers in their `folder`. A later mirror looks for them there, and in the `others` that are to share them.
    pub(crate) fn seal(self, folder: &DiskFolder, others: impl Iterator<Item = PathBuf>) -> io::Result<Arc<View>> {
        let Self { follower: Follower { image, ledger }, target } = self;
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
