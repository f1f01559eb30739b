//! A running VM.

mod backends;
mod boot_timer;
mod control;
mod copies;
mod demand;
mod departure;
mod devices;
mod disks;
mod elastic;
mod footing;
mod freeze;
mod generation;
mod hints;
mod host_cpu;
mod identity;
mod interrupts;
mod io;
pub(crate) mod job;
mod kick;
mod limit;
mod lineage;
mod machine;
mod map;
mod memory;
mod memory_source;
mod nodes;
mod options;
mod pause;
mod pic;
mod plugging;
mod pmem;
mod power;
mod progress;
mod report;
mod service;
mod shell;
mod side_by_side;
mod sizing;
mod slots;
mod start;
mod state;
mod unfinished;
mod vcpu;
mod virtio;
mod write_log;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::thread::JoinHandle;
use std::time::Duration;

use bellows_arch::layout;
use bellows_confine::broker::Copies;
use bellows_confine::content::ContentId;
use bellows_devices::{Counts, Output};
use guest_mm::{AddressSpace, ArenaId, Layers};
use parking_lot::{Mutex, RwLock};
use vm_memory::Bytes;

use crate::config::VmConfig;
use crate::kvm::Counters;
use crate::resources::Resources;
use control::Control;
use devices::Devices;
use elastic::statistics_interval;
use job::Ports;

pub(crate) use backends::Backends;
pub(crate) use demand::Demand;
pub(crate) use departure::Departure;
pub(crate) use disks::SealedDisks;
pub(crate) use footing::{BaseLayer, Footing};
pub(crate) use freeze::{Base, Frozen, History, Moment};
pub(crate) use identity::IdentityStatus;
pub(crate) use lineage::Lineage;
#[cfg(test)]
pub(crate) use map::MappedRegion;
pub(crate) use map::{ArenaReport, MemoryMap};
pub(crate) use memory::{Instruments, host_cores, regions};
pub use options::{Exit, Options};
pub(crate) use pmem::PmemDigests;
pub use report::MemoryReport;
pub(crate) use shell::Shell;
pub(crate) use state::MachineState;
pub(crate) use vcpu::Vcpu;

/// How long input waits for a guest before its sender looks at anything else.
pub(crate) const INPUT_PATIENCE: Duration = Duration::from_millis(100);

/// A guest with its threads. Dropping it stops the guest at once.
pub struct Vm {
    run_state: Arc<pause::RunState>,
    history: Mutex<History>,
    /// Relaxed: the fork's answer orders it before the next call.
    is_finishing_a_fork: AtomicBool,
    lineage: Mutex<Lineage>,
    /// Those that it has started from, and the latest of its lineage, for whoever cannot wait for a fork.
    layers: Mutex<[Layers; 2]>,
    /// Of the latest save or fork.
    progress: progress::Progress,
    /// The snapshot whose working set is recorded.
    pub(crate) recorded_from: Option<ContentId>,
    job: Option<Arc<Ports>>,
    /// Read while input is offered, or a call changes the VM.
    input: RwLock<()>,
    /// Kept current. Its lock also orders the other changes, and is never held across a wait.
    config: Arc<Mutex<VmConfig>>,
    governor: Mutex<Option<sizing::Handle>>,
    cold_store: limit::ColdStore,
    shortage: Arc<tokio::sync::Notify>,
    filled: Arc<tokio::sync::Notify>,
    arena_names: Vec<String>,
    control: Arc<Control>,
    vcpus: Vec<JoinHandle<()>>,
    console: Arc<Output>,
    devices: Devices,
    images: disks::Images,
    /// In the order of their sections.
    pmem: Mutex<Vec<Arc<pmem::MappedFile>>>,
    /// Held while a device is added or removed, and before the history.
    plugging: Mutex<()>,
    /// What the devices that have gone have counted, by section.
    departed: Mutex<BTreeMap<String, Counts>>,
    service: Arc<service::Service>,
    /// Those that its restore has made.
    pub(crate) new_disks: Copies,
    counters: Option<Counters>,
    exits: Vec<Arc<vcpu::Exits>>,
    processors: Arc<state::Processors>,
    generation: Arc<generation::Generation>,
    /// What VMClock has counted. A guest of the first release has no such device.
    restores: Option<u64>,
    identity: Arc<identity::Identity>,
    resources: &'static dyn Resources,
    backends: Mutex<Backends>,
    // KVM lets go of the memory before that is unmapped.
    machine: Arc<kvm_ioctls::VmFd>,
    space: Arc<AddressSpace>,
    /// It outlasts the threads that touch guest memory.
    source: memory_source::MemorySource,
}

impl Vm {
    /// The configuration, with the changes made since boot.
    pub fn config(&self) -> VmConfig {
        self.config.lock().clone()
    }

    /// Ends the guest with [`Exit::Stopped`], and gives it no warning.
    pub fn stop(&self) {
        self.control.end(Exit::Stopped);
    }

    /// The same with a failure.
    pub(crate) fn fail(&self, error: crate::Error) {
        self.control.end(Exit::Failed(error));
    }

    /// Whether the VM is paused.
    pub fn is_paused(&self) -> bool {
        self.control.is_paused()
    }

    /// Types on the serial console. Waits while much earlier input is unread.
    pub fn send_input(&self, bytes: &[u8]) {
        self.space.wake();
        self.devices.serial.send(bytes);
    }

    /// Waits until the console's output so far has been written.
    pub fn flush_console(&self) {
        self.console.flush();
    }

    /// After [`Exit::Reboot`], whether the guest asked for a warm reset.
    pub(crate) fn reset_was_warm(&self) -> bool {
        self.space
            .arena(ArenaId(0))
            .access()
            .read_obj(layout::RESET_FLAG)
            .is_ok_and(|flag: u16| flag == layout::WARM_RESET)
    }

    pub(crate) fn backends(&self) -> Backends {
        self.backends.lock().clone()
    }

    pub(crate) fn space(&self) -> &Arc<AddressSpace> {
        &self.space
    }

    /// Feeds the input pipe of its job, or else the console, and says whether the guest has taken the bytes within `patience`.
    /// None mean the pipe's end. A guest that is about to take a new identity gets no input before that.
    pub(crate) fn offer_to_job(&self, bytes: &[u8], patience: Duration) -> bool {
        let Some(_input) = self.input.try_read_for(patience) else { return false };
        (!bytes.is_empty()).then(|| self.space.wake());
        match self.job.as_ref().filter(|job| job.is_on_pipes()) {
            // It is offered again, perhaps to a successor.
            _ if self.run_state.is_final() => {
                std::thread::sleep(patience);
                false
            }
            _ if self.awaits_identity(patience) => false,
            Some(job) => job.send_within(bytes, patience),
            None => self.devices.serial.send_within(bytes, patience),
        }
    }

    /// The same, for as long as that takes.
    pub(crate) fn send_to_job(&self, bytes: &[u8]) {
        while !self.offer_to_job(bytes, INPUT_PATIENCE) {}
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        self.control.stop();
        self.governor.lock().take();
        // A thread may be waiting for room that a full store cannot make.
        let _ = self.space.set_limit(None);
        self.console.close();
        self.job.iter().for_each(|job| job.close());
        for thread in self.vcpus.drain(..) {
            // A panic there has been reported already.
            let _ = thread.join();
        }
    }
}
