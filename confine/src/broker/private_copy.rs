//! Room for a copy of a memory file that no other process can change.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{MemfdFlags, memfd_create};

use super::Request;
use crate::files::FileSystem;

/// An unnamed file beside the original, if that folder takes one. The copy is then as private as the original, and
/// the host can drop its pages as it can the original's.
pub struct PrivateCopy(Option<File>);

impl PrivateCopy {
    pub fn beside(original: &Path) -> Self {
        Self(super::open(Request::Unnamed(original.into())).ok())
    }

    /// Gives up a place that is on no tmpfs, as that beside a link to one may be.
    pub fn keep_in_memory(&mut self) {
        self.0.take_if(|file| FileSystem::of(file) != FileSystem::Tmpfs);
    }

    /// Has `copy` fill an empty file, which lies in the host's memory if there is no room beside the original.
    pub fn fill<E: From<io::Error>>(self, copy: impl Fn(&Arc<File>) -> Result<(), E>) -> Result<Arc<File>, E> {
        let into = |file: File| {
            let file = Arc::new(file);
            copy(&file).map(|()| file)
        };
        if let Some(Ok(file)) = self.0.map(into) {
            return Ok(file);
        }
        into(memfd_create("bellows memory", MemfdFlags::CLOEXEC).map_err(io::Error::from)?.into())
    }
}
