//! Saving, restoring and forking a VM. `docs/snapshots.md` has the formats.

mod admission;
mod base_layer;
mod clone;
mod content;
mod disk_copies;
mod fork;
mod format;
mod handler;
mod held_disks;
mod load;
mod memory_file;
mod pmem;
mod protection;
mod save;
mod state;
mod stock;
mod target;

pub(crate) use admission::free_memory;
pub(crate) use clone::Parent;
pub(crate) use fork::{Fork, Forked};
#[cfg(feature = "fuzzing")]
pub(crate) use format::seal;
pub(crate) use format::{VERSION, is_state_file};
pub(crate) use handler::{ASKS_FOR_FILE, HERE_IS_FILE};
pub(crate) use load::{Load, memory_settings};
pub(crate) use memory_file::{is_compressed, open as open_memory_file, settle};
pub(crate) use state::State;
pub(crate) use stock::open_stock;
