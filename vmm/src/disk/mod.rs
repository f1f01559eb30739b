//! A VM's disk images: who may have one, and what it holds.

mod digest;
mod image;
mod ledger;
mod lock;
mod saved;
mod tracker;

pub(crate) use digest::Digest;
pub(crate) use image::Image;
pub(crate) use lock::open_locked;
pub(crate) use saved::{SavedDisk, SavedDisks, Traces};
