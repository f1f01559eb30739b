//! Who may run the guest. It only decides, and `model.rs` tries every order of its events.
//!
//! The source gives the guest up before it says `Go`, and the destination takes it only on hearing that. Between the two, a side
//! that loses the other cannot tell what has become of the word. It then waits, with the guest whole, for a new connection or for
//! its operator.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::message::Word;

/// Where a guest that is in doubt is to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[schemars(inline, description = "")]
pub enum Side {
    /// In the monitor that is told so.
    Here,
    /// In the other one.
    There,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Custody {
    /// The source's four.
    Sending,
    Promised,
    Released,
    Kept,
    /// The destination's.
    Receiving,
    Ready,
    Taken,
    Dropped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// The destination's VM is whole.
    Built,
    Heard(Word),
    /// A failure, a silence or a cancellation.
    Trouble,
    Told(Side),
}

impl Custody {
    #[must_use]
    pub(crate) fn after(self, event: Event) -> Self {
        match (self, event) {
            (Self::Sending, Event::Heard(Word::Ready)) => Self::Promised,
            (Self::Sending, Event::Trouble | Event::Heard(Word::Dropped)) => Self::Kept,
            (Self::Promised, Event::Heard(Word::Running { .. }) | Event::Told(Side::There)) => Self::Released,
            (Self::Promised, Event::Heard(Word::Dropped) | Event::Told(Side::Here)) => Self::Kept,
            (Self::Receiving, Event::Built) => Self::Ready,
            (Self::Receiving, Event::Trouble | Event::Heard(Word::Stay)) => Self::Dropped,
            (Self::Ready, Event::Heard(Word::Go) | Event::Told(Side::Here)) => Self::Taken,
            (Self::Ready, Event::Heard(Word::Stay) | Event::Told(Side::There)) => Self::Dropped,
            _ => self,
        }
    }

    /// What this side says, on whichever connection it has. A destination may still be `lacking` bytes.
    pub(crate) fn word(self, lacking: u64) -> Option<Word> {
        match self {
            Self::Sending | Self::Receiving => None,
            Self::Promised | Self::Released => Some(Word::Go),
            Self::Kept => Some(Word::Stay),
            Self::Ready => Some(Word::Ready),
            Self::Taken => Some(Word::Running { lacking }),
            Self::Dropped => Some(Word::Dropped),
        }
    }

    /// Whether only the other side or an operator can decide.
    pub(crate) fn is_undecided(self) -> bool {
        matches!(self, Self::Promised | Self::Ready)
    }

    pub(crate) fn has_failed(self) -> bool {
        matches!(self, Self::Kept | Self::Dropped)
    }
}
