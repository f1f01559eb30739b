//! A guest that is idle, and one that grows and shrinks.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use guest_mm::ByteSize;
use serde_json::{Value, json};

use super::{BUSY, BUSY_VCPUS, Figures, IDLE, Scenarios, Who, column};
use crate::Kind;
use crate::bench::{Better, Row, Sample};
use crate::linux::monitor::Monitor;

pub(super) const INFLATE_MIB: u64 = 128;
const HOTPLUG_MIB: u64 = 256;
/// Leaves most of the guest's free memory between live pages.
pub(super) const FRAGMENT: &str = "pattern fill /tmp/data 160 && pattern thin /tmp/data 160";
pub(super) const CHECK: &str = "pattern check-thin /tmp/data 160";

/// The route and field that ask for a size, and those that show it.
pub(super) const BALLOON: [&str; 4] = ["PATCH /balloon", "amount_mib", "/balloon/statistics", "actual_mib"];
const HOTPLUG: [&str; 4] = ["PATCH /hotplug/memory", "requested_size_mib", "/hotplug/memory", "plugged_size_mib"];

pub(super) fn add_balloon(monitor: &Monitor) -> Result<()> {
    monitor.send("PUT /balloon", json!({ "amount_mib": 0, "deflate_on_oom": false, "stats_polling_interval_s": 60 }))
}

/// Sends a request, and polls until the guest has the size and the host its memory. Returns each poll's time too.
pub(super) fn resize(
    monitor: &mut Monitor,
    who: Who<'_>,
    [route, wish, status, field]: [&str; 4],
    mib: u64,
) -> Result<(Sample, Vec<Duration>)> {
    let (before, start, mut polls) = (monitor.shootdowns(), Instant::now(), Vec::new());
    monitor.send(route, json!({ wish: mib }))?;
    monitor.until(&format!("{field} {mib}"), |monitor| {
        let (start, status) = (Instant::now(), monitor.api.get::<Value>(status)?);
        polls.push(start.elapsed());
        Ok(status[field] == mib)
    })?;
    // A peer has freed what it has acknowledged.
    if let Who::Bellows(_) = who {
        monitor.send("PUT /memory/reclaim", Value::Null)?;
    }
    let mut sample = Sample::from(start.elapsed().as_secs_f64());
    let shootdowns = monitor.shootdowns().zip(before).map(|(after, before)| (after - before) as f64);
    sample.details.extend(shootdowns.map(|count| ("kvm_shootdowns".into(), count)));
    Ok((sample, polls))
}

impl Scenarios<'_> {
    fn idle_run(&self, who: Who<'_>) -> Result<Figures> {
        let mut monitor = self.configure(who, 1, IDLE)?;
        monitor.boot()?;
        std::thread::sleep(Duration::from_secs(2));
        let held = monitor.footprint(IDLE)?;
        let sizes: [(_, ByteSize); 3] = [
            ("idle-overhead", held.anonymous),
            ("idle-overhead/with-code", held.resident),
            ("idle-resident", held.guest),
        ];
        Ok(sizes.map(|(name, size)| (name, Sample::from(size.bytes() as f64 / f64::from(1 << 20)))).into())
    }

    fn busy_run(&self, who: Who<'_>, wanted: &[&str]) -> Result<Figures> {
        let (mut monitor, unplugs) = (self.configure(who, BUSY_VCPUS, BUSY)?, wanted.contains(&"unplug"));
        add_balloon(&monitor)?;
        if unplugs {
            monitor
                .send("PUT /hotplug/memory", json!({ "total_size_mib": HOTPLUG_MIB }))
                .context("it has no hotplug memory, so leave the row unplug out")?;
        }
        let mut figures = Figures::from([("boot-time", monitor.boot()?.as_secs_f64().into())]);
        if !unplugs && !wanted.contains(&"inflate") {
            return Ok(figures);
        }
        monitor.shell(FRAGMENT)?;
        figures.insert("inflate", resize(&mut monitor, who, BALLOON, INFLATE_MIB)?.0);
        resize(&mut monitor, who, BALLOON, 0)?;
        if unplugs {
            resize(&mut monitor, who, HOTPLUG, HOTPLUG_MIB)?;
            monitor.shell("pattern fill /tmp/scratch 240 && rm /tmp/scratch")?;
            figures.insert("unplug", resize(&mut monitor, who, HOTPLUG, 0)?.0);
        }
        monitor.shell(CHECK).map(|_| figures)
    }

    pub fn idle(&self) -> Result<Vec<Row>> {
        let runs = self.contest(&|who| self.idle_run(who), Some(Who::Bellows("kernel")))?;
        let [ours, kernel] = [0, runs.len() - 1].map(|who| column(&runs[who], "idle-resident"));
        let size = ("MiB", Better::Lower);
        let mut rows = vec![
            self.row(&runs, "idle-overhead", 1, size).at_most(5.0),
            self.row(&runs, "idle-overhead/with-code", 1, size),
            // Within 15%.
            Row::new("idle-resident", Kind::of_guests(), 1, size, &ours)
                .against([("kernel paging with 4 KiB pages", &kernel)])
                .at_least(0.87),
        ];
        rows.extend(
            self.peer.map(|_| Row { name: "idle-resident/peer".into(), ..self.row(&runs, "idle-resident", 1, size) }),
        );
        Ok(rows)
    }

    /// Only `unplug` needs hotplug memory, which older peers lack.
    pub fn busy(&self, wanted: &[&str]) -> Result<Vec<Row>> {
        let runs = self.contest(&|who| self.busy_run(who, wanted), None)?;
        let row = |name| self.row(&runs, name, BUSY_VCPUS, ("s", Better::Lower));
        let others = ["inflate", "unplug"].into_iter().filter(|name| runs[0][0].contains_key(name)).map(row);
        Ok([self.at_least(row("boot-time"), 0.9)].into_iter().chain(others).collect())
    }
}
