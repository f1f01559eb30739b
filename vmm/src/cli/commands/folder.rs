//! A snapshot as people keep it: a folder with its files.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use bellows_confine::broker::held_image::PREFIX;
use bellows_confine::files;
use bellows_layers::Name;

use crate::snapshot::State;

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

    /// The images that it holds, and any that a kill has left. A save names each `pmem.DIGEST`, and before that `pmem.*.partial`.
    pub(super) fn pmem_images(&self) -> impl Iterator<Item = PathBuf> + use<> {
        let is_ours = |rest: &str| rest.ends_with(".partial") || rest.len() == 16 && hex::decode(rest).is_ok();
        let entries = fs::read_dir(files::folder(&self.state)).into_iter().flatten().flatten();
        entries
            .filter(move |it| it.file_name().to_str().and_then(|it| it.strip_prefix(PREFIX)).is_some_and(is_ours))
            .map(|it| it.path())
    }

    /// Those that its state names, and any that a kill or a crash has left. A save names each `diskN.XXXXXXXX` or `memory.XXXXXXXX`.
    pub(super) fn layer_folders(&self) -> BTreeSet<PathBuf> {
        let is_ours = |name: &str| {
            let (stem, suffix) = name.split_once('.')?;
            let is_disk = stem.strip_prefix("disk").is_some_and(|place| place.parse::<usize>().is_ok());
            ((is_disk || stem == "memory") && suffix.len() == 8 && hex::decode(suffix).is_ok()).then_some(())
        };
        let named = State::read(&self.state).map(|state| state.disk_paths(&self.state)).unwrap_or_default();
        // A guest's own disk may have such a name too.
        let is_writable =
            |path: &Path| path.join(Name::Top.to_string()).metadata().is_ok_and(|it| !it.permissions().readonly());
        let entries = fs::read_dir(files::folder(&self.state)).into_iter().flatten().flatten();
        let folders = entries.filter(|it| {
            it.file_type().is_ok_and(|kind| kind.is_dir()) && it.file_name().to_str().and_then(is_ours).is_some()
        });
        folders.map(|it| it.path()).filter(|path| named.values().any(|it| it == path) || !is_writable(path)).collect()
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
