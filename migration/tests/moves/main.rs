//! Two address spaces with threads for their guest, and real sockets between them.

mod guest;
mod handover;
mod memory;
mod rig;
mod trust;
mod wire;
