//! Keeps what another process writes to an image from the guest (I12).
//!
//! Such a write shows in the file's times. One at the very moment of the guest's own hides behind that, and shows when
//! its process closes the file, or still has it open at a save. All three only raise a suspicion, and the ledger
//! decides: each request of the guest's is then compared with it, until a pass has found all of the image as the guest
//! left it.
//! Known gap: the ledger does not know a chunk that has yet to be read, or read back.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;

use bellows_confine::files::{FileTimes, Lease};
use parking_lot::MutexGuard;
use rustix::fs::{Advice, fadvise};

use super::digest::{self, PIECE};
use super::tracker::{State, Tracker};

/// Whether the image holds what the guest has left in it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Integrity {
    Trusted,
    Suspect {
        first_unchecked: usize,
    },
    /// Until the file changes again, this chunk is right again, or its drive is patched.
    Altered {
        chunk: Option<usize>,
    },
}

fn altered() -> io::Error {
    io::Error::other(
        "another process has changed the image under the guest: put its content back, or PATCH the drive to accept it",
    )
}

impl State {
    /// Whether the ledger's sum is what the chunk must hold. The caller has the turn.
    fn knows(&self, chunk: usize) -> bool {
        let bytes = self.ledger.chunks.bytes(chunk);
        let is_being_written = self.writes.iter().any(|write| write.start < bytes.end && bytes.start < write.end);
        self.ledger.is_current_at(chunk) && !is_being_written
    }

    pub(super) fn is_suspect(&self) -> bool {
        matches!(self.integrity, Integrity::Suspect { .. })
    }

    pub(super) fn is_altered(&self) -> bool {
        matches!(self.integrity, Integrity::Altered { .. })
    }

    pub(super) fn check_unaltered(&self) -> io::Result<()> {
        if self.is_altered() { Err(altered()) } else { Ok(()) }
    }
}

impl Tracker {
    /// Whether another process has closed the file after it had it open for writing, since the last call.
    fn has_had_a_writer(&self) -> bool {
        let has_event = |mut events: &File| events.read(&mut [0; 256]).is_ok_and(|count| count > 0);
        self.writers.as_ref().is_some_and(|events| (0..).take_while(|_| has_event(events)).count() > 0)
    }

    pub(super) fn look_for_outsiders(&self, state: &mut State) {
        let has_had_a_writer = self.has_had_a_writer();
        let moved =
            state.at_rest.map(|before| (before, FileTimes::of(&self.file))).filter(|(before, now)| before != now);
        if let Some((_, now)) = moved {
            (state.at_rest, state.is_in_doubt) = (Some(now), true);
        }
        // A shared image gets a link and an owner for each jail, which is worth no pass.
        let is_changed = moved.is_some_and(|(before, now)| has_had_a_writer || !now.differs_only_in_attributes(before));
        if is_changed || has_had_a_writer && state.has_been_written {
            self.suspect_in(state);
        }
    }

    /// Whether a writer that has yet to close the file may have hidden behind the guest's writes.
    pub(super) fn may_have_a_writer(&self, state: &State) -> bool {
        state.has_been_written && Lease::is_open_elsewhere(&self.file)
    }

    pub(super) fn suspect_in(&self, state: &mut State) {
        state.integrity = Integrity::Suspect { first_unchecked: 0 };
        if !self.file_system.is_local() {
            // This kernel's cache knows nothing of a write on another machine.
            let _ = fadvise(&*self.file, 0, None, Advice::DontNeed);
        }
        self.has_work.notify_one();
    }

    /// Looks for another process's writes, and for those that have put an altered image right.
    pub(super) fn look_for_changes(&self, state: &mut State) {
        self.look_for_outsiders(state);
        // A write moves the times before its bytes land, so no time tells of a repair.
        let Integrity::Altered { chunk: Some(chunk) } = state.integrity else { return };
        let found = digest::read(&self.file, state.ledger.chunks.bytes(chunk), &mut [0; PIECE], |_, _| Ok(()));
        if found.is_ok_and(|sum| sum == state.ledger.sum(chunk)) {
            self.suspect_in(state);
        }
    }

    /// Has all of the file compared with the ledger.
    pub(super) fn suspect(&self) {
        self.suspect_in(&mut self.state.lock());
    }

    pub(super) fn find_altered(&self, state: &mut State, chunk: Option<usize>) -> io::Error {
        state.integrity = Integrity::Altered { chunk };
        self.note_rest(state);
        self.has_room.notify_all();
        altered()
    }

    /// Fails unless these bytes are the guest's own, for all that can be told.
    pub(super) fn check(&self, state: &mut MutexGuard<'_, State>, bytes: Range<u64>) -> io::Result<()> {
        self.look_for_changes(state);
        if state.is_suspect() {
            let chunks = state.ledger.chunks.covering(bytes);
            MutexGuard::unlocked(state, || self.compare(&self.turn.lock(), chunks))?;
        }
        state.check_unaltered()
    }

    fn compare(&self, _turn: &MutexGuard<'_, ()>, chunks: Range<usize>) -> io::Result<()> {
        let (mut state, mut buffer) = (self.state.lock(), [0; PIECE]);
        for chunk in chunks {
            if !state.knows(chunk) {
                continue;
            }
            let bytes = state.ledger.chunks.bytes(chunk);
            let found =
                MutexGuard::unlocked(&mut state, || digest::read(&self.file, bytes, &mut buffer, |_, _| Ok(())));
            match found {
                // A write has begun meanwhile, or the ledger has been given up.
                _ if !state.knows(chunk) => {}
                Ok(sum) if sum == state.ledger.sum(chunk) => {}
                Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => {
                    return Err(self.suspend(&mut state, error));
                }
                _ => return Err(self.find_altered(&mut state, Some(chunk))),
            }
        }
        Ok(())
    }

    /// Compares the next batch of a suspect image, or ends the suspicion.
    pub(super) fn audit(&self, turn: &MutexGuard<'_, ()>) -> io::Result<()> {
        let mut state = self.state.lock();
        let Integrity::Suspect { first_unchecked } = state.integrity else { return Ok(()) };
        let chunks = state.ledger.chunks;
        if first_unchecked >= state.ledger.first_unread {
            state.integrity = Integrity::Trusted;
            return Ok(());
        }
        let data = self.next_data(chunks, first_unchecked);
        let new_hole = (first_unchecked..data.start).find(|&chunk| state.ledger.sum(chunk) != 0);
        let batch = new_hole.map_or(data, |chunk| chunk..chunk + 1);
        // That comes first, so that a new suspicion can start again.
        state.integrity = Integrity::Suspect { first_unchecked: batch.end };
        drop(state);
        self.compare(turn, batch)
    }
}
