//! Sealed layers, read as one disk.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeSet;

use crate::extents::{Extents, place_of};
use crate::layer::about;
use crate::runs::Runs;
use crate::{Destination, Folder, Layer, LayerId, Name, Operation};
use crate::{Pages, bytes_of, invalid, length, pages_covering, pieces};

/// A disk with more is refused. Bellows merges long before that.
const MOST_LAYERS: usize = u64::BITS as usize;

/// A disk as it was at one moment. It keeps its layers open, so it outlasts their names.
#[derive(Clone, Debug)]
pub struct View {
    bytes: u64,
    /// The lowest is the first.
    layers: Vec<Arc<Layer>>,
    data: Arc<Runs>,
}

impl View {
    /// Of a disk that is all zeros.
    pub fn blank(bytes: u64) -> Self {
        Self { bytes, layers: Vec::new(), data: Arc::default() }
    }

    /// Seals `file`, which is a raw image and the [`Name::Unfinished`] of `folder`.
    pub fn of_raw(folder: &dyn Folder, file: File) -> io::Result<Self> {
        Self::of_raw_as(folder, file, LayerId::random()?)
    }

    /// The same for a copy of a layer that has this `id` elsewhere.
    pub fn of_raw_as(folder: &dyn Folder, file: File, id: LayerId) -> io::Result<Self> {
        let name = Name::Raw(id);
        folder.apply(Operation::Rename(Name::Unfinished, name))?;
        Self::open_at(folder, name, file)
    }

    /// Of a disk that nobody writes to. Its private layer counts as sealed, unless it is empty.
    pub fn open(folder: &dyn Folder) -> io::Result<Self> {
        let (name, top) = match folder.get(Operation::Open(Name::Top)) {
            // A monitor was killed between the two renames of a seal.
            Err(missing) if missing.kind() == io::ErrorKind::NotFound => {
                (Name::NextTop, folder.get(Operation::Open(Name::NextTop)).map_err(|_| missing))
            }
            opened => (Name::Top, opened),
        };
        Self::open_at(folder, name, top.map_err(about(Name::Top))?)
    }

    /// Of the disk as it was when the layer `name` was sealed.
    pub fn open_from(folder: &dyn Folder, name: Name) -> io::Result<Self> {
        Self::open_at(folder, name, folder.get(Operation::Open(name)).map_err(about(name))?)
    }

    fn open_at(folder: &dyn Folder, name: Name, file: File) -> io::Result<Self> {
        let mut found = vec![Layer::read(folder, name, file.into())?];
        while let Some(name) = found.last().and_then(|(_, description)| description.below) {
            if found.len() == MOST_LAYERS {
                return Err(invalid(format!("its layers form a circle, or are more than {MOST_LAYERS}")));
            }
            found.push(Layer::read(folder, name, folder.get(Operation::Open(name)).map_err(about(name))?.into())?);
        }
        let mut view = Self::blank(found[0].1.bytes);
        for (layer, description) in found.into_iter().rev() {
            if description.bytes != view.bytes {
                return Err(invalid(format!("its layer {} is truncated, or of another disk", layer.name)));
            }
            if layer.name.is_sealed() || !description.extents.is_empty() {
                view.push(layer.into(), &description.extents);
            }
        }
        Ok(view)
    }

    /// Of these layers of a disk of so many `bytes`.
    pub(crate) fn of(bytes: u64, layers: impl IntoIterator<Item = Arc<Layer>>) -> io::Result<Self> {
        let mut view = Self::blank(bytes);
        layers.into_iter().try_for_each(|layer| layer.extents().map(|extents| view.push(layer, &extents)))?;
        Ok(view)
    }

    pub(crate) fn push(&mut self, layer: Arc<Layer>, extents: &Extents) {
        self.data = self.data.under(self.layers.len() as u8, extents).into();
        self.layers.push(layer);
    }

