//! The files of a save: the memory file, its manifest, and a working set.
//!
//! A memory file is raw: the regions lie end to end, and a hole reads as zeros. What else must be kept is a
//! [`Manifest`]. Nothing here touches guest memory.

mod image;
mod manifest;
mod restore;
mod verify;
mod working_set;
mod writer;

pub(crate) use image::{FileLayout, Image};
pub use manifest::Manifest;
pub use restore::Restore;
pub use verify::Damage;
pub(crate) use working_set::Recording;
pub use working_set::WorkingSet;
pub(crate) use writer::{Writer, nonzero};
