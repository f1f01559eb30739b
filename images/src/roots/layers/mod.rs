//! Lays the tar archives of an image over each other.

mod compression;
pub mod headers;
mod pax;
mod stack;

use std::io::{self, Read};

use anyhow::{Context, Result, bail, ensure};
use tar::EntryType;

use super::erofs::Writer;
use super::tree::{Kind, Tree};
pub use compression::{Compression, decompress};
use headers::Entry;
use stack::{Path, Stack};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// Archives are padded to whole records, which are far smaller.
const TRAILER: u64 = 16 << 20;

pub struct Layers<'f> {
    stack: Stack,
    writer: Writer<'f>,
}

impl<'f> Layers<'f> {
    pub fn new(writer: Writer<'f>) -> Self {
        Self { stack: Stack::new(Tree::new()), writer }
    }

    /// Reads `archive` to its very end.
    pub fn apply(&mut self, archive: &mut impl Read) -> Result<()> {
        self.stack.begin_layer();
        while let Some(entry) = headers::next(archive, &mut self.stack.tree.budget)? {
            let (name, padding) = (headers::shown(&entry.path), entry.padding());
            let mut data = archive.take(entry.bytes);
            self.apply_entry(entry, &mut data).with_context(|| format!("entry {name:?}"))?;
            let unread = data.limit();
            ensure!(io::copy(&mut data, &mut io::sink())? == unread, "the data of {name:?} ends early");
            // Some tools stop right after the last file's data.
            io::copy(&mut archive.take(padding), &mut io::sink())?;
        }
        let trailer = io::copy(&mut archive.take(TRAILER + 1), &mut io::sink())?;
        ensure!(trailer <= TRAILER, "more than the limit of {} MiB follows the end of the archive", TRAILER >> 20);
        self.stack.tree.budget.add_bytes(trailer)
    }

    fn apply_entry(&mut self, entry: Entry, data: &mut impl Read) -> Result<()> {
        let path = Path::new(&entry.path)?;
        let Some((&name, parents)) = path.names().split_last() else {
            ensure!(entry.kind.is_dir(), "the root must be a directory");
            return self.stack.put_directory(&path, entry.attributes);
        };
        if parents.iter().any(|parent| parent.starts_with(WHITEOUT)) {
            // AUFS kept its own books in such directories.
            return Ok(());
        } else if name == OPAQUE {
            return self.stack.make_opaque(parents);
        } else if let Some(hidden) = name.strip_prefix(WHITEOUT) {
            ensure!(![&b""[..], b".", b".."].contains(&hidden), "it is a whiteout for no file");
            return self.stack.white_out(parents, hidden);
        }
        let kind = match entry.kind {
            EntryType::Directory => return self.stack.put_directory(&path, entry.attributes),
            EntryType::Link => return self.stack.put_link(&path, &Path::new(&entry.target).context("its target")?),
            EntryType::Regular | EntryType::Continuous => Kind::File(self.writer.append(data, entry.bytes)?),
            EntryType::Symlink => Kind::Symlink(entry.target.into()),
            EntryType::Char => Kind::Character(entry.device),
            EntryType::Block => Kind::Block(entry.device),
            EntryType::Fifo => Kind::Fifo,
            other => bail!("its type {:?} is unknown", char::from(other.as_byte())),
        };
        self.stack.put(&path, kind, entry.attributes)
    }

    pub fn finish(self) -> Result<()> {
        self.writer.finish(self.stack.tree)
    }
}
