//! Each vCPU's own pages of boot memory.
//!
//! | Page | Holds |
//! |---|---|
//! | 0 | The order or the reply, the record of an arena call, and a count of stamps |
//! | 1 | What other vCPUs read |
//! | 2, 3 | Addresses that a benchmark keeps between phases |
//! | 4 to 7 | The built-in guest's stack |

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{Call, Cpu, PAGE, Span, Status};

/// The boot memory that the program needs: 16 MiB for code and tables, and 1,024 stations.
pub const RAM: u64 = 48 << 20;

/// The station of the vCPU with this number.
#[derive(Clone, Copy)]
pub struct Station(pub u64);

impl Station {
    /// Where the first one starts.
    pub const BASE: u64 = 16 << 20;
    /// The bytes in each.
    pub const SIZE: u64 = 8 * PAGE;
    const RECORD: usize = 8;

    /// Where the order goes, and the reply after it is done.
    pub const fn mailbox(self) -> u64 {
        Self::BASE + self.0 * Self::SIZE
    }

    /// Counts the rounds, so that each has its own stamps.
    pub(super) fn rounds(self, cpu: &impl Cpu) -> &AtomicU64 {
        &cpu.page(self.mailbox())[16]
    }

    /// One of 32 words for other vCPUs, each on a cache line of its own.
    pub(super) fn post(self, cpu: &impl Cpu, index: u64) -> &AtomicU64 {
        &cpu.page(self.mailbox() + PAGE)[index as usize * 16]
    }

    /// One of 1,024.
    pub(super) fn note(self, cpu: &impl Cpu, index: u64) -> &AtomicU64 {
        &cpu.page(self.mailbox() + (2 + index / 512 % 2) * PAGE)[index as usize % 512]
    }

    /// The driver of arena calls. `ring` writes to the doorbell, which orders the accesses.
    pub fn arena_call(self, cpu: &impl Cpu, call: Call, span: Span, ring: impl FnOnce(u32)) -> Result<Span, Status> {
        const UNANSWERED: u64 = u64::MAX;
        let record = &cpu.page(self.mailbox())[Self::RECORD..];
        for (word, value) in record.iter().zip([call as u64, UNANSWERED, span.start, span.pages * PAGE]) {
            word.store(value, Relaxed);
        }
        ring(self.mailbox() as u32 + 8 * Self::RECORD as u32);
        match [1, 2, 3].map(|word| record[word].load(Relaxed)) {
            [0, start, bytes] => Ok(Span { start, pages: bytes / PAGE }),
            [status, ..] => Err(Status(status)),
        }
    }
}
