//! The benchmarks that boot Linux, on this binary and on a peer in turn.

mod io;
mod memory;
mod restore;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bellows_workloads::bench::{Better, Contender, Row, Sample, Settings, contest};
use guest_mm::ByteSize;
use serde_json::{Value, json};

use super::monitor::{Monitor, Program};
use crate::config::Index;
use crate::guest::Images;
use crate::{Host, emulate};

const IDLE: ByteSize = ByteSize::from_mib(128);
const BUSY: ByteSize = ByteSize::from_mib(256);
const BUSY_VCPUS: usize = 2;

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

    fn start(&self, who: Who<'_>) -> Result<Monitor> {
        match who {
            Who::Peer(path) => Monitor::start(&Program(path.into(), Vec::new()), &self.socket),
            Who::Bellows(paging) => {
                let monitor = Monitor::start(&self.ours, &self.socket)?;
                monitor.send("PUT /memory", json!({ "index": self.index, "paging": paging })).map(|()| monitor)
            }
        }
    }

    fn configure(&self, who: Who<'_>, vcpus: usize, size: ByteSize) -> Result<Monitor> {
        let monitor = self.start(who)?;
        monitor.send("PUT /boot-source", self.boot_source.clone())?;
        monitor.send("PUT /machine-config", json!({ "vcpu_count": vcpus, "mem_size_mib": size.mib() }))?;
        Ok(monitor)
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

    fn row(&self, runs: &[Vec<Figures>], name: &str, vcpus: usize, unit: (&str, Better)) -> Row {
        let row = Row::new(name, super::guest_kind(), vcpus, unit, &column(&runs[0], name));
        let Some(peer) = self.peer else { return row };
        let peer = format!("the peer, {}", peer.file_name().unwrap_or_default().to_string_lossy());
        row.against([(peer.as_str(), &column(&runs[1], name))])
    }

    /// A target that there is only beside a peer.
    fn at_least(&self, row: Row, ratio: f64) -> Row {
        if self.peer.is_some() { row.at_least(ratio) } else { row }
    }
}

fn column(runs: &[Figures], name: &str) -> Vec<Sample> {
    runs.iter().map(|figures| figures[name].clone()).collect()
}
