//! A layer's file as `imago` sees it. It is handed each file, and opens none that a header names.

#![allow(unsafe_code)] // Its trait for files has unsafe methods. Their bodies here are safe code.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
// Relaxed throughout: an overlay's owner uses it from one thread at a time.
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::{fmt, io};

use imago::io_buffers::{IoVector, IoVectorMut};
use imago::qcow2::Qcow2;
use imago::storage::drivers::CommonStorageHelper;
use imago::{DenyImplicitOpenGate, FormatAccess, FormatCreateBuilder, Mapping, Storage};
use rustix::fs::fstat;

use crate::extents::{Content, Extents};
use crate::{Name, PAGE, check_size, invalid, pages_covering};

/// Where the header has its method of encryption, which `imago` does not look at.
const ENCRYPTION: u64 = 32;

pub(crate) type Tables = FormatAccess<Metadata>;

/// What an overlay and its tables both know of their file.
#[derive(Debug, Default)]
pub(crate) struct Ordering {
    /// No table may reach the disk before the data that has been written so far.
    pub(crate) data_goes_first: AtomicBool,
    /// The end of all that has been written.
    pub(crate) end: AtomicU64,
    /// Before that the file has no name under which a crash would leave it in use.
    is_made: AtomicBool,
}

#[derive(Debug)]
pub(crate) struct Metadata {
    file: Arc<File>,
    ordering: Arc<Ordering>,
    helper: CommonStorageHelper,
}

impl fmt::Display for Metadata {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        to.write_str("a layer")
    }
}

impl Storage for Metadata {
    fn size(&self) -> io::Result<u64> {
        Ok(fstat(&self.file)?.st_size as u64)
    }

    unsafe fn pure_readv(&self, buffers: IoVectorMut<'_>, mut offset: u64) -> io::Result<()> {
        buffers
            .into_inner()
            .iter_mut()
            .try_for_each(|buffer| self.file.read_exact_at(buffer, offset).map(|()| offset += buffer.len() as u64))
    }

    unsafe fn pure_writev(&self, buffers: IoVector<'_>, mut offset: u64) -> io::Result<()> {
        // The header changes when a table moves. The new one must be durable before, and the header before the old is reused.
        let moves_a_table = offset < PAGE && self.ordering.is_made.load(Relaxed);
        if moves_a_table || self.ordering.data_goes_first.load(Relaxed) {
            self.file.sync_data()?;
            self.ordering.data_goes_first.store(false, Relaxed);
        }
        for buffer in buffers.into_inner() {
            self.file.write_all_at(&buffer, offset)?;
            offset += buffer.len() as u64;
        }
        self.ordering.end.fetch_max(offset, Relaxed);
        if moves_a_table { self.file.sync_data() } else { Ok(()) }
    }

    fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    unsafe fn invalidate_cache(&self) -> io::Result<()> {
        Ok(())
    }

    fn get_storage_helper(&self) -> &CommonStorageHelper {
        &self.helper
    }
}

/// Makes an empty file a layer of a disk of so many `bytes`.
pub(crate) fn create(file: Arc<File>, bytes: u64, below: Option<Name>) -> io::Result<(Tables, Arc<Ordering>)> {
    check_size(bytes)?;
    let ordering = Arc::<Ordering>::default();
    let metadata = Metadata { file, ordering: ordering.clone(), helper: CommonStorageHelper::default() };
    let mut builder = Qcow2::<Metadata>::create_builder(metadata).size(bytes).cluster_size(PAGE as usize);
    if let Some((name, format)) = below.and_then(|name| Some((name, name.format()?))) {
        builder = builder.backing(name.to_string(), format.into());
    }
    let opened = builder.create_open(DenyImplicitOpenGate::default(), |it| Ok(Qcow2::builder(it).backing(None)))?;
    let tables = FormatAccess::new(opened);
    tables.flush()?;
    ordering.is_made.store(true, Relaxed);
    Ok((tables, ordering))
}

/// All that a layer's header and tables say.
pub(crate) struct Description {
    pub(crate) bytes: u64,
    pub(crate) below: Option<Name>,
    pub(crate) extents: Extents,
}

fn below(header: &Qcow2<Metadata>) -> io::Result<Option<Name>> {
    let Some(text) = header.implicit_backing_file() else { return Ok(None) };
    let format = header.implicit_backing_format().map(String::as_str);
    let name = text.parse::<Name>().ok().filter(|name| format.is_some() && name.format() == format);
    name.map(Some)
        .ok_or_else(|| invalid(format!("it names the backing file {text:?}, which is no layer in its folder")))
}

/// It trusts nothing in the file.
pub(crate) fn describe(file: Arc<File>) -> io::Result<Description> {
    let metadata = Metadata { file: file.clone(), ordering: Arc::default(), helper: CommonStorageHelper::default() };
    let (file_bytes, mut encryption) = (metadata.size()?, [0; 4]);
    let mut header = Qcow2::open_image(metadata, false)?;
    file.read_exact_at(&mut encryption, ENCRYPTION)?;
    if header.requires_external_data_file() || encryption != [0; 4] {
        return Err(invalid("it is encrypted, or keeps its data in another file"));
    }
    let below = below(&header)?;
    header.set_backing(None);
    let tables = FormatAccess::new(header);
    let (bytes, mut extents, mut at) = (tables.size(), Extents::new(), 0);
    check_size(bytes)?;
    while at < bytes {
        let (mapping, length) = tables.get_mapping(at, bytes - at)?;
        let pages = pages_covering(&(at..at + length));
        match mapping {
            _ if !at.is_multiple_of(PAGE) => return Err(invalid("its clusters are smaller than 4 KiB")),
            Mapping::Raw { offset, .. } if offset + length > file_bytes => {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            Mapping::Raw { offset, .. } => extents.insert(pages.clone(), Content::at(offset, pages.start)?),
            Mapping::Zero { explicit: true, .. } => extents.insert(pages, Content::Zeros),
            Mapping::Zero { .. } => {}
            _ => return Err(invalid("it has compressed clusters")),
        }
        // Each takes an entry of 8 bytes, unless tables are used twice.
        if extents.len() as u64 > file_bytes / 8 {
            return Err(invalid("its tables overlap"));
        }
        at += length;
    }
    Ok(Description { bytes, below, extents })
}
