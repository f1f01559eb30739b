//! A host thread as a vCPU, which calls the address space directly. This file is compiled twice:
//! `mm` is guest-mm in one parent, and its traced build in the other.

// Hands out guest pages as atomics.
#![allow(unsafe_code)]

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::Result;
use vm_memory::{GuestAddress, GuestMemoryBackend};

use super::mm::index::Design;
use super::mm::{
    AddressSpace, ArenaId, ByteSize, Config, Error, FaultScope, Gfn, Gpa, PageRange, Paging, Region, RegionKind,
};
use crate::program::{Call, Cpu, PAGE, RAM, Span, Status};
use crate::vcpus::{Setup, Variant, pool_size};

const POOL: u64 = 4 << 30;

pub(crate) fn range(span: Span) -> PageRange {
    PageRange::new(Gpa::new(span.start), ByteSize::from_pages(span.pages)).expect("a span is whole pages")
}

fn span(range: PageRange) -> Span {
    Span { start: range.start().get(), pages: range.pages() }
}

pub(crate) fn apply(setup: Setup, config: &mut Config) {
    config.index = Design::named(setup.index.name()).expect("both builds have the same designs");
    let on = &mut config.mechanisms;
    match setup.variant {
        None => {}
        Some(Variant::NoArenas) => on.arenas = false,
        Some(Variant::NoSeparators) => on.separators = false,
        Some(Variant::NoScalableCounter) => on.scalable_counter = false,
        Some(Variant::NoLockFreeFaults) => on.lock_free_faults = false,
        Some(Variant::NoLazyShootdowns) => on.lazy_shootdowns = false,
        Some(Variant::NoDelegation) => on.delegation = false,
        Some(Variant::GlobalLock) => (on.local_locks, on.lock_free_faults) = (false, false),
    }
    // Only a trapped fault can take a lock.
    on.delegation &= on.lock_free_faults;
}

/// Managed paging for plain threads, which needs no privilege.
pub(crate) fn config(regions: impl IntoIterator<Item = (Span, RegionKind)>, arenas: usize, setup: Setup) -> Config {
    let regions = regions.into_iter().map(|(span, kind)| Region { range: range(span), kind });
    let mut config = Config::new(regions.collect(), NonZeroUsize::new(arenas).expect("there is a vCPU"));
    (config.paging, config.fault_scope) = (Some(Paging::Managed), FaultScope::User);
    apply(setup, &mut config);
    config
}

/// The memory that the built-in guest would have.
pub(crate) fn machine(vcpus: usize, setup: Setup) -> Config {
    let pool = Span { start: POOL, pages: pool_size(vcpus).pages() };
    config([(Span::of(RAM / PAGE), RegionKind::Ram), (pool, RegionKind::Pool)], vcpus, setup)
}

/// A failure of the host would leave a thread in its fault for ever, so it ends the program.
pub(crate) fn space(config: &Config) -> Result<Arc<AddressSpace>> {
    Ok(Arc::new(AddressSpace::new(config, |error| panic!("{:#}", anyhow::Error::from(error)))?))
}

pub(crate) fn page(space: &AddressSpace, address: u64) -> &[AtomicU64; 512] {
    let host = space.host_memory().get_host_address(GuestAddress(address & !(PAGE - 1)));
    // SAFETY: regions are whole, aligned pages that live as long as `space`. Atomics allow for the
    // contents changing, and a page that may not be touched raises a signal.
    unsafe { &*host.expect("the page lies in a region").cast() }
}

pub(crate) struct Direct {
    pub(crate) space: Arc<AddressSpace>,
    pub(crate) number: usize,
}

impl Cpu for Direct {
    fn number(&self) -> u64 {
        self.number as u64
    }

    fn call(&mut self, call: Call, at: Span) -> Result<Span, Status> {
        let arena = self.space.arena(ArenaId(self.number));
        let every_other = || range(at).iter().step_by(2).collect::<Vec<Gfn>>();
        let done = match call {
            Call::Pool => return Ok(span(self.space.host_memory().iter().last().expect("there is a pool").range())),
            Call::Alloc => return arena.alloc(ByteSize::from_pages(at.pages)).map(span).map_err(status),
            Call::Map => arena.plug(range(at)),
            Call::Free => arena.unplug(range(at)),
            Call::Protect => arena.protect(range(at)),
            Call::Unprotect => arena.unprotect(range(at)),
            Call::Inflate => return if arena.inflate(&every_other()) == 0 { Ok(at) } else { Err(Status::FAILED) },
            Call::Deflate => {
                arena.deflate(&every_other());
                Ok(())
            }
        };
        done.map(|()| at).map_err(status)
    }

    fn page(&self, address: u64) -> &[AtomicU64; 512] {
        page(&self.space, address)
    }

    fn relax(&self) {
        std::thread::yield_now();
    }
}

fn status(error: Error) -> Status {
    match error {
        Error::Exhausted(_) => Status::NO_ROOM,
        Error::Plugged(_) => Status::ALLOCATED,
        _ => Status::FAILED,
    }
}
