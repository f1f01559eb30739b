//! The system calls and port instructions that the agent needs, behind safe functions.

use core::arch::asm;
use core::ffi::{CStr, c_char};
use core::ops::Range;
use core::sync::atomic::AtomicU64;

pub use errno::*;
pub use files::*;
pub use sockets::*;

pub const SIGINT: usize = 2;
pub const SIGKILL: usize = 9;
pub const SIGUSR1: usize = 10;
pub const SIGUSR2: usize = 12;
pub const SIGPIPE: usize = 13;
pub const SIGALRM: usize = 14;
pub const SIGTERM: usize = 15;
pub const SIGCONT: usize = 18;

pub const READ_ONLY: usize = 0;
pub const READ_WRITE: usize = 2;
pub const NOT_CONTROLLING: usize = 0o400;
pub const REPLACE: usize = 0o1101;
const CLOSE_ON_EXEC: usize = 0o2_000_000;

/// Makes system call `number`. Every caller below passes pointers that are valid for what that call
/// does with them.
macro_rules! call {
    ($number:expr $(, $argument:expr)*) => {{
        let (mut arguments, given) = ([0usize; 6], [$number as usize $(, $argument as usize)*]);
        arguments[..given.len() - 1].copy_from_slice(&given[1..]);
        // SAFETY: as said above; the kernel changes no other memory.
        unsafe { $crate::sys::syscall(given[0], arguments) }
    }};
}

// These follow the macro, which they use.
mod errno;
mod files;
mod sockets;

unsafe fn syscall(number: usize, [a, b, c, d, e, f]: [usize; 6]) -> Result<usize> {
    let result: isize;
    // SAFETY: the caller vouches for the arguments, and the clobbers are those of the kernel's ABI.
    unsafe {
        asm!("syscall", inout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d,
            in("r8") e, in("r9") f, out("rcx") _, out("r11") _, options(nostack));
    }
    if (-4095..0).contains(&result) { Err(Errno(result.unsigned_abs())) } else { Ok(result as usize) }
}

#[derive(Clone, Copy)]
pub struct Fd(i32);

impl Fd {
    pub const STDIN: Self = Self(0);
    pub const STDOUT: Self = Self(1);
    pub const STDERR: Self = Self(2);
    /// `wait_for_input` passes this one over.
    pub const NONE: Self = Self(-1);

    pub fn open(path: &CStr, flags: usize) -> Result<Self> {
        call!(2, path.as_ptr(), flags | CLOSE_ON_EXEC, 0o644).map(|fd| Self(fd as i32))
    }

    /// The end to read from, and the end to write to.
    pub fn pipe() -> Result<[Self; 2]> {
        let mut ends = [0i32; 2];
        call!(293, ends.as_mut_ptr(), CLOSE_ON_EXEC).map(|_| ends.map(Self))
    }

    /// Blocks every signal, and returns where they arrive instead.
    pub fn signals() -> Result<Self> {
        let all = u64::MAX;
        set_signal_mask(all);
        call!(289, -1isize, &raw const all, 8, CLOSE_ON_EXEC).map(|fd| Self(fd as i32))
    }

    pub fn close(self) {
        let _ = call!(3, self.0);
    }

    pub fn read(self, buffer: &mut [u8]) -> Result<usize> {
        call!(0, self.0, buffer.as_mut_ptr(), buffer.len())
    }

    /// Reads until the buffer is full or the file ends.
    pub fn fill(self, buffer: &mut [u8]) -> Result<usize> {
        let mut len = 0;
        while len < buffer.len() {
            match self.read(&mut buffer[len..])? {
                0 => break,
                count => len += count,
            }
        }
        Ok(len)
    }

    pub fn read_at(self, buffer: &mut [u8], offset: usize) -> Result<usize> {
        call!(17, self.0, buffer.as_mut_ptr(), buffer.len(), offset)
    }

    pub fn write_all(self, mut bytes: &[u8]) -> Result {
        while !bytes.is_empty() {
            bytes = &bytes[call!(1, self.0, bytes.as_ptr(), bytes.len())?..];
        }
        Ok(())
    }

    pub fn has_input_within(self, milliseconds: usize) -> bool {
        let mut poll = [self.0, 1];
        call!(7, poll.as_mut_ptr(), 1, milliseconds) == Ok(1)
    }

