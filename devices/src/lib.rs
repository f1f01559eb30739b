//! The devices of a Bellows guest. They know guest memory through `guest-mm` and interrupts as
//! eventfds, and hold no KVM handle, so their tests need only a fake driver.
//!
//! Threads: registers are served on the vCPU that touches them. Each kind of queue work has a
//! thread and an arena of its own, so every disk, the network, the balloon and every hotplug device
//! run side by side, and none of them holds up the API.

pub mod arena_calls;
pub mod balloon;
pub mod block;
mod bus;
mod complaint;
mod counts;
#[doc(hidden)]
pub mod driver;
pub mod entropy;
pub mod io_apic;
mod keyboard;
pub mod limiter;
pub mod mem;
mod memory;
pub mod mmds;
pub mod net;
mod observer;
mod output;
pub mod pmem;
pub mod saved;
mod serial;
pub mod threads;
mod vcpu_hotplug;
pub mod virtio;
pub mod vsock;

pub use bus::{Bus, Registers};
pub use counts::{Count, Counts};
pub use keyboard::Keyboard;
pub use observer::{Observer, Operation};
pub use output::{Output, Overflow};
pub use serial::Serial;
pub use vcpu_hotplug::VcpuHotplug;
