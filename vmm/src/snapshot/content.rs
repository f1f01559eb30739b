//! Telling whether a file has the memory that a snapshot expects of it (I12).

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use bellows_confine::broker::checked::Version;
use bellows_confine::content::{ContentId, Stamp};
use bellows_confine::files::Lease;
use guest_mm::{ByteSize, Damage, Manifest, Region};

use crate::SnapshotError;
use crate::error::unusable;

/// What messages call a [`Kind::Base`].
pub(super) const BASE: &str = "memory's base layer";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// The memory file of a full or an incremental save.
    Written,
    /// One that a diff must have been merged into.
    Merged,
    /// A base layer, which snapshots share by links.
    Base,
}

#[derive(Clone)]
pub(super) struct Content {
    pub(super) kind: Kind,
    pub(super) stamp: Stamp,
    pub(super) manifest: Arc<Manifest>,
    pub(super) regions: Vec<Region>,
}

impl Content {
    pub(super) fn id(&self) -> ContentId {
        ContentId::new(self.stamp, &self.manifest)
    }

    fn version(&self, file: &File) -> Option<Version> {
        if self.kind == Kind::Base { Version::of_layer(file) } else { Version::of(file) }
    }

    /// For a file that nobody else can have written to since it was written or read.
    pub(super) fn remember_in(&self, file: &File) {
        self.version(file).inspect(|version| version.remember_content(self.id()));
    }

    /// Checks every byte of `file`. That takes a pass, unless the file is known.
    pub(super) fn check(&self, file: &File) -> Result<(), Damage> {
        let is_known = self.version(file).is_some_and(|version| version.is_known_to_hold(self.id()));
        if is_known { Ok(()) } else { self.read_all(file, drop) }
    }

    /// The same, and it reads a known file too, which its disk may have damaged since.
    pub(super) fn verify(&self, file: &File, progress: impl FnMut(ByteSize)) -> Result<(), Damage> {
        self.read_all(file, progress).inspect_err(|_| self.forget(file))
    }

    /// The record of a file that has proved wrong must not let a later check pass it.
    pub(super) fn forget(&self, file: &File) {
        self.version(file).inspect(|version| version.remember_content(ContentId(0)));
    }

    fn read_all(&self, file: &File, progress: impl FnMut(ByteSize)) -> Result<(), Damage> {
        // A writer that has the file mapped already moves none of its times.
        let _lease = (!Lease::is_on(file)).then(|| file.try_clone().and_then(|file| Lease::take(&file.into())));
        self.manifest.verify(file, &self.regions, progress)?;
        if Lease::is_on(file) {
            self.remember_in(file);
        }
        Ok(())
    }

    /// Says what a user may have done to bring the damage about.
    pub(super) fn cause_of(&self, damage: &Damage, found: Option<Stamp>) -> String {
        let is_diff = self.kind == Kind::Merged;
        match damage {
            Damage::Size { found, expected } if *found == expected.saturating_add(ByteSize::PAGE) => {
                "an earlier release was merging a diff into it, and that did not finish: use a copy from before".into()
            }
            Damage::Size { .. } => format!("it is truncated, or another snapshot's: {damage}"),
            Damage::Unreadable(cause) => format!("it cannot be read: {cause}"),
            Damage::Uncopied(cause) => format!("it needs a private copy, which cannot be made: {cause}"),
            _ if found != Some(self.stamp) && is_diff => {
                "it belongs to another snapshot, or this diff has not been merged into it".into()
            }
            _ if found != Some(self.stamp) => "it belongs to another snapshot".into(),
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
        let role = if self.kind == Kind::Base { BASE } else { "memory file" };
        move |damage| unusable(role, path, self.cause_of(&damage, Stamp::of(file).ok()))
    }
}
