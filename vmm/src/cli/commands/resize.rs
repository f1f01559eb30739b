//! `bellows resize`: one size, made of hotplug above the boot memory and the balloon below it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use bellows_client::Client;
use bellows_confine::process::{self, Progress};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use guest_mm::ByteSize;
use serde_json::{Value, json};

use super::arguments::Selector;
use super::{limit, print, size};
use crate::MemoryReport;
use crate::config::{BalloonConfig, HotplugConfig, MachineConfig};

const POLL: Duration = Duration::from_millis(100);
/// How long a guest may go without getting any closer.
const STALL: Duration = Duration::from_secs(30);
const BOOT: Duration = Duration::from_secs(120);
const SILENT: &str = "the guest does not say how much memory it can spare: try again when it is less busy";

/// Set by Ctrl-C, and cleared by the wait that it ends. Relaxed: it stands alone.
static INTERRUPTED: AtomicBool = AtomicBool::new(false);

fn switch() -> impl TypedValueParser<Value = bool> {
    let on = PossibleValue::new("on").aliases(["true", "yes", "1"]);
    let off = PossibleValue::new("off").aliases(["false", "no", "0"]);
    PossibleValuesParser::new([on.clone(), off]).map(move |text| on.matches(&text, true))
}

#[derive(clap::Args)]
#[group(id = "resize")]
#[command(group = clap::ArgGroup::new("change").args(["size", "limit", "auto_size", "cpus"]).required(true).multiple(true))]
pub(in crate::cli) struct Flags {
    /// The new size, such as 2G or 384M
    #[arg(value_parser = size::parse)]
    size: Option<ByteSize>,
    /// The most host memory that the guest's pages may take, or `none`
    #[arg(long, value_name = "SIZE", value_parser = limit::parse)]
    limit: Option<ByteSize>,
    /// Whether the guest grows and shrinks as it needs
    #[arg(long, value_name = "on|off", num_args = 0..=1, default_missing_value = "on", hide_possible_values = true)]
    #[arg(value_parser = switch(), ignore_case = true)]
    auto_size: Option<bool>,
    /// The new number of vCPUs, up to the guest's --max-cpus
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    #[command(flatten)]
    vm: Selector,
}

/// What the two devices are asked for.
#[derive(Clone, Copy, PartialEq)]
struct Setting {
    plugged: ByteSize,
    balloon: ByteSize,
}

#[derive(PartialEq)]
enum Outcome {
    Arrived,
    Stuck,
    Interrupted,
}

struct Guest<'a> {
    api: &'a Client,
    boot: ByteSize,
    hotplug: Option<HotplugConfig>,
    balloon: Option<BalloonConfig>,
}

