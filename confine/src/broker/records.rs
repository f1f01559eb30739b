//! The cache's folder of what [`super::checked`] remembers.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use crate::folders;

/// With more records than this, the older half goes.
const MOST: usize = 2048;

/// A record that is opened for writing is empty. None counts after the host has started again, since a crash
/// may keep a file's times and lose its data.
pub(super) fn open(name: u64, writable: bool) -> io::Result<File> {
    let folder = folders::cache().map_err(io::Error::other)?.join("checked");
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let path = folder.join(format!("{}-{name:016x}", boot.trim()));
    if !writable {
        return File::open(path);
    }
    DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    prune(&folder, MOST)?;
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}

fn prune(folder: &Path, most: usize) -> io::Result<()> {
    let mut records = Vec::from_iter(fs::read_dir(folder)?.flatten());
    if records.len() > most {
        records.sort_by_cached_key(|record| record.metadata().and_then(|about| about.modified()).ok());
        records.iter().rev().skip(most / 2).for_each(|record| _ = fs::remove_file(record.path()));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn the_newest_records_stay() {
        let folder = tempfile::tempdir().unwrap();
        for second in 0..5 {
            let record = File::create(folder.path().join(second.to_string())).unwrap();
            record.set_modified(UNIX_EPOCH + Duration::from_secs(second)).unwrap();
            prune(folder.path(), 4).unwrap();
        }
        let left = [0, 1, 2, 3, 4].map(|second| folder.path().join(second.to_string()).exists());
        assert_eq!(left, [false, false, false, true, true]);
    }
}
