//! A save that holds only what differs from a full memory file, its *base*.
//!
//! A restore starts from the base as from any memory file, and then writes the increment over it. So it works in each paging mode
//! that has a file, and guests that run on one base share its pages.

use std::fs::File;
use std::io;
use std::sync::Arc;

use crate::capture::{Capture, Captures};
use crate::host::{BLOCK, PAGE};
use crate::mask::Mask;
use crate::memory_file::{FileLayout, Writer, differing, nonzero, room_above};
use crate::{BlockPages, ByteSize, Damage, Error, Extent, Gfn, Manifest, Pace, PageRange, PageSet, Region, Sink};

/// What a save has found, apart from what its base holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Increment {
    /// Its data are the pages that differ from the base's, which lie in a memory file of their own.
    pub manifest: Arc<Manifest>,
    /// The base's data that has become zeros.
    pub zeros: PageSet,
}

/// Where memory may differ from a base.
#[derive(Clone, Copy, Debug)]
pub enum Changed<'a> {
    /// Only in these pages, such as those of [`Increment::pages`] and all that have been dirty since.
    Within(&'a PageSet),
    /// The space was restored from the base. Any page that it has touched since may differ.
    SinceRestore,
}

/// A capture of the pages that may differ from a base.
#[must_use = "a live capture holds up the guest until it is written"]
pub struct Changes<'s> {
    capture: Capture<'s>,
    layout: FileLayout,
    base: Arc<Manifest>,
    zeros: PageSet,
}

impl Captures {
    pub(crate) fn begin_changes(
        &self,
        pace: Pace,
        base: Arc<Manifest>,
        changed: Changed<'_>,
    ) -> Result<Changes<'_>, Error> {
        let mut zeros = PageSet::default();
        let capture = self.begin(pace, |capture| {
            base.data.blocks().for_each(|(block, data)| zeros.add(block, data & !capture.pages_of(block)));
            match changed {
                Changed::Within(pages) => capture.keep_only(pages),
                Changed::SinceRestore => capture.leave_out_image(),
            }
        })?;
        Ok(Changes { capture, layout: FileLayout::of(&self.map.layout.regions), base, zeros })
    }
}

/// Passes on the pages that the base lacks.
struct Sieve<'a> {
    writer: Writer<'a>,
    layout: &'a FileLayout,
    base: (&'a File, &'a Manifest),
    earlier: Vec<u8>,
    zeros: &'a mut PageSet,
}

impl Sink for Sieve<'_> {
    fn take(&mut self, BlockPages { block, mask }: BlockPages, bytes: &mut [u8]) -> io::Result<()> {
        let (before, data) = (self.base.1.data.of(block), nonzero(bytes, mask));
        self.zeros.add(block, before & mask & !data);
        self.layout.read_block(self.base.0, block, data & before, &mut self.earlier)?;
        let mask = data & !before | differing(bytes, &self.earlier, data & before);
        self.writer.take(BlockPages { block, mask }, bytes)
    }
}

impl Changes<'_> {
    /// How much there is to read.
    pub fn size(&self) -> ByteSize {
        self.capture.size()
    }

    /// Compares each page with that in `base`, and writes those that differ as [`Capture::write`] does.
    pub fn write(self, file: &File, base: &File, progress: impl FnMut(ByteSize)) -> Result<Increment, Error> {
        let (Self { capture, layout, base: described, mut zeros }, nothing) = (self, Manifest::default());
        let (writer, earlier) = (Writer::new(file, layout.clone(), &nothing, None), vec![0; BLOCK]);
        let mut sieve = Sieve { writer, layout: &layout, base: (base, &described), earlier, zeros: &mut zeros };
        let manifest = capture.stream(&mut sieve, progress)?;
        Ok(Increment { manifest: sieve.writer.finish(manifest).map_err(Error::Output)?.into(), zeros })
    }
}

