//! `bellows snapshot`.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bellows_confine::process;

use super::arguments::Selector;
use super::folder::{self, Files};
use super::{copying, print, run_state};
use crate::MemoryReport;
use crate::config::{Paging, SnapshotCreate};
use crate::snapshot::{self, State};

#[derive(clap::Args)]
#[group(id = "snapshot")]
pub(in crate::cli) struct Flags {
    /// Gets the files `state` and `memory`. An earlier snapshot there is replaced once the new one is whole
    folder: PathBuf,
    /// Let the guest run while its memory is written
    #[arg(long)]
    live: bool,
    /// End the guest afterwards, so that its disks stay as the snapshot knows them
    #[arg(long, conflicts_with = "live")]
    stop: bool,
    #[command(flatten)]
    vm: Selector,
}

pub(super) fn snapshot(flags: &Flags) -> Result<u8> {
    let (api, start) = (flags.vm.find()?, Instant::now());
    let folder = std::path::absolute(&flags.folder).context("the folder has no name")?;
    let files = Files::in_folder(&folder);
    snapshot::settle(&files.state, &files.memory)?;
    let is_ours = snapshot::is_state_file(&files.state);
    ensure!(
        is_ours || !files.state.exists() && !files.memory.exists(),
        "{folder:?} holds a `state` or a `memory` that is no snapshot's: choose another folder"
    );
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&folder)
        .with_context(|| format!("cannot create {folder:?}"))?;
    [&files.state, &files.memory].into_iter().try_for_each(|path| folder::invite(path))?;

    let request = SnapshotCreate {
        live: flags.live,
        pause: true,
        stop: flags.stop,
        ..SnapshotCreate::new(&files.state, &files.memory)
    };
    let body = serde_json::to_value(request).with_context(|| format!("the API cannot name {folder:?}"))?;
    if flags.live && !matches!(api.get::<MemoryReport>("/memory")?.paging, Paging::Managed | Paging::SharedImage) {
        process::notice("the guest pauses for the whole save, since its paging allows no live copy; see --paging");
    }
    copying::put(&api, "saving", "/snapshot/create", &body)?;
    if flags.stop {
        run_state::await_end(&api)?;
    }
    // It belongs to the snapshot that has just been replaced.
    let _ = fs::remove_file(&files.working_set).inspect(|()| process::notice("removed the earlier working set"));

    let state = State::read(&files.state)?;
    print(format_args!(
        "saved {} to {} in {:.1?}",
        state.manifest.data.size(),
        flags.folder.display(),
        start.elapsed()
    ));
    for drive in state.moment.config.drives.iter().filter(|drive| !drive.is_read_only && !flags.stop) {
        let path = &drive.path_on_host;
        process::notice(format_args!(
            "the snapshot does not hold the disk {path:?}, and fits it only until the guest writes there; see --stop"
        ));
    }
    Ok(0)
}
