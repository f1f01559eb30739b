//! What the two sides say. The names are part of the protocol, which a later release must still speak.

use std::time::Duration;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub(crate) const VERSION: u32 = 1;
/// Of each kind.
pub const MOST_STREAMS: usize = 16;
/// How long a side that owes an answer may stand still.
pub(crate) const STALL: Duration = Duration::from_secs(30);
/// The same once the guest waits for it, and another connection can be tried.
pub(crate) const LAPSE: Duration = Duration::from_secs(5);

/// When the memory moves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[schemars(inline, description = "")]
pub enum Mode {
    /// Before the guest does.
    #[default]
    PreCopy,
    /// After it, so that it needs both hosts meanwhile.
    PostCopy,
}

/// Tells one migration's streams from any other's.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Session(#[serde(with = "hex")] [u8; 16]);

impl Session {
    pub(crate) fn random() -> Result<Self> {
        random().map(Self)
    }
}

pub(crate) fn random<const BYTES: usize>() -> Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()))?;
    Ok(bytes)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum Purpose {
    Control,
    /// Takes the place of a control stream that has broken during the hand-over.
    Verdict,
    Bulk,
    Express,
}

/// The first frame of each stream. The answer is `null`.
#[derive(Deserialize, Serialize)]
pub(crate) struct Hello {
    pub(crate) bellows_migration: u32,
    pub(crate) session: Session,
    pub(crate) purpose: Purpose,
}

/// From the source, on the control stream.
#[derive(Deserialize, Serialize)]
pub(crate) enum Order {
    /// The payload describes the machine.
    Offer { mode: Mode },
    /// The two monitors' own frames follow, up to an answer.
    Disks,
    /// In post-copy, the payload has the pages that may hold data.
    Awaited,
    /// The payload is the machine's state. So many parcels have gone before it.
    State { parcels: u64 },
}

/// On the control stream from the state on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub(crate) enum Word {
    /// The destination has all that it needs, and does nothing without a verdict.
    Ready,
    /// The source will never run the guest again.
    Go,
    /// The source keeps it.
    Stay,
    /// The destination runs it, and still awaits so many bytes.
    Running { lacking: u64 },
    /// The destination never will.
    Dropped,
    /// The source has heard that nothing lacks.
    Bye,
}

/// On a bulk or an express stream.
#[derive(Deserialize, Serialize)]
pub(crate) enum Cargo {
    /// The payload has its bytes.
    Parcel(#[serde(with = "hex")] Vec<u8>),
    /// The destination repeats it once all parcels before it are in place.
    EndOfRound,
    /// The destination asks for these pages.
    Wanted(#[serde(with = "hex")] Vec<u8>),
    /// The source is about to send these, and waits for the next.
    Coming(#[serde(with = "hex")] Vec<u8>),
    /// The payload has the 128 bits of XXH3 of each page that the destination holds ready for the next parcel.
    Held { seed: u64 },
    /// A parcel, each page of which is either the held one in that place, or the payload's next.
    Remainder {
        #[serde(with = "hex")]
        label: Vec<u8>,
        places: Vec<Option<u16>>,
    },
}
