//! How `resize` and `status` find the VMs of `bellows run`: each has a socket, or a link to one, named
//! after it in the runtime folder.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::arguments::Selector;
use crate::api::{Client, Listener};
use crate::{folders, process};

fn entry(id: &str) -> Result<PathBuf> {
    Ok(folders::runtime()?.join(format!("{id}.sock")))
}

fn is_live(entry: &Path) -> bool {
    UnixStream::connect(entry).is_ok()
}

pub(super) fn check_free(id: &str) -> Result<()> {
    ensure!(!is_live(&entry(id)?), "a VM named {id} is running already: choose another --id");
    Ok(())
}

/// Takes a name, by default the first free one, and listens under it until the process ends.
pub(super) fn enter(id: Option<String>, socket: Option<&Path>) -> Result<(String, Listener)> {
    let elsewhere =
        socket.map(|socket| anyhow::Ok((Listener::new(socket)?, std::path::absolute(socket)?))).transpose()?;
    let names = id.clone().map_or_else(|| (1..10_000).map(|number| format!("vm{number}")).collect(), |id| vec![id]);
    for name in names {
        let path = entry(&name)?;
        let taken = match &elsewhere {
            None => match Listener::new(&path) {
                Ok(listener) => return Ok((name, listener)),
                Err(error) => error,
            },
            Some((_, target)) => match link(&path, target) {
                Ok(()) => return Ok((name, elsewhere.expect("it was matched").0)),
                Err(error) => error,
            },
        };
        // Only a name that is in use is a reason to try the next.
        if !taken.is::<crate::api::InUse>() {
            return Err(taken);
        }
    }
    bail!("a VM named {} is running already: choose another --id", id.as_deref().unwrap_or("like any default"))
}

fn link(path: &Path, target: &Path) -> Result<()> {
    // A link to our own socket is left over from an earlier VM that used the same one.
    if is_live(path) && std::fs::read_link(path).ok().as_deref() != Some(target) {
        return Err(crate::api::InUse(path.into()).into());
    }
    let _ = std::fs::remove_file(path);
    process::create_temporary(path.into(), || std::os::unix::fs::symlink(target, path))
        .with_context(|| format!("cannot create {path:?}"))
}

/// The names of the running VMs, sorted.
fn running() -> Result<Vec<String>> {
    let entries = std::fs::read_dir(folders::runtime()?)?.flatten().filter(|entry| is_live(&entry.path()));
    let mut names: Vec<_> =
        entries.filter_map(|entry| Some(entry.file_name().to_str()?.strip_suffix(".sock")?.to_owned())).collect();
    names.sort_by_key(|name| (name.len(), name.clone()));
    Ok(names)
}

impl Selector {
    /// The VM that is named, or else all.
    pub(super) fn all(&self) -> Result<Vec<(String, Client)>> {
        if let Some(socket) = &self.api_sock {
            return Ok(vec![(socket.display().to_string(), Client(socket.clone()))]);
        }
        let mut names = running()?;
        ensure!(!names.is_empty(), "no VM is running: start one with `bellows run`, or name a socket with --api-sock");
        if let Some(id) = &self.id {
            ensure!(names.contains(id), "no VM is named {id}: choose one of {}", names.join(", "));
            names = vec![id.clone()];
        }
        names.into_iter().map(|name| entry(&name).map(|path| (name, Client(path)))).collect()
    }

    pub(super) fn find(&self) -> Result<Client> {
        let (names, mut clients): (Vec<_>, Vec<_>) = self.all()?.into_iter().unzip();
        ensure!(names.len() == 1, "several VMs are running: choose one of {} with --id", names.join(", "));
        Ok(clients.remove(0))
    }
}
