//! Tells a migration of what happens around it.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{Builder, scope};
use std::time::Duration;

use anyhow::{Context, Result};

const PERIOD: Duration = Duration::from_millis(50);

/// Does `work`, and meanwhile has another thread `look` at what may end that.
pub(crate) fn watched<T>(mut look: impl FnMut() + Send, work: impl FnOnce() -> Result<T>) -> Result<T> {
    scope(|scope| {
        let (_working, is_done) = mpsc::channel::<()>();
        let watch = move || {
            while is_done.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                look();
            }
        };
        Builder::new().name("migration".into()).spawn_scoped(scope, watch).context("cannot start a thread")?;
        work()
    })
}
