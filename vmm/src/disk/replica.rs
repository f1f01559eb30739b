//! A layered disk that is built from what another host sends, of which nothing is trusted.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use bellows_confine::broker::DiskFolder;
use bellows_layers::{Folder, LayerId, Name, Operation, Overlay, PAGE, View, check_size};

use super::digest::{self, Digest};
use super::layer_sums::LayerSums;

/// With more, no process would open it.
const MOST_LAYERS: usize = 60;

/// The layer that is being written.
enum Draft {
    Raw {
        file: File,
        /// Nothing has been written from here on.
        end: u64,
        sum: u64,
    },
    Over(Box<Overlay>),
}

pub(crate) struct Replica {
    folder: DiskFolder,
    view: Arc<View>,
    draft: Option<(Draft, LayerId)>,
    sums: LayerSums,
    /// The other disk whose layers it has taken.
    base: Option<PathBuf>,
    /// What it has last been found to hold, unless it has changed since.
    checked: Option<Digest>,
    /// How many of its layers are durable.
    flushed: usize,
}

fn refuse<T>(flaw: &str) -> io::Result<T> {
    Err(io::Error::new(io::ErrorKind::InvalidData, flaw))
}

impl Replica {
    /// Of so many `bytes` of zeros, in an empty `folder`.
    pub(crate) fn new(folder: DiskFolder, bytes: u64) -> io::Result<Self> {
        check_size(bytes)?;
        let (view, sums) = (View::blank(bytes).into(), LayerSums::default());
        Ok(Self { folder, view, draft: None, sums, base: None, checked: None, flushed: 0 })
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.folder.path()
    }

    /// Becomes the highest of these `layers` that it has, and returns how many that stands for. A new one looks in the folders
    /// `bases` too.
    pub(crate) fn go_back_to(&mut self, layers: &[Name], bases: &[PathBuf]) -> io::Result<usize> {
        (self.draft, self.checked) = (None, None);
        let place_of = |name: &Name| self.view.layers().iter().position(|layer| layer.name() == *name);
        let (count, own) =
            (1..).zip(layers).filter_map(|(count, name)| Some((count, place_of(name)? + 1))).last().unwrap_or_default();
        let is_new = self.view.layers().is_empty();
        if own < self.view.layers().len() {
            (self.view, self.flushed) = (self.view.lowest(own)?.into(), self.flushed.min(own));
            self.folder.apply(Operation::KeepOnly(self.view.layers().iter().map(|layer| layer.name()).collect()))?;
        }
        let wanted = layers.iter().enumerate().rev().filter(|(_, name)| is_new && name.is_sealed());
        for ((place, &name), base) in wanted.flat_map(|layer| bases.iter().map(move |base| (layer, base))) {
            let found = View::open_from(&DiskFolder::new(base), name).ok().filter(|it| it.bytes() == self.view.bytes());
            if let Some(found) = found {
                (self.view, self.base) = (Arc::new(found).share(base, &self.folder, &|| Ok(()))?, Some(base.clone()));
                return Ok(place + 1);
            }
        }
        Ok(count)
    }

    /// Starts a further layer.
    pub(crate) fn begin(&mut self, name: Name) -> io::Result<()> {
        let layers = self.view.layers();
        if self.draft.is_some() || layers.len() >= MOST_LAYERS || layers.iter().any(|layer| layer.name() == name) {
            return refuse("its layers are too many, or out of turn");
        }
        self.checked = None;
        self.draft = Some(match name {
            Name::Raw(id) if layers.is_empty() => {
                let file = self.folder.get(Operation::Create(Name::Unfinished))?;
                file.set_len(self.view.bytes())?;
                (Draft::Raw { file, end: 0, sum: 0 }, id)
            }
            Name::Sealed(id) => (Draft::Over(Overlay::new(&self.folder, self.view.clone())?.into()), id),
            _ => return refuse("a layer has an impossible name"),
        });
        Ok(())
    }

    /// Has that hold `bytes` at `offset`.
    pub(crate) fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let (stop, size) = (offset.saturating_add(bytes.len() as u64), self.view.bytes());
        let is_whole_pages = offset.is_multiple_of(PAGE) && (stop.is_multiple_of(PAGE) || stop == size);
        self.checked = None;
        match self.draft.as_mut().filter(|_| is_whole_pages && stop <= size) {
            None => refuse("a piece lies outside it, or is out of turn"),
            Some((Draft::Over(overlay), _)) => overlay.update(offset, bytes),
            Some((Draft::Raw { file, end, sum }, _)) => {
                if offset < *end {
                    let mut old = vec![0; bytes.len()];
                    file.read_exact_at(&mut old, offset)?;
                    *sum = sum.wrapping_sub(digest::sum(offset, &old));
                }
                (*sum, *end) = (sum.wrapping_add(digest::sum(offset, bytes)), stop.max(*end));
                file.write_all_at(bytes, offset)
            }
        }
    }

    /// Ends the layer, if there is one.
    pub(crate) fn seal(&mut self) -> io::Result<()> {
        match self.draft.take() {
            Some((Draft::Over(overlay), id)) => self.view = overlay.seal_with(&self.folder, id)?,
            Some((Draft::Raw { file, sum, .. }, id)) => {
                self.view = View::of_raw_as(&self.folder, file, id)?.into();
                self.sums.note(&self.view, self.digest_of(sum));
            }
            None => {}
        }
        Ok(())
    }

    fn digest_of(&self, sum: u64) -> Digest {
        Digest { bytes: self.view.bytes(), sum: sum.to_be_bytes() }
    }

    /// Fails unless it holds what has this digest (I12), and makes that durable.
    pub(crate) fn check(&mut self, wanted: Digest) -> io::Result<()> {
        let found = match &self.draft {
            Some((Draft::Raw { file, sum, .. }, _)) => file.sync_data().map(|()| self.digest_of(*sum))?,
            Some(_) => return refuse("a layer is unfinished"),
            None => self.sums.of(&self.view)?,
        };
        match &self.base {
            _ if found == wanted => {}
            Some(base) => {
                return refuse(&format!(
                    "it differs from the source's, so the layers in {base:?} are damaged: move them away"
                ));
            }
            None => return refuse("it differs from the source's"),
        }
        self.view.layers()[self.flushed..].iter().try_for_each(|layer| layer.file().sync_data())?;
        (self.checked, self.flushed) = (Some(found), self.view.layers().len());
        Ok(())
    }

    pub(crate) fn checked(&self) -> Option<Digest> {
        self.checked
    }

    /// For one that must have been checked to hold what is `wanted`. Returns its highest layer.
    pub(crate) fn finish(&mut self, wanted: Option<Digest>) -> io::Result<Option<Name>> {
        if wanted.is_none() || self.checked != wanted {
            return refuse("it has changed at the source behind the guest's back");
        }
        self.seal().map(|()| self.view.highest())
    }

    /// Makes a disk of its folder, durably.
    pub(crate) fn add_top(&self) -> io::Result<()> {
        self.view.add_top(&self.folder)?.sync_all().and_then(|()| self.folder.apply(Operation::Flush))
    }
}
