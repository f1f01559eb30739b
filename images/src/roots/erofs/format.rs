//! The structures of EROFS on disk. All numbers are little-endian.

use crate::roots::tree::{Attributes, Device, Kind};

pub const BLOCK: usize = 4096;
pub const SUPERBLOCK_OFFSET: u64 = 1024;
/// Of the extended form, which alone has a time of its own and 32-bit owners.
pub const INODE: usize = 64;
/// A nid is an inode's offset among the inodes, in these units.
pub const NID_UNIT: usize = 32;
/// A nid is also the inode's number, and programs take 0 for no file.
pub const ROOT_OFFSET: usize = INODE;

const MAGIC: u32 = 0xe0f5_e1e2;
const FEATURE_MTIME: u32 = 2;
const EXTENDED: u16 = 1;
const LAYOUT_INLINE: u16 = 2 << 1;
const DIRENT: usize = 12;
const XATTR_HEADER: usize = 12;

macro_rules! fields {
    ($($field:expr),* $(,)?) => { [$(&$field.to_le_bytes()[..]),*].concat() };
}

pub fn superblock(inodes: u64, first_inode_block: u32, blocks: u32) -> Vec<u8> {
    let root = (ROOT_OFFSET / NID_UNIT) as u16;
    // The zeros are the checksum, the count of further slots, and the time of the build.
    fields![MAGIC, 0u32, FEATURE_MTIME, BLOCK.ilog2() as u8, 0u8, root, inodes, 0u64, 0u32, blocks, first_inode_block]
}

/// As a mode has it, and as a directory entry has it.
fn file_type(kind: &Kind) -> (u32, u8) {
    match kind {
        Kind::File(_) => (libc::S_IFREG, 1),
        Kind::Directory(_) => (libc::S_IFDIR, 2),
        Kind::Character(_) => (libc::S_IFCHR, 3),
        Kind::Block(_) => (libc::S_IFBLK, 4),
        Kind::Fifo => (libc::S_IFIFO, 5),
        Kind::Symlink(_) => (libc::S_IFLNK, 7),
    }
}

pub enum Content {
    /// It follows the inode and its extended attributes, in the same block.
    Inline {
        bytes: u64,
    },
    Blocks {
        first: u32,
        bytes: u64,
    },
    Device(Device),
    None,
}

/// With its extended attributes.
pub fn inode(kind: &Kind, attributes: &Attributes, number: u32, links: u32, content: Content) -> Vec<u8> {
    let (layout, bytes, place) = match content {
        Content::Inline { bytes } => (LAYOUT_INLINE, bytes, 0),
        Content::Blocks { first, bytes } => (0, bytes, first),
        Content::Device(Device { major, minor }) => (0, 0, (minor & 0xff) | (major << 8) | ((minor >> 8) << 20)),
        Content::None => (0, 0, 0),
    };
    let xattrs = xattrs(attributes);
    let xattr_words = xattrs.len().checked_sub(XATTR_HEADER).map_or(0, |entries| entries / 4 + 1) as u16;
    let mode = file_type(kind).0 as u16 | attributes.mode;
    let Attributes { uid, gid, modified, .. } = attributes;
    let head = fields![EXTENDED | layout, xattr_words, mode, 0u16, bytes, place, number, uid, gid];
    [head, fields![modified.seconds, modified.nanoseconds, links, 0u128], xattrs].concat()
}

/// The number of a name's prefix, and the rest. An image must not steer the overlay above it.
fn split_xattr_name(name: &[u8]) -> Option<(u8, &[u8])> {
    match name {
        b"system.posix_acl_access" => Some((2, b"")),
        b"system.posix_acl_default" => Some((3, b"")),
        _ if name.starts_with(b"trusted.overlay.") => None,
        _ => [(1, "user."), (4, "trusted."), (6, "security.")]
            .into_iter()
            .find_map(|(index, prefix)| Some((index, name.strip_prefix(prefix.as_bytes())?)))
            .filter(|(_, rest)| !rest.is_empty()),
    }
}

pub fn xattrs(attributes: &Attributes) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (name, value) in &attributes.xattrs {
        let Some((prefix, rest)) = split_xattr_name(name) else { continue };
        bytes.resize(bytes.len().max(XATTR_HEADER), 0);
        bytes.extend([&fields![rest.len() as u8, prefix, value.len() as u16], rest, value].concat());
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    bytes
}

pub struct Dirent<'t> {
    pub name: &'t [u8],
    pub nid: u64,
    pub kind: &'t Kind,
}

/// Each block holds some entries, and then their names.
pub fn directory(mut entries: Vec<Dirent>) -> Vec<u8> {
    entries.sort_by_key(|entry| entry.name);
    let (mut bytes, mut rest) = (Vec::new(), &entries[..]);
    while !rest.is_empty() {
        let mut used = 0;
        let fitting = rest.iter().take_while(|entry| {
            used += DIRENT + entry.name.len();
            used <= BLOCK
        });
        let block;
        (block, rest) = rest.split_at(fitting.count());
        bytes.resize(bytes.len().next_multiple_of(BLOCK), 0);
        let mut name_offset = block.len() * DIRENT;
        for entry in block {
            bytes.extend(fields![entry.nid, name_offset as u16, file_type(entry.kind).1, 0u8]);
            name_offset += entry.name.len();
        }
        bytes.extend(block.iter().flat_map(|entry| entry.name));
    }
    bytes
}
