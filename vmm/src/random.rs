//! Random bytes from the host's kernel.

use std::io;

use rustix::rand::{GetRandomFlags, getrandom};

/// Up to 256 bytes, which Linux never cuts short.
pub(crate) fn random<const BYTES: usize>() -> io::Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes[..], GetRandomFlags::empty()))?;
    Ok(bytes)
}

/// For a name that no other file is to have.
pub(crate) fn suffix() -> io::Result<String> {
    random::<4>().map(hex::encode)
}