    /// The map stays, so it is right only if `layer` is the same file.
    pub(crate) fn replace(&mut self, place: usize, layer: Arc<Layer>) {
        self.layers[place] = layer;
    }

    /// The disk's size.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The lowest is the first.
    pub fn layers(&self) -> &[Arc<Layer>] {
        &self.layers
    }

    /// That of its highest layer. A disk that was never written may have none.
    pub fn highest(&self) -> Option<Name> {
        self.layers.last().map(|layer| layer.name)
    }

    /// The parts of `pages` that are not known to be zeros.
    pub(crate) fn data_in(&self, pages: Pages) -> impl Iterator<Item = Pages> {
        self.data
            .overlapping(pages.clone())
            .map(move |run| run.pages.start.max(pages.start)..run.pages.end.min(pages.end))
    }

    /// Fills `to` with these bytes of the disk.
    pub fn read(&self, bytes: Range<u64>, to: &mut impl Destination) -> io::Result<()> {
        let mut used = 0;
        self.read_unchecked(bytes, to, &mut used).and(self.check(used))
    }

    /// Sets the bit of each layer that it has `used`.
    pub(crate) fn read_unchecked(
        &self,
        bytes: Range<u64>,
        to: &mut impl Destination,
        used: &mut u64,
    ) -> io::Result<()> {
        let mut at = bytes.start;
        for run in self.data.overlapping(pages_covering(&bytes)) {
            let (part, layer) = (bytes_of(&run.pages, &bytes), &self.layers[usize::from(run.layer)]);
            to.fill_zeros(length(&(at..part.start)));
            *used |= 1 << run.layer;
            to.read_from(&layer.file, place_of(part.start, run.shift), length(&part)).map_err(about(layer.name))?;
            at = part.end;
        }
        to.fill_zeros(length(&(at..bytes.end)));
        Ok(())
    }

    pub(crate) fn check(&self, used: u64) -> io::Result<()> {
        self.layers.iter().enumerate().filter(|(place, _)| used >> place & 1 == 1).try_for_each(|(_, it)| it.check())
    }

    /// Fails if another process has changed a layer since it was opened.
    pub fn check_unchanged(&self) -> io::Result<()> {
        self.check(u64::MAX)
    }

    /// The disk as it was when it had only so many layers.
    pub fn lowest(&self, count: usize) -> io::Result<Self> {
        Self::of(self.bytes, self.layers[..count].iter().cloned())
    }

    /// The pages in which it may differ from its lowest `count` layers.
    pub(crate) fn changes_above(&self, count: usize) -> io::Result<RangeSet<u32>> {
        let mut changed = RangeSet::new();
        for layer in &self.layers[count..] {
            changed.extend(layer.extents()?.into_iter().map(|(pages, _)| pages));
        }
        Ok(changed)
    }

    /// Shows `visit` each piece that may differ from the lowest `count` layers: its offset, what those have there, and what
    /// this view has. A piece starts at a page boundary. So the cost is that of the change.
    pub fn compare_with_lowest(
        &self,
        count: usize,
        mut visit: impl FnMut(u64, Option<&[u8]>, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let (earlier, mut old, mut new) = (self.lowest(count)?, Vec::new(), Vec::new());
        let changes = self.changes_above(count)?;
        for piece in changes.iter().flat_map(|pages| pieces(bytes_of(pages, &(0..self.bytes)))) {
            let had_data = earlier.data_in(pages_covering(&piece)).next().is_some();
            for (view, buffer) in [(self, &mut new)].into_iter().chain(had_data.then_some((&earlier, &mut old))) {
                buffer.resize(length(&piece), 0);
                view.read(piece.clone(), &mut &mut buffer[..])?;
            }
            visit(piece.start, had_data.then_some(&old), &new)?;
        }
        Ok(())
    }

    /// Makes its layers durable.
    pub fn flush(&self) -> io::Result<()> {
        self.layers.iter().try_for_each(|layer| layer.file.sync_data())
    }
}
