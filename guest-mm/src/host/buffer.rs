//! Memory for direct I/O.

// Hands out a mapping that only this owns.
#![allow(unsafe_code)]

use std::io;

use super::mapping::{Advice, BLOCK, Mapping};

/// Up to a block's worth of aligned bytes, which are mapped on first use.
#[derive(Default)]
pub(crate) struct IoBuffer {
    mapping: Option<Mapping>,
    is_huge: bool,
}

impl IoBuffer {
    /// Asks for a huge page from here on. It is one segment of a request where small pages are hundreds, which some
    /// disks take five times as long for.
    pub(crate) fn make_huge(&mut self) {
        if !self.is_huge {
            *self = Self { mapping: None, is_huge: true };
        }
    }

    pub(crate) fn is_in_use(&self) -> bool {
        self.mapping.is_some()
    }

    pub(crate) fn get(&mut self, len: usize) -> io::Result<&mut [u8]> {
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
