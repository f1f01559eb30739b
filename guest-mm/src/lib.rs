// The examples need real threads, so a model's build has none.
#![cfg(not(all(model, doctest)))]
//! A guest-physical address space for virtual machine monitors, in which page faults, balloon and
//! hotplug run side by side. It knows nothing of KVM or of devices.
//!
//! ```
//! use guest_mm::{AddressSpace, ArenaId, ByteSize, Config, Gpa, PageRange, Region, RegionKind};
//! use std::num::NonZeroUsize;
//! use vm_memory::Bytes;
//!
//! let ram = PageRange::new(Gpa::new(0), ByteSize::from_mib(64))?;
//! let config = Config::new(vec![Region { range: ram, kind: RegionKind::Ram }], NonZeroUsize::MIN);
//! let space = AddressSpace::new(&config, |error| eprintln!("stop the guest: {error}"))?;
//!
//! let arena = space.arena(ArenaId(0));
//! arena.access().write_obj(42u64, ram.start().into())?;
//! arena.inflate(&[ram.first()]); // Returns at once; the discard is deferred.
//! space.reclaim()?;
//! assert_eq!(space.host_resident()?, ByteSize::ZERO);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! `examples/` has programs that resize an address space, and that back one from a [`Source`] and stream it to a
//! [`Sink`].
//!
//! # The parts
//!
//! | To | Use |
//! |---|---|
//! | give KVM its memory slots, or load a kernel | [`AddressSpace::host_memory`] |
//! | back a known range without faults | [`Arena::populate`] |
//! | touch guest memory from a device | [`Arena::access`] |
//! | plug, unplug, allocate, protect | [`Arena`], or [`Cursor`] for several steps under one lock |
//! | run a balloon | [`Arena::inflate`], [`Arena::deflate`], [`Arena::discard`] |
//! | get the memory back now | [`AddressSpace::reclaim`] |
//! | bound what is resident, or evict it all | [`AddressSpace::attach_cold_store`], [`AddressSpace::set_limit`], [`AddressSpace::evict_all`] |
//! | check the books against the host | [`AddressSpace::audit`] |
//! | save it, paused or live | [`AddressSpace::capture`], and a file or a [`Sink`] |
//! | start from a save | [`Config::restore`], [`AddressSpace::prefetch`] |
//! | move it to another address space while the guest runs | [`AddressSpace::packer`], [`AddressSpace::unpack`], [`AddressSpace::await_from`] |
//! | serve another monitor's faults from a memory file | [`handler`] |
//! | back a range with other bytes than zeros | [`Arena::add_source`], [`Arena::plug_from`] |
//! | choose an index, use one alone, or add one | [`index`] |
//! | use another part alone | [`refcache`], [`ldu`], [`range_lock`] |
//!
//! # Contract
//!
//! Threads: the callers', one pager per shard, and with a cold store one evictor. The reclaimer, slow reads and large
//! drains get threads while they have work. All spaces of a process share one more, which starts the reclaimers'.
//!
//! Lock order: the gate that keeps devices out of a range, the watch on the hugetlb pool, the two-level
//! lock, ranges of the index (ascending), one block of the page table, and then a query, a source's count
//! or a shootdown log. Nobody touches guest memory while holding anything that a pager, the reclaimer or
//! the evictor needs.
//!
//! Guarantees: a page that the guest owns never changes under it. A discard is deferred only where
//! the guest must ask before reuse, and asking cancels it or waits for it. A fill that was claimed
//! before a discard never lands after it. Every fault is answered.

// The layers, from the lowest. No module uses one of a later group, and no imports form a circle.

// Building blocks.
mod addr;
mod arena_ids;
mod budget;
mod counter;
mod dirty;
mod epoch;
mod error;
mod events;
mod gate;
mod helpers;
pub mod ldu;
mod mask;
mod page_set;
pub mod range_lock;
pub mod refcache;
mod region;
mod sabotage;
mod sink;
mod source;
mod stall;
mod sync;
#[cfg(traced)]
pub mod trace;
mod two_level;

// The host's calls, the files of a save, and the settings.
mod config;
mod host;
mod memory_file;
mod parcel;

// What is known of guest memory, and what lies behind it.
mod backing;
pub mod index;
mod map;
mod table;

// What the work on it shares.
mod cold;
mod delegation;
mod live_copy;
mod places;

// That work.
mod capture;
mod evict;
mod fault;
mod increment;
mod layering;
mod reclaim;

// What callers use.
pub mod handler;
mod space;

#[cfg(all(test, model))]
mod models;
#[cfg(all(test, not(model)))]
mod races;

pub use addr::{ArenaId, ByteSize, Gfn, Gpa, PageRange, RangeError};
pub use backing::can_limit_clones;
pub use capture::{Capture, Pace};
pub use cold::COLD_STORE_MAGIC;
pub use config::{Binding, Config, Mechanisms, PageSize, Paging};
pub use error::Error;
pub use fault::Recall;
pub use host::{FaultScope, Features, HostNode, HostRegion, prepare_for_confinement, probe_userfaultfd};
pub use increment::{Changed, Changes, Increment};
pub use layering::NewLayer;
pub use memory_file::{Damage, Frame, Layers, Manifest, Restore, Stock, WorkingSet};
pub use page_set::{BlockPages, PageSet};
pub use parcel::Parcel;
pub use region::{Extent, FileRegion, Region, RegionKind};
pub use sink::Sink;
pub use source::{Source, SourceHandle};
pub use space::{Access, AddressSpace, Arena, ArenaStats, Cursor, Flaw, Occupancy, Packer, Stats, Worker};
pub use stall::Stall;
