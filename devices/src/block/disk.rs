//! What lies behind a block device.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;

use virtio_bindings::virtio_blk::VIRTIO_BLK_ID_BYTES;

pub(super) const SECTOR: u64 = 512;

/// An open image, with the size that it had then.
#[derive(Debug)]
pub struct Disk {
    pub(super) file: File,
    pub(super) sectors: u64,
    pub(super) serial: [u8; VIRTIO_BLK_ID_BYTES as usize],
    spare_bytes: u64,
}

impl Disk {
    /// `file` is a regular file or a block device.
    pub fn new(mut file: File) -> io::Result<Self> {
        let (bytes, about) = (file.seek(SeekFrom::End(0))?, file.metadata()?);
        // The serial number that Firecracker gives the same file, which guests find their disks by.
        let mut digits = format!("{}{}{}", about.dev(), about.rdev(), about.ino()).into_bytes().into_iter();
        let serial = std::array::from_fn(|_| digits.next().unwrap_or(0));
        Ok(Self { file, sectors: bytes / SECTOR, serial, spare_bytes: bytes % SECTOR })
    }

    /// The bytes after the last whole sector, which the guest cannot see.
    pub fn spare_bytes(&self) -> u64 {
        self.spare_bytes
    }

    /// Makes every finished write durable.
    pub fn flush(&self) -> io::Result<()> {
        self.file.sync_data()
    }
}
