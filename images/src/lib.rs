//! Kernels, initrds and root file systems, made from Debian's packages and kept in the cache.
//!
//! This package serves the `bellows` command, and promises no stable API.

#![expect(missing_docs, reason = "it is internal, so comments are left for what a name cannot say")]

mod archive;
pub mod debian;
mod default_guest;
mod disk;
mod overlay;
pub mod roots;

pub use archive::Archive;
pub use default_guest::{BOOT_ARGS, Images};
pub use overlay::{AGENT_PATH, job_overlay};
