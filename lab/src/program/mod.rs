//! What a vCPU does on the host's orders. It uses only `core`, because it is also the built-in guest.

mod order;
mod pattern;
mod scripts;
mod station;

use core::sync::atomic::AtomicU64;

pub use order::{Call, Order, OrderError, Reply, Span, Status};
pub use scripts::{PART, Phase, Round, Script};
pub use station::{RAM, Station};

/// Bytes in a page.
pub const PAGE: u64 = 4096;
/// The port to which the built-in guest writes [`DONE`] or [`WAITING`].
pub const SIGNAL_PORT: u16 = 0x638;
/// The reply to the last order is in the station.
pub const DONE: u8 = 0;
/// This vCPU waits for another, which may need its processor.
pub const WAITING: u8 = 1;

/// A processor, as the program sees it.
pub trait Cpu {
    /// Its number, from 0.
    fn number(&self) -> u64;
    /// Changes the memory map, and returns the range concerned.
    fn call(&mut self, call: Call, span: Span) -> Result<Span, Status>;
    /// The page at an aligned address, which the caller has mapped.
    fn page(&self, address: u64) -> &[AtomicU64; 512];
    /// Lets other processors run.
    fn relax(&self);
}

/// Carries an order out.
pub fn execute(cpu: &mut impl Cpu, order: Order) -> Reply {
    match order {
        Order::Call(which, span) => call(cpu, which, span),
        Order::Fill(span, stamp) => Ok(pattern::fill(cpu, span, stamp)),
        Order::Check(span, stamp) => pattern::check(cpu, span, stamp),
        Order::Run(round) => round.run(cpu).map(|()| Span::default()),
    }
}

fn call(cpu: &mut impl Cpu, call: Call, span: Span) -> Reply {
    cpu.call(call, span).map_err(|status| OrderError::Refused(call, span, status))
}
