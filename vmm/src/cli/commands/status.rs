//! `bellows status`.

use anyhow::Result;
use bellows_client::{Client, Silent};
use bellows_confine::process::{self, one_line};
use guest_mm::ByteSize;
use serde_json::{Value, json};

use super::arguments::Selector;
use super::survey::{self, survey};
use super::{FAILED, limit, pool, print};
use crate::MemoryReport;

/// A VM that does not answer keeps no other from being shown.
pub(super) fn status(selector: &Selector, as_json: bool) -> Result<u8> {
    let (mut exit_status, mut all) = (0, Vec::new());
    let ask =
        |(_, api): &(String, Client)| Ok([api.greet(survey::TIMEOUT)?, api.get("/vm/config")?, api.get("/memory")?]);
    survey(&selector.all()?, ask, |(name, api), answers: Result<_>| {
        let Err(error) = answers.and_then(|answers| show(api, answers, as_json)).map(|it| all.push(it)) else { return };
        exit_status = FAILED;
        match error.downcast_ref::<Silent>() {
            Some(cause) if as_json => print(
                json!({ "id": name, "state": "Silent", "api_sock": api.0.to_string_lossy(), "cause": cause.to_string() }),
            ),
            Some(cause) => print(format_args!("{name}: silent, since {cause}")),
            None => process::notice(one_line(&*error)),
        }
    });
    if !as_json {
        (all.len() > 1).then(|| print(totals(&all)));
        pool::summary().inspect(|line| print(line));
    }
    Ok(exit_status)
}

fn show(api: &Client, [about, config, memory]: [Value; 3], as_json: bool) -> Result<MemoryReport> {
    if as_json {
        print(
            json!({ "id": about["id"], "state": about["state"], "api_sock": api.0.to_string_lossy(), "memory": memory }),
        );
        return Ok(MemoryReport::default());
    }
    let stall = memory["stall"].as_str().map(|cause| ("paused", format!("since {cause}")));
    let memory: MemoryReport = serde_json::from_value(memory)?;
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let (state, vcpus) = (text(&about["state"]).to_lowercase(), &config["machine-config"]["vcpu_count"]);
    let (id, paging) = (text(&about["id"]), text(&json!(memory.paging)));
    print(format_args!("{id}: {state}, vCPUs: {vcpus}, paging: {paging}, index: {}", memory.index));
    for (name, value) in stall.into_iter().chain(rows(&config, &memory)).chain([("API", api.0.display().to_string())]) {
        print(format_args!("  {name:<11} {value}"));
    }
    Ok(memory)
}

/// Shared memory is left out, since each page of it may be many guests'.
pub(super) fn totals<'m>(all: impl IntoIterator<Item = &'m MemoryReport>) -> String {
    let figures = |it: &MemoryReport| [1, it.guest_bytes, it.private_bytes, it.cold_bytes, it.hibernating.into()];
    let add = |sums: [u64; 5], more: [u64; 5]| std::array::from_fn(|place| sums[place] + more[place]);
    let [count, guest, private, cold, asleep] = all.into_iter().map(figures).fold([0; 5], add);
    let [guest, private, cold] = [guest, private, cold].map(ByteSize::new);
    format!("total: {count} guests have {guest}, of which {private} is private and {cold} cold; {asleep} hibernate")
}

fn rows(config: &Value, memory: &MemoryReport) -> Vec<(&'static str, String)> {
    let (size, mib) = (ByteSize::new, |value: &Value| ByteSize::from_mib(value.as_u64().unwrap_or(0)));
    let boot = mib(&config["machine-config"]["mem_size_mib"]);
    let most = boot.saturating_add(mib(&config["memory-hotplug"]["total_size_mib"]));
    let mut guest = format!("{} (boots with {boot}, at most {most})", size(memory.guest_bytes));
    if memory.guest_bytes != memory.target_bytes {
        let left = size(memory.guest_bytes.abs_diff(memory.target_bytes));
        guest += &format!(", resizing to {} with {left} to go", size(memory.target_bytes));
    } else if !memory.drivers_ready {
        guest += ", drivers not up yet";
    }
    if memory.auto_size {
        guest += ", sizes itself";
    }
    let MemoryReport { shootdowns_asked: asked, shootdowns_cancelled: cancelled, shootdowns_issued: issued, .. } =
        memory;
    let balloon = match limit::squeezed(memory, config["balloon"]["amount_mib"].as_u64().unwrap_or(0)) {
        ByteSize::ZERO => size(memory.ballooned_bytes).to_string(),
        borrowed => format!("{}, of which {borrowed} is borrowed for the limit", size(memory.ballooned_bytes)),
    };
    let mut rows = vec![
        ("guest", guest),
        ("balloon", balloon),
        (
            "resident",
            format!(
                "{}, of which {} is about to be freed",
                size(memory.resident_bytes),
                size(memory.pending_bytes.min(memory.resident_bytes))
            ),
        ),
    ];
    rows.push(("private", format!("{}, beside {} shared", size(memory.private_bytes), size(memory.shared_bytes))));
    let whose = if memory.limit_mib == memory.share_mib { ", its share of the pool" } else { "" };
    rows.extend(memory.limit_mib.map(|mib| ("limit", format!("{}{whose}", ByteSize::from_mib(mib)))));
    if memory.evicted_bytes > 0 {
        rows.push(("cold", format!("{}, compressed to {}", size(memory.cold_bytes), size(memory.stored_bytes))));
        let asleep = if memory.hibernating { "; it hibernates" } else { "" };
        rows.push(("stalls", format!("{:.2} s in all{asleep}", memory.stall_us as f64 / 1e6)));
    }
    rows.push(("faults", memory.faults.to_string()));
    rows.push(("shootdowns", format!("{asked} asked for, {cancelled} cancelled, {issued} issued")));
    rows
}
