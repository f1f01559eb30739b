//! Times small reads of a disk, for benchmarks.

use core::ffi::CStr;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::OFlags;
use rustix::io::pread;

use crate::sys;
use crate::text::{complain, text};

const USAGE: &str =
    "usage: pattern pace DISK\nreads past the cache until a line is typed, and prints each read's microseconds";
const PAUSE_MS: u64 = 10;
const MOST_READS: usize = 8192;

#[repr(align(4096))]
struct Page([u8; 4096]);

/// Nothing is printed meanwhile, since the console costs an exit for each byte.
fn pace(path: &CStr) -> sys::Result {
    let disk = sys::open(path, OFlags::RDONLY | OFlags::DIRECT)?;
    let (mut page, mut times, mut count) = (Page([0; 4096]), [0u32; MOST_READS], 0);
    pread(&disk, &mut page.0, 0)?;
    sys::write_all(sys::stdout(), b"pacing\n")?;
    let (mut input, pause) = ([PollFd::from_borrowed_fd(sys::stdin(), PollFlags::IN)], sys::milliseconds(PAUSE_MS));
    while count < MOST_READS && poll(&mut input, Some(&pause)) != Ok(1) {
        let start = sys::now();
        pread(&disk, &mut page.0, 0)?;
        times[count] = ((sys::now() - start) / 1000) as u32;
        count += 1;
    }
    times[..count].iter().try_for_each(|time| sys::write_all(sys::stdout(), text!("{time}us ").to_bytes()))
}

pub fn run(arguments: &mut dyn Iterator<Item = &'static CStr>) -> u8 {
    match arguments.next().map(pace) {
        Some(Ok(())) => return 0,
        Some(Err(error)) => complain(format_args!("pattern: cannot read the disk: {error}")),
        None => complain(format_args!("{USAGE}")),
    }
    2
}
