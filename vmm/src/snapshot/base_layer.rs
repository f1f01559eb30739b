//! The base layer of an incremental snapshot: a full memory file, in a folder beside the state file.
//!
//! Snapshots share it by hard links, as they do a disk's layers. Each one's own memory file has only what differs from it, and
//! always the stamp, by which an interrupted save is settled.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use bellows_arch::layout::SNAPSHOT_STAMP;
use bellows_confine::broker::{Copies, DiskFolder};
use bellows_confine::content::Stamp;
use bellows_layers::{Folder, LayerId, Name, Operation};
use guest_mm::{AddressSpace, ByteSize, Capture, Changes, Damage, Gpa, Increment, Pace, PageSet, Region};

use super::State;
use super::content::{BASE, Content, Kind};
use crate::error::{file_call, unusable};
use crate::vm::{self, BaseLayer, Footing, History};
use crate::{Error, SnapshotError, Vm};

/// What a state says of its base.
#[derive(Clone)]
pub(crate) struct HeldBase {
    /// Its name.
    pub(crate) folder: String,
    pub(crate) layer: BaseLayer,
    /// The layer's data that is zeros in this snapshot.
    pub(crate) zeros: PageSet,
}

fn content(layer: &BaseLayer, regions: Vec<Region>) -> Content {
    Content { kind: Kind::Base, stamp: layer.stamp, manifest: layer.manifest.clone(), regions }
}

/// A base layer that has yet to be checked.
pub(crate) struct OpenBase {
    pub(super) file: File,
    pub(super) path: PathBuf,
    pub(super) content: Content,
}

impl OpenBase {
    fn new(folder: &DiskFolder, layer: &BaseLayer, regions: Vec<Region>) -> Result<Self, SnapshotError> {
        let (name, content) = (Name::Raw(layer.id), content(layer, regions));
        let path = folder.path().join(name.to_string());
        let file =
            folder.get(Operation::Open(name)).map_err(|flaw| unusable(BASE, &path, DiskFolder::explain(flaw)))?;
        Ok(Self { file, path, content })
    }

    pub(crate) fn check(&self) -> Result<(), SnapshotError> {
        self.content.check(&self.file).map_err(self.content.explain(&self.file, &self.path))
    }

    /// It reads a known layer too.
    pub(crate) fn verify(&self, progress: impl FnMut(ByteSize)) -> Result<(), SnapshotError> {
        self.content.verify(&self.file, progress).map_err(self.content.explain(&self.file, &self.path))
    }
}

impl State {
    /// For the state file at `path`.
    pub(crate) fn base_folder(&self, path: &Path) -> Option<PathBuf> {
        self.base.as_ref().map(|base| path.with_file_name(&base.folder))
    }

    /// The same.
    pub(crate) fn open_base(&self, path: &Path) -> Result<Option<OpenBase>, SnapshotError> {
        let open = |(base, path): (&HeldBase, PathBuf)| {
            let folder = DiskFolder::held(&path).map_err(|flaw| unusable(BASE, &path, flaw))?;
            OpenBase::new(&folder, &base.layer, self.regions())
        };
        self.base.as_ref().zip(self.base_folder(path)).map(open).transpose()
    }

    pub(super) fn increment(&self) -> Option<(Increment, &BaseLayer)> {
        let base = self.base.as_ref()?;
        Some((Increment { manifest: self.manifest.clone(), zeros: base.zeros.clone() }, &base.layer))
    }

    /// Of the guest's pages that are not zeros.
    pub(crate) fn data_size(&self) -> ByteSize {
        self.increment()
            .map_or(self.manifest.data.size(), |(increment, base)| increment.data_over(&base.manifest).size())
    }
}

/// An incremental save that is under way.
pub(super) struct Incremental {
    folder: DiskFolder,
    regions: Vec<Region>,
    /// The earlier layer, if the folder has it and it is whole.
    below: Option<(BaseLayer, OpenBase)>,
}

