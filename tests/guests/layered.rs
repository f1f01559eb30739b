//! What tests need of layered disks.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use bellows_layers::{Local, View};
use bellows_tests::qemu_img;
use tempfile::TempDir;

use crate::lab::{MIB, bellows, scratch};

/// All that the layered disk in `folder` holds.
#[track_caller]
pub fn content(folder: &Path) -> Vec<u8> {
    let view = View::open(&Local(folder.into())).unwrap();
    let mut bytes = vec![0; view.bytes() as usize];
    view.read(0..view.bytes(), &mut &mut bytes[..]).map(|()| bytes).unwrap()
}

/// The entries of `folder` whose names start so, sorted.
pub fn entries(folder: &Path, start: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap());
    let mut found =
        Vec::from_iter(all.filter(|it| it.file_name().to_str().unwrap().starts_with(start)).map(|it| it.path()));
    found.sort();
    found
}

#[track_caller]
fn assert_works(mut program: Command, words: &str, last: &Path) {
    let done = program.args(words.split(' ')).arg(last).output().unwrap();
    assert!(done.status.success(), "{program:?}: {}", String::from_utf8_lossy(&[done.stdout, done.stderr].concat()));
}

pub fn make_ext4(image: &Path, mib: u64) {
    fs::File::create(image).unwrap().set_len(mib * MIB).unwrap();
    assert_works(Command::new("/sbin/mke2fs"), "-q -t ext4 -b 4096", image);
}

/// Converts it as a user would. Its file system may be mounted, so the journal is replayed first, and nothing else is mended.
#[track_caller]
pub fn assert_clean_ext4(folder: &Path) {
    let (room, top) = (scratch(), folder.join("top.qcow2"));
    let raw = room.path().join("raw");
    assert_works(qemu_img(), "check -q", &top);
    assert_works(qemu_img(), &format!("convert -O raw {}", top.display()), &raw);
    assert_works(Command::new("/sbin/e2fsck"), "-p -E journal_only", &raw);
    assert_works(Command::new("/sbin/e2fsck"), "-fn", &raw);
}

/// Runs a command to its end, and returns all that it has said.
#[track_caller]
pub fn expect(folder: &TempDir, words: &str, works: bool, says: &str) -> String {
    let done = bellows(folder, words).output().unwrap();
    let said = String::from_utf8([done.stdout, done.stderr].concat()).unwrap();
    assert!(done.status.success() == works && said.contains(says), "`{words}` said: {said}");
    said
}
