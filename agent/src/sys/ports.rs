//! The monitor's I/O ports.

use core::arch::asm;
use core::ops::Range;

use linux_raw_sys::general::__NR_ioperm;

use super::{Result, syscall};

/// The right to use the monitor's ports. Children inherit it.
#[derive(Clone, Copy)]
pub struct Ports(());

impl Ports {
    pub fn claim(ports: Range<u16>) -> Result<Self> {
        // SAFETY: it takes no pointer.
        unsafe { syscall(__NR_ioperm, [ports.start.into(), ports.len(), 1, 0]) }.map(|_| Self(()))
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
