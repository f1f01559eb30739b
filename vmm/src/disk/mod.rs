//! A VM's disk images: who may have one, and what it holds.

mod audit;
mod digest;
mod image;
mod ledger;
mod lock;
mod mirror;
mod open;
mod outside;
mod saved;
#[cfg(test)]
mod tests;
mod tracker;

pub(crate) use digest::Digest;
pub(crate) use image::Image;
pub(crate) use lock::check_free;
pub(crate) use mirror::Mirror;
pub(crate) use outside::answer_for_image;
pub(crate) use saved::{SavedDisk, SavedDisks, Traces};
