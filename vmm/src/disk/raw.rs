//! A raw image that a VM has open: locked, and with a thread that keeps its digest current.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::thread::JoinHandle;

use bellows_confine::broker::checked::Version;
use bellows_confine::broker::{self, Request};
use bellows_confine::roles::{self, Role};
use bellows_devices::block::Watcher;
use parking_lot::Mutex;

use super::ledger::Ledger;
use super::lock::Lock;
use super::mirror::Reflection;
use super::tracker::Tracker;
use super::{Digest, outside};
use crate::Error;
use crate::config::DriveConfig;
use crate::error::host_call;

/// Its number changes with the digest, the chunks or the way that a ledger is stored.
const TOPIC: &str = "disk ledger 1";

pub(crate) struct RawImage {
    pub(super) tracker: Arc<Tracker>,
    /// The latest is the last.
    pub(super) reflections: Mutex<Vec<Reflection>>,
    lock: Lock,
    thread: Option<JoinHandle<()>>,
}

pub(super) fn recall(file: &File, bytes: u64) -> Option<Ledger> {
    Ledger::from_bytes(bytes, &Version::of(file)?.recall(TOPIC)?)
}

pub(super) fn remember(tracker: &Tracker) {
    // Rewriting a record would hide it from other monitors for a moment.
    if let Some((version, ledger)) = tracker.vouch(Version::of)
        && version.recall(TOPIC).as_ref() != Some(&ledger)
    {
        version.remember(TOPIC, &ledger);
    }
}

impl RawImage {
    pub(super) fn start(drive: &DriveConfig, file: File) -> Result<Arc<Self>, Error> {
        Self::under(Lock::take(drive, &file)?, drive, file, false)
    }

    /// The one that another monitor has had until now, from its [`Self::descriptors`]. They hold its lock.
    pub(crate) fn inherit(drive: &DriveConfig, file: File, outside: Option<File>) -> Result<Arc<Self>, Error> {
        Self::under(Lock { outside }, drive, file, true)
    }

    pub(crate) fn descriptors(&self) -> (&File, Option<&File>) {
        (self.file(), self.lock.outside.as_ref())
    }

    fn under(lock: Lock, drive: &DriveConfig, file: File, is_inherited: bool) -> Result<Arc<Self>, Error> {
        let recall = |file: &File, bytes| match &lock.outside {
            // The outside answers once for each lock.
            Some(_) if is_inherited => None,
            Some(stream) => outside::ask(stream, bytes),
            None => recall(file, bytes),
        };
        // Without a guest that writes, the times tell of every write. A host may have no inotify instance left.
        let watch = || broker::open(Request::DiskWatch(drive.path_on_host.clone().into())).ok();
        let writers = if drive.is_read_only || lock.outside.is_some() { None } else { watch() };
        let tracker = Arc::new(Tracker { writers, ..Tracker::new(file, recall).map_err(drive.refusal())? });
        let (theirs, id) = (tracker.clone(), drive.drive_id.clone());
        let thread = roles::spawn(Role::Digest, format!("digest {id}"), move || {
            theirs.run(|result| match result {
                Ok(()) => remember(&theirs),
                Err(error) => tracing::warn!("disk {id}: cannot keep track of its content: {error}"),
            })
        });
        let thread = Some(thread.map_err(host_call("start a thread"))?);
        Ok(Arc::new(Self { tracker, reflections: Mutex::default(), lock, thread }))
    }

    pub(crate) fn file(&self) -> &File {
        &self.tracker.file
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.tracker.bytes()
    }

    /// Reads what is out of date now, while the guest runs, so that little is left for [`Self::digest`].
    pub(crate) fn catch_up(&self) -> io::Result<()> {
        self.tracker.catch_up()
    }

    /// The device must be paused.
    pub(crate) fn digest(&self) -> io::Result<Digest> {
        self.tracker.digest()
    }

    /// Spares the next monitor a pass, if all has been read and the file then stays as it is.
    pub(crate) fn remember(&self) {
        remember(&self.tracker);
    }

    /// The same for a guest that has ended, once its last writes are read.
    pub(crate) fn remember_at_the_end(&self) {
        if !self.tracker.is_in_first_pass() && Version::of(self.file()).is_some() && self.catch_up().is_ok() {
            self.remember();
        }
    }
}

impl Watcher for RawImage {
    fn end_read(&self, bytes: Range<u64>) -> io::Result<()> {
        self.tracker.end_read(bytes)
    }

    fn begin_write(&self, bytes: Range<u64>) -> io::Result<()> {
        self.tracker.begin_write(bytes)
    }

    fn end_write(&self, bytes: Range<u64>) {
        self.tracker.end_write(bytes);
    }

    fn end_zeroing(&self, bytes: Range<u64>) {
        self.tracker.end_zeroing(bytes);
    }

    fn flush_failed(&self) {
        self.tracker.distrust();
    }
}

impl Drop for RawImage {
    /// The lock is free afterwards.
    fn drop(&mut self) {
        self.tracker.close();
        // A panic there has been reported already.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
