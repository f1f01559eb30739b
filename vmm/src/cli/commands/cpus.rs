//! `bellows resize --cpus`.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use bellows_client::Client;
use bellows_confine::process::Progress;
use serde::Deserialize;
use serde_json::{Value, json};

use super::print;

const ROUTE: &str = "/hotplug/vcpus";
const POLL: Duration = Duration::from_millis(50);
/// A guest that is still booting misses a request, so one that gets no closer for so long is asked again, so many times.
const NUDGE: Duration = Duration::from_secs(5);
const NUDGES: u32 = 6;

#[derive(Deserialize)]
struct Status {
    plugged_vcpu_count: u32,
}

fn plugged(api: &Client) -> Result<u32> {
    api.get(ROUTE).map(|it: Status| it.plugged_vcpu_count)
}

/// Says whether the guest has got there.
fn go_to(api: &Client, count: u32) -> Result<bool> {
    let ask = || api.call("PATCH", ROUTE, &json!({ "requested_vcpu_count": count })).map(|_| Instant::now());
    let (mut since, mut best, mut nudges) = (ask()?, u32::MAX, 0);
    let progress = Progress::new(&format!("resizing to {count} vCPUs"));
    while nudges < NUDGES {
        let now = plugged(api)?;
        progress.say(format!("now {now}"));
        match now.abs_diff(count) {
            0 => return Ok(true),
            closer if closer < best => (since, best, nudges) = (Instant::now(), closer, 0),
            _ if since.elapsed() > NUDGE => (since, nudges) = (ask()?, nudges + 1),
            _ => std::thread::sleep(POLL),
        }
    }
    Ok(false)
}

pub(super) fn set_count(api: &Client, count: u32) -> Result<()> {
    let (was, state) = (plugged(api)?, api.get::<Value>("/")?["state"].as_str().unwrap_or_default().to_lowercase());
    ensure!(state == "running", "the VM is {state}: a guest must run to change its vCPUs");
    if !go_to(api, count)? {
        let reached = plugged(api)?;
        let end = if go_to(api, was)? { format!("is back at {was}") } else { format!("now has {}", plugged(api)?) };
        bail!(
            "the guest got no further than {reached} vCPUs, and {end}: its kernel needs ACPI's CPU hotplug, and its log may say more"
        );
    }
    print(format_args!("vCPUs {was} -> {count}"));
    Ok(())
}
