//! Telling whether a memory file is a snapshot's (I12).

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bellows_arch::layout::SNAPSHOT_STAMP;
use bellows_confine::broker::{self, Draft, Request, checked};
use bellows_confine::content::{ContentId, Stamp};
use bellows_confine::files::Lease;
use guest_mm::{ByteSize, Damage, Manifest, Region};

use super::State;
use crate::config::SnapshotType;
use crate::error::{file_call, unusable};
use crate::{SnapshotError, vm};

/// Checks every byte of `file`. That takes a pass, unless the file is known.
pub(super) fn check(file: &File, content: ContentId, manifest: &Manifest, regions: &[Region]) -> Result<(), Damage> {
    if checked::is_known_to_hold(file, content) { Ok(()) } else { verify(file, content, manifest, regions, drop) }
}

/// Reads all of `file`, and remembers it if it is right.
fn verify(
    file: &File,
    content: ContentId,
    manifest: &Manifest,
    regions: &[Region],
    progress: impl FnMut(ByteSize),
) -> Result<(), Damage> {
    // A writer that has the file mapped already moves none of its times.
    let _lease = (!Lease::is_on(file)).then(|| file.try_clone().and_then(|file| Lease::take(&file.into())));
    manifest.verify(file, regions, progress)?;
    if Lease::is_on(file) {
        checked::remember_content(file, content);
    }
    Ok(())
}

/// Opens it, and keeps every diff from being merged into it while it is open.
pub(crate) fn open(path: &Path) -> Result<File, SnapshotError> {
    let busy = || unusable("memory file", path, "another process is writing it: wait for that");
    let file: File = match broker::open(Request::Memory(path.into())) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Err(busy()),
        opened => opened.map_err(file_call("read the memory file", path))?,
    };
    // A file system without locks is no reason to refuse.
    if matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)) { Err(busy()) } else { Ok(file) }
}

/// What a compressed file starts with. It also has its stamp where a raw one does, by which an interrupted save is settled.
const COMPRESSED: [u8; 8] = *b"BELLLZ41";

pub(super) fn mark_compressed(file: &File, stamp: Stamp) -> io::Result<()> {
    file.write_all_at(&COMPRESSED, 0).and_then(|()| file.write_all_at(&stamp.0, SNAPSHOT_STAMP.0))
}

/// For whoever has no state file.
pub(crate) fn is_compressed(file: &File) -> bool {
    let mut start = [0; COMPRESSED.len()];
    file.read_exact_at(&mut start, 0).is_ok() && start == COMPRESSED
}

/// Finishes a save of these two files that was cut short, or removes what it has left.
pub(crate) fn settle(state: &Path, memory: &Path) -> Result<(), SnapshotError> {
    let stamp = State::read(&Draft::leftover(state)).ok().map(|waiting| waiting.moment.stamp);
    broker::settle(state, memory, stamp).map_err(file_call("finish the interrupted save of", state))
}

impl State {
    /// The state at `path`, after [`settle`]. Where that fails, as it does for a reader who may not write there,
    /// whichever of the old and the new state `memory` is whole for.
    pub(crate) fn read_for(path: &Path, memory: &Path) -> Result<Self, SnapshotError> {
        let Err(unsettled) = settle(path, memory) else { return Self::read(path) };
        let mut states = [Draft::leftover(path), path.into()].into_iter().filter_map(|path| Self::read(&path).ok());
        states.find(|state| state.check_memory(memory).is_ok()).ok_or(unsettled)
    }

    pub(super) fn content_id(&self) -> ContentId {
        ContentId::new(self.moment.stamp, &self.manifest)
    }

    pub(super) fn regions(&self) -> Vec<Region> {
        vm::regions(&self.moment.config)
    }

    /// Checks that every byte of `file` is this snapshot's.
    pub(super) fn check_file(&self, file: &File) -> Result<(), Damage> {
        check(file, self.content_id(), &self.manifest, &self.regions())
    }

    /// The same for a file that is not open yet.
    pub(crate) fn check_memory(&self, path: &Path) -> Result<(), SnapshotError> {
        let file = open(path)?;
        self.check_file(&file).map_err(self.explain(&file, path))
    }

    /// The same, and it reads a known file too, which its disk may have damaged since.
    pub(crate) fn verify_memory(&self, path: &Path, progress: impl FnMut(ByteSize)) -> Result<(), SnapshotError> {
        let file = open(path)?;
        let verified = verify(&file, self.content_id(), &self.manifest, &self.regions(), progress);
        // The record of a file that has proved wrong must not let a later load pass it.
        verified.inspect_err(|_| checked::remember_content(&file, ContentId(0))).map_err(self.explain(&file, path))
    }

    /// Says what a user may have done to bring the damage about.
    pub(super) fn cause_of(&self, damage: &Damage, found: Option<Stamp>) -> String {
        let is_diff = self.snapshot_type == SnapshotType::Diff;
        match damage {
            Damage::Size { found, expected } if *found == expected.saturating_add(ByteSize::PAGE) => {
                "an earlier release was merging a diff into it, and that did not finish: use a copy from before".into()
            }
            Damage::Size { .. } => format!("it is truncated, or another snapshot's: {damage}"),
            Damage::Unreadable(cause) => format!("it cannot be read: {cause}"),
            Damage::Uncopied(cause) => format!("it needs a private copy, which cannot be made: {cause}"),
            _ if found != Some(self.moment.stamp) && is_diff => {
                "it belongs to another snapshot, or this diff has not been merged into it".into()
            }
            _ if found != Some(self.moment.stamp) => "it belongs to another snapshot".into(),
            Damage::NotZeros(_) if is_diff => {
                format!("it is damaged, or a diff is missing, or a copy has turned a diff's zeros into holes: {damage}")
            }
            _ if is_diff => {
                format!("it is damaged, a diff alone, or half merged, or an earlier diff is missing: {damage}")
            }
            _ => format!("it is damaged: {damage}"),
        }
    }

    pub(super) fn explain(&self, file: &File, path: &Path) -> impl FnOnce(Damage) -> SnapshotError {
        move |damage| unusable("memory file", path, self.cause_of(&damage, Stamp::of(file).ok()))
    }
}