impl Guest<'_> {
    fn size(&self) -> Result<ByteSize> {
        self.api.get("/memory").map(|now: MemoryReport| ByteSize::new(now.guest_bytes))
    }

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
            self.balloon.is_some() || balloon == ByteSize::ZERO,
            "this VM has no balloon: choose {} or more, in steps of {block} MiB",
            self.boot
        );
        Ok(Setting { plugged, balloon })
    }

    /// What the guest says now that it has available, and whether that may leave out pages that it is reporting as free.
    fn available(&self, interval_s: u16) -> Result<(u64, bool)> {
        // Setting the interval, even to what it is, asks the guest for new figures.
        let asked = Instant::now();
        self.api.call("PATCH", "/balloon/statistics", &json!({ "stats_polling_interval_s": interval_s }))?;
        let is_fresh =
            |now: &MemoryReport| now.statistics_age_ms.is_some_and(|age| u128::from(age) < asked.elapsed().as_millis());
        ensure!(self.wait(STALL, || Ok(()), |now| (!is_fresh(now)).into())? == Outcome::Arrived, SILENT);
        let available = self.api.get::<Value>("/balloon/statistics")?["available_memory"].as_u64();
        Ok((available.unwrap_or(u64::MAX), self.api.get::<MemoryReport>("/memory")?.reporting_bytes > 0))
    }

    /// Refuses to squeeze a guest that says it cannot spare `amount`.
    fn check_spare(&self, amount: ByteSize, unplugged: ByteSize) -> Result<()> {
        let interval = self.balloon.map_or(0, |balloon| balloon.stats_polling_interval_s);
        if interval == 0 || amount == ByteSize::ZERO {
            return Ok(());
        }
        let (start, mut was_short) = (Instant::now(), false);
        while start.elapsed() < STALL {
            let (available, is_reporting) = self.available(interval)?;
            // Unplugging also frees the descriptors of its pages.
            let spare = ByteSize::new(available.saturating_add(unplugged.bytes() / 64));
            if amount <= spare {
                return Ok(());
            }
            // The guest takes the pages of a report before the device hears of it, so one reading proves nothing.
            ensure!(
                is_reporting || !was_short,
                "that would take {amount}, and the guest has only {} MiB to spare: free memory in it, or choose a larger size",
                spare.mib()
            );
            was_short = !is_reporting;
            std::thread::sleep(POLL);
        }
        bail!(SILENT)
    }

    fn ask_balloon(&self, size: ByteSize) -> Result<()> {
        let ask = |_| self.api.call("PATCH", "/balloon", &json!({ "amount_mib": size.mib() })).map(drop);
        self.balloon.map_or(Ok(()), ask)
    }

    fn ask_hotplug(&self, size: ByteSize) -> Result<()> {
        let ask = |_| self.api.call("PATCH", "/hotplug/memory", &json!({ "requested_size_mib": size.mib() })).map(drop);
        self.hotplug.map_or(Ok(()), ask)
    }

    /// Waits until `distance` is zero. While that does not fall, it calls `nudge` once at half of
    /// `timeout`, and gives up at its end.
    fn wait(
        &self,
        timeout: Duration,
        nudge: impl Fn() -> Result<()>,
        distance: impl Fn(&MemoryReport) -> u64,
    ) -> Result<Outcome> {
        let (mut best, mut since, mut nudged) = (u64::MAX, Instant::now(), false);
        while !INTERRUPTED.swap(false, Relaxed) {
            match distance(&self.api.get("/memory")?) {
                0 => return Ok(Outcome::Arrived),
                closer if closer < best => (best, since, nudged) = (closer, Instant::now(), false),
                _ if since.elapsed() > timeout => return Ok(Outcome::Stuck),
                _ if since.elapsed() > timeout / 2 && !std::mem::replace(&mut nudged, true) => nudge()?,
                _ => {}
            }
            std::thread::sleep(POLL);
        }
        Ok(Outcome::Interrupted)
    }

    /// Deflates first, since plugging needs memory, and inflates last, so that the balloon takes no
    /// page that is about to be unplugged.
    fn go_to(&self, to: Setting, title: &str) -> Result<Outcome> {
        let (progress, from) = (Progress::new(title), self.api.get::<MemoryReport>("/memory")?);
        let goal = self.boot.saturating_add(to.plugged).saturating_sub(to.balloon).bytes();
        let plugged = ByteSize::new(from.plugged_bytes).saturating_sub(self.boot);
        let balloon = ByteSize::from_mib(ByteSize::new(from.ballooned_bytes).mib()).min(to.balloon);
        for step in [Setting { plugged, balloon }, Setting { balloon, ..to }, to] {
            self.ask_balloon(step.balloon).and_then(|()| self.ask_hotplug(step.plugged))?;
            let (plugged, balloon) = (self.boot.saturating_add(step.plugged).bytes(), step.balloon.bytes());
            let distance = |now: &MemoryReport| {
                progress
                    .set(1.0 - now.guest_bytes.abs_diff(goal) as f64 / from.guest_bytes.abs_diff(goal).max(1) as f64);
                progress.say(format!("now {}", ByteSize::new(now.guest_bytes)));
                // Until the last step, a balloon that is too small does no harm.
                let lacking = if step == to { balloon.saturating_sub(now.ballooned_bytes) } else { 0 };
                now.plugged_bytes.abs_diff(plugged) + now.ballooned_bytes.saturating_sub(balloon) + lacking
            };
            // After meeting a busy page, Linux puts an unplug off for a minute or more unless it is
            // asked again. Asking often would keep breaking its attempts off.
            match self.wait(STALL, || self.ask_hotplug(step.plugged), distance)? {
                Outcome::Arrived => {}
                other => return Ok(other),
            }
        }
        Ok(Outcome::Arrived)
    }
}

