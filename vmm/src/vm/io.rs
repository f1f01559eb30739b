//! What a running VM's interfaces and keyboard can be asked, and what all devices have counted.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bellows_devices::Counts;
use bellows_devices::net::{Net, Tap};

use super::Vm;
use super::virtio::Attached;
use crate::config::{ConfigError, NetworkUpdate, RateLimiter};
use crate::{Error, Metadata};

const READER_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) fn unknown<'a>(what: &str, id: &str, known: impl Iterator<Item = &'a String>) -> ConfigError {
    let known = Some(Vec::from_iter(known.map(String::as_str)).join(", ")).filter(|known| !known.is_empty());
    ConfigError::Value(format!("the VM has no {what} {id}: it has {}", known.as_deref().unwrap_or("none")))
}

/// Adds `counts` to those of the same names.
fn add(sum: &mut Counts, counts: &Counts) {
    sum.resize(counts.len().max(sum.len()), ("", 0));
    sum.iter_mut().zip(counts).for_each(|(sum, &(name, count))| *sum = (name, sum.1 + count));
}

impl Vm {
    /// What the guest reads from its metadata service, if it has one.
    pub fn metadata(&self) -> &Arc<Metadata> {
        &self.devices.metadata
    }

    /// Gives a network interface other limits.
    pub fn update_network_interface(&self, update: &NetworkUpdate) -> Result<(), Error> {
        let (id, interfaces, mut config) = (&update.iface_id, self.devices.virtio.of_type::<Net>(), self.config.lock());
        let found =
            interfaces.get(id).zip(config.network_interfaces.iter_mut().find(|section| section.iface_id == *id));
        let (net, section) = found.ok_or_else(|| unknown("network interface", id, interfaces.keys()))?;
        RateLimiter::patch(&mut section.rx_rate_limiter, update.rx_rate_limiter);
        RateLimiter::patch(&mut section.tx_rate_limiter, update.tx_rate_limiter);
        net.limit(RateLimiter::limits(update.rx_rate_limiter), RateLimiter::limits(update.tx_rate_limiter));
        Ok(())
    }

    /// For a guest that has ended: waits until what it wrote has arrived. That is a save or a fork that is under
    /// way, the console's output, the data of `Writeback` disks, and what vsock holds for programs that go on
    /// reading. A loss is logged.
    pub fn finish_output(&self) {
        self.await_copy();
        self.job.iter().for_each(|job| job.flush());
        self.flush_console();
        self.finish_disks();
        let Some(vsock) = &self.devices.vsock else { return };
        let (mut least, mut since) = (usize::MAX, Instant::now());
        while let backlog @ 1.. = vsock.backlog() {
            if backlog < least {
                (least, since) = (backlog, Instant::now());
            } else if since.elapsed() > READER_TIMEOUT {
                return tracing::warn!(
                    "vsock: dropped the guest's last {backlog} bytes, which nobody has read for {READER_TIMEOUT:?}"
                );
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Has the switches behind its taps learn where the guest's addresses are now.
    pub(crate) fn announce_addresses(&self) {
        let (config, backends) = (self.config(), self.backends());
        for (tap, mac) in config.taps().filter_map(|it| Some((backends.links.get(&it.host_dev_name)?, it.guest_mac?))) {
            // A tap that is down takes no frame. The guest's own next one does the same.
            let _ = rustix::io::write(&tap.queues[0], &Tap::announcement(mac.0));
        }
    }

    /// Presses Ctrl-Alt-Del, on which Linux shuts down and resets the machine.
    pub fn send_ctrl_alt_del(&self) -> Result<(), Error> {
        if self.devices.keyboard.press_ctrl_alt_del() { Ok(()) } else { Err(Error::NoDriver("i8042 keyboard")) }
    }

    /// Takes a device out of its `slot`, and keeps what it has counted in its section's totals.
    pub(super) fn retire(&self, attached: &Attached, slot: u8) {
        let mut departed = self.departed.lock();
        self.devices.virtio.detach(slot);
        add(departed.entry(attached.section.name().into()).or_default(), &attached.device.counts());
    }

    /// Totals since boot, by the sections and names of Firecracker's metrics. A disk or an interface has
    /// a section of its own, such as `block_root`, and is also part of `block` or `net`.
    pub fn counts(&self) -> BTreeMap<String, Vec<(&'static str, u64)>> {
        let own = [("uart", self.devices.serial.counts()), ("i8042", self.devices.keyboard.counts())];
        let mut sections = BTreeMap::from(own.map(|(section, counts)| (section.to_owned(), counts)));
        sections.extend(self.devices.mmds.as_ref().map(|mmds| ("mmds".into(), mmds.counts())));
        let departed = self.departed.lock();
        sections.extend(departed.clone());
        for Attached { device, section, id, .. } in self.devices.virtio.all() {
            let counts = device.counts();
            add(sections.entry(section.name().into()).or_default(), &counts);
            sections.extend(id.map(|id| (format!("{}_{id}", section.name()), counts)));
        }
        self.exits.iter().for_each(|exits| add(sections.entry("vcpu".into()).or_default(), &exits.counts()));
        sections
    }
}