    pub fn copy_to(self, number: usize) {
        let _ = call!(33, self.0, number);
    }

    pub fn punch_hole(self, bytes: Range<u64>) -> Result {
        call!(285, self.0, 3, bytes.start, bytes.end - bytes.start).map(drop)
    }

    /// Takes memory that is freed when the descriptor is closed. Nothing touches it.
    pub fn reserve(bytes: usize) -> Result<Self> {
        let file = call!(319, c"reserve".as_ptr(), 1)?;
        call!(285, file, 0, 0, bytes).map(|_| Self(file as i32))
    }

    pub fn load_module(self, compressed: bool) -> Result {
        call!(313, self.0, c"".as_ptr(), if compressed { 4 } else { 0 }).map(drop)
    }

    /// Makes this terminal the session's own.
    pub fn control(self) -> Result {
        call!(16, self.0, 0x540e, 1).map(drop)
    }

    pub fn set_window(self, rows: u16, columns: u16) -> Result {
        let size = [rows, columns, 0, 0];
        call!(16, self.0, 0x5414, size.as_ptr()).map(drop)
    }

    /// Puts the caller's process group into the foreground.
    pub fn take_foreground(self) -> Result {
        let group = call!(39)? as i32;
        call!(16, self.0, 0x5410, &raw const group).map(drop)
    }

    /// Turns off echo, line editing and signals.
    pub fn make_raw(self) -> Result {
        let mut settings = [0u32; 9];
        call!(16, self.0, 0x5401, settings.as_mut_ptr())?;
        settings[3] = 0;
        call!(16, self.0, 0x5402, settings.as_ptr()).map(drop)
    }

    /// Says whether keys such as Ctrl-C send signals.
    pub fn set_signal_keys(self, on: bool) -> Result {
        let mut settings = [0u32; 9];
        call!(16, self.0, 0x5401, settings.as_mut_ptr())?;
        settings[3] = settings[3] & !1 | u32::from(on);
        call!(16, self.0, 0x5402, settings.as_ptr()).map(drop)
    }

    /// Waits until the terminal has sent all its output.
    pub fn drain(self) {
        let _ = call!(16, self.0, 0x5409, 1);
    }
}

/// Waits until one of them can be read, and says which can.
pub fn wait_for_input<const N: usize>(fds: [Fd; N]) -> [bool; N] {
    // A descriptor, and then 16 bits each of wanted and of returned events.
    let mut polls = fds.map(|fd| [fd.0, 1]);
    let _ = call!(7, polls.as_mut_ptr(), N, -1isize);
    polls.map(|[_, events]| events >> 16 != 0)
}

/// A whole file, for good.
pub fn map_file(path: &CStr) -> Result<&'static [u8]> {
    let file = Fd::open(path, READ_ONLY)?;
    let len = call!(8, file.0, 0, 2)?;
    let start = call!(9, 0, len, 1, 2, file.0, 0)?;
    file.close();
    // SAFETY: the mapping is read-only and never undone, and nobody changes the agent's own files.
    Ok(unsafe { core::slice::from_raw_parts(start as *const u8, len) })
}

/// So many null pointers, for good.
pub fn pointers(count: usize) -> Result<&'static mut [*const c_char]> {
    let start = call!(9, 0, count * 8, 3, 0x22, -1isize, 0)?;
    // SAFETY: the mapping is new, zeroed, large enough and never undone.
    Ok(unsafe { core::slice::from_raw_parts_mut(start as *mut _, count) })
}

