//! Memory files and cold stores on a file system of the test's own, which renames nothing and can hold its reads up.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bellows_tests::{Api, eventually};
use fuser::*;
use parking_lot::Mutex;
use serde_json::json;
use tempfile::TempDir;

use crate::lab::*;
use crate::saved::Saved;

crate::tests![
    i12_i13_a_memory_file_on_fuse_is_saved_and_merged_in_place,
    i13_a_pause_answers_when_the_cold_store_stalls_during_it[Userfaultfd],
    a_disk_keeps_its_thread_while_io_uring_has_a_slow_request,
];

/// The inode of the first file.
const FIRST: u64 = 2;

#[derive(Default)]
enum Reads {
    #[default]
    Served,
    Held(Vec<ReplyData>),
    Failing,
}

type Files = Arc<Mutex<Vec<(OsString, Vec<u8>)>>>;

/// One folder of files, which nothing caches.
#[derive(Clone, Default)]
struct Folder {
    files: Files,
    reads: Arc<Mutex<Reads>>,
}

impl Folder {
    fn mount(&self, point: &TempDir) -> BackgroundSession {
        spawn_mount(self.clone(), point, &Config::default()).unwrap()
    }

    fn with_file<T>(&self, inode: INodeNo, work: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        work(&mut self.files.lock()[(inode.0 - FIRST) as usize].1)
    }

    fn attributes(&self, ino: INodeNo) -> FileAttr {
        let is_root = ino == INodeNo::ROOT;
        FileAttr {
            ino,
            size: if is_root { 0 } else { self.with_file(ino, |bytes| bytes.len() as u64) },
            kind: if is_root { FileType::Directory } else { FileType::RegularFile },
            blocks: 0,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            perm: 0o700,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            flags: 0,
            blksize: 4096,
        }
    }

    /// Reads that were held up fail.
    fn set_reads(&self, reads: Reads) {
        if let Reads::Held(held) = std::mem::replace(&mut *self.reads.lock(), reads) {
            held.into_iter().for_each(|reply| reply.error(Errno::EIO));
        }
    }
}

