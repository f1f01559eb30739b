//! Turning a monitor's faults into a working set.

use std::fs::File;
use std::io;
use std::sync::Arc;

use super::MemoryFile;
use crate::memory_file::Recording;
use crate::{ByteSize, WorkingSet};

/// A recording under way. Any thread may end it, also after the monitor has gone. Dropping it ends it too.
pub struct Recorder {
    pub(super) file: MemoryFile,
    pub(super) recording: Arc<Recording>,
}

impl Recorder {
    /// Writes the working set into an empty file, under [`MemoryFile::tag`], and returns its size.
    pub fn finish(self, into: &File) -> io::Result<ByteSize> {
        WorkingSet::write(into, self.file.tag(), &self.file.0.image, &self.recording.finish())
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.recording.finish();
    }
}
