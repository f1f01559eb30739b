//! `bellows pause`, `resume` and `stop`.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::api::{Client, Silent};
use crate::process;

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

/// Resumes the VM when it is dropped, and when a signal ends this process.
pub(super) struct Pause<'a> {
    api: &'a Client,
    /// A signal's resume waits for this, and then keeps it.
    turn: Arc<Mutex<()>>,
}

impl<'a> Pause<'a> {
    /// `None` if the VM is paused already. A stall of its cold store may end at any moment, and so is refused.
    pub(super) fn new(api: &'a Client) -> Result<Option<Self>> {
        let about: Value = api.get("/")?;
        if about["state"] != "Running" && about["resumes_by_itself"] != true {
            return Ok(None);
        }
        // The resume must not overtake the pause, and no pause may follow it.
        let (theirs, turn) = (Client(api.0.clone()), Arc::new(Mutex::new(())));
        let last_turn = turn.clone();
        process::intercept_signals(move |signal| {
            if signal != libc::SIGWINCH {
                std::mem::forget(last_turn.lock());
                let _ = set(&theirs, "Resumed");
            }
            false
        });
        let _turn = turn.lock();
        set(api, "Paused").map(|()| Some(Self { api, turn: turn.clone() }))
    }

    /// Does all of `work` while the VM is paused, or none of it. A signal takes effect afterwards.
    pub(super) fn hold<T>(pause: Option<&Self>, work: impl FnOnce() -> T) -> T {
        let _turn = pause.map(|pause| pause.turn.lock());
        work()
    }

    /// Leaves the VM paused.
    pub(super) fn keep(self) {
        process::intercept_signals(|_| false);
        std::mem::forget(self);
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        set(self.api, "Resumed").unwrap_or_else(process::notice);
    }
}

/// Waits until its socket has gone. A monitor that still answers is getting on, or will give up by itself.
pub(super) fn stop(api: &Client) -> Result<()> {
    api.call("PUT", "/actions", &json!({ "action_type": "Stop" }))?;
    loop {
        match api.check_awake() {
            Ok(()) => std::thread::sleep(POLL),
            Err(error) if error.is::<Silent>() => return Err(error),
            Err(_) => return Ok(()),
        }
    }
}