/// Anonymous memory, which goes back to the kernel when this is dropped.
pub struct Words(&'static [AtomicU64]);

impl Words {
    pub fn new(bytes: usize) -> Result<Self> {
        let start = call!(9, 0, bytes, 3, 0x22, -1isize, 0)?;
        // SAFETY: the mapping is new and large enough, and `get` lends it out no longer than it lasts.
        Ok(Self(unsafe { core::slice::from_raw_parts(start as *const _, bytes / 8) }))
    }

    pub fn get(&self) -> &[AtomicU64] {
        self.0
    }
}

impl Drop for Words {
    fn drop(&mut self) {
        let _ = call!(11, self.0.as_ptr(), size_of_val(self.0));
    }
}

/// Nanoseconds since boot.
pub fn now() -> u64 {
    let mut time = [0u64; 2];
    let _ = call!(228, 1, time.as_mut_ptr());
    time[0] * 1_000_000_000 + time[1]
}

pub fn sleep(milliseconds: u64) {
    let _ = call!(7, 0, 0, milliseconds);
}

/// Has `SIGALRM` sent once.
pub fn set_alarm(milliseconds: u64) {
    let timer = [0, 0, milliseconds / 1000, milliseconds % 1000 * 1000];
    let _ = call!(38, 0, timer.as_ptr(), 0);
}

pub fn set_host_name(name: &str) {
    let _ = call!(170, name.as_ptr(), name.len());
}

/// The kernel's release, padded with zeros.
pub fn release() -> [u8; 65] {
    let mut names = [[0u8; 65]; 6];
    let _ = call!(63, names.as_mut_ptr());
    names[2]
}

pub fn is_init() -> bool {
    call!(39) == Ok(1)
}

/// The child's id in the parent, and `None` in the child.
pub fn fork() -> Result<Option<usize>> {
    call!(57).map(|id| (id != 0).then_some(id))
}

pub fn new_session() {
    let _ = call!(112);
}

pub fn new_group() {
    let _ = call!(109, 0, 0);
}

pub fn set_signal_mask(mask: u64) {
    let _ = call!(14, 2, &raw const mask, 0, 8);
}

/// Both lists end in a null pointer. The kernel checks the others.
pub fn execute(path: &CStr, words: &[*const c_char], environment: &[*const c_char]) -> Errno {
    call!(59, path.as_ptr(), words.as_ptr(), environment.as_ptr()).err().unwrap_or(Errno(0))
}

/// The id and status of a child that has ended or stopped, if there is one.
pub fn reap() -> Option<(usize, i32)> {
    let mut status = 0i32;
    call!(61, -1isize, &raw mut status, 3, 0).ok().filter(|&id| id != 0).map(|id| (id, status))
}

pub fn wait_for_children() {
    while call!(61, -1isize, 0, 0x4000_0000, 0).is_ok() {}
}

/// Group 1 stands for every process but the caller.
pub fn signal_group(group: usize, signal: usize) {
    let _ = call!(62, group.wrapping_neg(), signal);
}

pub fn sync() {
    let _ = call!(162);
}

/// Says whether Ctrl-Alt-Del sends `SIGINT` to process 1. If not, it resets the machine at once.
pub fn catch_ctrl_alt_del(caught: bool) {
    let _ = call!(169, 0xfee1_deadu32, 0x2812_1969, if caught { 0 } else { 0x89ab_cdefu32 });
}

pub fn shut_down(reboot: bool) -> ! {
    let _ = call!(169, 0xfee1_deadu32, 0x2812_1969, if reboot { 0x0123_4567 } else { 0x4321_fedc });
    exit(125)
}

pub fn exit(status: u8) -> ! {
    loop {
        let _ = call!(231, status);
    }
}

/// The right to use the monitor's ports. Children inherit it.
#[derive(Clone, Copy)]
pub struct Ports(());

impl Ports {
    pub fn claim(ports: Range<u16>) -> Result<Self> {
        call!(173, ports.start, ports.len(), 1).map(|_| Self(()))
    }

    pub fn write(self, port: u16, bytes: &[u8]) {
        let (words, rest) = bytes.as_chunks();
        for &word in words {
            // SAFETY: port I/O touches no memory.
            unsafe { asm!("out dx, eax", in("dx") port, in("eax") u32::from_le_bytes(word), options(nomem)) };
        }
        for &byte in rest {
            // SAFETY: the same.
            unsafe { asm!("out dx, al", in("dx") port, in("al") byte, options(nomem)) };
        }
    }

    pub fn read(self, port: u16, bytes: &mut [u8]) {
        let (words, rest) = bytes.as_chunks_mut();
        for word in words {
            let value: u32;
            // SAFETY: port I/O touches no memory.
            unsafe { asm!("in eax, dx", in("dx") port, out("eax") value, options(nomem)) };
            *word = value.to_le_bytes();
        }
        for byte in rest {
            // SAFETY: the same.
            unsafe { asm!("in al, dx", in("dx") port, out("al") *byte, options(nomem)) };
        }
    }
}
