//! Builds an initrd in memory.

use std::collections::HashSet;
use std::io::Write;

use cpio::NewcBuilder;

#[derive(Default)]
pub struct Archive {
    bytes: Vec<u8>,
    folders: HashSet<String>,
}

impl Archive {
    fn add(&mut self, path: &str, mode: u32, content: &[u8]) {
        let path = path.trim_start_matches('/');
        if let Some((folder, _)) = path.rsplit_once('/') {
            self.folder(folder);
        }
        let mut entry = NewcBuilder::new(path).mode(mode).write(&mut self.bytes, content.len() as u32);
        entry.write_all(content).and_then(|()| entry.finish()).expect("a vector takes any write");
    }

    pub fn folder(&mut self, path: &str) {
        if self.folders.insert(path.into()) {
            self.add(path, libc::S_IFDIR | 0o755, &[]);
        }
    }

    /// Adds an executable file, and the folders above it.
    pub fn file(&mut self, path: &str, content: &[u8]) {
        self.add(path, libc::S_IFREG | 0o755, content);
    }

    pub fn link(&mut self, path: &str, target: &str) {
        self.add(path, libc::S_IFLNK | 0o777, target.as_bytes());
    }

    /// Archives can be joined end to end.
    pub fn finish(self) -> Vec<u8> {
        cpio::newc::trailer(self.bytes).expect("a vector takes any write")
    }
}