impl Increment {
    /// That of a moment over its own `full` file. It has only a copy of `page`, which it writes to an empty file.
    pub fn of_page(page: Gfn, full: (&File, &Manifest), to: &File, regions: &[Region]) -> io::Result<Self> {
        let (layout, nothing, mut bytes) = (FileLayout::of(regions), Manifest::default(), vec![0; BLOCK]);
        let (block, mask) = (page.block(), Mask::of(page.block(), page.range()));
        layout.read_block(full.0, block, mask, &mut bytes)?;
        let mut writer = Writer::new(to, layout, &nothing, None);
        writer.take(BlockPages { block, mask }, &mut bytes)?;
        Ok(Self { manifest: writer.finish(full.1.without_contents())?.into(), zeros: PageSet::default() })
    }

    /// All in which it differs from its base.
    pub fn pages(&self) -> PageSet {
        let mut pages = self.zeros.clone();
        pages.unite(&self.manifest.data);
        pages
    }

    /// The pages of its moment that are not zeros.
    pub fn data_over(&self, base: &Manifest) -> PageSet {
        let mut data = self.manifest.data.clone();
        base.data.blocks().for_each(|(block, mask)| data.add(block, mask & !self.zeros.of(block)));
        data
    }

    /// Each restore copies an increment, and shares only the base. One that does not fit is better [completed](Self::complete).
    pub fn fits_on(&self, base: &Manifest) -> bool {
        self.pages().size() <= room_above(base.data.size())
    }

    /// Makes a full memory file of its own `file`, by adding the rest from its base, which it checks on the way.
    pub fn complete(&self, file: &File, base: (&File, &Manifest), regions: &[Region]) -> Result<Manifest, Damage> {
        let (layout, nothing, mut bytes) = (FileLayout::of(regions), Manifest::default(), vec![0; BLOCK]);
        let add = |block, mask: Mask, bytes: &[u8]| {
            let lacking = mask & !self.zeros.of(block) & !self.manifest.data.of(block);
            layout.write_block(file, block, lacking, bytes).map_err(Damage::Uncopied)
        };
        base.1.read_data(base.0, &layout, add, drop)?;
        let mut describer = Writer::new(file, layout.clone(), &nothing, None).only_describing();
        let described = self.data_over(base.1).blocks().try_for_each(|(block, mask)| {
            layout.read_block(file, block, mask, &mut bytes)?;
            describer.take(BlockPages { block, mask }, &mut bytes)
        });
        described.and_then(|()| describer.finish(self.manifest.without_contents())).map_err(Damage::Uncopied)
    }

    /// The manifest with which a restore starts from `base`. Nothing is read-only before
    /// [`AddressSpace::apply`](crate::AddressSpace::apply) has written the increment.
    pub fn start(&self, base: &Manifest) -> Manifest {
        let extents = self.manifest.extents.iter().map(|&(range, _)| (range, Extent::Ram)).collect();
        Manifest { extents, ballooned: self.manifest.ballooned.clone(), ..base.clone() }
    }

    /// Gives `write` each run of pages that a restore must change, from its first page on. It checks `file` on the way.
    pub(crate) fn replay(
        &self,
        file: &File,
        layout: &FileLayout,
        write: impl Fn(Gfn, &[u8]) -> io::Result<()> + Sync,
    ) -> Result<(), Damage> {
        let plugged = PageSet::from_iter(self.manifest.extents.iter().map(|extent| extent.0));
        let write_runs = |block, mask: Mask, bytes: &[u8]| {
            let mask = mask & plugged.of(block);
            let write = |run: PageRange| {
                write(run.first(), &bytes[run.first().offset() * PAGE..][..run.size().bytes() as usize])
            };
            mask.ranges(block).try_for_each(write).map_err(Damage::Uncopied)
        };
        self.manifest.read_data(file, layout, write_runs, drop)?;
        let zeros = vec![0; BLOCK];
        let mut owned = self.zeros.blocks().map(|(block, mask)| (block, mask & !self.manifest.ballooned.of(block)));
        owned.try_for_each(|(block, mask)| write_runs(block, mask, &zeros))
    }
}
