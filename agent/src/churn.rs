//! One vCPU's part of `bellows stress --guest linux`: maps, writes, checks and unmaps memory until
//! `/tmp/stop` exists. It tells the monitor of each step in a line of words and numbers:
//!
//! | Line | Meaning |
//! |---|---|
//! | `write CPU NANOSECONDS`, `check CPU NANOSECONDS` | A step is done |
//! | `changed CPU ADDRESS EXPECTED FOUND` | A word at this guest-physical address is wrong |
//! | `done CPU` | It has checked everything once more |

use core::ffi::CStr;
use core::fmt;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::OFlags;

use crate::pattern::mix;
use crate::sys::{self, Words};
use crate::text::{complain, shown, text};

const PAGE: usize = 4096;
/// Each of three buffers has up to so many pages.
const MOST_PAGES: u64 = 1024;

struct Buffer {
    words: Words,
    stamp: u64,
}

impl Buffer {
    fn pattern(&self) -> impl Iterator<Item = (&AtomicU64, u64)> {
        self.words.get().iter().zip((1..).map(|place: u64| place.wrapping_mul(self.stamp | 1)))
    }
}

fn say(line: fmt::Arguments<'_>) -> sys::Result {
    sys::write_all(sys::stdout(), text!("{line}\n").to_bytes())
}

fn physical(word: &AtomicU64) -> sys::Result<u64> {
    let (address, mut entry) = (word.as_ptr().addr(), [0; 8]);
    rustix::io::pread(sys::open(c"/proc/self/pagemap", OFlags::RDONLY)?, &mut entry, (address / PAGE * 8) as u64)?;
    Ok((u64::from_le_bytes(entry) << 9 >> 9) * PAGE as u64 + (address % PAGE) as u64)
}

fn check(cpu: u64, buffer: &Buffer) -> sys::Result {
    let start = sys::now();
    match buffer.pattern().map(|(word, value)| (word, value, word.load(Relaxed))).find(|seen| seen.1 != seen.2) {
        Some((word, expected, found)) => say(format_args!("changed {cpu} {} {expected} {found}", physical(word)?)),
        None => say(format_args!("check {cpu} {}", sys::now() - start)),
    }
}

fn churn(cpu: u64, mut state: u64, pause: u64) -> sys::Result {
    let mut random = || {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        mix(mix(state) ^ cpu)
    };
    let mut buffers = [const { None }; 3];
    loop {
        let slot: &mut Option<Buffer> = &mut buffers[(random() >> 32) as usize % 3];
        slot.iter().try_for_each(|buffer| check(cpu, buffer))?;
        let words = match slot.take() {
            Some(buffer) if random() >> 63 == 0 => buffer.words,
            _ => Words::new((1 + (random() >> 32) % MOST_PAGES) as usize * PAGE)?,
        };
        let (start, buffer) = (sys::now(), slot.insert(Buffer { words, stamp: random() }));
        buffer.pattern().for_each(|(word, value)| word.store(value, Relaxed));
        say(format_args!("write {cpu} {}", sys::now() - start))?;
        sys::sleep(pause);
        if sys::exists(c"/tmp/stop") {
            buffers.iter().flatten().try_for_each(|buffer| check(cpu, buffer))?;
            return say(format_args!("done {cpu}"));
        }
    }
}

/// The arguments are the vCPU's number, the seed, and the milliseconds between steps.
pub fn run(arguments: &mut dyn Iterator<Item = &'static CStr>) -> u8 {
    let numbers = [(); 3].map(|()| shown(arguments.next()?).parse().ok());
    let [Some(cpu), Some(seed), Some(pause)] = numbers else {
        complain(format_args!("usage: pattern churn CPU SEED MILLISECONDS"));
        return 2;
    };
    churn(cpu, seed, pause).inspect_err(|error| complain(format_args!("pattern: {error}"))).map_or(2, |()| 0)
}
