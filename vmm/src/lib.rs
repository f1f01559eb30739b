//! Bellows, a KVM microVM monitor whose guest memory is elastic and scales with the vCPU count.
//!
//! ```no_run
//! use bellows_vmm::config::{BalloonConfig, VmConfig};
//! use bellows_vmm::{ByteSize, Options, Vm};
//!
//! let mut config = VmConfig::default();
//! config.boot_source.kernel_image_path = "vmlinux".into();
//! config.boot_source.boot_args = Some("console=ttyS0".into());
//! config.machine.mem_size_mib = 512;
//! config.balloon = Some(BalloonConfig::default());
//!
//! let (exited, exit) = std::sync::mpsc::channel();
//! let vm = Vm::start(&config, Options::new(std::io::stdout(), move |how| _ = exited.send(how)))?;
//! while !vm.memory()?.drivers_ready {
//!     std::thread::sleep(std::time::Duration::from_millis(10));
//! }
//! vm.set_balloon(ByteSize::from_mib(256))?;
//! println!("{:?}", exit.recv()?);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Starting a VM takes over `SIGRTMIN`, which interrupts vCPUs, and puts a handler in front of the
//! process's own for `SIGBUS`. A restore from a memory file adds a handler for `SIGURG`, which tells of a writer.

// The default build finds what is dead indeed.
#![cfg_attr(not(feature = "commands"), expect(dead_code, unused_imports, reason = "only the commands use some parts"))]

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("Bellows runs on x86_64 Linux only");

mod agent;
mod api;
pub mod cli;
pub mod config;
mod disk;
mod error;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod kvm;
mod migration;
mod random;
mod resources;
mod snapshot;
mod vm;

pub use bellows_devices::mmds::{Store as Metadata, StoreError as MetadataError};
pub use error::{Error, SnapshotError};
pub use guest_mm::{ByteSize, Gpa, Stall};
pub use kvm::{GateError, Host, KvmCounts};
pub use vm::{Exit, MemoryReport, Options, Vm};
