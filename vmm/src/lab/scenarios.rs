//! The benchmarks that boot Linux, on this binary and on a peer in turn.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bellows_workloads::bench::{Better, Contender, Row, Sample, Settings, contest};
use guest_mm::ByteSize;
use serde_json::{Value, json};

use super::monitor::{Monitor, Program};
use crate::config::Index;
use crate::guest::Images;
use crate::{Host, emulate};

const IDLE: ByteSize = ByteSize::from_mib(128);
const INFLATE_MIB: u64 = 128;
const HOTPLUG_MIB: u64 = 256;

/// One run's figures, by the names of their rows.
type Figures = BTreeMap<&'static str, Sample>;

#[derive(Clone, Copy)]
enum Who<'a> {
    /// With this paging mode.
    Bellows(&'static str),
    Peer(&'a Path),
}

pub(crate) struct Scenarios<'a> {
    pub(crate) index: Index,
    settings: &'a Settings,
    peer: Option<&'a Path>,
    ours: Program,
    boot_source: Value,
    socket: PathBuf,
}

impl<'a> Scenarios<'a> {
    pub(crate) fn new(settings: &'a Settings, host: Host, peer: Option<&'a Path>) -> Result<Self> {
        let mut source = Images::prepare()?.boot_source();
        // There, only /dev holds sockets, and reading any other file would be most of the boot time.
        let folder = if emulate::is_inside() { "/dev".into() } else { crate::folders::runtime()? };
        if emulate::is_inside() {
            for path in [Some(&mut source.kernel_image_path), source.initrd_path.as_mut()].into_iter().flatten() {
                let copy = folder.join(path.file_name().expect("it is a file"));
                std::fs::copy(&path, &copy)?;
                *path = copy;
            }
        }
        let ours =
            Program(std::env::current_exe()?, if host == Host::Kvm { vec!["--host", "kvm"] } else { Vec::new() });
        Ok(Self {
            index: Index::default(),
            settings,
            peer,
            ours,
            boot_source: json!(source),
            socket: folder.join(format!("bench-{}", std::process::id())),
        })
    }

    fn configure(&self, who: Who<'_>, vcpus: u32, size: ByteSize) -> Result<Monitor> {
        let monitor = match who {
            Who::Peer(path) => Monitor::start(&Program(path.into(), Vec::new()), &self.socket)?,
            Who::Bellows(paging) => {
                let monitor = Monitor::start(&self.ours, &self.socket)?;
                monitor.send("PUT /memory", json!({ "index": self.index, "paging": paging })).map(|()| monitor)?
            }
        };
        monitor.send("PUT /boot-source", self.boot_source.clone())?;
        monitor.send("PUT /machine-config", json!({ "vcpu_count": vcpus, "mem_size_mib": size.mib() }))?;
        Ok(monitor)
    }

    fn idle_run(&self, who: Who<'_>) -> Result<Figures> {
        let mut monitor = self.configure(who, 1, IDLE)?;
        monitor.boot()?;
        std::thread::sleep(Duration::from_secs(2));
        let held = monitor.footprint(IDLE)?;
        let sizes = [
            ("idle-overhead", held.anonymous),
            ("idle-overhead/with-code", held.resident),
            ("idle-resident", held.guest),
        ];
        Ok(sizes.map(|(name, size)| (name, Sample::from(size.bytes() as f64 / f64::from(1 << 20)))).into())
    }

