//! A snapshot as people keep it: a folder with its files.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bellows_confine::broker::Draft;
use bellows_confine::process;

#[derive(clap::Args)]
pub(super) struct Saved {
    /// A snapshot's folder, or its state file
    snapshot: PathBuf,
    /// The memory file [default: `memory`, beside the state file]
    #[arg(long, value_name = "PATH")]
    mem_file: Option<PathBuf>,
}

pub(super) struct Files {
    pub(super) state: PathBuf,
    pub(super) memory: PathBuf,
    pub(super) working_set: PathBuf,
}

impl Files {
    pub(super) fn in_folder(folder: &Path) -> Self {
        Self { state: folder.join("state"), memory: folder.join("memory"), working_set: folder.join("working-set") }
    }
}

impl Saved {
    pub(super) fn is_state_alone(&self) -> bool {
        self.mem_file.is_none() && !self.snapshot.is_dir()
    }
    pub(super) fn files(&self) -> Files {
        let path = &self.snapshot;
        let files = match path.parent().filter(|_| !path.is_dir()) {
            Some(folder) => Files { state: path.clone(), ..Files::in_folder(folder) },
            None => Files::in_folder(path),
        };
        Files { memory: self.mem_file.clone().unwrap_or(files.memory), ..files }
    }
}

/// What is added to the description of a memory file.
pub(super) fn packing(is_compressed: bool, is_incremental: bool) -> &'static str {
    match (is_compressed, is_incremental) {
        (true, _) => ", compressed",
        (_, true) => ", incremental",
        _ => "",
    }
}

/// Lets a monitor write `path` although its broker creates no files. It is undone when this process ends.
pub(super) fn invite(path: &Path) -> Result<()> {
    match process::create_temporary(Draft::name(path), || Draft::invite(path)) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        other => other.with_context(|| format!("cannot write {path:?}")),
    }
}
