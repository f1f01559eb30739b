//! What each `GET` answers.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::prometheus::{self, Exposition};
use super::{FIRECRACKER_VERSION, Monitor};
use crate::config::MemoryConfig;
use crate::{ByteSize, Error, MemoryReport};

/// All that there is to report before the VM starts.
fn settings(memory: MemoryConfig) -> MemoryReport {
    let MemoryConfig { index, paging, pager_threads, hotplug_devices, pool_mib, auto_size, .. } = memory;
    let limit_mib = memory.limit().map(ByteSize::mib);
    MemoryReport {
        index,
        paging,
        pager_threads,
        hotplug_devices,
        pool_mib,
        limit_mib,
        auto_size,
        ..MemoryReport::default()
    }
}

pub(super) fn instance(monitor: &Monitor) -> Result<Value> {
    let halted = monitor.vm().map(|vm| (vm.is_paused(), vm.stall().is_some())).ok();
    let state = halted.map_or("Not started", |it| if it == (false, false) { "Running" } else { "Paused" });
    let mut about =
        json!({ "app_name": "Bellows", "id": monitor.id, "state": state, "vmm_version": FIRECRACKER_VERSION });
    if halted == Some((false, true)) {
        about["resumes_by_itself"] = true.into();
    }
    Ok(about)
}

pub(super) fn version(_: &Monitor) -> Result<Value> {
    Ok(json!({ "firecracker_version": FIRECRACKER_VERSION, "bellows_version": env!("CARGO_PKG_VERSION") }))
}

pub(super) fn balloon(monitor: &Monitor) -> Result<Value> {
    Ok(json!(monitor.config().balloon.ok_or(Error::NoDevice("balloon"))?))
}

pub(super) fn balloon_statistics(monitor: &Monitor) -> Result<Value> {
    let vm = monitor.vm()?;
    let (statistics, target, actual) = (vm.balloon_statistics()?, vm.balloon()?.target(), vm.balloon()?.actual());
    let sizes = [
        ("target_pages", target.pages()),
        ("actual_pages", actual.pages()),
        ("target_mib", target.mib()),
        ("actual_mib", actual.mib()),
    ];
    Ok(sizes.into_iter().chain(statistics.iter()).collect())
}

pub(super) fn hotplug(monitor: &Monitor) -> Result<Value> {
    let vm = monitor.vm()?;
    let (hotplug, mut status) = (vm.hotplug()?, json!(vm.config().hotplug));
    status["plugged_size_mib"] = hotplug.plugged().mib().into();
    status["requested_size_mib"] = hotplug.requested().mib().into();
    Ok(status)
}

pub(super) fn copy_progress(monitor: &Monitor) -> Result<Value> {
    let (done, total) = monitor.vm()?.copy_progress();
    Ok(json!({ "done_bytes": done.bytes(), "total_bytes": total.bytes() }))
}

pub(super) fn memory(monitor: &Monitor) -> Result<Value> {
    let (config, vm) = (monitor.config(), monitor.vm().ok());
    let mut reply = json!(vm.as_ref().map_or_else(|| Ok(settings(config.memory)), |vm| vm.memory())?);
    let stall = vm.and_then(|vm| vm.stall());
    (reply["stalled"], reply["stall"]) = (stall.is_some().into(), stall.map(|cause| cause.to_string()).into());
    reply["cold_path"] = config.cold_path.as_deref().map(Path::to_string_lossy).into();
    Ok(reply)
}

pub(super) fn memory_metrics(monitor: &Monitor) -> Result<Exposition> {
    let vm = monitor.vm()?;
    Ok(prometheus::render(&monitor.id, &vm.memory()?, &vm.memory_map()?, &vm.arenas()))
}
