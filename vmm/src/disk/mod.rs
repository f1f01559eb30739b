//! A VM's disk images: who may have one, and what it holds.

mod audit;
mod digest;
mod follower;
mod held;
mod image;
mod layer_sums;
mod layered;
mod ledger;
mod lock;
mod mirror;
mod open;
mod outside;
mod pmem;
mod raw;
mod replica;
mod saved;
#[cfg(test)]
mod tests;
mod tracker;

pub(crate) use digest::Digest;
pub(crate) use follower::Follower;
pub(crate) use held::HeldDisk;
pub(crate) use image::Image;
pub(crate) use layer_sums::read_all;
pub(crate) use layered::LayeredImage;
pub(crate) use lock::check_free;
pub(crate) use mirror::Mirror;
pub(crate) use outside::answer_for_image;
pub(crate) use pmem::PmemImage;
pub(crate) use raw::RawImage;
pub(crate) use replica::Replica;
pub(crate) use saved::{SavedDisk, SavedDisks, Traces};
