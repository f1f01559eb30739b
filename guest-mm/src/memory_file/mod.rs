//! The files of a save: the memory file, its manifest, and a working set. And those of a fork, which are layers.
//!
//! Unless it is compressed, a memory file is raw: the regions lie end to end, and a hole reads as zeros. What else must be kept is a
//! [`Manifest`]. Nothing here touches guest memory.

mod frames;
mod image;
mod layers;
mod manifest;
mod restore;
mod stock;
mod verify;
mod working_set;
mod writer;

pub use frames::Frame;
pub(crate) use image::{Encoding, FileLayout, Image, Room};
pub use layers::Layers;
pub(crate) use layers::{Entry, Layer, room_above};
pub use manifest::Manifest;
pub use restore::Restore;
pub use stock::Stock;
pub use verify::Damage;
pub use working_set::WorkingSet;
pub(crate) use working_set::{Piece, Recording};
pub(crate) use writer::{Writer, differing, nonzero};
