//! A VM's disk images: who may have one, and what it holds.

mod digest;
mod image;
mod ledger;
mod lock;
mod mirror;
mod saved;
#[cfg(test)]
mod tests;
mod tracker;

pub(crate) use digest::Digest;
pub(crate) use image::Image;
pub(crate) use lock::open_locked;
pub(crate) use mirror::Mirror;
pub(crate) use saved::{SavedDisk, SavedDisks, Traces};
