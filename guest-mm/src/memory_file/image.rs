//! What guest memory starts from: a memory file, raw or compressed, or a fork's layers.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock, PoisonError, RwLock, RwLockReadGuard, Weak};

use rustix::fs::{fcntl_get_seals, fstatfs};

use super::Layers;
use super::frames::Frames;
use crate::addr::BlockId;
use crate::error::host_call;
use crate::host::{FilePart, PAGE, Span, reads_async};
use crate::mask::Mask;
use crate::{ByteSize, Error, Gfn, Gpa, PageRange, PageSet, Region, Source};

/// Where the regions lie in a memory file: end to end, ascending.
#[derive(Clone, Debug)]
pub(crate) struct FileLayout(Vec<PageRange>);

impl FileLayout {
    pub(crate) fn new(ranges: impl IntoIterator<Item = PageRange>) -> Self {
        Self(ranges.into_iter().collect())
    }

    pub(crate) fn of(regions: &[Region]) -> Self {
        Self::new(regions.iter().map(|region| region.range))
    }

    pub(crate) fn size(&self) -> ByteSize {
        self.0.iter().map(|range| range.size()).sum()
    }

    /// Whether `range` lies in one region.
    pub(crate) fn covers(&self, range: PageRange) -> bool {
        self.0.iter().any(|region| region.covers(range))
    }

    /// Of a page that lies in a region.
    pub(crate) fn offset(&self, page: Gfn) -> u64 {
        ByteSize::from_pages(self.0.iter().map(|range| page.0.clamp(range.start, range.end) - range.start).sum())
            .bytes()
    }

    /// The guest address of a place in the file.
    pub(crate) fn address(&self, mut offset: u64) -> Gpa {
        for range in &self.0 {
            match offset.checked_sub(range.size().bytes()) {
                Some(rest) => offset = rest,
                None => return Gpa::new(range.start().get() + offset),
            }
        }
        Gpa::new(self.0.last().map_or(0, |range| range.end().get()) + offset)
    }

    /// The same pages, each with its place in the file for an address.
    pub(crate) fn places(&self, pages: &PageSet) -> PageSet {
        let place = |range: PageRange| {
            let first = ByteSize::new(self.offset(range.first())).pages();
            PageRange::raw(first, first + range.pages())
        };
        pages.ranges().map(place).collect()
    }

    /// Reads the pages of `mask` to their places in a block's worth of bytes.
    pub(crate) fn read_block(&self, file: &File, block: BlockId, mask: Mask, into: &mut [u8]) -> io::Result<()> {
        mask.runs().try_for_each(|run| {
            let offset = self.offset(block.pages(run.clone()).first());
            file.read_exact_at(&mut into[run.start * PAGE..run.end * PAGE], offset)
        })
    }

    /// Writes the pages of `mask` from their places in a block's worth of bytes.
    pub(crate) fn write_block(&self, file: &File, block: BlockId, mask: Mask, from: &[u8]) -> io::Result<()> {
        mask.runs().try_for_each(|run| {
            let offset = self.offset(block.pages(run.clone()).first());
            file.write_all_at(&from[run.start * PAGE..run.end * PAGE], offset)
        })
    }
}

/// How an image's file holds its pages.
#[derive(Debug)]
pub(crate) enum Encoding {
    Raw,
    /// Until the file is replaced, by a raw copy.
    Compressed(Weak<File>, Frames),
    /// The file is the lowest of these.
    Layered(Layers),
}

#[derive(Debug)]
pub(crate) struct Image {
    /// Not modelled, since no model has an image. It is the last lock, and is held across a read.
    file: RwLock<Arc<File>>,
    /// That file, if it may be read ahead of a fill.
    async_file: OnceLock<Weak<File>>,
    encoding: Encoding,
    pub(crate) layout: FileLayout,
    /// The other pages are zeros, and are never read. Layers know that themselves.
    pub(crate) data: PageSet,
    /// Those of the data, all zeros, for which a shared file has no page that could be mapped.
    holes: PageSet,
}

impl Image {
    pub(crate) fn new(file: Arc<File>, layout: FileLayout, data: PageSet, encoding: Encoding) -> Self {
        Self { file: file.into(), async_file: OnceLock::new(), encoding, layout, data, holes: PageSet::default() }
    }

    pub(crate) fn file(&self) -> RwLockReadGuard<'_, Arc<File>> {
        self.file.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether a mapping of the file shows all of it.
    pub(crate) fn is_raw(&self) -> bool {
        matches!(self.encoding, Encoding::Raw)
    }

    pub(crate) fn layers(&self) -> Option<&Layers> {
        if let Encoding::Layered(layers) = &self.encoding { Some(layers) } else { None }
    }

    /// The pages of `block` that are not zeros.
    pub(crate) fn data_of(&self, block: BlockId) -> Mask {
        self.layers().map_or_else(|| self.data.of(block), |layers| layers.data_of(block))
    }

    /// Those of them that a mapping of the file shows.
    pub(crate) fn mappable(&self, block: BlockId) -> Mask {
        self.layers().map_or_else(|| self.data.of(block) & !self.holes.of(block), |layers| layers.lowest_of(block))
    }

    /// The pages of data that lie in holes of `file`, which a pager must be able to map from.
    fn holes_in(&self, file: &File) -> Result<PageSet, Error> {
        // 9p claims its server's kind, but knows no seals.
        let is_shmem = fstatfs(file).is_ok_and(|it| it.f_type == libc::TMPFS_MAGIC) && fcntl_get_seals(file).is_ok();
        if !is_shmem {
            return Err(Error::Unsupported("pagers can share only a memory file that is a memfd, or lies on a tmpfs"));
        }
        let stored = PageSet::stored_in(file).map_err(host_call("read the image of", self.layout.0[0]))?;
        let places = self.layout.places(&self.data);
        let absent = places.blocks().flat_map(|(block, mask)| (mask & !stored.of(block)).ranges(block));
        Ok(absent.flat_map(PageRange::iter).map(|place| self.layout.address(place.gpa().get()).gfn().range()).collect())
    }

