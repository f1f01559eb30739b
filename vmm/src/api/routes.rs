//! What each route does. A refusal changes nothing.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, anyhow, bail, ensure};
use guest_mm::ByteSize;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::{Monitor, queries};
use crate::config::*;
use crate::process;
use crate::snapshot::Fork;
use crate::vm::open_sink;

/// Firecracker's other routes, by how their path starts, and the feature behind each.
const ABSENT: [(&str, &str); 4] =
    [("/balloon/hinting", "free page hinting"), ("/cpu-config", "CPU templates"), ("/mmds", "MMDS"), ("/pmem", "pmem")];
/// The fields that Firecracker has deprecated, by their route.
const DEPRECATED: [(&str, &str); 4] = [
    ("/machine-config", "cpu_template"),
    ("/vsock", "vsock_id"),
    ("/snapshot/load", "mem_file_path"),
    ("/snapshot/load", "enable_diff_snapshots"),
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

#[derive(Deserialize)]
enum Action {
    InstanceStart,
    FlushMetrics,
    SendCtrlAltDel,
    Stop,
}

#[derive(Deserialize)]
enum RunState {
    Paused,
    Resumed,
}

pub(super) struct Reply {
    pub(super) body: Result<Option<Value>>,
    pub(super) is_deprecated: bool,
}

/// Whether the call takes no time, whatever the guest and the host's disks do.
pub(super) fn is_instant(monitor: &Monitor, method: &str, path: &str) -> bool {
    monitor.is_settled() && method == "GET" && !path.trim_matches('/').starts_with("memory")
}

/// Makes a call, and counts it.
pub(super) fn call(monitor: &Monitor, method: &str, path: &str, body: &[u8]) -> Reply {
    let path = format!("/{}", path.trim_matches('/'));
    let has = |field: &str| from_json::<Value>(body).is_ok_and(|fields| !fields[field].is_null());
    let deprecated = DEPRECATED.into_iter().find(|&(route, field)| route == path && has(field));
    let body = route(monitor, method, &path, body);
    let mut metrics = monitor.metrics.lock();
    metrics.count_calls(&method.to_lowercase(), path.split('/').nth(1).unwrap_or_default(), 1, body.is_err().into());
    if let Some((_, field)) = deprecated {
        tracing::warn!("{method} {path}: the field {field} is deprecated");
        metrics.add("deprecated_api", "deprecated_http_api_calls", 1);
    }
    Reply { body, is_deprecated: deprecated.is_some() }
}

/// Returns the reply's body, if it has one.
fn route(monitor: &Monitor, method: &str, path: &str, body: &[u8]) -> Result<Option<Value>> {
    if let Some((kind @ ("drives" | "network-interfaces"), id)) = path[1..].split_once('/') {
        return route_device(monitor, method, kind, id, body).map(|()| None);
    }
    match (method, path) {
        ("GET", path) => return queries::get(monitor, path).map(Some),
        ("PUT", "/memory/reclaim") => {
            no_fields(body)?;
            return Ok(Some(json!({ "freed_bytes": monitor.vm()?.reclaim()?.bytes() })));
        }
        ("PUT", "/memory/hibernate") => {
            no_fields(body)?;
            process::outlive_file_size_limit();
            let evicted = monitor.vm()?.hibernate()?;
            crate::process::trim();
            return Ok(Some(json!({ "evicted_bytes": evicted.bytes() })));
        }
        ("PUT", "/fork") => return from_json::<Fork>(body)?.perform(&*monitor.vm()?, &monitor.id).map(Some),
        ("PUT", "/snapshot/working-set") => {
            let size = monitor.vm()?.save_working_set(&field!(body, working_set_path: PathBuf))?;
            return Ok(Some(json!({ "working_set_bytes": size.bytes() })));
        }
        ("PUT", "/snapshot/create") => {
            let request: SnapshotCreate = from_json(body)?;
            let name = if request.snapshot_type == SnapshotType::Diff {
                "diff_create_snapshot"
            } else {
                "full_create_snapshot"
            };
            timed(monitor, name, || Ok(monitor.vm()?.save(&request)?))?
        }
        ("PUT", "/snapshot/load") => timed(monitor, "load_snapshot", || monitor.restore(&from_json(body)?))?,
        ("PUT", "/actions") => match field!(body, action_type: Action) {
            Action::InstanceStart => monitor.start()?,
            Action::Stop => monitor.vm()?.stop(),
            Action::FlushMetrics => monitor.flush_metrics()?,
            Action::SendCtrlAltDel => monitor.vm()?.send_ctrl_alt_del()?,
        },
        ("PUT", "/boot-source") => monitor.configure(|config| {
            config.boot_source = from_json::<BootSource>(body)?;
            // The memory size may still change, so whether the images fit is for the start to say.
            Ok(config.boot_source.check()?)
        })?,
        ("PUT", "/machine-config") => put(monitor, body, |config, section| config.machine = section)?,
        ("PUT", "/balloon") => put(monitor, body, |config, section| config.balloon = Some(section))?,
        ("PUT", "/hotplug/memory") => put(monitor, body, |config, section| config.hotplug = Some(section))?,
        ("PUT", "/memory") => {
            put(monitor, body, |config, section: MemorySection| (config.memory, config.cold_path) = section.split())?
        }
        ("PUT", "/vsock") => put(monitor, body, |config, section| config.vsock = Some(section))?,
        ("PUT", "/entropy") => put(monitor, body, |config, section| config.entropy = Some(section))?,
        ("PUT", "/serial") => monitor.configure(|config| {
            let section: &SerialConfig = config.serial.insert(from_json(body)?);
            Ok(section.serial_out_path.iter().try_for_each(|path| open_sink("console", path).map(drop))?)
        })?,
        ("PUT", "/logger") => monitor.set_logger(from_json(body)?)?,
        ("PUT", "/metrics") => monitor.set_metrics(from_json(body)?)?,
        ("PUT" | "PATCH", "/drives" | "/network-interfaces") => bail!("the path must end in an id, as in {path}/NAME"),
        ("PATCH", "/machine-config") => monitor.configure(|config| patch_machine(config, body))?,
        ("PATCH", "/vm") => set_state(monitor, field!(body, state: RunState))?,
        ("PATCH", "/balloon") => monitor.vm()?.set_balloon(ByteSize::from_mib(field!(body, amount_mib: u32).into()))?,
        ("PATCH", "/balloon/statistics") => {
            monitor.vm()?.set_statistics_interval(field!(body, stats_polling_interval_s: u16))?
        }
        ("PATCH", "/hotplug/memory") => {
            monitor.vm()?.set_hotplug(ByteSize::from_mib(field!(body, requested_size_mib: u32).into()))?;
        }
        ("PATCH", "/memory") => {
            let update: MemoryUpdate = from_json(body)?;
            match monitor.vm() {
                Ok(vm) => vm.update_memory(&update)?,
                Err(_) => monitor.configure(|config| Ok(update.apply(&mut config.memory)?))?,
            }
        }
        (method, path) => return Err(unknown(method, path)),
    }
    Ok(None)
}

fn no_fields(body: &[u8]) -> Result<()> {
    ensure!(body.is_empty() || from_json::<Map<_, _>>(body)?.is_empty(), "this call takes no fields");
    Ok(())
}

/// The routes that have an id in their path.
fn route_device(monitor: &Monitor, method: &str, kind: &str, id: &str, body: &[u8]) -> Result<()> {
    let check = |given: &str| {
        ensure!(given == id, "the path has the id {id:?} and the body {given:?}: make them the same");
        Ok(())
    };
    match (method, kind) {
        ("PUT" | "DELETE", _) if method == "DELETE" || monitor.vm().is_ok() => {
            bail!("Bellows does not support PCI, without which no device is removed, or added after the VM has started")
        }
        ("PUT", "drives") => monitor.configure(|config| {
            let drive: DriveConfig = from_json(body)?;
            check(&drive.drive_id)?;
            replace(&mut config.drives, drive.clone(), |old| old.drive_id == id);
            Ok(config.check().and_then(|()| drive.open()).map(drop)?)
        }),
        ("PUT", _) => monitor.configure(|config| {
            let interface: NetworkConfig = from_json(body)?;
            check(&interface.iface_id)
                .map(|()| replace(&mut config.network_interfaces, interface, |old| old.iface_id == id))
        }),
        ("PATCH", "drives") => {
            let update: DriveUpdate = from_json(body)?;
            check(&update.drive_id).and_then(|()| Ok(monitor.vm()?.update_drive(&update)?))
        }
        ("PATCH", _) => {
            let update: NetworkUpdate = from_json(body)?;
            check(&update.iface_id).and_then(|()| Ok(monitor.vm()?.update_network_interface(&update)?))
        }
        _ => Err(unknown(method, &format!("/{kind}/{id}"))),
    }
}

/// In the place of the section that it replaces, or else last.
fn replace<T>(sections: &mut Vec<T>, section: T, is_old: impl Fn(&T) -> bool) {
    match sections.iter().position(is_old) {
        Some(place) => sections[place] = section,
        None => sections.push(section),
    }
}

/// If `work` succeeds, its time goes into the metrics.
fn timed(monitor: &Monitor, name: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    work().map(|()| monitor.metrics.lock().set("latencies_us", name, start.elapsed()))
}

fn set_state(monitor: &Monitor, state: RunState) -> Result<()> {
    match state {
        RunState::Paused => timed(monitor, "pause_vm", || Ok(monitor.vm()?.pause()?)),
        RunState::Resumed => timed(monitor, "resume_vm", || monitor.vm().map(|vm| vm.resume())),
    }
}

pub(super) fn unknown(method: &str, path: &str) -> anyhow::Error {
    let is_under = |start| path.strip_prefix(start).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
    match ABSENT.into_iter().find(|&(start, _)| is_under(start)) {
        Some((start, feature)) => anyhow!("Bellows does not support {feature} ({start})"),
        None => anyhow!("Invalid request method and/or path: {method} {path}"),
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
