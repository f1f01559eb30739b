//! Keeps an image's digest current while its guest writes.
//!
//! Threads: the disk's marks what it has written, and the image's own reads that back. A save or a load reads what is
//! left. The disk's thread may wait for the image's, which is therefore never demoted.
//! Lock order: the turn to read, and then the state.
//! Guarantee: a write is marked after it has ended, and a chunk is unmarked before it is read. So with no write in
//! flight, a current ledger is that of the file.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::unix::fs::FileTypeExt;
use std::sync::Arc;
use std::time::Duration;

use bellows_confine::files::{FileSystem, FileTimes};
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::fs::{Advice, fadvise};

use super::audit::Integrity;
use super::digest::{self, Digest, PIECE};
use super::ledger::{Chunks, Ledger};

/// A write waits while more than this is to be read back. That bounds what a pause reads.
pub(super) const MOST_BACKLOG: u64 = 64 << 20;
/// A smaller backlog waits for a moment, so that a chunk that is written again and again is read once. So does
/// an audit, which would otherwise overtake the writer that it is about.
const URGENT_BACKLOG: u64 = MOST_BACKLOG / 4;
const DELAY: Duration = Duration::from_millis(100);

pub(super) struct State {
    pub(super) ledger: Ledger,
    pub(super) integrity: Integrity,
    /// How often the ledger has been given up. What was read for an earlier one is dropped.
    restarts: u64,
    /// The guest's that are in flight.
    pub(super) writes: Vec<Range<u64>>,
    /// It covers all that has been zeroed since the latest step began to read.
    zeroed_meanwhile: Option<Range<u64>>,
    /// The file's times, unless the guest has written since they were taken.
    pub(super) at_rest: Option<FileTimes>,
    /// By the guest, whose writes may have hidden another's.
    pub(super) has_been_written: bool,
    /// The storage may come to hold other bytes than were read, so no later process should rely on the ledger.
    pub(super) is_in_doubt: bool,
    /// Nothing is tracked until somebody asks for the digest. That follows a failed read, and is how a block device
    /// starts: it shows no holes and is never recalled, so every start would read all of it, saved or not.
    is_suspended: bool,
    is_closed: bool,
}

impl State {
    fn has_work(&self) -> bool {
        let is_stopped = self.is_suspended || self.is_altered();
        !is_stopped && (self.is_suspect() || !self.ledger.is_current())
    }
}

pub(super) struct Tracker {
    pub(super) file: Arc<File>,
    pub(super) file_system: FileSystem,
    /// Has an event whenever another process has closed the file after it had it open for writing.
    pub(super) writers: Option<File>,
    pub(super) turn: Mutex<()>,
    pub(super) state: Mutex<State>,
    pub(super) has_work: Condvar,
    pub(super) has_room: Condvar,
}

