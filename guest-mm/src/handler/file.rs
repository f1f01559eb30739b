//! The memory file, as all of its monitors share it.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, OnceLock};

use crate::host::{Advice, BLOCK, Bytes, Mapping, PAGE, Protection, Span};
use crate::memory_file::{Encoding, FileLayout, Image, nonzero};
use crate::{ByteSize, Gpa, PageRange, PageSet};

/// Up to so many bytes are read, which is cheaper than mapping them and reads nothing around them.
const SMALL_READ: usize = 16 * PAGE;

/// An open memory file. Call [`Self::move_to`] before it may change. Clones share it.
#[derive(Clone, Debug)]
pub struct MemoryFile(pub(super) Arc<Contents>);

#[derive(Debug)]
pub(super) struct Contents {
    pub(super) image: Image,
    /// Only the kernel reads it, so a page that cannot be read is an `EFAULT` and never a `SIGBUS`.
    view: Mapping,
    pub(super) zeros: Mapping,
    found: Metadata,
    /// Set once it is served from a copy.
    has_moved: OnceLock<()>,
}

impl MemoryFile {
    /// Maps the file and finds its holes, which read as zeros.
    pub fn new(file: File) -> io::Result<Self> {
        let found = file.metadata()?;
        let refuse = |flaw| io::Error::new(io::ErrorKind::InvalidData, flaw);
        if !found.is_file() {
            return Err(refuse("it is no regular file"));
        }
        let all = PageRange::new(Gpa::new(0), ByteSize::new(found.len()))
            .map_err(|_| refuse("it is empty, or no whole number of pages"))?;
        let (data, view) = (PageSet::stored_in(&file)?, Mapping::of_file(&file, 0, found.len() as usize)?);
        view.all().protect(Protection::Read)?;
        let image = Image::new(file.into(), FileLayout::new([all]), data, Encoding::Raw);
        Ok(Self(Arc::new(Contents { image, view, zeros: Mapping::zeros()?, found, has_moved: OnceLock::new() })))
    }

    /// Copies it into an empty file, where zeros take no space, and serves from that. Monitors are served
    /// meanwhile. After an error it is served as before.
    pub fn move_to(&self, copy: Arc<File>) -> io::Result<()> {
        let (Contents { image, view, has_moved, .. }, mut bytes) = (&*self.0, vec![0; BLOCK]);
        copy.set_len(self.size().bytes())?;
        for (block, stored) in image.data.blocks() {
            image.layout.read_block(&image.file(), block, stored, &mut bytes)?;
            image.layout.write_block(&copy, block, nonzero(&bytes, stored), &bytes)?;
        }
        view.all().map_file(&copy, 0).and_then(|()| view.all().protect(Protection::Read))?;
        image.replace(copy);
        has_moved.get_or_init(|| ());
        Ok(())
    }

    /// The file that is served now.
    pub fn file(&self) -> Arc<File> {
        self.0.image.file().clone()
    }

    /// Its length.
    pub fn size(&self) -> ByteSize {
        ByteSize::new(self.0.found.len())
    }

    /// For [`WorkingSet::open`](crate::WorkingSet::open). It follows the file's inode, length and times,
    /// so a copy has another.
    pub fn tag(&self) -> u128 {
        let file = &self.0.found;
        let facts = [
            [file.ino() as i64, 0],
            [file.len() as i64, 0],
            [file.mtime(), file.mtime_nsec()],
            [file.ctime(), file.ctime_nsec()],
        ];
        let sum = |fact: [i64; 2]| crc32fast::hash(fact.map(i64::to_le_bytes).as_flattened());
        facts.into_iter().fold(0, |tag, fact| tag << 32 | u128::from(sum(fact)))
    }
}

impl Contents {
    pub(super) fn has_changed(&self) -> bool {
        let facts = |file: &Metadata| (file.len(), file.mtime(), file.mtime_nsec());
        self.has_moved.get().is_none()
            && !self.image.file().metadata().is_ok_and(|now| facts(&now) == facts(&self.found))
    }

    /// Makes `pages` ready for the kernel to copy, in `buffer` or in the mapping.
    pub(super) fn load<'b>(&'b self, pages: PageRange, buffer: &'b mut Vec<u8>) -> io::Result<Loaded<'b>> {
        let (offset, len) = (pages.start().get(), pages.size().bytes() as usize);
        if len <= SMALL_READ {
            buffer.resize(SMALL_READ, 0);
            return self.image.file().read_exact_at(&mut buffer[..len], offset).map(|()| Loaded::Read(buffer));
        }
        let span = self.view.all().part(offset as usize, len);
        // It saves the copy a fault for every few pages. The copy reports what cannot be read.
        let _ = span.advise(Advice::PopulateRead);
        Ok(Loaded::Mapped(span))
    }
}

/// The bytes of a fill.
#[derive(Clone, Copy)]
pub(super) enum Loaded<'b> {
    Read(&'b [u8]),
    Mapped(Span<'b>),
}

impl<'b> Loaded<'b> {
    pub(super) fn after(self, offset: usize) -> Bytes<'b> {
        match self {
            Self::Read(bytes) => bytes[offset..].into(),
            Self::Mapped(span) => span.after(offset).into(),
        }
    }
}
