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
    ask_to_stop(api).and_then(|()| await_end(api))
}

fn ask_to_stop(api: &Client) -> Result<()> {
    api.call("PUT", "/actions", &json!({ "action_type": "Stop" })).map(drop)
}

/// One that does not stop keeps no other running, and one that has ended meanwhile is no failure.
pub(super) fn stop_all() -> Result<u8> {
    let ask = |id: String| {
        let api = Client(registry::entry(&id)?);
        Ok((api.check_awake().and_then(|()| ask_to_stop(&api)), id, api))
    };
    let mut status = 0;
    for (asked, id, api) in registry::running()?.into_iter().map(ask).collect::<Result<Vec<_>>>()? {
        if let Err(error) = asked.and_then(|()| await_end(&api))
            && registry::is_live(&api.0)
        {
            process::notice(format_args!("cannot stop {id}: {}", process::one_line(&*error)));
            status = super::FAILED;
        }
    }
    Ok(status)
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
