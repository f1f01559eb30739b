//! What each route does. A refusal changes nothing.

use anyhow::{Result, bail, ensure};
use guest_mm::ByteSize;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::Monitor;
use crate::config::{BootSource, MemoryConfig, VmConfig, from_json};
use crate::{Error, MemoryReport};

/// The release of Firecracker whose API this is. Clients compare it to choose their calls.
const FIRECRACKER_VERSION: &str = "1.17.0";
/// Firecracker's other routes, by how their path starts.
const ABSENT: [&str; 12] = [
    "/balloon/hinting",
    "/cpu-config",
    "/drives",
    "/entropy",
    "/logger",
    "/metrics",
    "/mmds",
    "/network-interfaces",
    "/pmem",
    "/serial",
    "/snapshot",
    "/vsock",
];

/// Parses a body that has exactly one field.
macro_rules! field {
    ($body:expr, $name:ident: $kind:ty) => {{
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Body {
            $name: $kind,
        }
        from_json::<Body>($body)?.$name
    }};
}

#[derive(Debug, Deserialize)]
enum Action {
    InstanceStart,
    FlushMetrics,
    SendCtrlAltDel,
}

#[derive(Deserialize)]
enum RunState {
    Paused,
    Resumed,
}

/// Returns the reply's body, if it has one.
pub(super) fn route(monitor: &Monitor, method: &str, path: &str, body: &[u8]) -> Result<Option<Value>> {
    let path = format!("/{}", path.trim_matches('/'));
    match (method, path.as_str()) {
        ("GET", path) => return get(monitor, path).map(Some),
        ("PUT", "/memory/reclaim") => {
            ensure!(body.is_empty() || from_json::<Map<_, _>>(body)?.is_empty(), "this call takes no fields");
            return Ok(Some(json!({ "freed_bytes": monitor.vm()?.reclaim()?.bytes() })));
        }
        ("PUT", "/actions") => match field!(body, action_type: Action) {
            Action::InstanceStart => monitor.start()?,
            other => bail!("Bellows does not support the action {other:?}"),
        },
        ("PUT", "/boot-source") => monitor.configure(|config| {
            config.boot_source = from_json::<BootSource>(body)?;
            // The memory size may still change, so whether the images fit is for the start to say.
            Ok(config.boot_source.check()?)
        })?,
        ("PUT", "/machine-config") => put(monitor, body, |config, section| config.machine = section)?,
        ("PUT", "/balloon") => put(monitor, body, |config, section| config.balloon = Some(section))?,
        ("PUT", "/hotplug/memory") => put(monitor, body, |config, section| config.hotplug = Some(section))?,
        ("PUT", "/memory") => put(monitor, body, |config, section| config.memory = section)?,
        ("PATCH", "/machine-config") => monitor.configure(|config| patch_machine(config, body))?,
        ("PATCH", "/vm") => match field!(body, state: RunState) {
            RunState::Paused => monitor.vm()?.pause()?,
            RunState::Resumed => monitor.vm()?.resume(),
        },
        ("PATCH", "/balloon") => monitor.vm()?.set_balloon(ByteSize::from_mib(field!(body, amount_mib: u32).into()))?,
        ("PATCH", "/balloon/statistics") => {
            monitor.vm()?.set_statistics_interval(field!(body, stats_polling_interval_s: u16))?
        }
        ("PATCH", "/hotplug/memory") => {
            monitor.vm()?.set_hotplug(ByteSize::from_mib(field!(body, requested_size_mib: u32).into()))?;
        }
        ("PATCH", "/memory") => bail!("no setting of /memory can be changed in place: PUT it before the VM starts"),
        (method, path) => return Err(unknown(method, path)),
    }
    Ok(None)
}

fn unknown(method: &str, path: &str) -> anyhow::Error {
    match ABSENT
        .into_iter()
        .find(|start| path.strip_prefix(start).is_some_and(|rest| rest.is_empty() || rest.starts_with('/')))
    {
        Some(start) => anyhow::anyhow!("Bellows does not support {start}"),
        None => anyhow::anyhow!("Invalid request method and/or path: {method} {path}"),
    }
}

fn put<T: DeserializeOwned>(monitor: &Monitor, body: &[u8], set: impl FnOnce(&mut VmConfig, T)) -> Result<()> {
    monitor.configure(|config| Ok(from_json(body).map(|section| set(config, section))?))
}

fn patch_machine(config: &mut VmConfig, body: &[u8]) -> Result<()> {
    let mut fields: Map<String, Value> = from_json(body)?;
    fields.retain(|_, value| !value.is_null());
    ensure!(!fields.is_empty(), "the body names nothing to change");
    let mut section = json!(config.machine);
    fields.into_iter().for_each(|(name, value)| section[name] = value);
    config.machine = serde_path_to_error::deserialize(section)?;
    Ok(())
}

fn get(monitor: &Monitor, path: &str) -> Result<Value> {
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
