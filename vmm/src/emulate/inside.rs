//! Sockets and FIFOs belong to one kernel. These calls make them work from outside the emulated host
//! too, and do the plain thing anywhere else.

use std::io::Write;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::{Context, Result, anyhow};

use super::protocol::{Grant, RELAY_VARIABLE, Refusal, Wish, receive, send};
use crate::{api, process};

fn relay() -> Option<PathBuf> {
    std::env::var_os(RELAY_VARIABLE).map(PathBuf::from)
}

/// Whether this process runs on the emulated host.
pub(crate) fn is_inside() -> bool {
    relay().is_some()
}

/// The relay and the absolute path, if `path` is in one of the outside's folders.
fn shared(path: &Path) -> Option<(PathBuf, PathBuf)> {
    let device = |path: &Path| path.metadata().ok().map(|found| found.dev());
    let (relay, path) = (relay()?, std::path::absolute(path).ok()?);
    (device(path.parent()?)? == device("/".as_ref())?).then_some((relay, path))
}

/// The wish holds while the connection is open.
fn wish(relay: &Path, wish: &Wish) -> Result<UnixStream> {
    let connection = UnixStream::connect(relay).context("cannot reach the emulated host's relay")?;
    send(&connection, wish)?;
    match receive::<Grant>(&connection)? {
        Ok(()) => Ok(connection),
        Err(Refusal::InUse(path)) => Err(api::InUse(path.into()).into()),
        Err(Refusal::Other(cause)) => Err(anyhow!(cause)),
    }
}

/// Listens at `path` until the process ends.
pub(crate) fn listen(path: &Path) -> Result<UnixListener> {
    let Some((relay, path)) = shared(path) else { return process::create_temporary(path.into(), || api::bind(path)) };
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let inner = relay.with_file_name(format!("api-{}-{}", std::process::id(), NEXT.fetch_add(1, Relaxed)));
    let listener = api::bind(&inner)?;
    std::mem::forget(wish(&relay, &Wish::Listen { path: path.into(), inner: inner.into() })?);
    Ok(listener)
}

pub(crate) fn open_log(path: &Path) -> Result<Box<dyn Write + Send>> {
    Ok(match shared(path).filter(|_| path.metadata().is_ok_and(|found| found.file_type().is_fifo())) {
        Some((relay, path)) => Box::new(wish(&relay, &Wish::Log(path.into()))?),
        None => Box::new(process::open_log(path)?),
    })
}
