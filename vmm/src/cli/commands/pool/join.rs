//! How a command has guests admitted to the pool.

use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::{Context, Result};
use guest_mm::ByteSize;
use serde::{Deserialize, Serialize};

use super::report::Report;
use crate::cli::commands::size;
use crate::config::VmConfig;

#[derive(clap::Args)]
#[group(id = "terms")]
pub(in crate::cli::commands) struct Terms {
    /// The share of the pool that the guest always has [default: 2M]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    floor: Option<ByteSize>,
    /// Its part of the pool beside other guests that stall [default: 1]
    #[arg(long, value_name = "N")]
    weight: Option<NonZeroU32>,
}

impl Terms {
    pub(in crate::cli::commands) fn is_empty(&self) -> bool {
        self.floor.is_none() && self.weight.is_none()
    }
}

/// A guest of the pool's, as it is asked for and as it is kept on file.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Entry {
    pub(super) id: String,
    pub(super) api_sock: PathBuf,
    pub(super) floor_mib: u64,
    pub(super) weight: NonZeroU32,
    pub(super) overhead_bytes: u64,
    /// The process that has asked. While that lives, the guest may be yet to come.
    pub(super) sponsor: i32,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Application {
    pub(super) guests: Vec<Entry>,
    /// For the layer of the fork that makes them.
    pub(super) room_bytes: u64,
}

#[derive(Deserialize, Serialize)]
pub(in crate::cli::commands) struct Admitted {
    pub(in crate::cli::commands) shares_mib: Vec<u64>,
    pub(in crate::cli::commands) room_mib: u64,
}

/// Each of the `guests` has an id and a socket, and is a machine like `config`.
pub(in crate::cli::commands) fn admit(
    guests: &[(String, PathBuf)],
    terms: &Terms,
    config: &VmConfig,
    room: ByteSize,
) -> Result<Admitted> {
    let entry = |(id, api_sock): &(String, PathBuf)| Entry {
        id: id.clone(),
        api_sock: api_sock.clone(),
        floor_mib: terms.floor.map_or(0, ByteSize::mib),
        weight: terms.weight.unwrap_or(NonZeroU32::MIN),
        overhead_bytes: config.overhead(config.boot_size()).bytes(),
        sponsor: rustix::process::getpid().as_raw_pid(),
    };
    let application = Application { guests: guests.iter().map(entry).collect(), room_bytes: room.bytes() };
    let answer = super::client()?.put_and_wait("/guests", &serde_json::to_value(application)?);
    Ok(serde_json::from_value(answer.context("the pool has not taken the guest")?)?)
}

/// One line on the pool, if one runs.
pub(in crate::cli::commands) fn summary() -> Option<String> {
    let report = super::client().ok()?.greet(crate::cli::commands::survey::TIMEOUT).ok()?;
    serde_json::from_value::<Report>(report).ok().map(|report| report.summary())
}
