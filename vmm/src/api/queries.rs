//! What each `GET` answers.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::routes::unknown;
use super::{FIRECRACKER_VERSION, Monitor, prometheus};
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

/// A string stands for Prometheus' text.
pub(super) fn get(monitor: &Monitor, path: &str) -> Result<Value> {
    Ok(match path {
        "/" => {
            let halted = monitor.vm().map(|vm| (vm.is_paused(), vm.stall().is_some())).ok();
            let state = halted.map_or("Not started", |it| if it == (false, false) { "Running" } else { "Paused" });
            let mut about =
                json!({ "app_name": "Bellows", "id": monitor.id, "state": state, "vmm_version": FIRECRACKER_VERSION });
            if halted == Some((false, true)) {
                about["resumes_by_itself"] = true.into();
            }
            about
        }
        "/version" => {
            json!({ "firecracker_version": FIRECRACKER_VERSION, "bellows_version": env!("CARGO_PKG_VERSION") })
        }
        "/vm/config" => monitor.config().to_json(),
        "/machine-config" => json!(monitor.config().machine),
        "/balloon" => json!(monitor.config().balloon.ok_or(Error::NoDevice("balloon"))?),
        "/balloon/statistics" => {
            let vm = monitor.vm()?;
            let (statistics, target, actual) =
                (vm.balloon_statistics()?, vm.balloon()?.target(), vm.balloon()?.actual());
            let sizes = [
                ("target_pages", target.pages()),
                ("actual_pages", actual.pages()),
                ("target_mib", target.mib()),
                ("actual_mib", actual.mib()),
            ];
            sizes.into_iter().chain(statistics.iter()).collect()
        }
        "/hotplug/memory" => {
            let vm = monitor.vm()?;
            let (hotplug, mut status) = (vm.hotplug()?, json!(vm.config().hotplug));
            status["plugged_size_mib"] = hotplug.plugged().mib().into();
            status["requested_size_mib"] = hotplug.requested().mib().into();
            status
        }
        "/snapshot/progress" => {
            let (done, total) = monitor.vm()?.copy_progress();
            json!({ "done_bytes": done.bytes(), "total_bytes": total.bytes() })
        }
        "/memory" => {
            let (config, vm) = (monitor.config(), monitor.vm().ok());
            let mut reply = json!(vm.as_ref().map_or_else(|| Ok(settings(config.memory)), |vm| vm.memory())?);
            let stall = vm.and_then(|vm| vm.stall());
            (reply["stalled"], reply["stall"]) = (stall.is_some().into(), stall.map(|cause| cause.to_string()).into());
            reply["cold_path"] = config.cold_path.as_deref().map(Path::to_string_lossy).into();
            reply
        }
        "/memory/map" => json!(monitor.vm()?.memory_map()?),
        "/memory/arenas" => json!(monitor.vm()?.arenas()),
        "/memory/metrics" => {
            let vm = monitor.vm()?;
            prometheus::render(&monitor.id, &vm.memory()?, &vm.memory_map()?, &vm.arenas()).into()
        }
        _ => return Err(unknown("GET", path)),
    })
}
