//! The bodies of replies, where they are no section of the configuration. Their comments are the API's description.

use std::collections::BTreeMap;

use bellows_devices::balloon::Statistics;
use schemars::{JsonSchema, Schema};
use serde::Serialize;
use serde_json::{Value, json};

use crate::MemoryReport;
use crate::config::Sections;

#[derive(Serialize, JsonSchema)]
pub(super) struct Instance {
    pub(super) app_name: &'static str,
    pub(super) id: String,
    pub(super) state: State,
    /// The release of Firecracker whose API this is.
    pub(super) vmm_version: &'static str,
    /// Present while only the cold store has the VM paused.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) resumes_by_itself: bool,
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
pub(super) enum State {
    #[serde(rename = "Not started")]
    NotStarted,
    Running,
    Paused,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct HintingStatus {
    /// The number of the run that was asked for, 1 once the guest may use the pages again, and 0 before any run.
    pub(super) host_cmd: u32,
    /// The number of the run that the guest is in, or 0 once its hints have ended and been freed.
    pub(super) guest_cmd: Option<u32>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Versions {
    pub(super) firecracker_version: &'static str,
    pub(super) bellows_version: &'static str,
}

#[derive(Serialize, JsonSchema)]
#[serde(transparent)]
#[schemars(inline)]
pub(super) struct WholeConfig(#[schemars(with = "Sections")] pub(super) Value);

/// The balloon's size, and those figures that the guest has sent. Its amounts are bytes.
#[derive(Serialize, JsonSchema)]
#[schemars(transform = name_figures)]
pub(super) struct BalloonStatistics {
    pub(super) target_pages: u64,
    pub(super) actual_pages: u64,
    pub(super) target_mib: u64,
    pub(super) actual_mib: u64,
    #[serde(flatten)]
    #[schemars(skip)]
    pub(super) figures: BTreeMap<&'static str, u64>,
}

fn name_figures(schema: &mut Schema) {
    let fields = &mut schema.ensure_object()["properties"];
    Statistics::NAMES.into_iter().for_each(|name| fields[name] = json!({ "type": "integer", "format": "int64" }));
}

#[derive(Serialize, JsonSchema)]
pub(super) struct HotplugStatus {
    pub(super) total_size_mib: u64,
    pub(super) block_size_mib: u64,
    pub(super) slot_size_mib: u64,
    pub(super) plugged_size_mib: u64,
    pub(super) requested_size_mib: u64,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct VcpuStatus {
    pub(super) max_vcpu_count: u32,
    /// Those that the guest has taken, and not let go of.
    pub(super) plugged_vcpu_count: u32,
    pub(super) requested_vcpu_count: u32,
}

/// The figures agree with each other only at rest.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "MemoryReport")]
pub(super) struct MemoryStatus {
    #[serde(flatten)]
    pub(super) report: MemoryReport,
    /// Why the cold store has paused the VM.
    pub(super) stall: Option<String>,
    pub(super) cold_path: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct CopyProgress {
    pub(super) done_bytes: u64,
    pub(super) total_bytes: u64,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Reclaimed {
    pub(super) freed_bytes: u64,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Hibernated {
    pub(super) evicted_bytes: u64,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct SavedWorkingSet {
    pub(super) working_set_bytes: u64,
}
