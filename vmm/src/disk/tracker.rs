//! Keeps an image's digest current while its guest writes.
//!
//! Threads: the disk's marks what it has written, and the image's own reads that back. A save or a load reads what is
//! left. The disk's thread may wait for the image's, which is therefore never demoted.
//! Lock order: the turn to read, and then the state.
//! Guarantee: a write is marked after it has ended, and a chunk is unmarked before it is read. So with no write in
//! flight, a current ledger is that of the file.
//! Known gap: another process's write shows only in the file's time. It goes unseen on a block device, and while the
//! guest writes too. A load then refuses the disk.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::fs::{Advice, FileType, fadvise, fstat};

use super::digest::{self, Digest, PIECE};
use super::ledger::{Chunks, Ledger};

/// A write waits while more than this is to be read back. That bounds what a pause reads.
pub(super) const MOST_BACKLOG: u64 = 64 << 20;
/// A smaller backlog waits for a moment, so that a chunk that is written again and again is read once.
const URGENT_BACKLOG: u64 = MOST_BACKLOG / 4;
const DELAY: Duration = Duration::from_millis(100);

/// What tells of a change to a regular file.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Times {
    bytes: i64,
    modified: (i64, u64),
    changed: (i64, u64),
}

impl Times {
    /// By a call that takes no path, since the disk's thread makes it too.
    fn of(file: &File) -> Self {
        let about = fstat(file).ok().filter(|about| FileType::from_raw_mode(about.st_mode).is_file());
        about.map_or_else(Self::default, |about| Self {
            bytes: about.st_size,
            modified: (about.st_mtime, about.st_mtime_nsec),
            changed: (about.st_ctime, about.st_ctime_nsec),
        })
    }
}

struct State {
    ledger: Ledger,
    /// How often the ledger has been given up. What was read for an earlier one is dropped.
    restarts: u64,
    writes_in_flight: usize,
    /// The file's times, unless the guest has written since they were taken.
    at_rest: Option<Times>,
    /// The storage may come to hold other bytes than were read, so no later process should rely on the ledger.
    is_in_doubt: bool,
    /// A read has failed. Nothing is tracked until somebody asks for the digest.
    is_suspended: bool,
    is_closed: bool,
}

pub(super) struct Tracker {
    pub(super) file: Arc<File>,
    turn: Mutex<()>,
    state: Mutex<State>,
    has_work: Condvar,
    has_room: Condvar,
}

impl Tracker {
    /// `recall` may know the ledger of a file of so many bytes.
    pub(super) fn new(file: File, recall: impl FnOnce(&File, u64) -> Option<Ledger>) -> io::Result<Self> {
        let at_rest = Some(Times::of(&file));
        let bytes = (&file).seek(SeekFrom::End(0))?;
        let state = State {
            ledger: recall(&file, bytes).unwrap_or_else(|| Ledger::new(bytes)),
            restarts: 0,
            writes_in_flight: 0,
            at_rest,
            is_in_doubt: false,
            is_suspended: false,
            is_closed: false,
        };
        Ok(Self {
            file: file.into(),
            turn: Mutex::new(()),
            state: state.into(),
            has_work: Condvar::new(),
            has_room: Condvar::new(),
        })
    }

    pub(super) fn bytes(&self) -> u64 {
        self.state.lock().ledger.chunks.disk_bytes
    }

    pub(super) fn is_in_first_pass(&self) -> bool {
        self.state.lock().ledger.is_in_first_pass()
    }

    fn restart_in(&self, state: &mut State) {
        state.at_rest = (state.writes_in_flight == 0).then(|| Times::of(&self.file));
        state.ledger = Ledger::new((&*self.file).seek(SeekFrom::End(0)).unwrap_or(state.ledger.chunks.disk_bytes));
        state.restarts += 1;
        self.has_work.notify_one();
        self.has_room.notify_all();
    }

    /// Has all of the file read anew.
    pub(super) fn restart(&self) {
        self.restart_in(&mut self.state.lock());
    }

    /// The same after the host has lost writes.
    pub(super) fn distrust(&self) {
        let mut state = self.state.lock();
        state.is_in_doubt = true;
        self.restart_in(&mut state);
    }

    fn look_for_outsiders(&self, state: &mut State) {
        let Some(before) = state.at_rest else { return };
        let now = Times::of(&self.file);
        if (now.bytes, now.modified) != (before.bytes, before.modified) {
            self.restart_in(state);
        } else if now != before {
            // Most likely it has got a new link, as a shared image does for each jail. That is worth no pass.
            state.is_in_doubt = true;
        }
    }

    pub(super) fn begin_write(&self) {
        let mut state = self.state.lock();
        self.has_room.wait_while(&mut state, |state| state.ledger.backlog_bytes() > MOST_BACKLOG);
        self.look_for_outsiders(&mut state);
        state.at_rest = None;
        state.writes_in_flight += 1;
    }

    pub(super) fn end_write(&self, bytes: Range<u64>) {
        let mut state = self.state.lock();
        state.writes_in_flight -= 1;
        if !state.is_suspended {
            let before = state.ledger.backlog_bytes();
            state.ledger.mark_written(bytes);
            if before == 0 || state.ledger.backlog_bytes() >= URGENT_BACKLOG {
                self.has_work.notify_one();
            }
        }
    }

