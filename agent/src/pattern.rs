//! Holds memory in a file, and proves that none of it has changed. Every word depends on the file's
//! name and on its own place, so a page that is zeroed, stale or misplaced is caught.

use core::ffi::CStr;

use rustix::fs::{FallocateFlags, OFlags, fallocate};
use rustix::io::read;

use crate::sys;
use crate::text::{complain, shown};

const USAGE: &str = "usage: pattern fill|check|thin|check-thin FILE MIB\n\
    thin frees a random three quarters of the pages, and check-thin expects that";
const PAGE: u64 = 4096;
const CHUNK: usize = 64 << 10;

pub fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (value ^ value >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9)
}

struct Pattern {
    path: &'static CStr,
    seed: u64,
    bytes: u64,
}

impl Pattern {
    fn survives_thinning(&self, at: u64) -> bool {
        mix(!self.seed ^ at) >> 62 == 0
    }

    /// The words of the page at `at`.
    fn words(&self, at: u64, thinned: bool) -> impl Iterator<Item = [u8; 8]> {
        let first = if thinned && !self.survives_thinning(at) { 0 } else { mix(self.seed ^ at) | 1 };
        (1..).map(move |place: u64| first.wrapping_mul(place).to_le_bytes())
    }

    fn fill(&self) -> sys::Result<bool> {
        let (file, mut chunk) = (sys::open(self.path, sys::REPLACE)?, [0; CHUNK]);
        for start in (0..self.bytes).step_by(CHUNK) {
            for (page, at) in chunk.chunks_mut(PAGE as usize).zip((start..).step_by(PAGE as usize)) {
                page.as_chunks_mut().0.iter_mut().zip(self.words(at, false)).for_each(|(word, value)| *word = value);
            }
            sys::write_all(&file, &chunk)?;
        }
        Ok(true)
    }

    fn check(&self, thinned: bool) -> sys::Result<bool> {
        let (file, mut chunk) = (sys::open(self.path, OFlags::RDONLY)?, [0; CHUNK]);
        for start in (0..self.bytes).step_by(CHUNK) {
            let whole = read(&file, &mut chunk)? == CHUNK;
            for (page, at) in chunk.chunks(PAGE as usize).zip((start..).step_by(PAGE as usize)) {
                if !whole || !page.as_chunks().0.iter().zip(self.words(at, thinned)).all(|(word, value)| *word == value)
                {
                    complain(format_args!("pattern: the page at {at:#x} of {} has changed", shown(self.path)));
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    fn thin(&self) -> sys::Result<bool> {
        let (file, mut from) = (sys::open(self.path, OFlags::RDWR)?, 0);
        let kept = (0..self.bytes).step_by(PAGE as usize).filter(|&at| self.survives_thinning(at));
        for at in kept.chain([self.bytes]) {
            if from < at {
                fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, from, at - from)?;
            }
            from = at + PAGE;
        }
        Ok(true)
    }
}

/// 0 if all is well, 1 if a page has changed, and 2 for any other failure.
pub fn run(arguments: &mut dyn Iterator<Item = &'static CStr>) -> u8 {
    let (verb, path) = (arguments.next().map(shown), arguments.next().unwrap_or_default());
    let mib: Option<u32> = arguments.next().and_then(|mib| shown(mib).parse().ok());
    let seed = path.to_bytes().iter().fold(1, |seed, &byte| mix(seed ^ u64::from(byte)));
    let result = match (verb, mib.map(|mib| Pattern { path, seed, bytes: u64::from(mib) << 20 })) {
        (Some("fill"), Some(pattern)) => pattern.fill(),
        (Some("check"), Some(pattern)) => pattern.check(false),
        (Some("thin"), Some(pattern)) => pattern.thin(),
        (Some("check-thin"), Some(pattern)) => pattern.check(true),
        _ => {
            complain(format_args!("{USAGE}"));
            return 2;
        }
    };
    result.map(|intact| u8::from(!intact)).unwrap_or_else(|error| {
        complain(format_args!("pattern: cannot use {}: {error}", shown(path)));
        2
    })
}

#[cfg(test)]
mod tests {
    use std::ffi::CString;
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn a_changed_byte_and_a_hole_are_found_and_a_thinned_file_is_known() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("data");
        let name: &'static CStr = Box::leak(CString::new(path.to_str().unwrap()).unwrap().into());
        let status = |verb: &'static CStr| run(&mut [verb, name, c"1"].into_iter());
        assert_eq!([c"check", c"fill", c"check", c"check-thin"].map(status), [2, 0, 0, 1]);
        assert_eq!([c"thin", c"check-thin", c"check", c"fill"].map(status), [0, 0, 1, 0]);
        let (file, mut byte) = (std::fs::File::options().read(true).write(true).open(&path).unwrap(), [0]);
        file.read_exact_at(&mut byte, 70_000).and_then(|()| file.write_all_at(&[!byte[0]], 70_000)).unwrap();
        assert_eq!(status(c"check"), 1);
    }
}
