//! A running VM.

mod backends;
mod boot_timer;
mod control;
mod devices;
mod freeze;
mod generation;
mod io;
mod kick;
mod limit;
mod machine;
mod map;
mod memory;
mod power;
mod report;
mod sizing;
mod slots;
mod start;
mod state;
mod vcpu;

use std::io::Write;
use std::num::NonZeroU16;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

use bellows_arch::layout;
use bellows_devices::balloon::{Balloon, Statistics};
use bellows_devices::mem::Hotplug;
use bellows_devices::{Output, Overflow};
use guest_mm::{AddressSpace, ArenaId, ByteSize, PageRange};
use parking_lot::Mutex;
use vm_memory::Bytes;

pub(crate) use backends::{Backends, open_sink, refuse_vsock};
pub(crate) use freeze::{Base, Frozen, History, Moment, Purpose};
#[cfg(test)]
pub(crate) use map::MappedRegion;
pub(crate) use map::{ArenaReport, MemoryMap};
pub(crate) use memory::{Instruments, host_cores, regions};
pub use report::MemoryReport;
pub(crate) use state::MachineState;
pub(crate) use vcpu::Vcpu;

use crate::config::{BalloonConfig, ConfigError, VmConfig};
use crate::error::host_call;
use crate::guest::Ports;
use crate::kvm::Counters;
use crate::snapshot::Stamp;
use crate::{Error, Host};
use control::Control;
use devices::Devices;

/// How a VM ended.
#[derive(Debug)]
#[non_exhaustive]
pub enum Exit {
    /// The guest switched itself off.
    PowerOff,
    /// The guest reset the machine, or faulted so badly that the processor did.
    Reboot,
    /// Its owner has stopped it.
    Stopped,
    /// The monitor stopped it.
    Failed(Error),
}

/// How a VM is tied to its process.
pub struct Options {
    /// Decides whether `/dev/kvm` may be opened. A library never moves to the emulated host.
    pub host: Host,
    /// Logs the time until the guest writes the byte 123 to address `0xc0000000`.
    pub boot_timer: bool,
    /// For [`Vm::restore`], what [`VmConfig::cold_path`] is for a boot.
    pub cold_path: Option<PathBuf>,
    console: Box<dyn Write + Send>,
    on_exit: Box<dyn FnOnce(Exit) + Send>,
    /// Those that are open already.
    pub(crate) backends: Backends,
    /// An archive to append to the initrd.
    pub(crate) overlay: Vec<u8>,
    /// The ports of the agent, if that runs a job.
    pub(crate) job: Option<Arc<Ports>>,
    pub(crate) instruments: Instruments,
    /// Whether the cold store's path is its parent's too.
    pub(crate) is_clone: bool,
    pub(crate) console_overflow: Overflow,
    pub(crate) on_console_error: fn(std::io::Error),
}

impl Options {
    /// The serial port's output goes to `console`, and the guest waits for it. `on_exit` is called
    /// once, on one of the VM's threads, so it must neither drop the VM nor wait for that.
    pub fn new(console: impl Write + Send + 'static, on_exit: impl FnOnce(Exit) + Send + 'static) -> Self {
        Self {
            host: Host::Auto,
            boot_timer: false,
            cold_path: None,
            is_clone: false,
            backends: Backends::default(),
            console: Box::new(console),
            on_exit: Box::new(on_exit),
            overlay: Vec::new(),
            job: None,
            instruments: Instruments::default(),
            console_overflow: Overflow::Wait,
            on_console_error: |error| tracing::warn!("the guest's console output is dropped from here on: {error}"),
        }
    }
}

/// A guest with its threads. Dropping it stops the guest at once.
pub struct Vm {
    /// Orders pauses and resumes, which may wait long.
    run_state: Arc<Mutex<()>>,
    /// How often it has gone on. Relaxed: `run_state` orders it.
    resumes: AtomicU64,
    history: Mutex<History>,
    /// Of the latest save or fork: what is done, and what there is in all.
    progress: Mutex<(ByteSize, ByteSize)>,
    /// The snapshot whose working set is recorded.
    pub(crate) recorded_from: Option<Stamp>,
    /// A page-fault handler takes the end of this for the VM's.
    pub(crate) handler: Option<UnixStream>,
    job: Option<Arc<Ports>>,
    /// Kept current. Its lock also orders the other changes, and is never held across a wait.
    config: Arc<Mutex<VmConfig>>,
    governor: Mutex<Option<sizing::Handle>>,
    cold_store: limit::ColdStore,
    arena_names: Vec<String>,
    control: Arc<Control>,
    vcpus: Vec<JoinHandle<()>>,
    console: Arc<Output>,
    devices: Devices,
    counters: Option<Counters>,
    exits: Vec<Arc<vcpu::Exits>>,
    processors: Arc<state::Processors>,
    _backends: Backends,
    // KVM lets go of the memory before that is unmapped.
    machine: Arc<kvm_ioctls::VmFd>,
    space: Arc<AddressSpace>,
}

impl Vm {
    /// The configuration, with the changes made since boot.
    pub fn config(&self) -> VmConfig {
        self.config.lock().clone()
    }

    /// Halts the vCPUs and the devices. Pending discards go on.
    pub fn pause(&self) -> Result<(), Error> {
        let _order = self.run_state.lock();
        self.halt()
    }

