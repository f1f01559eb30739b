//! The folders of layers that a save, a fork or a restore makes, which are mostly disks. They stay only if that succeeds as a whole.
//!
//! A clone opens its disk by name, and may fail afterwards. So unlike a draft, a disk has its name from the start, can be
//! removed again, and never replaces anything. There is one such operation at a time.

use std::collections::VecDeque;
use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bellows_layers::Local;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Action, DiskFolder};

/// So many of the disks that were kept last can still lend their sealed layers.
const LENDERS: usize = 1024;

/// The disks of the operation that is under way. They are removed when this is dropped, and when the monitor ends in any
/// way that its broker outlives. The commit of a snapshot keeps them.
#[derive(Default)]
pub struct Copies {
    /// Relaxed: one operation uses it, and its threads are ordered by their starts and ends.
    is_undecided: AtomicBool,
}

#[derive(Debug, Deserialize, Serialize)]
pub(super) enum Decision {
    HandOut,
    Keep,
    Remove,
}

impl Copies {
    /// A new, empty folder.
    pub fn add(&mut self, path: &Path) -> io::Result<DiskFolder> {
        self.is_undecided.store(true, Relaxed);
        super::act(Action::MakeDisk(path.into())).map(|()| DiskFolder::new(path))
    }

    fn decide(&self, decision: Decision) -> io::Result<()> {
        if self.is_undecided.load(Relaxed) { super::act(Action::Copies(decision)) } else { Ok(()) }
    }

    /// From here on only a drop removes them, and the monitor's end does not.
    pub fn hand_out(&self) -> io::Result<()> {
        self.decide(Decision::HandOut)
    }

    pub fn keep(&self) -> io::Result<()> {
        self.decide(Decision::Keep).map(|()| self.is_undecided.store(false, Relaxed))
    }
}

impl Drop for Copies {
    fn drop(&mut self) {
        let _ = self.decide(Decision::Remove);
    }
}

/// As whichever process opens files knows them.
struct Made {
    undecided: Vec<PathBuf>,
    are_handed_out: bool,
    kept: VecDeque<PathBuf>,
}

static MADE: Mutex<Made> = Mutex::new(Made { undecided: Vec::new(), are_handed_out: false, kept: VecDeque::new() });

pub(super) fn make(path: &Path) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(path)?;
    MADE.lock().undecided.push(path.into());
    // Whoever flushes the folder later may not reach the one above.
    super::commit::flush_folder(path)
}

pub(super) fn is_undecided(path: &Path) -> bool {
    MADE.lock().undecided.iter().any(|made| made == path)
}

pub(super) fn is_lender(path: &Path) -> bool {
    MADE.lock().kept.iter().any(|made| made == path)
}

/// Lets later saves link the sealed layers of a folder that another process has made. It must come before the guest runs.
pub fn borrow(path: &Path) -> io::Result<()> {
    super::act(Action::Borrow(path.into()))
}

pub(super) fn add_lender(path: &Path) {
    MADE.lock().kept.push_back(path.into());
}

pub(super) fn decide(decision: &Decision) {
    let Made { undecided, are_handed_out, kept } = &mut *MADE.lock();
    *are_handed_out = matches!(decision, Decision::HandOut);
    match decision {
        Decision::HandOut => {}
        Decision::Keep => kept.extend(undecided.drain(..)),
        Decision::Remove => undecided.drain(..).for_each(|path| _ = Local(path).remove()),
    }
    kept.drain(..kept.len().saturating_sub(LENDERS));
}

/// For a monitor that has ended.
pub(super) fn abandon_all() {
    if !MADE.lock().are_handed_out {
        decide(&Decision::Remove);
    }
}