    /// Checks that pagers can map the file's own pages, and has [`Self::mappable`] say which.
    pub(crate) fn prepare_for_sharing(&mut self) -> Result<(), Error> {
        let holes = self.holes_in(&self.file());
        holes.map(|holes| self.holes = holes)
    }

    /// Checks that they could map the same pages from `copy`.
    pub(crate) fn check_for_sharing(&self, copy: &File) -> Result<(), Error> {
        let lacks_some = self.holes_in(copy)?.blocks().any(|(block, holes)| (holes & self.mappable(block)).any());
        if lacks_some { Err(Error::Unsupported("the copy has holes where the memory file has pages")) } else { Ok(()) }
    }

    /// Says whether io_uring suits the file, and has [`Self::file_part`] answer if so.
    pub(crate) fn allow_async(&self) -> bool {
        let file = self.file();
        self.is_raw() && reads_async(&file) && self.async_file.set(Arc::downgrade(&file)).is_ok()
    }

    /// Where `pages` lie, if all of them hold data. A read of that is not waited for when the file is replaced, so its bytes
    /// count only if this still answers once it has ended (I12).
    pub(crate) fn file_part(&self, pages: PageRange) -> Option<FilePart> {
        let file = self.async_file.get()?.upgrade().filter(|file| Arc::ptr_eq(file, &self.file()))?;
        let (offset, len) = (self.layout.offset(pages.first()), pages.size().bytes() as usize);
        (self.data_in(pages).next() == Some(pages)).then_some(FilePart { file, offset, len })
    }

    /// Waits for the reads of the earlier file.
    pub(crate) fn replace(&self, copy: Arc<File>) {
        *self.file.write().unwrap_or_else(PoisonError::into_inner) = copy;
    }

    /// Fetches the pages of `mask`, which hold data. `place` says where in `to` a page goes.
    fn fetch(
        &self,
        block: BlockId,
        mask: Mask,
        to: &mut (impl Room + ?Sized),
        place: impl Fn(Gfn) -> usize,
    ) -> io::Result<()> {
        let file = self.file();
        let mut read = |file: &File, run: PageRange| {
            to.read(
                place(run.first())..place(run.first()) + run.size().bytes() as usize,
                file,
                self.layout.offset(run.first()),
            )
        };
        match &self.encoding {
            Encoding::Layered(layers) => layers.locate(block, mask, read),
            Encoding::Compressed(original, frames) if original.as_ptr() == Arc::as_ptr(&file) => {
                frames.read(&file, block, mask, |at, page| to.put(place(block.pages(at..at + 1).first()), page))
            }
            _ => mask.ranges(block).try_for_each(|run| read(&file, run)),
        }
    }

    /// Reads the pages of `mask`, which hold data, to their places in a block's worth of bytes.
    pub(crate) fn read_block(&self, block: BlockId, mask: Mask, into: &mut [u8]) -> io::Result<()> {
        self.fetch(block, mask, into, |page| page.offset() * PAGE)
    }

    /// The same pages, side by side.
    pub(crate) fn read_packed<'b>(&self, block: BlockId, mask: Mask, bytes: &'b mut [u8]) -> io::Result<&'b [u8]> {
        self.fetch(block, mask, bytes, |page| (mask & Mask::span(0..page.offset())).count() as usize * PAGE)?;
        Ok(&bytes[..mask.count() as usize * PAGE])
    }

    /// Reads the data of `range` to its places in `to`, and leaves the rest of that alone.
    pub(crate) fn read_data(&self, range: PageRange, to: &mut (impl Room + ?Sized)) -> io::Result<()> {
        Mask::per_block(range).try_for_each(|(block, mask)| {
            self.fetch(block, mask & self.data_of(block), to, |page| (page.0 - range.start) as usize * PAGE)
        })
    }

    /// The parts of `range` that hold data.
    pub(crate) fn data_in(&self, range: PageRange) -> impl Iterator<Item = PageRange> {
        range.blocks().flat_map(move |block| (self.data_of(block) & Mask::of(block, range)).ranges(block))
    }
}

/// Memory that an image is read into.
pub(crate) trait Room {
    fn read(&mut self, part: Range<usize>, file: &File, offset: u64) -> io::Result<()>;
    fn put(&mut self, start: usize, bytes: &[u8]);
}

impl Room for [u8] {
    fn read(&mut self, part: Range<usize>, file: &File, offset: u64) -> io::Result<()> {
        file.read_exact_at(&mut self[part], offset)
    }

    fn put(&mut self, start: usize, bytes: &[u8]) {
        self[start..][..bytes.len()].copy_from_slice(bytes);
    }
}

impl Room for Span<'_> {
    fn read(&mut self, part: Range<usize>, file: &File, offset: u64) -> io::Result<()> {
        self.part(part.start, part.len()).read_from(file, offset)
    }

    fn put(&mut self, start: usize, bytes: &[u8]) {
        self.part(start, bytes.len()).volatile().copy_from(bytes);
    }
}

impl Source for Arc<Image> {
    fn read(&self, at: Gpa, into: &mut [u8]) -> io::Result<()> {
        let range = PageRange::new(at, ByteSize::new(into.len() as u64)).map_err(io::Error::other)?;
        let place =
            |part: PageRange| (part.start - range.start) as usize * PAGE..(part.end - range.start) as usize * PAGE;
        range.gaps(self.data_in(range)).for_each(|hole| into[place(hole)].fill(0));
        self.read_data(range, into)
    }
}
