//! How a command has guests admitted to the pool.

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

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
    /// The process that has asked, or 0 once the guest has come. While that lives, the guest may be yet to.
    pub(super) sponsor: i32,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Application {
    pub(super) guests: Vec<Entry>,
    /// For the layer of the fork that makes them.
    pub(super) room_bytes: u64,
}

/// New terms for a guest of the pool's. An absent one stays.
#[derive(Deserialize, Serialize)]
pub(super) struct Amendment {
    pub(super) api_sock: PathBuf,
    pub(super) floor_mib: Option<u64>,
    pub(super) weight: Option<NonZeroU32>,
}

/// Says whether the pool has that guest.
pub(super) fn amend(api_sock: PathBuf, terms: &Terms) -> Result<bool> {
    let amendment = Amendment { api_sock, floor_mib: terms.floor.map(ByteSize::mib), weight: terms.weight };
    Ok(super::client()?.call("PATCH", "/guests", &serde_json::to_value(amendment)?)? == true)
}

#[derive(Deserialize, Serialize)]
pub(in crate::cli::commands) struct Admitted {
    pub(in crate::cli::commands) shares_mib: Vec<u64>,
    pub(in crate::cli::commands) room_mib: u64,
}

/// The one name of a socket that may not exist yet.
fn resolved(socket: &Path) -> PathBuf {
    let folder = socket.parent().and_then(|it| it.canonicalize().ok());
    folder.zip(socket.file_name()).map_or_else(|| socket.into(), |(folder, name)| folder.join(name))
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
        api_sock: resolved(api_sock),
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
