//! Reads an EROFS image back. `fsck.erofs` judges its form, but extracts no owners without root, and no extended
//! attributes.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bellows_images::roots::Root;

use crate::registry::{program, run};

#[derive(Clone, Debug, PartialEq)]
pub struct Inode {
    pub nid: usize,
    pub mode: u32,
    pub owner: (usize, usize),
    pub modified: (i64, usize),
    pub links: usize,
    /// Or the first block.
    pub device: usize,
    pub xattrs: Vec<(String, Vec<u8>)>,
    pub data: Vec<u8>,
}

/// By path, where the root's is empty.
pub type Files = BTreeMap<String, Inode>;

fn number(bytes: &[u8], at: usize, width: usize) -> usize {
    bytes[at..at + width].iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte))
}

fn xattrs(mut entries: &[u8]) -> Vec<(String, Vec<u8>)> {
    let prefixes = ["", "user.", "system.posix_acl_access", "system.posix_acl_default", "trusted.", "", "security."];
    let mut found = Vec::new();
    while let &[name_length, prefix, ..] = entries {
        let (name, value) = entries[4..].split_at(name_length.into());
        let value = &value[..number(entries, 2, 2)];
        found.push((format!("{}{}", prefixes[usize::from(prefix)], name.escape_ascii()), value.into()));
        entries = &entries[(4 + name.len() + value.len()).next_multiple_of(4)..];
    }
    found
}

fn inode(image: &[u8], nid: usize) -> Inode {
    let bytes = &image[number(image, 1024 + 40, 4) * 4096 + nid * 32..];
    let field = |at, width| number(bytes, at, width);
    let end = if field(2, 2) == 0 { 64 } else { 72 + 4 * field(2, 2) };
    let (mode, size, is_inline) = (field(4, 2) as u32, field(8, 8), field(0, 2) != 1);
    assert!(!is_inline || mode & libc::S_IFMT != libc::S_IFREG, "DAX cannot map it");
    let data = match size {
        0 => &[][..],
        _ if is_inline => &bytes[end..][..size],
        _ => {
            let (data, tail) = image[field(16, 4) * 4096..][..size.next_multiple_of(4096)].split_at(size);
            assert!(tail.iter().all(|&byte| byte == 0), "a mapping would show what follows the data");
            data
        }
    };
    Inode {
        nid,
        mode,
        owner: (field(24, 4), field(28, 4)),
        modified: (field(32, 8) as i64, field(40, 4)),
        links: field(44, 4),
        device: field(16, 4),
        xattrs: xattrs(&bytes[end.min(76)..end]),
        data: data.into(),
    }
}

fn entries(directory: &[u8]) -> Vec<(String, usize)> {
    let mut entries = Vec::new();
    for block in directory.chunks(4096) {
        let mut starts = Vec::from_iter((0..number(block, 8, 2) / 12).map(|index| number(block, 12 * index + 8, 2)));
        starts.push(block.len());
        for (index, bounds) in starts.windows(2).enumerate() {
            let name = str::from_utf8(&block[bounds[0]..bounds[1]]).unwrap().trim_end_matches('\0');
            entries.push((name.to_owned(), number(block, 12 * index, 8)));
        }
    }
    assert!(entries.is_sorted(), "Linux searches a directory by halves");
    entries
}

pub fn read(root: &Root) -> Files {
    run(program("fsck.erofs").arg("--extract").arg(&root.path));
    let image = fs::read(&root.path).unwrap();
    assert_eq!((image.len() % (2 << 20), root.path.metadata().unwrap().mode() & 0o7777), (0, 0o444));
    let top = number(&image, 1024 + 14, 2);
    let (mut files, mut ahead) = (Files::new(), vec![(String::new(), top, top)]);
    while let Some((path, nid, parent)) = ahead.pop() {
        let inode = inode(&image, nid);
        for (name, child) in if inode.mode & libc::S_IFMT == libc::S_IFDIR { entries(&inode.data) } else { vec![] } {
            match &*name {
                "." => assert_eq!(child, nid),
                ".." => assert_eq!(child, parent),
                _ => ahead.push((Path::new(&path).join(name).to_str().unwrap().into(), child, nid)),
            }
        }
        files.insert(path, inode);
    }
    files
}

/// Each path but the root's, as `directory/`, `file=data`, `link->target` or `other`.
pub fn outline(files: &Files) -> Vec<String> {
    let line = |(path, inode): (&String, &Inode)| match inode.mode & libc::S_IFMT {
        libc::S_IFDIR => format!("{path}/"),
        libc::S_IFREG => format!("{path}={}", inode.data.escape_ascii()),
        libc::S_IFLNK => format!("{path}->{}", inode.data.escape_ascii()),
        _ => path.clone(),
    };
    files.iter().skip(1).map(line).collect()
}
