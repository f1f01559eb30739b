//! Asking a running guest to grow and shrink.

use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bellows_devices::VcpuHotplug;
use bellows_devices::balloon::{Balloon, Statistics};
use bellows_devices::mem::Hotplug;
use guest_mm::ByteSize;

use super::Vm;
use crate::Error;
use crate::config::{BalloonConfig, ConfigError};

const STATISTICS_TIMEOUT: Duration = Duration::from_secs(2);
const STATISTICS_NAP: Duration = Duration::from_millis(1);

impl Vm {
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

    /// The guest's latest balloon statistics. If nobody has read any for some intervals, it waits up to 2 s for new ones.
    pub fn balloon_statistics(&self) -> Result<Statistics, Error> {
        self.waits_for_statistics().for_each(std::thread::sleep);
        self.latest_statistics()
    }

    /// Shows an interest in them. Gives the naps to take until they are no older than their interval.
    pub(crate) fn waits_for_statistics(&self) -> impl Iterator<Item = Duration> {
        let asked = Instant::now();
        let balloon = self.devices.balloon.as_ref().filter(|balloon| balloon.heed_statistics());
        let is_old = move |balloon: &&Arc<Balloon>| balloon.statistics().age().is_some_and(|age| age > asked.elapsed());
        let may_come = move |_: &_| !self.control.is_paused() && asked.elapsed() < STATISTICS_TIMEOUT;
        std::iter::from_fn(move || balloon.filter(is_old).map(|_| STATISTICS_NAP)).take_while(may_come)
    }

    pub(crate) fn latest_statistics(&self) -> Result<Statistics, Error> {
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

    fn vcpu_hotplug(&self) -> Result<&VcpuHotplug, Error> {
        self.devices.vcpu_hotplug.as_deref().ok_or(Error::NoDevice("vCPU hotplug (--max-cpus, or /hotplug/vcpus)"))
    }

    /// Asks the guest to have this many vCPUs, and returns at once. Those that are to go run until it has let go of them.
    pub fn set_vcpus(&self, count: u32) -> Result<(), Error> {
        // A save must find the device as its configuration has it.
        let (hotplug, _order, mut config) = (self.vcpu_hotplug()?, self.lock_run_state()?, self.config.lock());
        let mut changed = config.clone();
        changed.machine.vcpu_count = count;
        changed.topology()?;
        hotplug.request(count);
        *config = changed;
        Ok(())
    }

    /// How many vCPUs the guest has taken, and not let go of.
    pub fn plugged_vcpus(&self) -> Result<u32, Error> {
        self.vcpu_hotplug().map(VcpuHotplug::plugged)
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

pub(super) fn statistics_interval(seconds: u16) -> Option<Duration> {
    NonZeroU16::new(seconds).map(|seconds| Duration::from_secs(seconds.get().into()))
}
