//! Keeps what another process writes to an image from the guest (I12).
//!
//! Such a write shows in the file's times. They only raise a suspicion, and the ledger decides: each request of the
//! guest's is then compared with it, until a pass has found all of the image as the guest left it.
//! Known gap: no time tells of a write to a block device, or of one at the very moment of the guest's. Nor does the
//! ledger know a chunk that has yet to be read, or read back.

use std::io;
use std::ops::Range;

use bellows_confine::files::FileTimes;
use parking_lot::MutexGuard;

use super::digest::{self, PIECE};
use super::tracker::{State, Tracker};

/// Whether the image holds what the guest has left in it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Integrity {
    Trusted,
    Suspect {
        first_unchecked: usize,
    },
    /// Until the file changes again, or its drive is patched.
    Altered,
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

    pub(super) fn check_unaltered(&self) -> io::Result<()> {
        if self.integrity == Integrity::Altered { Err(altered()) } else { Ok(()) }
    }
}

impl Tracker {
    pub(super) fn look_for_outsiders(&self, state: &mut State) {
        let Some(before) = state.at_rest else { return };
        let now = FileTimes::of(&self.file);
        if now != before {
            (state.at_rest, state.is_in_doubt) = (Some(now), true);
            // A shared image gets a link and an owner for each jail, which is worth no pass.
            if !now.differs_only_in_attributes(before) {
                self.suspect_in(state);
            }
        }
    }

    fn suspect_in(&self, state: &mut State) {
        state.integrity = Integrity::Suspect { first_unchecked: 0 };
        self.has_work.notify_one();
    }

    /// Has all of the file compared with the ledger.
    pub(super) fn suspect(&self) {
        self.suspect_in(&mut self.state.lock());
    }

    pub(super) fn find_altered(&self, state: &mut State) -> io::Error {
        state.integrity = Integrity::Altered;
        self.note_rest(state);
        self.has_room.notify_all();
        altered()
    }

    /// Fails unless these bytes are the guest's own, for all that can be told.
    pub(super) fn check(&self, state: &mut MutexGuard<'_, State>, bytes: Range<u64>) -> io::Result<()> {
        self.look_for_outsiders(state);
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
                _ => return Err(self.find_altered(&mut state)),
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
