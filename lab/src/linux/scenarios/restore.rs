//! A guest that is restored, and one that is forked.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bellows_client::Client;
use bellows_confine::process;
use serde_json::json;

use super::{Figures, IDLE, Scenarios, Who};
use crate::bench::{Better, Row, Sample};
use crate::linux::monitor::Monitor;

const SETTLE: Duration = Duration::from_secs(2);
const RESTORED: [&str; 3] = ["idle-clone/threads", "idle-clone/descriptors", "idle-clone/memory"];
const FORKED: [&str; 3] = ["idle-clone/forked-threads", "idle-clone/forked-descriptors", "idle-clone/forked-memory"];

/// The threads, descriptors and MiB of a process and its children. The memory is what no other clone
/// shares: anonymous pages, the guest's among them, and page tables. A page that the processes share counts once.
fn usage(id: u32) -> Result<[Sample; 3]> {
    let children = fs::read_to_string(format!("/proc/{id}/task/{id}/children")).context("cannot list its children")?;
    let mut sums = [0.0; 3];
    for id in children.split_whitespace().chain([&*id.to_string()]) {
        let read = |file| fs::read_to_string(format!("/proc/{id}/{file}"));
        let status = read("status")? + &read("smaps_rollup")?;
        let field = |name: &str| {
            let text = status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
            text.and_then(|text| text.parse::<f64>().ok()).with_context(|| format!("a process has no {name}"))
        };
        sums[0] += field("Threads:")?;
        sums[1] += fs::read_dir(format!("/proc/{id}/fd"))?.count() as f64;
        sums[2] += (field("Pss_Anon:")? + field("VmPTE:")?) / 1024.0;
    }
    Ok(sums.map(Sample::from))
}

fn forked(parent: &Monitor, socket: &Path) -> Result<[Sample; 3]> {
    let reply = parent.api.put_and_wait("/fork", &json!({ "api_socks": [socket] }))?;
    std::thread::sleep(SETTLE);
    let used = reply["clones"][0]["pid"].as_u64().context("the fork names no process").and_then(|id| usage(id as u32));
    Client(socket.into()).call("PUT", "/actions", &json!({ "action_type": "Stop" }))?;
    used
}

impl Scenarios<'_> {
    fn restore_run(&self, who: Who<'_>) -> Result<Figures> {
        let [state, memory, clone] = ["state", "memory", "clone"].map(|name| self.socket.with_added_extension(name));
        let mut first = self.configure(who, 1, IDLE)?;
        first.boot()?;
        first.shell("pattern fill /tmp/data 8")?;
        let of_a_fork = matches!(who, Who::Bellows(_)).then(|| forked(&first, &clone)).transpose()?;
        first.send("PATCH /vm", json!({ "state": "Paused" }))?;
        [&state, &memory].into_iter().for_each(|path| process::expect_temporary(path.clone()));
        first.api.put_and_wait("/snapshot/create", &json!({ "snapshot_path": state, "mem_file_path": memory }))?;
        drop(first);

        let mut second = self.start(if let Who::Bellows(_) = who { Who::Bellows("auto") } else { who })?;
        let (backend, start) = (json!({ "backend_type": "File", "backend_path": memory }), Instant::now());
        second
            .send("PUT /snapshot/load", json!({ "snapshot_path": state, "mem_backend": backend, "resume_vm": true }))?;
        second.shell("true")?;
        let mut figures = Figures::from([("restore-response", start.elapsed().as_secs_f64().into())]);
        std::thread::sleep(SETTLE);
        let restored = usage(second.id())?;
        // A peer cannot fork, so its restore stands for both.
        figures.extend(
            FORKED.into_iter().zip(of_a_fork.unwrap_or(restored.clone())).chain(RESTORED.into_iter().zip(restored)),
        );
        second.shell("pattern check /tmp/data 8")?;
        [state, memory].iter().for_each(|path| process::remove_temporary(path));
        Ok(figures)
    }

    pub fn restored(&self) -> Result<Vec<Row>> {
        let runs = self.contest(&|who| self.restore_run(who), None)?;
        let units = ["threads", "descriptors", "MiB"];
        let rows = [("restore-response", "s")]
            .into_iter()
            .chain(RESTORED.into_iter().zip(units))
            .chain(FORKED.into_iter().zip(units));
        let row = |(name, unit)| {
            let row = self.row(&runs, name, 1, (unit, Better::Lower));
            if unit == "MiB" { self.at_least(row, 1.0) } else { row }
        };
        Ok(rows.map(row).collect())
    }
}
