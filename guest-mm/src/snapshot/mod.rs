//! Saving guest memory to a file, and starting from one.
//!
//! A memory file is raw: the regions lie end to end, and a hole reads as zeros. What else must be kept
//! is a [`Manifest`].
//!
//! Threads: whoever holds a [`Capture`] does all of its copying. A pager or a drain that meets a block
//! which is still owed to a live copy asks for it to go next, and never copies (I10).
//! Lock order: as for a drain; then a block, and last the list of urgent blocks.
//! Guarantee: a capture holds memory as it stood at one moment (I4).

mod capture;
mod dirty;
mod external;
mod image;
mod live;
mod manifest;
mod replace;
mod restore;
mod save;
mod verify;
mod working_set;

pub use capture::{Capture, Pace};
pub(crate) use dirty::Dirty;
pub(crate) use image::{FileLayout, Image};
pub(crate) use live::{Debt, LiveCopy};
pub use manifest::Manifest;
pub use restore::Restore;
pub(crate) use save::nonzero;
pub use verify::Damage;
pub(crate) use working_set::Recording;
pub use working_set::WorkingSet;
