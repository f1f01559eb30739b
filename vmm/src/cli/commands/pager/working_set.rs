//! The working set's file: recorded from one monitor, and prefetched for the others.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bellows_confine::process::{Replacement, notice, one_line};
use guest_mm::WorkingSet;
use guest_mm::handler::{Handler, Recorder};

use super::Memory;

/// A flaw in the set costs only time, so it is a warning.
pub(super) fn prefetch(handler: &mut Handler, path: &Path, memory: &Memory) {
    let name = path.to_owned();
    let warn = move |error: io::Error| notice(format_args!("not prefetching {name:?}: {}", one_line(&error)));
    // A FIFO must not hold the monitor up.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let set = match file.and_then(WorkingSet::open_as_list) {
        Ok(set) => set,
        Err(error) => return warn(error),
    };
    let set = match memory.tag {
        Some(tag) if tag == set.tag() => set.trust_if(tag),
        _ => {
            notice(format_args!("{path:?} may be of another file, so its pages are read from the memory file"));
            set
        }
    };
    handler.prefetch(set, |outcome| outcome.unwrap_or_else(warn));
}

/// A recording that is still to be made. It replaces the set only once it is whole.
pub(super) struct Draft {
    set: Replacement,
    path: PathBuf,
    length: Duration,
}

impl Draft {
    pub(super) fn new(path: &Path, length: Duration, memory: &Path) -> Result<Self> {
        if let Ok(old) = fs::metadata(path) {
            let memory = memory.metadata()?;
            ensure!(old.is_file(), "cannot record into {path:?}: it is no regular file");
            ensure!((old.dev(), old.ino()) != (memory.dev(), memory.ino()), "cannot record into the memory file");
        }
        // It holds guest memory.
        let set = Replacement::new(path, 0o600).with_context(|| format!("cannot record into {path:?}"))?;
        Ok(Self { set, path: path.into(), length })
    }

    /// Waits until the time is up or the sender of `served` is dropped, and then writes the set.
    pub(super) fn complete(self, recorder: Recorder, served: Receiver<()>) {
        let _ = served.recv_timeout(self.length);
        match recorder.finish(&self.set.file).and_then(|size| self.set.commit().map(|()| size)) {
            Ok(size) => notice(format_args!("recorded a working set of {size} in {:?}", self.path)),
            Err(error) => notice(format_args!("cannot record into {:?}: {error}", self.path)),
        }
    }
}