impl Tracker {
    /// `recall` may know the ledger of a file of so many bytes.
    pub(super) fn new(file: File, recall: impl FnOnce(&File, u64) -> Option<Ledger>) -> io::Result<Self> {
        let at_rest = Some(FileTimes::of(&file));
        let bytes = (&file).seek(SeekFrom::End(0))?;
        let state = State {
            ledger: recall(&file, bytes).unwrap_or_else(|| Ledger::new(bytes)),
            integrity: Integrity::Trusted,
            restarts: 0,
            writes: Vec::new(),
            zeroed_meanwhile: None,
            at_rest,
            has_been_written: false,
            is_in_doubt: false,
            is_suspended: file.metadata()?.file_type().is_block_device(),
            is_closed: false,
        };
        Ok(Self {
            file_system: FileSystem::of(&file),
            writers: None,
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

    /// Takes the file's times anew, if the guest's writes are over.
    pub(super) fn note_rest(&self, state: &mut State) {
        if state.at_rest.is_none() && state.writes.is_empty() {
            state.at_rest = Some(FileTimes::of(&self.file));
        }
    }

    fn restart_in(&self, state: &mut State) {
        (state.at_rest, state.integrity) = (None, Integrity::Trusted);
        self.note_rest(state);
        state.ledger = Ledger::new((&*self.file).seek(SeekFrom::End(0)).unwrap_or(state.ledger.chunks.disk_bytes));
        state.restarts += 1;
        self.has_work.notify_one();
        self.has_room.notify_all();
    }

    /// Takes the file as it is now, and has all of it read anew.
    pub(super) fn restart(&self) {
        self.restart_in(&mut self.state.lock());
    }

    /// The same after the host has lost writes.
    pub(super) fn distrust(&self) {
        let mut state = self.state.lock();
        state.is_in_doubt = true;
        if !state.is_altered() {
            self.restart_in(&mut state);
        }
    }

    /// Gives the ledger up, since a read has failed with this `error`.
    pub(super) fn suspend(&self, state: &mut State, error: io::Error) -> io::Error {
        if !state.is_altered() {
            state.is_suspended = true;
            self.restart_in(state);
        }
        error
    }

    pub(super) fn end_read(&self, bytes: Range<u64>) -> io::Result<()> {
        self.check(&mut self.state.lock(), bytes)
    }

    /// A chunk that is read back must hold nothing of another process's beside the write.
    pub(super) fn begin_write(&self, bytes: Range<u64>) -> io::Result<()> {
        let mut state = self.state.lock();
        self.has_room.wait_while(&mut state, |state| state.has_work() && state.ledger.backlog_bytes() > MOST_BACKLOG);
        self.check(&mut state, bytes.clone())?;
        (state.at_rest, state.has_been_written) = (None, true);
        state.writes.push(bytes);
        Ok(())
    }

    pub(super) fn end_write(&self, bytes: Range<u64>) {
        self.end(self.state.lock(), bytes, Ledger::mark_written);
    }

    /// Only what held data is read back, so trimming a disk costs what it frees.
    pub(super) fn end_zeroing(&self, bytes: Range<u64>) {
        let mut state = self.state.lock();
        let earlier = state.zeroed_meanwhile.take().unwrap_or(bytes.clone());
        state.zeroed_meanwhile = Some(earlier.start.min(bytes.start)..earlier.end.max(bytes.end));
        self.end(state, bytes, Ledger::mark_zeroed);
    }

    fn end(&self, mut state: MutexGuard<'_, State>, bytes: Range<u64>, mark: fn(&mut Ledger, Range<u64>)) {
        let place = state.writes.iter().position(|write| *write == bytes).expect("it has begun");
        state.writes.swap_remove(place);
        if self.file_system.has_prompt_times() || state.is_altered() {
            self.note_rest(&mut state);
        }
        if !state.is_suspended {
            let before = state.ledger.backlog_bytes();
            mark(&mut state.ledger, bytes);
            if before == 0 || state.ledger.backlog_bytes() >= URGENT_BACKLOG {
                self.has_work.notify_one();
            }
        }
    }

    /// Reads a batch of what was written, and one of the first pass.
    fn step(&self, _turn: &MutexGuard<'_, ()>) -> io::Result<()> {
        let mut state = self.state.lock();
        state.check_unaltered()?;
        let (chunks, restarts) = (state.ledger.chunks, state.restarts);
        let first_unread = state.ledger.first_unread;
        let written = state.ledger.take_written();
        state.zeroed_meanwhile = None;
        self.has_room.notify_all();
        let (unread, sums) = MutexGuard::unlocked(&mut state, || {
            let unread = self.next_data(chunks, first_unread);
            self.prefetch(chunks, &written);
            let mut buffer = [0; PIECE];
            let read = |chunk| Ok((chunk, digest::read(&self.file, chunks.bytes(chunk), &mut buffer, |_, _| Ok(()))?));
            (unread.clone(), written.iter().copied().chain(unread).map(read).collect::<io::Result<Vec<_>>>())
        });
        if state.restarts != restarts {
            return Ok(());
        }
        let sums = sums.map_err(|error| {
            written.iter().for_each(|&chunk| state.ledger.mark_written(chunks.bytes(chunk)));
            let is_truncated = error.kind() == io::ErrorKind::UnexpectedEof;
            if is_truncated { self.find_altered(&mut state, None) } else { self.suspend(&mut state, error) }
        })?;
        let zeroed = state.zeroed_meanwhile.clone().map_or(0..0, |bytes| chunks.covering(bytes));
        for (chunk, sum) in sums {
            state.ledger.set(chunk, sum);
            // That zeroing went by the chunk's earlier sum.
            if zeroed.contains(&chunk) {
                state.ledger.mark_zeroed(chunks.bytes(chunk));
            }
        }
        state.ledger.first_unread = unread.end;
        if state.ledger.backlog_bytes() == 0 {
            self.note_rest(&mut state);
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

    /// Takes the turn from the image's thread, and ends a suspicion or a suspension.
    fn take_over(&self) -> io::Result<MutexGuard<'_, ()>> {
        let mut turn = self.turn.lock();
        self.look_for_changes(&mut self.state.lock());
        while self.state.lock().is_suspect() {
            self.audit(&turn)?;
            // The guest's requests are compared meanwhile.
            MutexGuard::bump(&mut turn);
        }
        let mut state = self.state.lock();
        state.check_unaltered()?;
        // A block device's size shows in none of its times.
        let is_resized = (&*self.file).seek(SeekFrom::End(0)).is_ok_and(|now| now != state.ledger.chunks.disk_bytes);
        if std::mem::take(&mut state.is_suspended) || is_resized {
            self.restart_in(&mut state);
        }
        Ok(turn)
    }

    /// Reads what is out of date now. The guest may write meanwhile.
    pub(super) fn catch_up(&self) -> io::Result<()> {
        if self.may_have_a_writer(&self.state.lock()) {
            self.suspect();
        }
        let turn = self.take_over()?;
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
        let turn = self.take_over()?;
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
        let before = FileTimes::of(&self.file);
        let observed = observe(&self.file)?;
        let _turn = self.turn.lock();
        let mut state = self.state.lock();
        self.look_for_outsiders(&mut state);
        let is_at_rest = state.ledger.is_current() && state.at_rest == Some(before);
        let may_have_missed_a_write =
            || state.has_been_written && self.writers.is_none() || self.may_have_a_writer(&state);
        let is_sure =
            is_at_rest && state.integrity == Integrity::Trusted && !state.is_in_doubt && !may_have_missed_a_write();
        is_sure.then(|| (observed, state.ledger.to_bytes()))
    }

    /// Waits for work, and says how many steps that is. `None` once it is closed.
    fn await_work(&self) -> Option<usize> {
        let mut state = self.state.lock();
        self.has_work.wait_while(&mut state, |state| !state.is_closed && !state.has_work());
        let is_auditing = matches!(state.integrity, Integrity::Suspect { first_unchecked: 1.. });
        let is_urgent =
            is_auditing || state.ledger.is_in_first_pass() || state.ledger.backlog_bytes() >= URGENT_BACKLOG;
        if !state.is_closed && !is_urgent {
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
                if self.state.lock().is_suspended {
                    return Ok(());
                }
                self.audit(&turn).and_then(|()| self.step(&turn)).map(|()| MutexGuard::unlock_fair(turn))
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
