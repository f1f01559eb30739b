//! Lazy shootdowns: giving memory back is a few bits now, and a batched discard later.
//!
//! A page that is given back gets its `pending` bit, and its block an entry in the arena's log
//! unless some log has one already. Taking the page back clears the bit, which absorbs the discard.
//! So the logs never hold more than one entry per block, whatever the guest does.
//!
//! Threads: any arena appends. One thread at a time drains, since KVM merges invalidations that
//! overlap in time into one wide window: the reclaimer, or a caller that must see the result.
//! Lock order: drain, block, log, alarm. A drain waits for fills and for nothing else.
//! Guarantee: once `take_back` returns, no discard touches those pages (I2).

mod drain;
mod log;
mod plan;
mod reclaimer;

pub(crate) use drain::{drain_all, drain_blocks};
pub(crate) use log::Shootdowns;
pub(crate) use reclaimer::run_reclaimer;

#[cfg(test)]
pub(crate) use drain::Batch;
