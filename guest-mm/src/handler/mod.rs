//! The other side of [`Paging::External`](crate::Paging::External): serves a monitor's userfaultfd from a
//! memory file. The monitor may be Firecracker, or an address space of this process.
//!
//! ```no_run
//! use guest_mm::handler::{Handler, MemoryFile};
//! use std::os::fd::AsFd;
//!
//! # fn serve(space: &guest_mm::AddressSpace) -> Result<(), Box<dyn std::error::Error>> {
//! let file = MemoryFile::new(std::fs::File::open("memory")?)?;
//! let uffd = space.handlers_userfaultfd().expect("external paging").try_clone_to_owned()?;
//! let handler = Handler::new(&file, uffd, &space.mapped_regions())?;
//! let (stop, running) = std::io::pipe()?;
//! let thread = std::thread::spawn(move || handler.serve(stop.as_fd()));
//! // Use the guest's memory here.
//! drop(running);
//! println!("{} faults", thread.join().unwrap()?.faults);
//! # Ok(())
//! # }
//! ```
//!
//! A page is known by its place in the file, which stands in for its guest address.
//!
//! Threads: one for each monitor, which both reads its events and fills. Monitors share only the file.
//! Guarantee: a removed page never reads as the file again (I3). The kernel refuses every fill from the
//! start of a discard until its event has been read, and drops the pages after that. So a fill is safe if
//! no event is read between its choice and its end. One that is refused is therefore never repeated: the
//! events are read, and it is chosen afresh. That waits for no further event, so every fault is answered (I6).

mod error;
mod file;
mod fill;
mod pages;
mod prefetch;
mod recorder;
mod regions;
mod serve;

pub use error::HandlerError;
pub use file::MemoryFile;
pub use recorder::Recorder;
pub use serve::{Handler, Served};

pub use crate::backing::MappedRegion;
