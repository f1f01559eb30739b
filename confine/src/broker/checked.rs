//! Remembers what a pass over a file has found, for as long as the file provably stays as it was.
//!
//! The proof is the time of change (ctime), which the kernel moves with every write and no program can set.

use std::fs::{File, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use rustix::fs::{OFlags, StatVfsMountFlags, Timespec, Timestamps, UTIME_OMIT};

use super::Request;
use crate::content::ContentId;
use crate::files::FileSystem;
use crate::process;

const SECOND: i128 = 1_000_000_000;
/// Longer than a tick of any kernel's clock.
const LONGEST_TICK: i128 = SECOND / 50;
const LONGEST_RECORD: u64 = 256 << 20;

fn nanoseconds(seconds: i64, rest: i64) -> i128 {
    i128::from(seconds) * SECOND + i128::from(rest)
}

fn changed_at(about: &Metadata) -> i128 {
    nanoseconds(about.ctime(), about.ctime_nsec())
}

/// On tmpfs a write through a mapping moves no time. Making the mapping moves the time of access, if that
/// lies before the time of change.
fn is_untouched(about: &Metadata) -> bool {
    nanoseconds(about.atime(), about.atime_nsec()) < changed_at(about)
}

/// Lets a file on tmpfs have a [`Version`] until somebody else reads or maps it. That takes its owner.
pub fn watch_accesses(file: &File) {
    let watch = || {
        rustix::fs::fcntl_setfl(file, OFlags::NOATIME)?;
        let about = file.metadata()?;
        let times = Timestamps {
            last_access: Timespec { tv_sec: about.ctime() - 1, tv_nsec: 0 },
            last_modification: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        };
        // This moves the time of change too, and so ends whatever was remembered.
        if is_untouched(&about) { Ok(()) } else { rustix::fs::futimens(file, &times).map_err(std::io::Error::from) }
    };
    if FileSystem::of(file) == FileSystem::Tmpfs {
        // After a failure the file has no version.
        let _ = watch();
    }
}

/// Waits until a write could no longer get the time `changed`. Returns false if that would take long.
fn wait_past(changed: i128) -> bool {
    // No fraction is the sign of a file system that keeps whole seconds.
    let last = if changed % SECOND == 0 { changed + SECOND } else { changed };
    loop {
        match last - process::file_time().as_nanos() as i128 {
            ..0 => return true,
            0..LONGEST_TICK => std::thread::sleep(Duration::from_millis(1)),
            _ => return false,
        }
    }
}

/// One file between two changes. Take it before a pass, and remember the result only if it is the same afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version {
    device: u64,
    inode: u64,
    length: u64,
    changed: i128,
}

impl Version {
    /// `None` where times prove nothing. For a file that has just changed, it waits a tick of the clock.
    pub fn of(file: &File) -> Option<Self> {
        let about = file.metadata().ok().filter(Metadata::is_file)?;
        let times_tell = match FileSystem::of(file) {
            FileSystem::Disk | FileSystem::SharedDisk => true,
            FileSystem::Tmpfs => {
                is_untouched(&about) && !rustix::fs::fstatvfs(file).ok()?.f_flag.contains(StatVfsMountFlags::NOATIME)
            }
            FileSystem::Overlay | FileSystem::Fuse | FileSystem::Other => false,
        };
        let changed = changed_at(&about);
        (times_tell && wait_past(changed)).then(|| Self {
            device: about.dev(),
            inode: about.ino(),
            length: about.len(),
            changed,
        })
    }

    /// The same for a sealed layer, which is read-only. Each disk that links it moves its time of change, so this goes by
    /// its time of modification, which only a deliberate call sets back.
    pub fn of_layer(file: &File) -> Option<Self> {
        let about = file.metadata().ok()?;
        let times_tell = matches!(FileSystem::of(file), FileSystem::Disk | FileSystem::SharedDisk | FileSystem::Tmpfs);
        let (device, inode, changed) = (about.dev(), about.ino(), nanoseconds(about.mtime(), about.mtime_nsec()));
        (times_tell && wait_past(changed)).then_some(Self { device, inode, length: about.len(), changed })
    }

    /// A file has one record for each topic, which a later version's replaces.
    fn record(&self, topic: &str, writable: bool) -> Option<File> {
        let mut name = DefaultHasher::new();
        (self.device, self.inode, topic).hash(&mut name);
        super::open(Request::Record { name: name.finish(), writable }).ok()
    }

    fn heading(&self, topic: &str) -> String {
        format!("{topic}: {self:?}\n")
    }

    /// What was remembered of this very version.
    pub fn recall(&self, topic: &str) -> Option<Vec<u8>> {
        let mut record = Vec::new();
        self.record(topic, false)?.take(LONGEST_RECORD).read_to_end(&mut record).ok()?;
        let (checksum, rest) = record.split_first_chunk()?;
        let findings = rest.strip_prefix(self.heading(topic).as_bytes())?;
        (*checksum == crc32fast::hash(rest).to_le_bytes()).then(|| findings.into())
    }

    /// A failure only costs the next reader a pass.
    pub fn remember(&self, topic: &str, findings: &[u8]) {
        let rest = [self.heading(topic).as_bytes(), findings].concat();
        if let Some(mut record) = self.record(topic, true) {
            let _ = record.write_all(&[&crc32fast::hash(&rest).to_le_bytes()[..], &rest].concat());
        }
    }
}

const MEMORY: &str = "memory";

impl Version {
    /// Notes that a memory file has this content. That is only sure under a lease.
    pub fn remember_content(self, content: ContentId) {
        self.remember(MEMORY, &content.0.to_le_bytes());
    }

    pub fn is_known_to_hold(self, content: ContentId) -> bool {
        self.recall(MEMORY).is_some_and(|known| known == content.0.to_le_bytes())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use vm_memory::{FileOffset, MmapRegion, VolatileMemory};

    use super::*;

    fn write_through_a_mapping(file: &File) {
        let mapping = MmapRegion::<()>::from_file(FileOffset::new(file.try_clone().unwrap(), 0), 4096).unwrap();
        let byte = mapping.get_ref::<u8>(0).unwrap();
        byte.store(byte.load() ^ 1);
    }

    #[test]
    fn i12_no_kind_of_write_leaves_a_version_standing() {
        let write_and_hide_it = |file: &File| {
            let modified = file.metadata().unwrap().modified().unwrap();
            file.write_all_at(&[2], 9).and_then(|()| file.set_modified(modified)).unwrap();
        };
        let program = std::env::current_exe().unwrap();
        for folder in ["/dev/shm", program.parent().unwrap().to_str().unwrap()] {
            let named = tempfile::NamedTempFile::new_in(folder).unwrap();
            named.as_file().write_all_at(&[1; 4096], 0).unwrap();
            let ours = File::open(&named).unwrap();
            let version = || {
                watch_accesses(&ours);
                Version::of(&ours)
            };
            let is_provable = matches!(FileSystem::of(&ours), FileSystem::Disk | FileSystem::Tmpfs);
            for write in [&write_and_hide_it as &dyn Fn(&File), &write_through_a_mapping] {
                let before = version();
                ours.read_exact_at(&mut [0], 0).unwrap();
                assert_eq!((before.is_some(), version()), (is_provable, before), "{folder}");
                write(&named.reopen().unwrap());
                assert!(version().is_none_or(|after| Some(after) != before), "{folder}");
            }
        }
    }
}
