//! What becomes of the file that a diff is told to go to.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bellows_confine::broker::{self, Request};
use bellows_confine::content::Stamp;
use bellows_confine::files::{FileId, FileTimes};
use bellows_confine::relay;
use guest_mm::{ByteSize, Region};

use super::content::{Content, Kind};
use crate::SnapshotError;
use crate::error::{file_call, unusable};
use crate::vm::Base;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Target {
    /// All of the memory takes its place.
    Full,
    /// The diff does.
    Alone,
    /// The diff goes into it, which is the file of the last save. That may be a diff alone.
    Merged { into: FileId, changed: FileTimes, is_whole: bool },
}

impl Target {
    pub(super) fn of_diff(path: &Path, base: &Base, regions: &[Region]) -> Result<Self, SnapshotError> {
        let (earlier, about) = match broker::open::<File>(Request::Memory(path.into())) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::Alone),
            opened => opened.and_then(|it| it.metadata().map(|about| (it, about))).map_err(file_call("write", path))?,
        };
        let size: ByteSize = regions.iter().map(|region| region.range.size()).sum();
        let (stamp, into) = (Stamp::of(&earlier).unwrap_or_default(), FileId::from(&about));
        // FUSE may count no blocks for a file that has data.
        if about.len() == 0 || about.blocks() == 0 && stamp == Stamp::default() {
            return Ok(Self::Alone);
        }
        if about.len() != size.bytes() || stamp != base.stamp {
            let flaw = "a diff would be merged into it, and it is not what the last save or the restore left: \
                        name that file or a new one, or make a full snapshot";
            return Err(unusable("memory file", path, flaw));
        }
        let changed = FileTimes::of(&earlier);
        if base.alone == Some(into) {
            return Ok(Self::Merged { into, changed, is_whole: false });
        }
        // A guest that runs from it should keep it, and all of the memory is what a merge would give.
        if matches!(earlier.try_lock(), Err(TryLockError::WouldBlock)) || relay::hides_locks(&earlier) {
            return Ok(Self::Full);
        }
        let Base { stamp, manifest, .. } = base.clone();
        let checked = Content { kind: Kind::Merged, stamp, manifest, regions: regions.into() }.check(&earlier);
        // The broker may have the descriptor for another moment.
        let _ = earlier.unlock();
        Ok(checked.map_or_else(
            |damage| {
                tracing::warn!("a full snapshot replaces the memory file {path:?}, since that is damaged: {damage}");
                Self::Full
            },
            |()| Self::Merged { into, changed, is_whole: true },
        ))
    }

    pub(super) fn merges_into(self) -> Option<FileTimes> {
        if let Self::Merged { changed, .. } = self { Some(changed) } else { None }
    }

    /// Whether a guest can run from the file afterwards.
    pub(super) fn is_whole(self) -> bool {
        matches!(self, Self::Full | Self::Merged { is_whole: true, .. })
    }
}
