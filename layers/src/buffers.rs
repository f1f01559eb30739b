//! The memory that a read fills and a write takes. Each is used up from its front.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// Where a read goes.
pub trait Destination {
    /// Fills the next `len` bytes from a file.
    fn read_from(&mut self, file: &File, offset: u64, len: usize) -> io::Result<()>;
    /// Fills them with zeros.
    fn fill_zeros(&mut self, len: usize);
}

/// Where a write comes from.
pub trait Origin {
    /// Writes the next `len` bytes to a file.
    fn write_to(&mut self, file: &File, offset: u64, len: usize) -> io::Result<()>;
    /// Copies the next bytes.
    fn copy_to(&mut self, into: &mut [u8]);
}

const FITS: &str = "the buffer is as long as the request";

impl Destination for &mut [u8] {
    fn read_from(&mut self, file: &File, offset: u64, len: usize) -> io::Result<()> {
        file.read_exact_at(self.split_off_mut(..len).expect(FITS), offset)
    }

    fn fill_zeros(&mut self, len: usize) {
        self.split_off_mut(..len).expect(FITS).fill(0);
    }
}

impl Origin for &[u8] {
    fn write_to(&mut self, file: &File, offset: u64, len: usize) -> io::Result<()> {
        file.write_all_at(self.split_off(..len).expect(FITS), offset)
    }

    fn copy_to(&mut self, into: &mut [u8]) {
        into.copy_from_slice(self.split_off(..into.len()).expect(FITS));
    }
}
