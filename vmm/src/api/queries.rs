//! What each `GET` answers.

use anyhow::Result;

use super::content::Json;
use super::prometheus::{self, Exposition};
use super::replies::*;
use super::{FIRECRACKER_VERSION, Monitor};
use crate::config::{BalloonConfig, MemoryConfig};
use crate::vm::Demand;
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
        share_mib: memory.share().map(ByteSize::mib),
        auto_size,
        ..MemoryReport::default()
    }
}

pub(super) fn instance(monitor: &Monitor) -> Result<Json<Instance>> {
    let halted = monitor.vm().map(|vm| (vm.is_paused() || monitor.is_handing_over(), vm.stall().is_some())).ok();
    Ok(Json(Instance {
        app_name: "Bellows",
        id: monitor.id.clone(),
        state: halted.map_or(State::NotStarted, |it| if it == (false, false) { State::Running } else { State::Paused }),
        vmm_version: FIRECRACKER_VERSION,
        resumes_by_itself: halted == Some((false, true)),
    }))
}

pub(super) fn version(_: &Monitor) -> Result<Json<Versions>> {
    Ok(Json(Versions { firecracker_version: FIRECRACKER_VERSION, bellows_version: env!("CARGO_PKG_VERSION") }))
}

pub(super) fn hinting(monitor: &Monitor) -> Result<Json<HintingStatus>> {
    let (host_cmd, guest_cmd) = monitor.vm()?.hinting()?.commands();
    Ok(Json(HintingStatus { host_cmd, guest_cmd }))
}

pub(super) fn config(monitor: &Monitor) -> Result<Json<WholeConfig>> {
    Ok(Json(WholeConfig(monitor.config().to_json())))
}

pub(super) fn balloon(monitor: &Monitor) -> Result<Json<BalloonConfig>> {
    Ok(Json(monitor.config().balloon.ok_or(Error::NoDevice("balloon"))?))
}

pub(super) fn balloon_statistics(monitor: &Monitor) -> Result<Json<BalloonStatistics>> {
    let vm = monitor.vm()?;
    let (statistics, target, actual) = (vm.latest_statistics()?, vm.balloon()?.target(), vm.balloon()?.actual());
    Ok(Json(BalloonStatistics {
        target_pages: target.pages(),
        actual_pages: actual.pages(),
        target_mib: target.mib(),
        actual_mib: actual.mib(),
        figures: statistics.iter().collect(),
    }))
}

pub(super) fn hotplug(monitor: &Monitor) -> Result<Json<HotplugStatus>> {
    let vm = monitor.vm()?;
    let hotplug = vm.hotplug()?;
    let section = vm.config().hotplug.expect("the device has its section");
    Ok(Json(HotplugStatus {
        total_size_mib: section.total_size_mib,
        block_size_mib: section.block_size_mib,
        slot_size_mib: section.slot_size_mib,
        plugged_size_mib: hotplug.plugged().mib(),
        requested_size_mib: hotplug.requested().mib(),
    }))
}

pub(super) fn vcpus(monitor: &Monitor) -> Result<Json<VcpuStatus>> {
    let vm = monitor.vm()?;
    let (plugged_vcpu_count, config) = (vm.plugged_vcpus()?, vm.config());
    Ok(Json(VcpuStatus {
        max_vcpu_count: config.most_vcpus(),
        plugged_vcpu_count,
        requested_vcpu_count: config.machine.vcpu_count,
    }))
}

pub(super) fn copy_progress(monitor: &Monitor) -> Result<Json<CopyProgress>> {
    let (done, total) = monitor.vm()?.copy_progress();
    Ok(Json(CopyProgress { done_bytes: done.bytes(), total_bytes: total.bytes() }))
}

pub(super) fn memory(monitor: &Monitor) -> Result<Json<MemoryStatus>> {
    let (config, vm) = (monitor.config(), monitor.vm().ok());
    let report = vm.as_ref().map_or_else(|| Ok(settings(config.memory)), |vm| vm.memory())?;
    let stall = vm.and_then(|vm| vm.stall()).map(|cause| cause.to_string());
    let cold_path = config.cold_path.map(|path| path.to_string_lossy().into());
    Ok(Json(MemoryStatus { report: MemoryReport { stalled: stall.is_some(), ..report }, stall, cold_path }))
}

pub(super) fn demand(monitor: &Monitor) -> Result<Json<Demand>> {
    Ok(Json(monitor.vm().map_or_else(|_| Ok(Demand::of(&monitor.config())), |vm| vm.demand())?))
}

pub(super) fn memory_metrics(monitor: &Monitor) -> Result<Exposition> {
    let vm = monitor.vm()?;
    Ok(prometheus::render(&monitor.id, &vm.memory()?, &vm.memory_map()?, &vm.arenas()))
}
