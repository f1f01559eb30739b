//! Names for what a clone or a rolled-back guest has in the place of its parent's.

use std::path::{Path, PathBuf};

/// A name that has grown to this over the generations grows no further.
const LONG_NAME: usize = 96;

/// What `bellows fork` calls the counterpart of `path` for the clone `id`.
pub fn derived_name(path: &Path, id: &str) -> PathBuf {
    let is_long = path.file_name().is_some_and(|name| name.len() >= LONG_NAME);
    if is_long { path.with_extension(id) } else { path.with_added_extension(id) }
}
