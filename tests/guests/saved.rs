//! A snapshot's two files, and the calls that write and read them.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use bellows_tests::Process;
use rustix::fs::{SeekFrom, seek};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::lab::{Guest, MIB, bellows, busybox, scratch};

#[derive(Clone)]
pub struct Saved {
    pub state: PathBuf,
    pub memory: PathBuf,
}

/// `base`, with the fields of `more`.
pub fn with(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

#[track_caller]
pub fn assert_refused(guest: &Guest, route: &str, body: Value, cause: &str) {
    let (status, reply) = guest.api.call(route, &body.to_string());
    assert!(status == 400 && reply["fault_message"].as_str().unwrap().contains(cause), "{route} gave {status} {reply}");
}

/// Serves at `uffd` in the folder.
pub fn pager(folder: &TempDir, saved: &Saved, flags: &str) -> Process {
    let command = bellows(folder, &format!("pager --socket uffd --mem-file {}{flags}", saved.memory.display()));
    let mut pager = Process::spawn(command);
    pager.expect_message("serving");
    pager
}

/// Each run of data, with its offset.
fn data(file: &File) -> impl Iterator<Item = (u64, Vec<u8>)> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = seek(file, SeekFrom::Data(end)).ok()?;
        end = seek(file, SeekFrom::Hole(start)).unwrap();
        let mut bytes = vec![0; (end - start) as usize];
        file.read_exact_at(&mut bytes, start).unwrap();
        Some((start, bytes))
    })
}

impl Saved {
    pub fn at(folder: &TempDir, name: &str) -> Self {
        Self {
            state: folder.path().join(format!("{name}.state")),
            memory: folder.path().join(format!("{name}.memory")),
        }
    }

    pub fn create(&self, more: Value) -> Value {
        with(json!({ "snapshot_path": self.state, "mem_file_path": self.memory }), more)
    }

    /// `kind` is `Full` or `Diff`, and the guest is paused.
    #[track_caller]
    pub fn write(&self, guest: &Guest, kind: &str) {
        guest.api.send("PUT /snapshot/create", self.create(json!({ "snapshot_type": kind })));
    }

    pub fn load(&self, more: Value) -> Value {
        let backend = json!({ "backend_type": "File", "backend_path": self.memory });
        with(json!({ "snapshot_path": self.state, "mem_backend": backend, "resume_vm": true }), more)
    }

    pub fn through_handler(&self, folder: &TempDir, more: Value) -> Value {
        let backend = json!({ "backend_type": "Uffd", "backend_path": folder.path().join("uffd") });
        self.load(with(json!({ "mem_backend": backend }), more))
    }

    #[track_caller]
    pub fn restore(&self, paging: &str, more: Value) -> Guest {
        let guest = Guest::unstarted(|command| command);
        guest.api.send("PUT /memory", json!({ "paging": paging }));
        guest.api.send("PUT /snapshot/load", self.load(more));
        guest
    }

    pub fn on_disk(&self) -> u64 {
        self.memory.metadata().unwrap().blocks() * 512
    }

    /// What Firecracker's tools do with a diff. It stops after so many `runs` of data.
    pub fn lay_over(&self, base: &Self, runs: usize) {
        let (diff, base) = (File::open(&self.memory).unwrap(), File::options().write(true).open(&base.memory).unwrap());
        data(&diff).take(runs).for_each(|(offset, bytes)| base.write_all_at(&bytes, offset).unwrap());
    }

    pub fn has_the_memory_of(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|saved| File::open(&saved.memory).unwrap());
        let is_in = |file: &File, (offset, bytes): (u64, Vec<u8>)| {
            let mut there = vec![0; bytes.len()];
            file.read_exact_at(&mut there, offset).is_ok() && there == bytes
        };
        data(&ours).all(|run| is_in(&theirs, run)) && data(&theirs).all(|run| is_in(&ours, run))
    }
}

/// A folder on an ext4 of the emulated host's own. A scratch folder lies on a tmpfs, and any other on 9p.
pub struct OnDisk {
    pub folder: TempDir,
    _image: TempDir,
}

impl OnDisk {
    pub fn new() -> Self {
        let (folder, beneath) = (scratch(), scratch());
        let image = beneath.path().join("image");
        File::create(&image).unwrap().set_len(1024 * MIB).unwrap();
        busybox(&format!("mke2fs -F -b 4096 -i 1048576 {}", image.display()));
        busybox(&format!("mount -t ext4 -o loop {} {}", image.display(), folder.path().display()));
        Self { folder, _image: beneath }
    }
}

impl Drop for OnDisk {
    fn drop(&mut self) {
        busybox(&format!("umount -l {}", self.folder.path().display()));
    }
}

/// The paging that `auto` gives a restore from a tmpfs.
pub fn paging_in_memory() -> &'static str {
    if guest_mm::can_limit_clones(guest_mm::FaultScope::Kernel) { "shared-image" } else { "file" }
}
