//! Samples of each VM, and the rates between them.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use anyhow::Result;
use bellows_client::Client;
use bellows_confine::process::one_line;
use serde_json::Value;

use crate::MemoryReport;
use crate::cli::commands::status;
use crate::vm::{ArenaReport, MemoryMap};

/// How many resident sizes are kept.
const KEPT: usize = 300;

#[derive(Clone)]
pub(super) struct Sample {
    pub(super) at: Instant,
    pub(super) state: String,
    pub(super) stall: Option<String>,
    pub(super) memory: MemoryReport,
    pub(super) map: MemoryMap,
    pub(super) arenas: Vec<ArenaReport>,
}

impl Sample {
    /// The map and the arenas come only `in_detail`.
    pub(super) fn take(api: &Client, timeout: Duration, in_detail: bool) -> Result<Self> {
        let (about, memory): (Value, Value) = (api.greet(timeout)?, api.get("/memory")?);
        let state = about["state"].as_str().unwrap_or_default().to_lowercase();
        let (map, arenas) = if state == "not started" || !in_detail {
            Default::default()
        } else {
            (api.get("/memory/map")?, api.get("/memory/arenas")?)
        };
        let stall = memory["stall"].as_str().map(Into::into);
        Ok(Self { at: Instant::now(), state, stall, memory: serde_json::from_value(memory)?, map, arenas })
    }
}

pub(super) struct Watched {
    pub(super) name: String,
    /// The latest sample, or why there is none.
    pub(super) now: Result<Sample, String>,
    before: Option<Sample>,
    /// In bytes, the oldest first.
    pub(super) resident: VecDeque<(Instant, u64)>,
}

impl Watched {
    /// By how much a count has risen each second, once there are two samples that have it.
    pub(super) fn rate(&self, count: impl Fn(&Sample) -> Option<u64>) -> Option<f64> {
        let (before, now) = (self.before.as_ref()?, self.now.as_ref().ok()?);
        Some(count(now)?.checked_sub(count(before)?)? as f64 / (now.at - before.at).as_secs_f64())
    }
}

#[derive(Default)]
pub(super) struct History {
    pub(super) vms: Vec<Watched>,
}

impl History {
    pub(super) fn totals(&self) -> String {
        status::totals(self.vms.iter().flat_map(|vm| &vm.now).map(|now| &now.memory))
    }

    /// A VM that is not among them has ended.
    pub(super) fn add(&mut self, samples: Vec<(String, Result<Sample>)>) {
        let mut earlier = HashMap::<_, _>::from_iter(self.vms.drain(..).map(|vm| (vm.name.clone(), vm)));
        for (name, now) in samples {
            let known = earlier.remove(&name);
            let (before, mut resident) = known.map(|vm| (vm.now.ok(), vm.resident)).unwrap_or_default();
            resident.extend(now.iter().map(|now| (now.at, now.memory.resident_bytes)));
            resident.drain(..resident.len().saturating_sub(KEPT));
            self.vms.push(Watched { name, now: now.map_err(|error| one_line(&*error)), before, resident });
        }
    }
}
