//! Sees to it that the process ends after a `Stop`.
//!
//! The first thread ends it in good order, once the guest's last output has arrived. That thread may be stuck, or
//! waiting for something that is. So the API's own thread, which waits for nothing, watches it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::{Monitor, answers};

/// How long the end may stand still. It is more than a reader of vsock gets.
const TIMEOUT: Duration = Duration::from_secs(15);
/// The same while a save flushes its files, which shows no progress.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(500);
const FAILED: u8 = 1;

/// Returns the status to end the process with, if that has not ended by itself.
pub(super) async fn await_end(monitor: Arc<Monitor>, answered: oneshot::Receiver<()>) -> u8 {
    let _ = timeout(answers::TIMEOUT, answered).await;
    let Ok(vm) = monitor.vm() else { return 0 };
    let mut last = vm.unfinished();
    let mut since = Instant::now();
    while since.elapsed() < if last.is_flushing() { FLUSH_TIMEOUT } else { TIMEOUT } {
        sleep(POLL).await;
        let now = vm.unfinished();
        if now != last {
            (last, since) = (now, Instant::now());
        }
    }
    let what = if last.copy.is_some() { "a save or a fork" } else { "the guest's last output or the flush of a disk" };
    let waited = since.elapsed().as_secs();
    warn_aside(format!("the VM ends without waiting for {what}, which has stood still for {waited} s")).await;
    FAILED
}

/// Standard error may be what is stuck.
pub(super) async fn warn_aside(message: String) {
    let (done, is_done) = oneshot::channel::<()>();
    let _ = std::thread::Builder::new().name("api".into()).spawn(move || {
        tracing::warn!("{message}");
        drop(done);
    });
    let _ = timeout(Duration::from_secs(2), is_done).await;
}
