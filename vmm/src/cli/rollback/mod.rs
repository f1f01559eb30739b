//! Rolling a VM back under its own name.
//!
//! A confined monitor can build no second VM. So its broker starts a *successor*, which restores the snapshot while the VM still
//! runs, and then takes the API's sockets, the taps and vsock over. Until then any failure leaves the VM as it was (I13).
//!
//! The first process stays, without its VM, as the *keeper* of what cannot be handed on: the process id, the terminal or the
//! console, the sockets' names and the exit status. A successor that is rolled back hands its line to the keeper on, and ends.

mod handover;
mod line;
mod plan;
pub(super) mod successor;

pub(super) use handover::{Retired, Succession};
pub(super) use line::Line;
