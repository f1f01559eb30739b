//! Where a layer has each of its pages.

use std::io;

use rangemap::RangeMap;

use crate::{PAGE, invalid, offset_of};

/// What a layer has for some pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Content {
    Zeros,
    /// Each page lies so many pages further on in the file than on the disk, modulo 2^32. So neighbours merge.
    Data {
        shift: u32,
    },
}

impl Content {
    /// Of a run that starts with `page`, and lies at `offset` in its file.
    pub(crate) fn at(offset: u64, page: u32) -> io::Result<Self> {
        let place = u32::try_from(offset / PAGE).ok().filter(|&place| offset_of(place) == offset && place < 1 << 31);
        Ok(Self::Data { shift: place.ok_or_else(|| invalid("a cluster is out of place"))?.wrapping_sub(page) })
    }
}

/// Where the disk's byte `offset` lies in the file of a run with this `shift`.
pub(crate) fn place_of(offset: u64, shift: u32) -> u64 {
    offset_of(((offset / PAGE) as u32).wrapping_add(shift)) + offset % PAGE
}

/// By page. The layers below have the others.
pub(crate) type Extents = RangeMap<u32, Content>;
