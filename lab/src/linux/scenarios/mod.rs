//! The benchmarks that boot Linux, on this binary and on a peer in turn.

mod io;
mod memory;
mod restore;
mod roots;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bellows_confine::{folders, relay};
use bellows_images::{BOOT_ARGS, Images};
use guest_mm::ByteSize;
use guest_mm::index::Design as Index;
use serde_json::{Value, json};

use super::monitor::{Monitor, Program};
use crate::Kind;
use crate::bench::{Better, Contender, Row, Sample, Settings, contest};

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

pub struct Scenarios<'a> {
    pub index: Index,
    settings: &'a Settings,
    peer: Option<&'a Path>,
    ours: Program,
    boot_source: Value,
    socket: PathBuf,
}

impl<'a> Scenarios<'a> {
    /// `flags` come before Firecracker's on the command line of this program's own monitors.
    pub fn new(settings: &'a Settings, flags: Vec<&'static str>, peer: Option<&'a Path>) -> Result<Self> {
        let Images { mut kernel, mut initrd, .. } = Images::prepare()?;
        // There, only /dev holds sockets, and reading any other file would be most of the boot time.
        let folder = if relay::is_inside() { "/dev".into() } else { folders::runtime()? };
        if relay::is_inside() {
            for path in [&mut kernel, &mut initrd] {
                let copy = folder.join(path.file_name().expect("it is a file"));
                std::fs::copy(&path, &copy)?;
                *path = copy;
            }
        }
        Ok(Self {
            index: Index::default(),
            settings,
            peer,
            ours: Program(std::env::current_exe()?, flags),
            boot_source: json!({ "kernel_image_path": kernel, "initrd_path": initrd, "boot_args": BOOT_ARGS }),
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
        let row = Row::new(name, Kind::of_guests(), vcpus, unit, &column(&runs[0], name));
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
