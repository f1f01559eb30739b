//! What each `GET` answers.

use anyhow::Result;
use serde_json::{Value, json};

use super::routes::unknown;
use super::{FIRECRACKER_VERSION, Monitor};
use crate::config::MemoryConfig;
use crate::{Error, MemoryReport};

pub(super) fn get(monitor: &Monitor, path: &str) -> Result<Value> {
    Ok(match path {
        "/" => {
            let state = monitor.vm().map_or("Not started", |vm| if vm.is_paused() { "Paused" } else { "Running" });
            json!({ "app_name": "Bellows", "id": monitor.id, "state": state, "vmm_version": FIRECRACKER_VERSION })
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
        "/memory" => match monitor.vm() {
            Ok(vm) => json!(vm.memory()?),
            Err(_) => {
                let MemoryConfig { index, paging, pager_threads, hotplug_devices, pool_mib } = monitor.config().memory;
                json!(MemoryReport {
                    index,
                    paging,
                    pager_threads,
                    hotplug_devices,
                    pool_mib,
                    ..MemoryReport::default()
                })
            }
        },
        _ => return Err(unknown("GET", path)),
    })
}