impl Filesystem for Folder {
    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let place = self.files.lock().iter().position(|file| file.0 == name);
        match place {
            Some(place) => reply.entry(&Duration::ZERO, &self.attributes(INodeNo(FIRST + place as u64)), Generation(0)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn unlink(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.files.lock().iter_mut().filter(|file| file.0 == name).for_each(|file| file.0.clear());
        reply.ok();
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&Duration::ZERO, &self.attributes(inode));
    }

    fn setattr(
        &self,
        request: &Request,
        inode: INodeNo,
        _mode: Option<u32>,
        _uid: Option<u32>,
        _gid: Option<u32>,
        size: Option<u64>,
        _: Option<TimeOrNow>,
        _: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        size.into_iter().for_each(|size| self.with_file(inode, |bytes| bytes.resize(size as usize, 0)));
        self.getattr(request, inode, None, reply);
    }

    fn create(
        &self,
        _: &Request,
        _: INodeNo,
        name: &OsStr,
        _: u32,
        _: u32,
        _: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        let inode = INodeNo(FIRST + self.files.lock().len() as u64);
        self.files.lock().push((name.into(), Vec::new()));
        reply.created(
            &Duration::ZERO,
            &self.attributes(inode),
            Generation(0),
            FileHandle(0),
            FopenFlags::FOPEN_DIRECT_IO,
        );
    }

    fn read(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        match &mut *self.reads.lock() {
            Reads::Served => self.with_file(inode, |bytes| {
                let rest = bytes.get(offset as usize..).unwrap_or_default();
                reply.data(&rest[..rest.len().min(size as usize)]);
            }),
            Reads::Held(held) => held.push(reply),
            Reads::Failing => reply.error(Errno::EIO),
        }
    }

    fn write(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let place = offset as usize..offset as usize + data.len();
        self.with_file(inode, |bytes| {
            bytes.resize(bytes.len().max(place.end), 0);
            bytes[place].copy_from_slice(data);
        });
        reply.written(data.len() as u32);
    }
}

fn i12_i13_a_memory_file_on_fuse_is_saved_and_merged_in_place() {
    let (folder, point, fuse) = (scratch(), scratch(), Folder::default());
    let _mounted = fuse.mount(&point);
    let saved = Saved { memory: point.path().join("memory"), ..Saved::at(&folder, "saved") };
    File::create(&saved.memory).unwrap();
    let mut guest = Guest::counter(|command| command, &[]);
    for kind in ["Full", "Diff", "Full"] {
        let count = guest.count_up();
        guest.api.send("PUT /snapshot/create", saved.create(json!({ "snapshot_type": kind, "pause": true })));
        let named = fuse.files.lock().iter().filter(|file| !file.0.is_empty()).count();
        assert_eq!((named, fs::read_dir(&folder).unwrap().count()), (1, 1));
        guest = saved.restore("auto", json!({ "track_dirty_pages": true }));
        assert_eq!(guest.count(), count);
    }
    // The server can change a file behind the kernel's back.
    fuse.with_file(INodeNo(FIRST), |bytes| bytes.fill(1));
    fs::read(&saved.memory).unwrap();
    assert_eq!(guest.count(), 4);
}

/// Linux cancels what a thread has submitted when it ends.
fn a_disk_keeps_its_thread_while_io_uring_has_a_slow_request() {
    let (point, fuse, mut config) = (scratch(), Folder::default(), config(1, 128));
    let _mounted = fuse.mount(&point);
    let disk = point.path().join("disk");
    fs::write(&disk, b"slow".repeat(MIB as usize / 4)).unwrap();
    config["drives"] = json!([
        { "drive_id": "d", "path_on_host": disk, "is_root_device": false, "is_read_only": true, "io_engine": "Async" }
    ]);
    let mut guest = Guest::boot(&config);
    let read = "dd if=/dev/vda bs=4k count=1 iflag=direct 2>/dev/null | head -c 4";
    assert_eq!(guest.shell(read), "slow");

    rustix::fs::fadvise(File::open(&disk).unwrap(), 0, None, rustix::fs::Advice::DontNeed).unwrap();
    fuse.set_reads(Reads::Held(Vec::new()));
    guest.shell(&format!("({read}) >/dev/null & true"));
    eventually("a read is held up", || matches!(&*fuse.reads.lock(), Reads::Held(held) if !held.is_empty()));
    let (_, thread) = threads(&guest.console).into_iter().find(|(name, _)| name == "disk d").unwrap();
    std::thread::sleep(Duration::from_secs(3));
    assert!(thread.exists());
    fuse.set_reads(Reads::Served);
    assert_eq!(guest.shell(read), "slow");
    eventually("it ends afterwards", || !thread.exists());
}

fn i13_a_pause_answers_when_the_cold_store_stalls_during_it() {
    let (point, fuse, mut config) = (scratch(), Folder::default(), with_balloon(config(1, 128)));
    let _mounted = fuse.mount(&point);
    config["memory"]["cold_path"] = json!(point.path().join("cold"));
    let mut guest = Guest::boot(&config);
    guest.shell("pattern fill /tmp/data 4");
    eventually("the drivers are up", || guest.api.get("/memory")["drivers_ready"] == true);
    // A queue that has never been used is zeros, which need no store.
    guest.ask_balloon(1);
    guest.settle();
    guest.set_state("Paused");
    assert!(bellows(&guest.folder, "hibernate --api-sock api").status().unwrap().success());

    // The balloon looks at its queues when it goes on, and they are cold.
    fuse.set_reads(Reads::Held(Vec::new()));
    guest.set_state("Resumed");
    let has_thread = |name: &str, file: &str, holds: fn(&str) -> bool| {
        let read = |task: PathBuf| fs::read_to_string(task.join(file)).unwrap_or_default();
        threads(&guest.console).into_iter().any(|(found, task)| found == name && holds(&read(task)))
    };
    eventually("the balloon waits for a page", || has_thread("balloon", "wchan", |place| place == "handle_userfault"));
    let pause = Api::begin(&guest.path("api"), "PATCH /vm", &json!({ "state": "Paused" }));
    // A vCPU that waits for a page inside KVM cannot take its kick.
    let is_kicked = || has_thread("fc_vcpu 0", "status", |status| !status.contains("SigPnd:\t0000000000000000"));
    eventually("the pause has begun", || is_kicked() || guest.api.get("/")["state"] == "Paused");
    fuse.set_reads(Reads::Failing);
    let refusal = io::read_to_string(pause).unwrap();
    assert!(refusal.starts_with("HTTP/1.1 400") && refusal.contains("cold store"), "{refusal}");

    fuse.set_reads(Reads::Served);
    guest.shell("pattern check /tmp/data 4");
}
