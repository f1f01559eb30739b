//! The emulated host: Debian's kernel with real KVM, on a processor that QEMU emulates.
//!
//! It mounts this machine's root over 9p, so a command there sees the same files and its writes land
//! here. The same `bellows` binary runs on it as the *relay*, which starts the command and carries
//! whatever a file system cannot: input, output, the terminal, signals, sockets and FIFOs. All of
//! that shares one virtio-serial port. What a process there asks of the relay is in [`bellows_confine::relay`].
//!
//! This package serves the `bellows` command, and promises no stable API.

#![expect(missing_docs, reason = "it is internal, so comments are left for what a name cannot say")]

mod assets;
mod mux;
mod outside;
mod protocol;
mod qemu;
mod relay;

pub use assets::Assets;
pub use outside::{ImageReader, run, run_again};
pub use qemu::HostSize;
pub use relay::relay;
