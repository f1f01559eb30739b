//! The memory file, kept from changing under the monitors (I12).

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Result, ensure};
use bellows_confine::broker::PrivateCopy;
use bellows_confine::broker::checked::Version;
use bellows_confine::files::{Lease, Watch};
use bellows_confine::process::notice;
use guest_mm::handler::MemoryFile;

use super::roster;
use crate::snapshot;

/// How often a copy that takes long looks whether the writer has been let in.
const TICK: Duration = Duration::from_millis(10);

pub(super) struct Memory {
    pub(super) served: MemoryFile,
    /// That of its working sets, where the file's times prove that it has not changed since one was recorded.
    pub(super) tag: Option<u128>,
    _watch: Option<Watch>,
}

impl Memory {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let (file, room) = (Arc::new(snapshot::open_memory_file(path)?), PrivateCopy::beside(path));
        ensure!(
            !snapshot::is_compressed(&file),
            "it is compressed, and a pager serves raw files: save without --compress"
        );
        let lease = Lease::take(&file);
        let served = MemoryFile::new(file.try_clone()?)?;
        let lease = match lease {
            Ok(lease) => lease,
            Err(reason) => {
                notice(format_args!("making a private copy of {path:?}, since {reason}"));
                room.fill(|copy| served.move_to(copy.clone()))?;
                return Ok(Self { served, tag: None, _watch: None });
            }
        };
        let (moved, path) = (served.clone(), path.to_owned());
        let watch = lease.watch(move |lease| match move_away(&moved, room, lease) {
            Ok(()) if lease.end() => notice(format_args!("{path:?} is about to change, so a private copy is served")),
            Ok(()) => changed(),
            Err(error) => roster::give_up(&format!("{path:?} is about to change, and cannot be copied: {error}")),
        })?;
        watch.start()?;
        Ok(Self { tag: Version::of(&file).map(|_| served.tag()), served, _watch: Some(watch) })
    }
}

fn changed() -> ! {
    roster::give_up("another process has changed the memory file before it could be copied")
}

/// Monitors are served meanwhile, so they must be stopped as soon as the lease proves too short.
fn move_away(served: &MemoryFile, room: PrivateCopy, lease: &Lease) -> std::io::Result<()> {
    let (copying, is_done) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let copier = std::thread::Builder::new().name("copier".into()).spawn_scoped(scope, || {
            let _copying = copying;
            room.fill(|copy: &Arc<_>| served.move_to(copy.clone())).map(drop)
        })?;
        while is_done.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
            if !lease.has_held() {
                changed();
            }
        }
        copier.join().expect("a panic ends the process")
    })
}
