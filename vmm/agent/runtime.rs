//! What a C library would provide: the entry point, text, and the memory functions.

use core::arch::{asm, naked_asm};
use core::ffi::{CStr, c_char};
use core::fmt::{self, Write};

use crate::sys::{self, Fd};

#[unsafe(naked)]
#[unsafe(no_mangle)]
extern "C" fn _start() -> ! {
    naked_asm!("mov rdi, rsp", "call {}", sym start)
}

unsafe extern "C" fn start(stack: *const usize) -> ! {
    // SAFETY: the kernel leaves a count on the stack, and after it that many pointers to strings.
    let words = unsafe { core::slice::from_raw_parts(stack.add(1).cast::<*const c_char>(), *stack) };
    // SAFETY: each string ends in a zero, and nothing ever changes it.
    sys::exit(crate::main(&mut words.iter().map(|&word| unsafe { CStr::from_ptr(word) })))
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    complain(format_args!("bellows: {}", info.message()));
    sys::exit(125)
}

/// A short string on the stack. What does not fit is cut off.
pub struct Text {
    bytes: [u8; 1024],
    len: usize,
}

impl Text {
    pub fn new(content: fmt::Arguments<'_>) -> Self {
        let mut text = Self { bytes: [0; 1024], len: 0 };
        let _ = text.write_fmt(content);
        text
    }

    pub fn append(&mut self, bytes: &[u8]) {
        let fits = bytes.len().min(self.bytes.len() - 1 - self.len);
        self.bytes[self.len..][..fits].copy_from_slice(&bytes[..fits]);
        self.len += fits;
    }

    pub fn as_c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.bytes).unwrap_or_default()
    }
}

impl Write for Text {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.append(text.as_bytes());
        Ok(())
    }
}

/// One line on standard error.
pub fn complain(line: fmt::Arguments<'_>) {
    let _ = Fd::STDERR.write_all(Text::new(format_args!("{line}\n")).as_c_str().to_bytes());
}

pub fn shown(text: &CStr) -> &str {
    text.to_str().unwrap_or("(not UTF-8)")
}

/// The strings in `bytes`, each of which ends in a zero.
pub fn strings(bytes: &[u8]) -> impl Iterator<Item = &CStr> {
    bytes.split_inclusive(|&byte| byte == 0).filter_map(|string| CStr::from_bytes_with_nul(string).ok())
}

// The compiler emits calls to these. None may be a plain loop, which it would turn into such a call.

#[unsafe(no_mangle)]
unsafe extern "C" fn memcpy(to: *mut u8, from: *const u8, len: usize) -> *mut u8 {
    // SAFETY: the caller vouches for both ranges.
    unsafe { asm!("rep movsb", inout("rdi") to => _, inout("rsi") from => _, inout("rcx") len => _) };
    to
}

#[unsafe(no_mangle)]
unsafe extern "C" fn memset(to: *mut u8, byte: i32, len: usize) -> *mut u8 {
    // SAFETY: the caller vouches for the range.
    unsafe { asm!("rep stosb", inout("rdi") to => _, in("eax") byte, inout("rcx") len => _) };
    to
}

#[unsafe(no_mangle)]
unsafe extern "C" fn memcmp(a: *const u8, b: *const u8, len: usize) -> i32 {
    // SAFETY: the caller vouches for both ranges.
    let difference = |at| unsafe { i32::from(a.add(at).read_volatile()) - i32::from(b.add(at).read_volatile()) };
    (0..len).map(difference).find(|&difference| difference != 0).unwrap_or(0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bcmp(a: *const u8, b: *const u8, len: usize) -> i32 {
    // SAFETY: the caller vouches for both ranges.
    unsafe { memcmp(a, b, len) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn strlen(text: *const u8) -> usize {
    // SAFETY: the caller vouches that a zero comes before the end of the memory.
    (0..usize::MAX).take_while(|&at| unsafe { text.add(at).read_volatile() } != 0).count()
}
