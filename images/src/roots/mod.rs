//! Read-only root file systems, made from container images and from folders, and kept in the cache.
//!
//! Nothing is unpacked on the host. Names go into a `tree` in memory, and data straight into the `erofs` image.

mod cache;
mod erofs;
mod folder;
mod layers;
mod limits;
mod oci;
mod stamp;
mod tree;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use cache::Cache;
pub use cache::Cached;

#[derive(Clone, Debug, PartialEq)]
pub struct Root {
    /// An EROFS image that never changes. Open it soon, since it is unlinked when a newer one takes its last name.
    pub path: PathBuf,
    pub id: String,
    pub process: Process,
}

/// What an image asks to be run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub entrypoint: Vec<String>,
    pub command: Vec<String>,
    /// Each is `KEY=VALUE`.
    pub environment: Vec<String>,
    /// As in the image: a name or a number, perhaps with `:GROUP`.
    pub user: Option<String>,
    pub folder: Option<String>,
}

/// When a registry is asked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pull {
    #[default]
    Missing,
    Always,
    Never,
}

impl Root {
    /// `name` is an OCI layout or an archive, either perhaps with `:TAG`, or else a reference.
    pub fn of_image(name: &OsStr, pull: Pull) -> Result<Self> {
        oci::root(&Cache::of_user()?, name, pull)
    }

    pub fn of_folder(path: &Path) -> Result<Self> {
        folder::root(&Cache::of_user()?, path)
    }
}

/// The newest comes first.
pub fn list() -> Result<Vec<Cached>> {
    Cache::of_user()?.list()
}

/// Removes an image with all of its names.
pub fn remove(name_or_id_prefix: &str) -> Result<Cached> {
    Cache::of_user()?.remove(&oci::whole_names(name_or_id_prefix), name_or_id_prefix)
}
