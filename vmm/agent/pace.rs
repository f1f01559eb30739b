//! Times small reads of a disk, for benchmarks.

use core::ffi::CStr;

use crate::runtime::{Text, complain};
use crate::sys::{self, Fd};

const USAGE: &str =
    "usage: pattern pace DISK\nreads past the cache until a line is typed, and prints each read's microseconds";
const PAST_THE_CACHE: usize = 0o40_000;
const PAUSE_MS: usize = 10;
const MOST_READS: usize = 8192;

#[repr(align(4096))]
struct Page([u8; 4096]);

/// Nothing is printed meanwhile, since the console costs an exit for each byte.
fn pace(path: &CStr) -> sys::Result {
    let disk = Fd::open(path, sys::READ_ONLY | PAST_THE_CACHE)?;
    let (mut page, mut times, mut count) = (Page([0; 4096]), [0u32; MOST_READS], 0);
    disk.read_at(&mut page.0, 0)?;
    Fd::STDOUT.write_all(b"pacing\n")?;
    while count < MOST_READS && !Fd::STDIN.has_input_within(PAUSE_MS) {
        let start = sys::now();
        disk.read_at(&mut page.0, 0)?;
        times[count] = ((sys::now() - start) / 1000) as u32;
        count += 1;
    }
    times[..count]
        .iter()
        .try_for_each(|time| Fd::STDOUT.write_all(Text::new(format_args!("{time}us ")).as_c_str().to_bytes()))
}

pub fn run(arguments: &mut dyn Iterator<Item = &'static CStr>) -> u8 {
    match arguments.next().map(pace) {
        Some(Ok(())) => return 0,
        Some(Err(error)) => complain(format_args!("pattern: cannot read the disk: {error}")),
        None => complain(format_args!("{USAGE}")),
    }
    2
}
