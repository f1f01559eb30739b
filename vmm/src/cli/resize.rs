//! `bellows resize`: one size, made of hotplug above the boot memory and the balloon below it.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use guest_mm::ByteSize;
use serde_json::{Value, json};

use super::print;
use crate::MemoryReport;
use crate::api::Client;
use crate::config::{HotplugConfig, MachineConfig};
use crate::process::Progress;

const POLL: Duration = Duration::from_millis(100);
/// How long a guest may go without getting any closer.
const STALL: Duration = Duration::from_secs(30);
const BOOT: Duration = Duration::from_secs(120);

/// What the two devices are asked for.
#[derive(Clone, Copy, PartialEq)]
struct Setting {
    plugged: ByteSize,
    balloon: ByteSize,
}

struct Guest<'a> {
    api: &'a Client,
    boot: ByteSize,
    hotplug: Option<HotplugConfig>,
    has_balloon: bool,
}

impl Guest<'_> {
    fn setting_for(&self, size: ByteSize) -> Result<Setting> {
        let (total, block) = self.hotplug.map_or((0, 1), |hotplug| (hotplug.total_size_mib, hotplug.block_size_mib));
        let most = self.boot.saturating_add(ByteSize::from_mib(total));
        ensure!(
            size <= most,
            "this VM can have at most {most}: start it with a larger --max-memory, or more hotplug memory"
        );
        let plugged = ByteSize::from_mib(size.saturating_sub(self.boot).mib().next_multiple_of(block));
        let balloon = self.boot.saturating_add(plugged).saturating_sub(size);
        ensure!(
            self.has_balloon || balloon == ByteSize::ZERO,
            "this VM has no balloon: choose {} or more, in steps of {block} MiB",
            self.boot
        );
        Ok(Setting { plugged, balloon })
    }

    fn ask_balloon(&self, size: ByteSize) -> Result<()> {
        let ask = || self.api.call("PATCH", "/balloon", &json!({ "amount_mib": size.mib() })).map(drop);
        if self.has_balloon { ask() } else { Ok(()) }
    }

    fn ask_hotplug(&self, size: ByteSize) -> Result<()> {
        let ask = |_| self.api.call("PATCH", "/hotplug/memory", &json!({ "requested_size_mib": size.mib() })).map(drop);
        self.hotplug.map_or(Ok(()), ask)
    }

    /// Waits until `distance` is zero. While that does not fall, it calls `nudge` once at half of
    /// `patience`, and at its end gives up and returns the last report.
    fn wait(
        &self,
        patience: Duration,
        nudge: impl Fn() -> Result<()>,
        distance: impl Fn(&MemoryReport) -> u64,
    ) -> Result<Result<(), MemoryReport>> {
        let (mut best, mut since, mut nudged) = (u64::MAX, Instant::now(), false);
        loop {
            let report = self.api.get("/memory")?;
            match distance(&report) {
                0 => return Ok(Ok(())),
                closer if closer < best => (best, since, nudged) = (closer, Instant::now(), false),
                _ if since.elapsed() > patience => return Ok(Err(report)),
                _ if since.elapsed() > patience / 2 && !std::mem::replace(&mut nudged, true) => nudge()?,
                _ => {}
            }
            std::thread::sleep(POLL);
        }
    }

    /// Deflates first, since plugging needs memory, and inflates last, so that the balloon takes no
    /// page that is about to be unplugged.
    fn go_to(&self, from: Setting, to: Setting, show: impl Fn(&MemoryReport)) -> Result<Result<(), MemoryReport>> {
        let small = from.balloon.min(to.balloon);
        for step in [Setting { balloon: small, ..from }, Setting { balloon: small, ..to }, to] {
            self.ask_balloon(step.balloon).and_then(|()| self.ask_hotplug(step.plugged))?;
            let plugged = self.boot.saturating_add(step.plugged).bytes();
            // After meeting a busy page, Linux puts an unplug off for a minute or more unless it is asked
            // again. Asking often would keep breaking its attempts off.
            let arrived = self.wait(
                STALL,
                || self.ask_hotplug(step.plugged),
                |now| {
                    show(now);
                    // On the way, only too large a balloon is in the way.
                    let balloon = step.balloon.bytes();
                    let balloon = if step == to {
                        now.ballooned_bytes.abs_diff(balloon)
                    } else {
                        now.ballooned_bytes.saturating_sub(balloon)
                    };
                    now.plugged_bytes.abs_diff(plugged) + balloon
                },
            )?;
            if arrived.is_err() {
                return Ok(arrived);
            }
        }
        Ok(Ok(()))
    }
}

pub(super) fn resize(api: &Client, size: ByteSize) -> Result<u8> {
    let state = api.get::<Value>("/")?["state"].as_str().unwrap_or_default().to_lowercase();
    ensure!(state == "running", "the VM is {state}: a guest must run to change its size");
    let config: Value = api.get("/vm/config")?;
    let boot = ByteSize::from_mib(api.get::<MachineConfig>("/machine-config")?.mem_size_mib);
    let hotplug = serde_json::from_value(config["memory-hotplug"].clone())?;
    let guest = Guest { api, boot, hotplug, has_balloon: !config["balloon"].is_null() };
    let wanted = guest.setting_for(size)?;

    let progress = Progress::new(&format!("resizing to {size}"));
    progress.say("waiting for the guest's drivers".into());
    let ready = guest.wait(BOOT, || Ok(()), |now| (!now.drivers_ready).into())?;
    ensure!(ready.is_ok(), "the guest does not drive its memory devices: load virtio_balloon and virtio_mem in it");
    let before: MemoryReport = api.get("/memory")?;
    let was = ByteSize::new(before.guest_bytes);
    let current = Setting {
        plugged: ByteSize::new(before.plugged_bytes).saturating_sub(boot),
        balloon: ByteSize::from_mib(ByteSize::new(before.ballooned_bytes).mib()),
    };
    let arrived = guest.go_to(current, wanted, |now| {
        progress.set(
            1.0 - now.guest_bytes.abs_diff(size.bytes()) as f64 / was.bytes().abs_diff(size.bytes()).max(1) as f64,
        );
        progress.say(format!("now {}", ByteSize::new(now.guest_bytes)));
    })?;
    if let Err(stuck) = arrived {
        guest.ask_balloon(current.balloon).and_then(|()| guest.ask_hotplug(current.plugged))?;
        let fix = if size < was { "free memory in it, or choose a larger size" } else { "give it more boot memory" };
        bail!("the guest got no further than {}, so it goes back to {was}: {fix}", ByteSize::new(stuck.guest_bytes));
    }
    api.call("PUT", "/memory/reclaim", &Value::Null)?;
    drop(progress);
    let resident = [before, api.get("/memory")?].map(|report| ByteSize::new(report.resident_bytes));
    print(format_args!("guest {was} -> {size}; resident on the host {} -> {}", resident[0], resident[1]));
    Ok(0)
}
