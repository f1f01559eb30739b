//! Samples of each VM, and the rates between them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::Result;
use bellows_client::Client;
use bellows_confine::process::one_line;
use serde_json::Value;

use crate::MemoryReport;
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
    pub(super) fn take(api: &Client, timeout: Duration) -> Result<Self> {
        let (about, memory): (Value, Value) = (api.greet(timeout)?, api.get("/memory")?);
        let state = about["state"].as_str().unwrap_or_default().to_lowercase();
        let (map, arenas) = if state == "not started" {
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
    /// A VM that is not among them has ended.
    pub(super) fn add(&mut self, samples: Vec<(String, Result<Sample>)>) {
        let mut earlier = std::mem::take(&mut self.vms);
        for (name, now) in samples {
            let known = earlier.extract_if(.., |vm| vm.name == name).next();
            let (before, mut resident) = known.map(|vm| (vm.now.ok(), vm.resident)).unwrap_or_default();
            resident.extend(now.iter().map(|now| (now.at, now.memory.resident_bytes)));
            resident.drain(..resident.len().saturating_sub(KEPT));
            self.vms.push(Watched { name, now: now.map_err(|error| one_line(&*error)), before, resident });
        }
    }
}
