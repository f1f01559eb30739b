//! What two monitors say to each other beside the memory. The names are part of the protocol.

use anyhow::{Context, Error, Result};
use bellows_layers::Name;
use serde::{Deserialize, Serialize};

use crate::config::SnapshotType;
use crate::disk::Digest;
use crate::snapshot::State;
use crate::vm::Moment;

/// The destination's answer to an offer.
#[derive(Deserialize, Serialize)]
pub(super) struct Acceptance {
    /// The drives and pmem devices whose very files it has, as after an upgrade.
    pub(super) has_drives: Vec<String>,
    pub(super) has_pmem: bool,
}

/// From the source. All but the first and the last are about the disk that the first has named.
#[derive(Deserialize, Serialize)]
pub(super) enum Note {
    /// It is a drive, or before any memory a pmem device.
    Disk {
        id: String,
        bytes: u64,
    },
    /// Its layers, from the lowest on. The answer is how many of them the destination has.
    Layers(Vec<Name>),
    /// The next ones are for a further layer.
    Begin(Name),
    /// The payload lies there.
    Piece {
        offset: u64,
    },
    Zeros {
        offset: u64,
        bytes: u32,
    },
    Seal,
    /// What it must hold now.
    Check(Digest),
    /// The answer says that all has been checked, and is durable.
    End,
}

/// What a snapshot leaves out.
#[derive(Deserialize, Serialize)]
pub(super) struct Extras {
    pub(super) is_running: bool,
    /// As text, which is measured before it is parsed.
    pub(super) metadata: Option<String>,
}

/// One line of JSON, and then a state file.
pub(super) fn encode(extras: &Extras, moment: &Moment, outline: &guest_mm::Manifest) -> Vec<u8> {
    let state = State::encode(moment, SnapshotType::Full, (outline, None), Default::default());
    [serde_json::to_vec(extras).expect("every key is a string"), state].join(&b'\n')
}

pub(super) fn decode(bytes: &[u8]) -> Result<(Extras, State)> {
    let decode = || {
        let (extras, state) = bytes.split_at(bytes.iter().position(|&byte| byte == b'\n').context("it has one line")?);
        anyhow::Ok((serde_json::from_slice(extras)?, State::decode(&state[1..]).map_err(Error::msg)?))
    };
    decode().context("cannot use the guest's state")
}
