//! What names the content of a memory file.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use bellows_arch::layout::SNAPSHOT_STAMP;
use guest_mm::Manifest;
use serde::{Deserialize, Serialize};

/// Random bytes in the guest's firmware area, which are new for each moment that is saved. So they reach
/// every copy of the memory file, and every merge.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Stamp(#[serde(with = "hex")] pub [u8; 16]);

impl Stamp {
    /// All zeros if the file has none.
    pub fn of(file: &File) -> io::Result<Self> {
        let mut stamp = Self::default();
        file.read_exact_at(&mut stamp.0, SNAPSHOT_STAMP.0).map(|()| stamp)
    }

    pub fn number(self) -> u128 {
        u128::from_le_bytes(self.0)
    }
}

/// A name for all that a memory file must hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct ContentId(pub u128);

impl ContentId {
    pub fn new(stamp: Stamp, manifest: &Manifest) -> Self {
        // The first bit sets it apart from the stamp, whatever the fingerprint is.
        Self(stamp.number() ^ (u128::from(manifest.fingerprint()) << 1 | 1))
    }
}