    /// Reads a batch of what was written, and one of the first pass.
    fn step(&self, _turn: &MutexGuard<'_, ()>) -> io::Result<()> {
        let mut state = self.state.lock();
        let (chunks, restarts) = (state.ledger.chunks, state.restarts);
        let first_unread = state.ledger.first_unread;
        let written = state.ledger.take_written();
        self.has_room.notify_all();
        let (unread, sums) = MutexGuard::unlocked(&mut state, || {
            let unread = self.next_data(chunks, first_unread);
            self.prefetch(chunks, &written);
            let mut buffer = [0; PIECE];
            let read = |chunk| Ok((chunk, digest::read(&self.file, chunks.bytes(chunk), &mut buffer, |_, _| Ok(()))?));
            (unread.clone(), written.into_iter().chain(unread).map(read).collect::<io::Result<Vec<_>>>())
        });
        if state.restarts != restarts {
            return Ok(());
        }
        let sums = sums.inspect_err(|_| {
            state.is_suspended = true;
            self.restart_in(&mut state);
        })?;
        sums.into_iter().for_each(|(chunk, sum)| state.ledger.set(chunk, sum));
        state.ledger.first_unread = unread.end;
        if state.at_rest.is_none() && state.writes_in_flight == 0 && state.ledger.backlog_bytes() == 0 {
            state.at_rest = Some(Times::of(&self.file));
        }
        Ok(())
    }

    /// The next batch of the first pass.
    pub(super) fn next_data(&self, chunks: Chunks, first_unread: usize) -> Range<usize> {
        let start = (first_unread < chunks.count()).then(|| chunks.bytes(first_unread).start);
        chunks.batch_at(start.and_then(|start| digest::skip_hole(&self.file, start)).unwrap_or(u64::MAX))
    }

    /// Has the host fetch scattered chunks side by side, so that a slow disk keeps up with a guest's random writes.
    fn prefetch(&self, chunks: Chunks, written: &[usize]) {
        for run in written.chunk_by(|one, next| one + 1 == *next).skip(1) {
            let bytes = NonZeroU64::new(run.len() as u64 * chunks.chunk_bytes);
            let _ = fadvise(&*self.file, chunks.bytes(run[0]).start, bytes, Advice::WillNeed);
        }
    }

    /// Takes the turn from the image's thread, and ends a suspension.
    fn take_over(&self) -> MutexGuard<'_, ()> {
        let turn = self.turn.lock();
        let mut state = self.state.lock();
        self.look_for_outsiders(&mut state);
        // A block device's size shows in none of its times.
        let is_resized = (&*self.file).seek(SeekFrom::End(0)).is_ok_and(|now| now != state.ledger.chunks.disk_bytes);
        if std::mem::take(&mut state.is_suspended) || is_resized {
            self.restart_in(&mut state);
        }
        turn
    }

    /// Reads what is out of date now. The guest may write meanwhile.
    pub(super) fn catch_up(&self) -> io::Result<()> {
        let turn = self.take_over();
        let restarts = self.state.lock().restarts;
        let is_in_that_pass = |state: &State| state.restarts == restarts && state.ledger.is_in_first_pass();
        while is_in_that_pass(&self.state.lock()) {
            self.step(&turn)?;
        }
        let batches = self.state.lock().ledger.backlog_batches();
        (0..batches).try_for_each(|_| self.step(&turn))
    }

    /// Brings the ledger up to date, and shows it. The guest must not write meanwhile.
    pub(super) fn with_ledger<T>(&self, look: impl FnOnce(&Ledger) -> T) -> io::Result<T> {
        let turn = self.take_over();
        loop {
            let state = self.state.lock();
            if state.ledger.is_current() {
                return Ok(look(&state.ledger));
            }
            drop(state);
            self.step(&turn)?;
        }
    }

    /// It may be out of date.
    pub(super) fn ledger_so_far(&self) -> Ledger {
        self.state.lock().ledger.clone()
    }

    pub(super) fn digest(&self) -> io::Result<Digest> {
        self.with_ledger(Ledger::digest)
    }

    /// The ledger as it is stored, if it is that of the file from before `observe` until afterwards.
    pub(super) fn vouch<T>(&self, observe: impl FnOnce(&File) -> Option<T>) -> Option<(T, Vec<u8>)> {
        let before = Times::of(&self.file);
        let observed = observe(&self.file)?;
        let _turn = self.turn.lock();
        let mut state = self.state.lock();
        self.look_for_outsiders(&mut state);
        let is_sure = state.ledger.is_current() && state.at_rest == Some(before) && !state.is_in_doubt;
        is_sure.then(|| (observed, state.ledger.to_bytes()))
    }

    /// Waits for work, and says how many steps that is. `None` once it is closed.
    fn await_work(&self) -> Option<usize> {
        let mut state = self.state.lock();
        self.has_work
            .wait_while(&mut state, |state| !state.is_closed && (state.is_suspended || state.ledger.is_current()));
        if !state.is_closed && !state.ledger.is_in_first_pass() && state.ledger.backlog_bytes() < URGENT_BACKLOG {
            self.has_work.wait_for(&mut state, DELAY);
        }
        (!state.is_closed).then(|| state.ledger.backlog_batches().max(1))
    }

    /// The image's thread. It tells `report` of the end of each first pass, and of each failure.
    pub(super) fn run(&self, report: impl Fn(io::Result<()>)) {
        while let Some(steps) = self.await_work() {
            let was_in_first_pass = self.is_in_first_pass();
            let result = (0..steps).try_for_each(|_| {
                let turn = self.turn.lock();
                self.step(&turn).map(|()| MutexGuard::unlock_fair(turn))
            });
            if result.is_err() || was_in_first_pass && !self.is_in_first_pass() {
                report(result);
            }
        }
    }

    /// Ends [`Self::run`].
    pub(super) fn close(&self) {
        self.state.lock().is_closed = true;
        self.has_work.notify_one();
    }
}