pub(super) fn resize(flags: &Flags) -> Result<u8> {
    let api = flags.vm.find()?;
    flags.cpus.map(|count| super::cpus::set_count(&api, count)).transpose()?;
    if let Some(is_on) = flags.auto_size {
        api.call("PATCH", "/memory", &json!({ "auto_size": is_on }))?;
        print(if is_on { "the guest sizes itself" } else { "the guest keeps the size that it is given" });
    }
    flags.limit.map(|limit| limit::set_limit(&api, limit)).transpose()?;
    flags.size.map_or(Ok(0), |size| set_size(&api, size))
}

fn set_size(api: &Client, size: ByteSize) -> Result<u8> {
    ensure!(!api.get::<MemoryReport>("/memory")?.auto_size, "the guest sizes itself: add --auto-size off");
    let state = api.get::<Value>("/")?["state"].as_str().unwrap_or_default().to_lowercase();
    ensure!(state == "running", "the VM is {state}: a guest must run to change its size");
    let mut config: Value = api.get("/vm/config")?;
    let guest = Guest {
        api,
        boot: ByteSize::from_mib(api.get::<MachineConfig>("/machine-config")?.mem_size_mib),
        hotplug: serde_json::from_value(config["memory-hotplug"].take())?,
        balloon: serde_json::from_value(config["balloon"].take())?,
    };
    let wanted = guest.setting_for(size)?;
    if !api.get::<MemoryReport>("/memory")?.drivers_ready {
        let _progress = Progress::new("waiting for the guest's drivers");
        let ready = guest.wait(BOOT, || Ok(()), |now| (!now.drivers_ready).into())? == Outcome::Arrived;
        ensure!(ready, "the guest does not drive its memory devices: load virtio_balloon and virtio_mem in it");
    }
    let before: MemoryReport = api.get("/memory")?;
    let was = ByteSize::new(before.guest_bytes);
    // What a limit has asked for must not become the owner's balloon.
    let owned = was.saturating_add(limit::squeezed(&before, guest.balloon.map_or(0, |balloon| balloon.amount_mib)));
    let earlier = guest.setting_for(ByteSize::from_mib(owned.bytes().div_ceil(1 << 20)))?;
    guest.check_spare(was.saturating_sub(size), earlier.plugged.saturating_sub(wanted.plugged))?;

    process::intercept_signals(|signal| {
        [libc::SIGINT, libc::SIGTERM].contains(&signal) && !INTERRUPTED.swap(true, Relaxed)
    });
    let outcome = guest.go_to(wanted, &format!("resizing to {size}"))?;
    if outcome != Outcome::Arrived {
        let reached = guest.size()?;
        let end = match guest.go_to(earlier, &format!("going back to {was}"))? {
            Outcome::Arrived => format!("is back at {was}"),
            _ => format!("now has {}", guest.size()?),
        };
        ensure!(outcome == Outcome::Stuck, "interrupted at {reached}; the guest {end}");
        let fix = if size < was { "free memory in it, or choose a larger size" } else { "give it more boot memory" };
        bail!("the guest got no further than {reached}, and {end}: {fix}");
    }
    api.call("PUT", "/memory/reclaim", &Value::Null)?;
    let is_over_limit = before.limit_mib.is_some_and(|limit| limit < size.mib());
    let resident = [before, api.get("/memory")?].map(|report| ByteSize::new(report.resident_bytes));
    print(format_args!("guest {was} -> {size}; resident on the host {} -> {}", resident[0], resident[1]));
    if is_over_limit && guest.balloon.is_some_and(|it| it.deflate_on_oom && it.stats_polling_interval_s > 0) {
        process::notice("near its limit the balloon borrows what the guest can spare, until the guest needs it");
    }
    Ok(0)
}
