//! The memory of the rows that use a disk: its size, and one pattern in whichever kind a contender has.

use std::sync::atomic::AtomicU64;

use anyhow::Result;
use guest_mm::{AddressSpace, ByteSize};

use super::{Row, Settings};
use crate::program::{Call, Cpu, Order, Span, Status, execute};
use crate::vcpus::kernel::Anonymous;
use crate::vcpus::mapped::Mapped;
use crate::vcpus::native;

const STAMP: u64 = 1;

pub(super) trait Memory: Sized + Sync {
    fn words(&self, address: u64) -> &[AtomicU64; 512];

    fn fill(&self, span: Span) {
        execute(&mut Plain(self), Order::Fill(span, STAMP)).expect("a fill cannot fail");
    }

    /// Reads every word.
    fn check(&self, span: Span) -> Result<()> {
        Ok(execute(&mut Plain(self), Order::Check(span, STAMP)).map(drop)?)
    }

    fn check_zeros(&self, span: Span) -> Result<()> {
        Ok(execute(&mut Plain(self), Order::Check(span, 0)).map(drop)?)
    }
}

impl Memory for AddressSpace {
    fn words(&self, address: u64) -> &[AtomicU64; 512] {
        native::page(self, address)
    }
}

impl Memory for Anonymous {
    fn words(&self, address: u64) -> &[AtomicU64; 512] {
        self.page(address)
    }
}

impl Memory for Mapped {
    fn words(&self, address: u64) -> &[AtomicU64; 512] {
        self.page(address)
    }
}

/// A processor that cannot change its map.
struct Plain<'m, M>(&'m M);

impl<M: Memory> Cpu for Plain<'_, M> {
    fn number(&self) -> u64 {
        0
    }

    fn call(&mut self, _: Call, _: Span) -> Result<Span, Status> {
        Err(Status::UNSUPPORTED)
    }

    fn page(&self, address: u64) -> &[AtomicU64; 512] {
        self.0.words(address)
    }

    fn relax(&self) {}
}

/// So much memory from address 0 on, or the part of it that a quick run takes.
pub(super) fn sized(settings: &Settings, mib: u64) -> Span {
    Span::of(ByteSize::from_mib(if settings.quick { mib / 16 } else { mib }).pages())
}

pub(super) fn size(span: Span) -> ByteSize {
    ByteSize::from_pages(span.pages)
}

/// A target holds only for the full size.
pub(super) fn demand(settings: &Settings, row: Row, ratio: f64) -> Row {
    if settings.quick { row } else { row.at_least(ratio) }
}