    /// The same, for a caller that holds `run_state`.
    pub(super) fn halt(&self) -> Result<(), Error> {
        if !self.is_paused() {
            self.check_not_stalled()?;
        }
        self.control.pause()?;
        self.devices.set_paused(true);
        Ok(())
    }

    /// Undoes [`Self::pause`].
    pub fn resume(&self) {
        let _order = self.run_state.lock();
        self.proceed();
    }

    /// The same, for a caller that holds `run_state`.
    pub(super) fn proceed(&self) {
        self.resumes.fetch_add(1, Relaxed);
        self.devices.set_paused(false);
        self.control.resume();
    }

    /// Ends the guest with [`Exit::Stopped`], and gives it no warning.
    pub fn stop(&self) {
        self.control.end(Exit::Stopped);
    }

    /// Whether the VM is paused.
    pub fn is_paused(&self) -> bool {
        self.control.is_paused()
    }

    /// Types on the serial console. Waits while much earlier input is unread.
    pub fn send_input(&self, bytes: &[u8]) {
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

    pub(crate) fn space(&self) -> &Arc<AddressSpace> {
        &self.space
    }

    /// Visits what the guest and KVM have written since the last call, if `track_dirty_pages` is on.
    /// What devices write is not among it.
    pub(crate) fn take_dirty_log(&self, mark: impl FnMut(PageRange)) -> Result<(), Error> {
        if !self.config.lock().machine.track_dirty_pages {
            return Ok(());
        }
        slots::take_dirty_log(&self.machine, &self.space, mark).map_err(host_call("read KVM's log of written pages"))
    }

    /// Feeds the input pipe of its job, or else the console. No bytes mean the pipe's end.
    pub(crate) fn send_to_job(&self, bytes: &[u8]) {
        match self.job.as_ref().filter(|job| job.is_on_pipes()) {
            Some(job) => job.send(bytes),
            None => self.send_input(bytes),
        }
    }

    pub(crate) fn balloon(&self) -> Result<&Balloon, Error> {
        self.devices.balloon.as_deref().ok_or(Error::NoDevice("balloon"))
    }

    pub(crate) fn hotplug(&self) -> Result<&Hotplug, Error> {
        self.devices.hotplug.as_ref().ok_or(Error::NoDevice("hotplug memory"))
    }

    /// Asks the guest to make its balloon this large, rounded down to MiB, and returns at once.
    pub fn set_balloon(&self, size: ByteSize) -> Result<(), Error> {
        let (balloon, mut config) = (self.balloon()?, self.config.lock());
        let mut changed = config.clone();
        changed.balloon = changed.balloon.map(|balloon| BalloonConfig { amount_mib: size.mib(), ..balloon });
        changed.check()?;
        if !balloon.is_driven() {
            return Err(Error::NoDriver("virtio_balloon"));
        }
        balloon.set_target(ByteSize::from_mib(size.mib()));
        *config = changed;
        Ok(())
    }

    /// The guest's latest balloon statistics.
    pub fn balloon_statistics(&self) -> Result<Statistics, Error> {
        let statistics = self.balloon()?.statistics();
        let enabled = self.config.lock().has_statistics();
        if enabled { Ok(statistics) } else { Err(Error::NoDevice("balloon statistics (stats_polling_interval_s)")) }
    }

    /// Changes how many seconds pass between balloon statistics. Zero means that there are none,
    /// and that cannot change after boot.
    pub fn set_statistics_interval(&self, seconds: u16) -> Result<(), Error> {
        let (balloon, mut config) = (self.balloon()?, self.config.lock());
        let interval = &mut config.balloon.as_mut().expect("the device has its section").stats_polling_interval_s;
        if (*interval == 0) != (seconds == 0) {
            return Err(ConfigError::Value("balloon statistics cannot be switched on or off after boot".into()).into());
        }
        *interval = seconds;
        statistics_interval(seconds).inspect(|&interval| balloon.set_statistics_interval(interval));
        Ok(())
    }

    /// Asks the guest to have this much hotplug memory, and returns at once.
    pub fn set_hotplug(&self, size: ByteSize) -> Result<(), Error> {
        let (hotplug, config) = (self.hotplug()?, self.config.lock());
        config.hotplug.expect("the device has its section").check_request(size)?;
        if config.memory.auto_size {
            return Err(ConfigError::Value("the VM sizes itself: switch auto size off first".into()).into());
        }
        if !hotplug.is_driven() {
            return Err(Error::NoDriver("virtio_mem"));
        }
        hotplug.request(size);
        Ok(())
    }

    /// Does every pending discard now, and returns what that freed.
    pub fn reclaim(&self) -> Result<ByteSize, Error> {
        Ok(self.space.reclaim()?)
    }

    /// The guest memory that the host kernel says it backs. Takes time in proportion to its size.
    pub fn host_resident(&self) -> Result<ByteSize, Error> {
        Ok(self.space.host_resident()?)
    }
}

fn statistics_interval(seconds: u16) -> Option<Duration> {
    NonZeroU16::new(seconds).map(|seconds| Duration::from_secs(seconds.get().into()))
}

impl Drop for Vm {
    fn drop(&mut self) {
        self.control.stop();
        self.governor.lock().take();
        // A thread may be waiting for room that a full store cannot make.
        let _ = self.space.set_limit(None);
        self.console.close();
        for thread in self.vcpus.drain(..) {
            // A panic there has been reported already.
            let _ = thread.join();
        }
    }
}