    fn busy_run(&self, who: Who<'_>, unplugs: bool) -> Result<Figures> {
        let mut monitor = self.configure(who, 2, ByteSize::from_mib(256))?;
        monitor.send(
            "PUT /balloon",
            json!({ "amount_mib": 0, "deflate_on_oom": false, "stats_polling_interval_s": 60 }),
        )?;
        if unplugs {
            monitor
                .send("PUT /hotplug/memory", json!({ "total_size_mib": HOTPLUG_MIB }))
                .context("it has no hotplug memory, so leave the row unplug out")?;
        }
        let boot = monitor.boot()?;

        // Sends a request, and polls until a field has the size. Returns each poll's time too.
        let resize = |monitor: &mut Monitor, [route, wish, status, field]: [&str; 4], mib: u64| -> Result<_> {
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
        };
        let balloon = ["PATCH /balloon", "amount_mib", "/balloon/statistics", "actual_mib"];
        monitor.shell("pattern fill /tmp/data 160 && pattern thin /tmp/data 160")?;
        let (inflate, mut polls) = resize(&mut monitor, balloon, INFLATE_MIB)?;
        resize(&mut monitor, balloon, 0)?;

        let hotplug = ["PATCH /hotplug/memory", "requested_size_mib", "/hotplug/memory", "plugged_size_mib"];
        let mut figures = Figures::new();
        if unplugs {
            resize(&mut monitor, hotplug, HOTPLUG_MIB)?;
            monitor.shell("pattern fill /tmp/scratch 240 && rm /tmp/scratch")?;
            figures.insert("unplug", resize(&mut monitor, hotplug, 0)?.0);
        }
        monitor.shell("pattern check-thin /tmp/data 160")?;

        polls.sort();
        let milliseconds = |percent: usize| polls[(polls.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1e3;
        let latency =
            Sample::from(milliseconds(99)).with("p50_ms", milliseconds(50)).with("requests", polls.len() as f64);
        figures.extend([("boot-time", boot.as_secs_f64().into()), ("inflate", inflate), ("api-latency", latency)]);
        Ok(figures)
    }

    /// The runs of Bellows, of the peer if there is one, and of `more`.
    fn contest(&self, run: &dyn Fn(Who<'_>) -> Result<Figures>, more: Option<Who<'a>>) -> Result<Vec<Vec<Figures>>> {
        let all = [Some(Who::Bellows("managed")), self.peer.map(Who::Peer), more].into_iter().flatten();
        let name =
            |who| if let Who::Peer(path) = who { format!("the peer {path:?} failed") } else { "Bellows failed".into() };
        // A peer that does not even start is found before anything boots.
        if let Some(peer) = self.peer.map(Who::Peer) {
            self.configure(peer, 1, IDLE).with_context(|| name(peer))?;
        }
        let contenders = all.map(|who| -> Contender<'_, _> { Box::new(move || run(who).with_context(|| name(who))) });
        contest(self.settings.repeat, contenders.collect())
    }

    fn row(&self, runs: &[Vec<Figures>], name: &str, vcpus: usize, unit: &str) -> Row {
        let row = Row::new(name, super::guest_kind(), vcpus, (unit, Better::Lower), &column(&runs[0], name));
        let Some(peer) = self.peer else { return row };
        let peer = format!("the peer, {}", peer.file_name().unwrap_or_default().to_string_lossy());
        row.against([(peer.as_str(), &column(&runs[1], name))])
    }

    pub(crate) fn idle(&self) -> Result<Vec<Row>> {
        let runs = self.contest(&|who| self.idle_run(who), Some(Who::Bellows("kernel")))?;
        let [ours, kernel] = [0, runs.len() - 1].map(|who| column(&runs[who], "idle-resident"));
        let resident = Row::new("idle-resident", super::guest_kind(), 1, ("MiB", Better::Lower), &ours);
        let mut rows = vec![
            self.row(&runs, "idle-overhead", 1, "MiB").at_most(5.0),
            self.row(&runs, "idle-overhead/with-code", 1, "MiB"),
            // Within 15%.
            resident.against([("kernel paging with 4 KiB pages", &kernel)]).at_least(0.87),
        ];
        rows.extend(
            self.peer.map(|_| Row { name: "idle-resident/peer".into(), ..self.row(&runs, "idle-resident", 1, "MiB") }),
        );
        Ok(rows)
    }

    /// Only a run that `unplugs` needs hotplug memory, which older peers lack.
    pub(crate) fn busy(&self, unplugs: bool) -> Result<Vec<Row>> {
        let runs = self.contest(&|who| self.busy_run(who, unplugs), None)?;
        let units = [("boot-time", "s"), ("inflate", "s"), ("api-latency", "ms"), ("unplug", "s")];
        let measured = units.into_iter().filter(|(name, _)| runs[0][0].contains_key(name));
        Ok(measured.map(|(name, unit)| self.row(&runs, name, 2, unit)).collect())
    }
}

fn column(runs: &[Figures], name: &str) -> Vec<Sample> {
    runs.iter().map(|figures| figures[name].clone()).collect()
}
