//! Copies a disk image.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, ioctl_ficlone, seek};
use rustix::io::Errno;

const CHUNK: usize = 1 << 20;
const PAGE: usize = 4096;

/// Into an empty file. A file system that can share blocks does, and on any other zeros take no space.
pub(super) fn copy(from: &File, to: &File) -> io::Result<()> {
    if ioctl_ficlone(to, from).is_ok() {
        return Ok(());
    }
    let (length, mut at, mut buffer) = (seek(from, SeekFrom::End(0))?, 0, vec![0; CHUNK]);
    to.set_len(length)?;
    while at < length {
        at = match seek(from, SeekFrom::Data(at)) {
            Err(Errno::NXIO) => break,
            // A block device knows no holes.
            found => found.unwrap_or(at),
        };
        let chunk = &mut buffer[..CHUNK.min((length - at) as usize)];
        from.read_exact_at(chunk, at)?;
        let are_zeros = Vec::from_iter(chunk.chunks(PAGE).map(|page| page == &[0; PAGE][..page.len()]));
        let mut rest = &*chunk;
        for run in are_zeros.chunk_by(|a, b| a == b) {
            let part = rest.split_off(..rest.len().min(run.len() * PAGE)).expect("it is no longer than the rest");
            if !run[0] {
                to.write_all_at(part, at)?;
            }
            at += part.len() as u64;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn a_copy_is_equal_and_keeps_its_holes() {
        let [from, to] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        [5000, 3 << 20, (40 << 20) + 1].into_iter().for_each(|at| from.as_file().write_all_at(&[7; 6000], at).unwrap());
        copy(from.as_file(), to.as_file()).unwrap();
        assert!(std::fs::read(&from).unwrap() == std::fs::read(&to).unwrap());
        assert!(to.as_file().metadata().unwrap().blocks() * 512 < 1 << 20);
    }
}
