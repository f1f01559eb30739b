//! What the agent needs of the kernel beyond rustix's safe calls.

#![allow(unsafe_code)] // Mappings, ioctls, port I/O, and the calls that rustix leaves to a C library.

mod disk;
mod error;
mod files;
mod machine;
mod memory;
mod ports;
mod process;
mod sockets;

pub use disk::*;
pub use error::*;
pub use files::*;
pub use machine::*;
pub use memory::*;
pub use ports::*;
pub use process::*;
pub use sockets::*;

/// # Safety
///
/// Each argument that the call takes for a pointer must be valid for what it does there.
unsafe fn syscall(number: u32, [a, b, c, d]: [usize; 4]) -> Result<usize> {
    let result: isize;
    // SAFETY: the caller vouches for the arguments, and the clobbers are those of the kernel's ABI.
    unsafe {
        core::arch::asm!("syscall", inout("rax") number as usize => result, in("rdi") a, in("rsi") b, in("rdx") c,
            in("r10") d, out("rcx") _, out("r11") _, options(nostack));
    }
    usize::try_from(result).map_err(|_| rustix::io::Errno::from_raw_os_error(-result as i32).into())
}
