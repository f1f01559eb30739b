//! Waits for a call in which a VM copies its memory.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result};
use bellows_client::Client;
use bellows_confine::process::Progress;
use guest_mm::ByteSize;
use serde_json::Value;

pub(super) const POLL: Duration = Duration::from_millis(100);

/// Shows how far it has come.
pub(super) fn put(api: &Client, title: &str, path: &str, body: &Value) -> Result<Value> {
    let read = |now: Value| ["done_bytes", "total_bytes"].map(|name| ByteSize::new(now[name].as_u64().unwrap_or(0)));
    put_watching(api, title, path, body, || api.get("/snapshot/progress").map(read))
}

/// The same, where `look` gives what is done and what there is in all.
pub(super) fn put_watching(
    api: &Client,
    title: &str,
    path: &str,
    body: &Value,
    look: impl Fn() -> Result<[ByteSize; 2]>,
) -> Result<Value> {
    let (progress, (answered, answer)) = (Progress::new(title), mpsc::channel());
    std::thread::scope(|scope| {
        let call = move || answered.send(api.put_and_wait(path, body));
        std::thread::Builder::new().spawn_scoped(scope, call).context("cannot start a thread")?;
        loop {
            match answer.recv_timeout(POLL) {
                Err(RecvTimeoutError::Timeout) => {}
                other => return other?,
            }
            // The call itself says why a VM does not answer.
            let Ok([done, total]) = look() else { continue };
            progress.set(done.bytes() as f64 / total.bytes().max(1) as f64);
            progress.say(format!("{} of {} MiB", done.mib(), total.mib()));
        }
    })
}
