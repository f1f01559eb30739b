//! The keyboard's signal, the time of day and the kernel's random numbers.

use linux_raw_sys::general::{__NR_clock_settime, __kernel_timespec, CLOCK_REALTIME};
use linux_raw_sys::ioctl::{KDSIGACCEPT, KDSKBENT, RNDRESEEDCRNG};
use rustix::fs::OFlags;
use rustix::ioctl::{IntegerSetter, NoArg, Setter, ioctl};
use rustix::process::Signal;

use super::{Result, open, syscall, write_all};

/// The kernel's `kbentry`.
#[repr(C)]
struct KeyEntry {
    table: u8,
    key: u8,
    action: u16,
}

/// Has the kernel send this process `signal` whenever `key` goes down, as it does for an init's "keyboard request".
pub fn signal_on_key(key: u8, signal: Signal) -> Result {
    /// `K_SPAWNCONSOLE` in Linux's `keyboard.h`.
    const KEYBOARD_SIGNAL: u16 = 0x0212;
    let console = open(c"/dev/tty0", OFlags::RDWR | OFlags::NOCTTY)?;
    // SAFETY: the first reads one entry, and the second takes a number.
    unsafe {
        ioctl(&console, Setter::<KDSKBENT, _>::new(KeyEntry { table: 0, key, action: KEYBOARD_SIGNAL }))?;
        Ok(ioctl(&console, IntegerSetter::<KDSIGACCEPT>::new_usize(signal.as_raw() as usize))?)
    }
}

/// In nanoseconds since 1970.
pub fn set_time(now: u64) -> Result {
    let time = __kernel_timespec { tv_sec: (now / 1_000_000_000) as _, tv_nsec: (now % 1_000_000_000) as _ };
    // SAFETY: it reads one such record.
    unsafe { syscall(__NR_clock_settime, [CLOCK_REALTIME as _, &raw const time as _, 0, 0]) }.map(drop)
}

/// Every random number that the kernel gives from now on depends on `seed`.
pub fn reseed(seed: &[u8]) -> Result {
    let pool = open(c"/dev/urandom", OFlags::WRONLY)?;
    write_all(&pool, seed)?;
    // SAFETY: the kernel ignores the argument.
    match unsafe { ioctl(&pool, NoArg::<RNDRESEEDCRNG>::new()) } {
        // It has no seed yet, and will take its first from the pool.
        Err(rustix::io::Errno::NODATA) => Ok(()),
        result => Ok(result?),
    }
}
