//! The emulated host: Debian's kernel with real KVM, on a processor that QEMU emulates.
//!
//! It mounts this machine's root over 9p, so a command there sees the same files and its writes land
//! here. The same `bellows` binary runs on it as the *relay*, which starts the command and carries
//! whatever a file system cannot: input, output, the terminal, signals, sockets and FIFOs. All of
//! that shares one virtio-serial port.

mod assets;
mod inside;
mod mux;
mod outside;
mod protocol;
mod qemu;
mod relay;

pub(crate) use assets::Assets;
pub(crate) use inside::{
    connect, has_moved, hides_locks, is_inside, keep_host_up, listen, lock_outside, open_sink, stop_listening,
};
pub(crate) use outside::{run, run_again};
pub(crate) use qemu::HostSize;
pub(crate) use relay::relay;

/// The exit status when the emulated host itself fails.
pub(crate) const HOST_FAILED: u8 = 125;
