//! The calls that start, stop, resize and copy a VM.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use bellows_confine::process;
use guest_mm::ByteSize;
use schemars::JsonSchema;
use serde::Deserialize;

use super::Monitor;
use super::content::Json;
use super::replies::{Hibernated, Reclaimed, SavedWorkingSet};
use super::route::Call;
use crate::config::{SnapshotCreate, SnapshotLoad, SnapshotRollback, SnapshotType, from_json};
use crate::snapshot::{Fork, Forked};

/// Declares a body that has exactly one field.
macro_rules! body {
    ($body:ident { $field:ident: $kind:ty }) => {
        #[derive(Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub(super) struct $body {
            $field: $kind,
        }
    };
}

body!(Act { action_type: Action });
body!(SetState { state: RunState });
body!(SetBalloon { amount_mib: u32 });
body!(SetInterval { stats_polling_interval_s: u16 });
body!(SetHotplug { requested_size_mib: u32 });
body!(SetVcpus { requested_vcpu_count: u32 });
body!(SaveWorkingSet { working_set_path: PathBuf });

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct StartHinting {
    /// Otherwise the guest keeps the pages free until the run is stopped.
    #[schemars(extend("default" = true))]
    acknowledge_on_stop: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
enum Action {
    InstanceStart,
    FlushMetrics,
    SendCtrlAltDel,
    Stop,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
enum RunState {
    Paused,
    Resumed,
}

pub(super) fn is_stop(body: &[u8]) -> bool {
    matches!(from_json(body), Ok(Act { action_type: Action::Stop }))
}

pub(super) fn act(call: Call<Act>) -> Result<()> {
    let monitor = call.monitor;
    match call.body()?.action_type {
        Action::InstanceStart => monitor.start(),
        Action::Stop => {
            ensure!(
                !monitor.migration().is_some_and(|migration| migration.is_needed_there()),
                "the guest has moved, and would be lost without the memory that is still here. This monitor ends by itself once \
                 that is copied: see `bellows migrate --status`, or kill it to give the guest up"
            );
            monitor.stop();
            Ok(())
        }
        Action::FlushMetrics => monitor.flush_metrics(),
        Action::SendCtrlAltDel => Ok(monitor.vm()?.send_ctrl_alt_del()?),
    }
}

pub(super) fn set_state(call: Call<SetState>) -> Result<()> {
    let monitor = call.monitor;
    match call.body()?.state {
        RunState::Paused => timed(monitor, "pause_vm", || Ok(monitor.vm()?.pause()?)),
        RunState::Resumed => timed(monitor, "resume_vm", || Ok(monitor.vm()?.try_resume()?)),
    }
}

pub(super) fn set_balloon(call: Call<SetBalloon>) -> Result<()> {
    Ok(call.monitor.vm()?.set_balloon(ByteSize::from_mib(call.body()?.amount_mib.into()))?)
}

pub(super) fn set_statistics_interval(call: Call<SetInterval>) -> Result<()> {
    Ok(call.monitor.vm()?.set_statistics_interval(call.body()?.stats_polling_interval_s)?)
}

pub(super) fn start_hinting(call: Call<StartHinting>) -> Result<()> {
    let acknowledges = call.body()?.acknowledge_on_stop.unwrap_or(true);
    Ok(call.monitor.vm()?.start_hinting(acknowledges)?)
}

pub(super) fn stop_hinting(monitor: &Monitor) -> Result<()> {
    Ok(monitor.vm()?.hinting().map(|hinting| hinting.stop())?)
}

pub(super) fn set_vcpus(call: Call<SetVcpus>) -> Result<()> {
    Ok(call.monitor.vm()?.set_vcpus(call.body()?.requested_vcpu_count)?)
}

pub(super) fn set_hotplug(call: Call<SetHotplug>) -> Result<()> {
    Ok(call.monitor.vm()?.set_hotplug(ByteSize::from_mib(call.body()?.requested_size_mib.into()))?)
}

pub(super) fn reclaim(monitor: &Monitor) -> Result<Json<Reclaimed>> {
    Ok(Json(Reclaimed { freed_bytes: monitor.vm()?.reclaim()?.bytes() }))
}

pub(super) fn hibernate(monitor: &Monitor) -> Result<Json<Hibernated>> {
    let evicted = monitor.vm()?.hibernate()?;
    process::trim();
    Ok(Json(Hibernated { evicted_bytes: evicted.bytes() }))
}

pub(super) fn save(call: Call<SnapshotCreate>) -> Result<()> {
    let request = call.body()?;
    let is_diff = request.snapshot_type == SnapshotType::Diff;
    let name = if is_diff { "diff_create_snapshot" } else { "full_create_snapshot" };
    timed(call.monitor, name, || Ok(call.monitor.vm()?.save_for(&request, || !call.caller.has_gone())?))
}

pub(super) fn restore(call: Call<SnapshotLoad>) -> Result<()> {
    timed(call.monitor, "load_snapshot", || call.monitor.restore(&call.body()?))
}

pub(super) fn save_working_set(call: Call<SaveWorkingSet>) -> Result<Json<SavedWorkingSet>> {
    let size = call.monitor.vm()?.save_working_set(&call.body()?.working_set_path)?;
    Ok(Json(SavedWorkingSet { working_set_bytes: size.bytes() }))
}

pub(super) fn fork(call: Call<Fork>) -> Result<Json<Forked>> {
    let caller = call.caller.clone();
    call.body()?.perform(call.monitor.vm()?, call.monitor.id.clone(), move || !caller.has_gone()).map(Json)
}

pub(super) fn roll_back(call: Call<SnapshotRollback>) -> Result<()> {
    let request = call.body()?;
    call.monitor.succession("rolled back", "load the snapshot in a new process")?.roll_back(&request)
}

/// If `work` succeeds, its time goes into the metrics.
fn timed(monitor: &Monitor, name: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    work().map(|()| monitor.metrics.set("latencies_us", name, start.elapsed()))
}
