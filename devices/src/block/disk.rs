//! What lies behind a block device.

use std::fmt;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::sync::Arc;

use bellows_layers::{Stack, View};
use virtio_bindings::virtio_blk::VIRTIO_BLK_ID_BYTES;

use super::writeback::Writeback;
use super::zeroing::Zeroing;

pub(super) const SECTOR: u64 = 512;

/// Hears of all that a device does to an image's content, mostly on the threads of its queues.
pub trait Watcher: Send + Sync {
    /// These bytes have been read. An error fails the request.
    fn end_read(&self, bytes: Range<u64>) -> io::Result<()>;
    /// A write is about to begin. It waits for this call, and an error fails it.
    fn begin_write(&self, bytes: Range<u64>) -> io::Result<()>;
    /// One that began has ended, and may have changed any of these bytes. It need not have succeeded.
    fn end_write(&self, bytes: Range<u64>);
    /// The same for one that can only have turned bytes into zeros.
    fn end_zeroing(&self, bytes: Range<u64>);
    /// A flush has failed, so the host may have dropped any earlier write.
    fn flush_failed(&self);
}

/// Where a disk's bytes are.
#[derive(Clone)]
pub enum Medium {
    /// A regular file or a block device.
    Raw(Arc<File>),
    /// Layers, which take writes.
    Stack(Arc<Stack>),
    /// Layers, which take none.
    View(Arc<View>),
}

/// An open image, with the size that it had then.
pub struct Disk {
    pub(super) medium: Medium,
    /// The raw image, or the layers' folder.
    pub(super) file: Arc<File>,
    pub(super) sectors: u64,
    pub(super) serial: [u8; VIRTIO_BLK_ID_BYTES as usize],
    pub(super) watcher: Option<Arc<dyn Watcher>>,
    writeback: Option<Writeback>,
    spare_bytes: u64,
    /// `/dev/null`, which takes no flush.
    pub(super) is_placeholder: bool,
}

impl fmt::Debug for Disk {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        to.debug_struct("Disk").field("file", &self.file).field("sectors", &self.sectors).finish_non_exhaustive()
    }
}

impl Disk {
    /// `file` is a regular file or a block device.
    pub fn new(file: File) -> io::Result<Self> {
        let file = Arc::new(file);
        Self::on(Medium::Raw(file.clone()), file)
    }

    /// The same, with somebody who hears of its writes.
    pub fn watched(file: Arc<File>, watcher: Arc<dyn Watcher>) -> io::Result<Self> {
        Ok(Self { watcher: Some(watcher), ..Self::on(Medium::Raw(file.clone()), file)? })
    }

    /// `file` is what the disk is known by: its raw image, or the folder of its layers.
    pub fn on(medium: Medium, file: Arc<File>) -> io::Result<Self> {
        let bytes = match &medium {
            Medium::Raw(file) => (&**file).seek(SeekFrom::End(0))?,
            Medium::Stack(stack) => stack.bytes(),
            Medium::View(view) => view.bytes(),
        };
        let about = file.metadata()?;
        // The serial number that Firecracker gives the same file, which guests find their disks by.
        let mut digits = format!("{}{}{}", about.dev(), about.rdev(), about.ino()).into_bytes().into_iter();
        let serial = std::array::from_fn(|_| digits.next().unwrap_or(0));
        let (sectors, spare_bytes, is_placeholder) =
            (bytes / SECTOR, bytes % SECTOR, about.file_type().is_char_device());
        let writeback = matches!(medium, Medium::Stack(_)).then(Writeback::new).transpose()?;
        Ok(Self { medium, file, sectors, serial, watcher: None, writeback, spare_bytes, is_placeholder })
    }

    /// The size that the guest sees, in sectors of 512 bytes.
    pub fn sectors(&self) -> u64 {
        self.sectors
    }

    /// The number that the guest knows it by, which tells this very file from a copy.
    pub fn serial(&self) -> [u8; 20] {
        self.serial
    }

    /// The bytes after the last whole sector, which the guest cannot see.
    pub fn spare_bytes(&self) -> u64 {
        self.spare_bytes
    }

    /// Makes every finished write durable.
    pub fn flush(&self) -> io::Result<()> {
        match &self.medium {
            Medium::Raw(file) if !self.is_placeholder => file.sync_data().inspect_err(|_| self.report_failed_flush()),
            Medium::Stack(stack) => stack.flush(),
            _ => Ok(()),
        }
    }

    /// Has every finished write last as long as the host's cache does, as a raw image's do by themselves.
    pub(super) fn write_tables(&self) -> io::Result<()> {
        if let Medium::Stack(stack) = &self.medium { stack.write_tables() } else { Ok(()) }
    }

    pub(super) fn start_writeback(&self) {
        if let (Medium::Stack(stack), Some(writeback)) = (&self.medium, &self.writeback) {
            stack.take_growth().into_iter().for_each(|growth| writeback.start(growth));
        }
    }

    pub(super) fn zero(&self, zeroing: Zeroing, bytes: Range<u64>) -> io::Result<()> {
        let _writing = Writing::begin(self, bytes.clone(), |watcher, bytes| watcher.end_zeroing(bytes))?;
        match &self.medium {
            Medium::Raw(file) => zeroing.apply(file, bytes),
            Medium::Stack(stack) => stack.zero(bytes),
            Medium::View(_) => Err(io::ErrorKind::ReadOnlyFilesystem.into()),
        }
    }

    pub(super) fn end_read(&self, bytes: Range<u64>) -> io::Result<()> {
        self.watcher.as_ref().map_or(Ok(()), |watcher| watcher.end_read(bytes))
    }

    pub(super) fn report_failed_flush(&self) {
        self.watcher.iter().for_each(|watcher| watcher.flush_failed());
    }
}

/// Tells a watcher that a write has ended.
type End = fn(&dyn Watcher, Range<u64>);

/// A write that the disk's watcher knows to be in flight.
pub(super) struct Writing {
    watcher: Arc<dyn Watcher>,
    bytes: Range<u64>,
    end: End,
}

impl Writing {
    pub(super) fn begin(disk: &Disk, bytes: Range<u64>, end: End) -> io::Result<Option<Self>> {
        let begin =
            |watcher: Arc<dyn Watcher>| watcher.begin_write(bytes.clone()).map(|()| Self { watcher, bytes, end });
        disk.watcher.clone().map(begin).transpose()
    }
}

impl Drop for Writing {
    fn drop(&mut self) {
        (self.end)(&*self.watcher, self.bytes.clone());
    }
}
