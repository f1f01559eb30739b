//! The calls on what the guest reads from its metadata service.

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::Monitor;
use super::content::Json;
use super::route::Call;
use crate::Metadata;

/// What the guest can read. It is usually an object, and may be any JSON.
#[derive(Deserialize, Serialize, JsonSchema)]
#[schemars(rename = "Metadata")]
pub(super) struct Document(#[schemars(with = "Map<String, Value>")] Value);

/// Once the VM has started without the service, no guest could read it.
fn store(monitor: &Monitor) -> Result<&Metadata> {
    let is_served = monitor.vm().is_err() || monitor.config().mmds.is_some();
    ensure!(is_served, "this VM has started without MMDS: PUT /mmds/config before the boot");
    Ok(&monitor.metadata)
}

pub(super) fn get(monitor: &Monitor) -> Result<Json<Document>> {
    let document = store(monitor)?.get().filter(|document| !document.is_null());
    Ok(Json(Document(document.map_or(json!({}), |document| Value::clone(&document)))))
}

pub(super) fn put(call: Call<Document>) -> Result<()> {
    Ok(store(call.monitor)?.put(call.any_json()?)?)
}

pub(super) fn patch(call: Call<Document>) -> Result<()> {
    Ok(store(call.monitor)?.patch(&call.any_json()?)?)
}
