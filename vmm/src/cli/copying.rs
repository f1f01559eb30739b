//! Waits for a call in which a VM copies its memory.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::Result;
use guest_mm::ByteSize;
use serde_json::Value;

use crate::api::Client;
use crate::process::Progress;

const POLL: Duration = Duration::from_millis(100);

/// Shows how far it has come.
pub(super) fn put(api: &Client, title: &str, path: &str, body: &Value) -> Result<Value> {
    let (progress, (answered, answer)) = (Progress::new(title), mpsc::channel());
    std::thread::scope(|scope| {
        scope.spawn(move || answered.send(api.put_and_wait(path, body)));
        loop {
            match answer.recv_timeout(POLL) {
                Err(RecvTimeoutError::Timeout) => {}
                other => return other?,
            }
            // The call itself says why a VM does not answer.
            let Ok(now) = api.get::<Value>("/snapshot/progress") else { continue };
            let [done, total] =
                ["done_bytes", "total_bytes"].map(|name| ByteSize::new(now[name].as_u64().unwrap_or(0)));
            progress.set(done.bytes() as f64 / total.bytes().max(1) as f64);
            progress.say(format!("{} of {} MiB", done.mib(), total.mib()));
        }
    })
}
