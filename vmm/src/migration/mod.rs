//! Moving a running VM to another monitor. The package `bellows-migration` moves its memory and decides who runs it. Here are its
//! state, its disks, and what each host gives it.

mod arrival;
mod disks_in;
mod disks_out;
mod link;
mod note;
mod receive;
mod send;
mod site;
mod watch;

pub(crate) use arrival::Arrival;
#[cfg(feature = "fuzzing")]
pub(crate) use disks_in::IncomingDisks;
pub(crate) use link::{Door, Way};
pub(crate) use receive::Reception;
pub(crate) use send::{plan, send};
pub(crate) use site::{Place, Site};
pub(crate) use watch::watched;
