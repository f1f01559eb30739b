//! How commands find the VMs of `run`, `restore` and `fork`: each has an API socket that is named after
//! it in the runtime folder.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use bellows_client::Client;
use bellows_confine::{folders, socket};

use super::arguments::Selector;
use super::logs::Log;
use crate::api::{Listener, Refusal};
use crate::config::VmConfig;

/// The highest default name.
const MOST: u32 = 9999;

pub(super) fn entry(id: &str) -> Result<PathBuf> {
    Ok(folders::runtime()?.join(format!("{id}.sock")))
}

/// Where a clone's console is.
pub(super) fn console(id: &str) -> Result<PathBuf> {
    Ok(entry(id)?.with_extension("console"))
}

fn default_names() -> impl Iterator<Item = String> {
    (1..=MOST).map(|number| format!("vm{number}"))
}

/// The default names that no VM has just now.
pub(super) fn free_names() -> Result<impl Iterator<Item = String>> {
    running().map(|taken| default_names().filter(move |name| !taken.contains(name)))
}

/// The clone that is named, or else the only one.
pub(super) fn find_clone(id: Option<String>) -> Result<String> {
    let mut clones = running()?;
    clones.retain(|name| console(name).is_ok_and(|path| path.exists()));
    ensure!(!clones.is_empty(), "no clone is running: make one with `bellows fork`");
    let chosen = id.or(clones.first().filter(|_| clones.len() == 1).cloned()).filter(|id| clones.contains(id));
    let chosen = chosen.ok_or_else(|| anyhow!("choose one of the clones {} with --id", clones.join(", ")))?;
    Client(entry(&chosen)?).check_awake().map(|()| chosen)
}

pub(super) fn config(api: &Client) -> Result<VmConfig> {
    Ok(VmConfig::parse(api.get::<serde_json::Value>("/vm/config")?.to_string().as_bytes())?)
}

/// A monitor that is suspended is live, also once its queue of connections is full.
pub(super) fn is_live(entry: &Path) -> bool {
    socket::connect(entry).err().is_none_or(|error| error.kind() == io::ErrorKind::WouldBlock)
}

fn taken(id: &str) -> anyhow::Error {
    anyhow!("a VM named {id} is running already: choose another --id")
}

pub(super) fn check_free(id: &str) -> Result<()> {
    if is_live(&entry(id)?) { Err(taken(id)) } else { Ok(()) }
}

/// Takes a name, by default the first free one, and listens under it until the process ends.
pub(super) fn enter(id: Option<String>) -> Result<(String, Listener)> {
    let is_claimed = |name: &String| Log::of(name).is_ok_and(|log| log.is_being_written());
    let defaults = default_names().take_while(|_| id.is_none()).filter(|name| !is_claimed(name));
    for name in id.clone().into_iter().chain(defaults) {
        match Listener::new(&entry(&name)?) {
            Err(Refusal::InUse(_)) => {}
            result => return Ok((name, result?)),
        }
    }
    Err(taken(&id.unwrap_or(format!("vm{MOST}"))))
}

/// The names that have such an entry in the runtime folder, sorted.
pub(super) fn names_with(extension: &str) -> Result<Vec<String>> {
    let name = |entry: std::fs::DirEntry| {
        Some(entry.file_name().to_str()?.strip_suffix(extension)?.strip_suffix('.')?.to_owned())
    };
    let mut names: Vec<_> = std::fs::read_dir(folders::runtime()?)?.flatten().filter_map(name).collect();
    names.sort_by_key(|name| (name.len(), name.clone()));
    Ok(names)
}

/// Those of the running VMs.
pub(super) fn running() -> Result<Vec<String>> {
    let mut names = names_with("sock")?;
    names.retain(|name| entry(name).is_ok_and(|path| is_live(&path)));
    Ok(names)
}

impl Selector {
    /// The VM that is named, or else all.
    pub(super) fn all(&self) -> Result<Vec<(String, Client)>> {
        if let Some(socket) = &self.api_sock {
            return Ok(vec![(socket.display().to_string(), Client(socket.clone()))]);
        }
        let mut names = running()?;
        ensure!(
            !names.is_empty(),
            "no VM is running: start one with `bellows run` and let it come up, or name a socket with --api-sock"
        );
        if let Some(id) = &self.id {
            ensure!(names.contains(id), "no VM is named {id}: choose one of {}", names.join(", "));
            names = vec![id.clone()];
        }
        names.into_iter().map(|name| entry(&name).map(|path| (name, Client(path)))).collect()
    }

    pub(super) fn find(&self) -> Result<Client> {
        let (names, mut clients): (Vec<_>, Vec<_>) = self.all()?.into_iter().unzip();
        ensure!(names.len() == 1, "several VMs are running: choose one of {} with --id", names.join(", "));
        clients[0].check_awake().map(|()| clients.remove(0))
    }
}
