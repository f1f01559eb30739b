//! How `resize` and `status` find the VMs of `bellows run`: each has an API socket that is named
//! after it in the runtime folder.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};

use super::arguments::Selector;
use crate::api::{Client, Listener, Refusal};
use crate::folders;

/// The highest default name.
const MOST: u32 = 9999;

fn entry(id: &str) -> Result<PathBuf> {
    Ok(folders::runtime()?.join(format!("{id}.sock")))
}

fn is_live(entry: &Path) -> bool {
    UnixStream::connect(entry).is_ok()
}

fn taken(id: &str) -> anyhow::Error {
    anyhow!("a VM named {id} is running already: choose another --id")
}

pub(super) fn check_free(id: &str) -> Result<()> {
    if is_live(&entry(id)?) { Err(taken(id)) } else { Ok(()) }
}

/// Takes a name, by default the first free one, and listens under it until the process ends.
pub(super) fn enter(id: Option<String>) -> Result<(String, Listener)> {
    let defaults = (1..=MOST).take_while(|_| id.is_none()).map(|number| format!("vm{number}"));
    for name in id.clone().into_iter().chain(defaults) {
        match Listener::new(&entry(&name)?) {
            Err(Refusal::InUse(_)) => {}
            result => return Ok((name, result?)),
        }
    }
    Err(taken(&id.unwrap_or(format!("vm{MOST}"))))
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
