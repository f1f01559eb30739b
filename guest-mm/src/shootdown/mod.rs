//! Lazy shootdowns: giving memory back is a few bits now, and a batched discard later.
//!
//! This is [LDU](crate::ldu) with a log for each arena. A block is the object, and its pages' `pending`
//! bits are the updates that wait. Taking a page back absorbs its discard, and the logs never hold
//! more than one entry per block, whatever the guest does.
//!
//! Threads: any arena appends. One thread at a time drains, since KVM merges invalidations that
//! overlap in time into one wide window: the reclaimer, or a caller that must see the result.
//! Lock order: drain, block, log, alarm. A drain waits for fills and a live copy, and for nothing else.
//! Guarantee: once `take_back` returns, no discard touches those pages (I2).

mod drain;
mod log;
mod plan;
mod reclaimer;

pub(crate) use drain::{drain_all, drain_blocks};
pub(crate) use log::Shootdowns;
pub(crate) use reclaimer::run_reclaimer;

#[cfg(all(test, not(shuttle)))]
pub(crate) use drain::Batch;
