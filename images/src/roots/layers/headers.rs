//! Steps through a tar archive. The crate `tar` decodes each header, but its own iterator would hold a long name or a
//! PAX header of any size in memory.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use tar::{EntryType, Header};

use super::pax::Extensions;
use crate::roots::limits::{self, Budget};
use crate::roots::tree::{Attributes, Device, Time};

const RECORD: u64 = 512;
const CHECKSUM: std::ops::Range<usize> = 148..156;

pub struct Entry {
    pub kind: EntryType,
    pub path: Vec<u8>,
    pub target: Vec<u8>,
    pub device: Device,
    pub attributes: Attributes,
    /// Of the data that follows.
    pub bytes: u64,
}

impl Entry {
    pub fn padding(&self) -> u64 {
        self.bytes.next_multiple_of(RECORD) - self.bytes
    }
}

/// Short enough for a message.
pub fn shown(path: &[u8]) -> String {
    String::from_utf8_lossy(&path[..path.len().min(limits::NAME)]).into_owned()
}

fn read_up_to(archive: &mut impl Read, bytes: u64) -> Result<Vec<u8>> {
    let mut data = Vec::with_capacity(bytes as usize);
    archive.take(bytes).read_to_end(&mut data)?;
    Ok(data)
}

fn read_header(archive: &mut impl Read) -> Result<Option<Header>> {
    let record = read_up_to(archive, RECORD)?;
    if record.iter().all(|&byte| byte == 0) {
        return Ok(None);
    }
    ensure!(record.len() as u64 == RECORD, "it is no tar archive, or it ends early");
    let header = Header::from_byte_slice(&record).clone();
    let summand = |(at, &byte)| u32::from(if CHECKSUM.contains(&at) { b' ' } else { byte });
    let sum = record.iter().enumerate().map(summand).sum();
    ensure!(header.cksum().ok() == Some(sum), "it is no tar archive, or a header is damaged");
    Ok(Some(header))
}

/// Leaves `archive` at the entry's data, which `budget` is charged for.
pub fn next(archive: &mut impl Read, budget: &mut Budget) -> Result<Option<Entry>> {
    let (mut extensions, mut used) = (Extensions::default(), 0u64);
    while let Some(header) = read_header(archive)? {
        let kind = header.entry_type();
        let take_in = match kind {
            EntryType::XHeader => Extensions::add_records,
            EntryType::GNULongName => Extensions::set_long_path,
            EntryType::GNULongLink => Extensions::set_long_target,
            EntryType::XGlobalHeader => |_: &mut _, _: &_| Ok(()),
            _ => {
                let name = shown(extensions.path.as_deref().unwrap_or(&header.path_bytes()));
                let entry = entry(&header, extensions).and_then(|it| budget.add_bytes(it.bytes).map(|()| it));
                budget.add_header()?;
                return entry.map(Some).with_context(|| format!("entry {name:?}"));
            }
        };
        let bytes = header.entry_size()?;
        let padded = bytes.min(limits::HEADERS).next_multiple_of(RECORD);
        used += RECORD + padded;
        ensure!(used <= limits::HEADERS, "an entry's headers exceed the limit of {} MiB", limits::HEADERS >> 20);
        budget.add_bytes(RECORD + padded)?;
        let data = read_up_to(archive, padded)?;
        take_in(&mut extensions, data.get(..bytes as usize).context("the archive ends early")?)?;
    }
    Ok(None)
}

/// Some tools leave a field blank for zero.
fn number<T: Default>(field: &[u8], read: impl FnOnce() -> std::io::Result<T>) -> Result<T> {
    Ok(if field.iter().all(|byte| b"\0 ".contains(byte)) { T::default() } else { read()? })
}

fn entry(header: &Header, extensions: Extensions) -> Result<Entry> {
    let fields = header.as_old();
    let path = extensions.path.unwrap_or_else(|| header.path_bytes().into());
    let kind = match header.entry_type() {
        _ if extensions.is_sparse || header.entry_type().is_gnu_sparse() => bail!("sparse entries are not supported"),
        EntryType::Regular if path.ends_with(b"/") => EntryType::Directory,
        kind => kind,
    };
    let owner = |id: u64| u32::try_from(id).ok().filter(|&id| id != u32::MAX).context("its owner is out of range");
    let modified = || number(&fields.mtime, || header.mtime()).map(|it| Time { seconds: it as i64, nanoseconds: 0 });
    let attributes = Attributes {
        mode: number(&fields.mode, || header.mode())? as u16 & 0o7777,
        uid: owner(extensions.uid.map_or_else(|| number(&fields.uid, || header.uid()), Ok)?)?,
        gid: owner(extensions.gid.map_or_else(|| number(&fields.gid, || header.gid()), Ok)?)?,
        modified: extensions.modified.map_or_else(modified, Ok)?,
        xattrs: extensions.xattrs,
    };
    let device = match kind {
        EntryType::Char | EntryType::Block => {
            Device { major: header.device_major()?.unwrap_or(0), minor: header.device_minor()?.unwrap_or(0) }
        }
        _ => Device { major: 0, minor: 0 },
    };
    let bytes = match kind {
        EntryType::Regular | EntryType::Continuous => {
            extensions.bytes.map_or_else(|| number(&fields.size, || header.entry_size()), Ok)?
        }
        _ => 0,
    };
    let target = extensions.target.or_else(|| Some(header.link_name_bytes()?.into())).unwrap_or_default();
    Ok(Entry { kind, path, target, device, attributes, bytes })
}
