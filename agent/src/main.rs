//! What a C library would give the agent: the entry point, the end after a panic, and the memory functions.

#![no_std]
#![no_main]
#![allow(unsafe_code)] // There is no runtime below this one.

use core::arch::{asm, naked_asm};
use core::ffi::{CStr, c_char};

use bellows_agent::{complain, exit};

#[unsafe(naked)]
#[unsafe(no_mangle)]
extern "C" fn _start() -> ! {
    naked_asm!("mov rdi, rsp", "call {}", sym start)
}

unsafe extern "C" fn start(stack: *const usize) -> ! {
    // SAFETY: the kernel leaves a count on the stack, and after it that many pointers to strings.
    let words = unsafe { core::slice::from_raw_parts(stack.add(1).cast::<*const c_char>(), *stack) };
    // SAFETY: each string ends in a zero, and nothing ever changes it.
    exit(bellows_agent::main(&mut words.iter().map(|&word| unsafe { CStr::from_ptr(word) })))
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    complain(format_args!("bellows: {}", info.message()));
    exit(125)
}

// The compiler emits calls to these. None may be a plain loop, which it would turn into such a call.

#[unsafe(no_mangle)]
unsafe extern "C" fn memcpy(to: *mut u8, from: *const u8, len: usize) -> *mut u8 {
    // SAFETY: the caller vouches for both ranges.
    unsafe { asm!("rep movsb", inout("rdi") to => _, inout("rsi") from => _, inout("rcx") len => _) };
    to
}

#[unsafe(no_mangle)]
unsafe extern "C" fn memmove(to: *mut u8, from: *const u8, len: usize) -> *mut u8 {
    for step in 0..len {
        let at = if to.cast_const() < from { step } else { len - 1 - step };
        // SAFETY: the caller vouches for both ranges.
        unsafe { to.add(at).write_volatile(from.add(at).read_volatile()) };
    }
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
