//! Copies in the emulated host's own memory, where they are quick to read and charged to no test.
//!
//! A program that is read from this machine lands in other pages at each start, and the emulator translates it anew.
//! With its libraries here, `bellows` starts in a third of the time.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use bellows_tests::default_guest;
use tempfile::TempDir;

const SHELF: &str = "/dev/shelf";

pub fn shelved(name: &str) -> PathBuf {
    Path::new(SHELF).join(name)
}

pub fn scratch() -> TempDir {
    TempDir::new_in(SHELF).unwrap()
}

/// The variables by which the copies are found first.
pub fn search_paths() -> [String; 2] {
    [format!("LD_LIBRARY_PATH={SHELF}"), format!("PATH={SHELF}:/usr/bin:/bin")]
}

pub fn fill() {
    let [kernel, bzimage, initrd] = default_guest(crate::BELLOWS.as_ref());
    let listed = String::from_utf8(Command::new("ldd").arg(crate::BELLOWS).output().unwrap().stdout).unwrap();
    let libraries = listed.lines().filter_map(|line| match Vec::from_iter(line.split_whitespace())[..] {
        [name, "=>", path, _] => Some((name, path.into())),
        _ => None,
    });
    let programs = [("bellows", crate::BELLOWS), ("sh", "/bin/sh")].map(|(name, path)| (name, path.into()));
    let images = [("kernel", kernel), ("bzimage", bzimage), ("initrd", initrd)];
    fs::create_dir(SHELF).unwrap();
    for (name, from) in images.into_iter().chain(programs).chain(libraries) {
        fs::copy(from, shelved(name)).unwrap();
        fs::set_permissions(shelved(name), fs::Permissions::from_mode(0o755)).unwrap();
    }
}
