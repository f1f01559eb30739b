//! Putting another process in a VM's place, under its own name: for a rollback, or an upgrade.
//!
//! A confined monitor can build no second VM. So its broker starts a *successor*, which restores the snapshot or takes the guest's
//! memory while the VM still runs, and then takes the API's sockets, the taps and vsock over. Until then any failure leaves the VM
//! as it was (I13).
//!
//! The first process stays, without its VM, as the *keeper* of what cannot be handed on: the process id, the terminal or the
//! console, the sockets' names and the exit status. A successor that is succeeded hands its line to the keeper on, and ends.

mod estate;
mod handover;
mod line;
mod rollback;
pub(super) mod successor;
mod upgrade;

pub(super) use handover::{Retired, Succession};
pub(super) use line::Line;
