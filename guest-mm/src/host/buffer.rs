//! Memory for direct I/O.

// Hands out a mapping that only this owns.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::sync::Arc;

use super::mapping::{Advice, BLOCK, Mapping};

/// Bytes of an open file.
#[derive(Clone)]
pub(crate) struct FilePart {
    pub(crate) file: Arc<File>,
    pub(crate) offset: u64,
    pub(crate) len: usize,
}

/// Up to a block's worth of aligned bytes, which are mapped on first use.
#[derive(Default)]
pub(crate) struct IoBuffer {
    mapping: Option<Mapping>,
    is_huge: bool,
    /// What has been read into it ahead of its user.
    fetched: Option<FilePart>,
}

impl IoBuffer {
    /// Asks for a huge page from here on. It is one segment of a request where small pages are hundreds, which some
    /// disks take five times as long for.
    pub(crate) fn make_huge(&mut self) {
        if !self.is_huge {
            *self = Self { is_huge: true, ..Self::default() };
        }
    }

    pub(crate) fn is_in_use(&self) -> bool {
        self.mapping.is_some()
    }

    pub(super) fn set_fetched(&mut self, part: Option<FilePart>) {
        self.fetched = part;
    }

    /// Whether the next [`Self::get`] finds `part` read already. Only the first to ask can be told so.
    pub(crate) fn take_fetched(&mut self, part: &FilePart) -> bool {
        let is_same =
            |it: FilePart| Arc::ptr_eq(&it.file, &part.file) && (it.offset, it.len) == (part.offset, part.len);
        self.fetched.take().is_some_and(is_same)
    }

    pub(crate) fn get(&mut self, len: usize) -> io::Result<&mut [u8]> {
        self.fetched = None;
        let mapping = match &mut self.mapping {
            Some(mapping) => mapping,
            none => {
                let mapping = none.insert(Mapping::new(BLOCK)?);
                // A host that refuses has only small pages.
                let _ = mapping.all().advise(if self.is_huge { Advice::HugePages } else { Advice::SmallPages });
                mapping
            }
        };
        let bytes = mapping.all().part(0, len);
        // SAFETY: the bytes are mapped and initialised, and nothing but this borrow of `self` reaches them.
        Ok(unsafe { std::slice::from_raw_parts_mut(bytes.as_ptr(), len) })
    }
}