pub(super) enum Captured<'s, 'i> {
    All(Capture<'s>),
    Changes(Changes<'s>, &'i BaseLayer, &'i OpenBase),
}

impl Captured<'_, '_> {
    pub(super) fn size(&self) -> ByteSize {
        match self {
            Self::All(capture) => capture.size(),
            Self::Changes(changes, ..) => changes.size(),
        }
    }
}

impl Incremental {
    /// Does all that it can while the VM runs. The folder at `path` stays or goes with the others that are `made`.
    pub(super) fn begin(vm: &Vm, history: &History, made: &mut Copies, path: &Path) -> Result<Self, Error> {
        let folder = made.add(path).map_err(file_call("create the folder", path))?;
        let regions = vm::regions(&vm.config());
        let link = |Footing { layer, folders, .. }: &Footing| {
            let name = Name::Raw(layer.id);
            folders.iter().find(|from| folder.apply(Operation::Link { from: from.into(), name }).is_ok())?;
            let whole = OpenBase::new(&folder, layer, regions.clone()).and_then(|base| base.check().map(|()| base));
            let whole = whole.inspect_err(|flaw| tracing::warn!("the snapshot gets a new base layer: {flaw}"));
            Some((layer.clone(), whole.ok()?))
        };
        let below = history.footing.as_ref().and_then(link);
        vm.log_for_saves().map(|()| Self { folder, regions, below })
    }

    pub(super) fn capture<'s>(
        &self,
        space: &'s AddressSpace,
        pace: Pace,
        history: &History,
    ) -> Result<Captured<'s, '_>, guest_mm::Error> {
        let Some(((layer, base), footing)) = self.below.as_ref().zip(history.footing.as_ref()) else {
            return space.capture(pace).map(Captured::All);
        };
        Ok(Captured::Changes(space.capture_changes(pace, layer.manifest.clone(), footing.changed())?, layer, base))
    }

    /// Writes the capture into the folder. Whether that is a new base shows only when it has been compared.
    pub(super) fn write<'i>(
        &self,
        capture: Captured<'_, 'i>,
        size: ByteSize,
        progress: impl FnMut(ByteSize),
    ) -> Result<Written<'i>, guest_mm::Error> {
        let file = self.folder.get(Operation::Create(Name::Unfinished));
        let file = file.and_then(|file| file.set_len(size.bytes()).map(|()| file)).map_err(guest_mm::Error::Output)?;
        let (increment, below) = match capture {
            Captured::All(all) => {
                (Increment { manifest: all.write(&file, progress)?.into(), ..Increment::default() }, None)
            }
            Captured::Changes(changes, layer, base) => {
                (changes.write(&file, &base.file, progress)?, Some((layer, base)))
            }
        };
        Ok(Written { file, increment, below })
    }

    /// Leaves one durable layer in the folder, and fills the snapshot's empty `memory` file with what differs from that.
    pub(super) fn finish(
        &self,
        written: Written<'_>,
        stamp: Stamp,
        memory: &File,
    ) -> Result<(Increment, BaseLayer), SnapshotError> {
        let (Written { file, increment, below }, path) = (written, self.folder.path());
        let failed = file_call("write", &path);
        let cause = |damage| match damage {
            Damage::Unreadable(cause) | Damage::Uncopied(cause) => cause,
            other => io::Error::other(other),
        };
        let manifest = match below {
            Some((layer, base)) if increment.fits_on(&layer.manifest) => {
                increment.manifest.copy(&file, memory, &self.regions).map_err(cause).map_err(failed)?;
                return self.keep(layer, &base.file).map(|()| (increment, layer.clone())).map_err(failed);
            }
            Some((layer, base)) => match increment.complete(&file, (&base.file, &layer.manifest), &self.regions) {
                Ok(manifest) => manifest.into(),
                Err(Damage::Uncopied(cause)) => return Err(failed(cause)),
                Err(damage) => {
                    base.content.forget(&base.file);
                    return Err(unusable(BASE, &base.path, format!("it is damaged, so save again: {damage}")));
                }
            },
            None => increment.manifest,
        };
        let seal = || {
            let layer = BaseLayer { id: LayerId::random()?, stamp, manifest };
            self.folder.apply(Operation::Rename(Name::Unfinished, Name::Raw(layer.id)))?;
            self.keep(&layer, &file)?;
            content(&layer, self.regions.clone()).remember_in(&file);
            let page = Gpa::from(SNAPSHOT_STAMP).gfn();
            Ok((Increment::of_page(page, (&file, &layer.manifest), memory, &self.regions)?, layer))
        };
        seal().map_err(failed)
    }

    fn keep(&self, layer: &BaseLayer, file: &File) -> io::Result<()> {
        self.folder.apply(Operation::KeepOnly(vec![Name::Raw(layer.id)]))?;
        file.sync_all().and_then(|()| self.folder.apply(Operation::Flush))
    }
}

/// A capture that lies in the folder's unfinished layer.
pub(super) struct Written<'i> {
    file: File,
    increment: Increment,
    below: Option<(&'i BaseLayer, &'i OpenBase)>,
}
