//! `bellows pause`, `resume` and `stop`.

use std::time::Duration;

use anyhow::Result;
use bellows_client::{Client, Silent};
use bellows_confine::process;
use serde_json::{Value, json};

use super::registry;

const POLL: Duration = Duration::from_millis(20);

fn set(api: &Client, state: &str) -> Result<()> {
    api.call("PATCH", "/vm", &json!({ "state": state })).map(drop)
}

pub(super) fn pause(api: &Client) -> Result<()> {
    set(api, "Paused")
}

pub(super) fn resume(api: &Client) -> Result<()> {
    set(api, "Resumed")?;
    if api.get::<Value>("/")?["resumes_by_itself"] == true {
        process::notice("the guest goes on once its cold store works again; see `bellows status`");
    }
    Ok(())
}

pub(super) fn stop(api: &Client) -> Result<()> {
    api.call("PUT", "/actions", &json!({ "action_type": "Stop" })).and_then(|_| await_end(api))
}

/// Waits until its socket has gone. A monitor that still answers is getting on, or will give up by itself.
pub(super) fn await_end(api: &Client) -> Result<()> {
    loop {
        match api.check_awake() {
            Ok(()) => std::thread::sleep(POLL),
            Err(error) if error.is::<Silent>() => return Err(error),
            Err(_) if registry::is_live(&api.0) => std::thread::sleep(POLL),
            Err(_) => return Ok(()),
        }
    }
}
