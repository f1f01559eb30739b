//! `bellows snapshot`.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bellows_confine::process;
use bellows_layers::Local;

use super::arguments::Selector;
use super::folder::Files;
use super::{copying, print, registry, run_state, snapshots};
use crate::MemoryReport;
use crate::config::{DriveConfig, DriveCopy, Paging, SnapshotCreate};
use crate::random::suffix;
use crate::snapshot::{self, State};

#[derive(clap::Args)]
#[group(id = "snapshot")]
pub(in crate::cli) struct Flags {
    /// Gets the files `state` and `memory`, and a folder for each disk. An earlier snapshot there is replaced once the new one is whole
    folder: PathBuf,
    /// Let the guest run while its memory is written
    #[arg(long)]
    live: bool,
    /// End the guest afterwards
    #[arg(long, conflicts_with = "live")]
    stop: bool,
    /// Compress the memory. A restore expands only what the guest touches
    #[arg(long)]
    compress: bool,
    /// Write only the memory that has changed, and share the rest with the guest's earlier snapshots of this kind
    #[arg(long, conflicts_with = "compress")]
    incremental: bool,
    /// Print what `bellows snapshots --json` does
    #[arg(long)]
    json: bool,
    /// Leave the disks and the root's image out. A restore then needs their images as they are now
    #[arg(long)]
    no_disks: bool,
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

    let (drives, earlier) = (registry::config(&api)?.drives, files.layer_folders());
    let copy = |(place, drive): (usize, &DriveConfig)| {
        Ok(DriveCopy::new(&drive.drive_id, folder.join(format!("disk{place}.{}", suffix()?))))
    };
    let request = SnapshotCreate {
        drive_copies: drives.iter().enumerate().filter(|_| !flags.no_disks).map(copy).collect::<Result<_>>()?,
        compress: flags.compress,
        mem_base_path: flags.incremental.then(suffix).transpose()?.map(|it| files.memory.with_added_extension(it)),
        hold_pmem: !flags.no_disks,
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
    let held = state.disk_paths(&files.state);
    let base = state.base_folder(&files.state);
    // Whoever shares their layers keeps those.
    for path in earlier.into_iter().filter(|path| held.values().chain(&base).all(|kept| kept != path)) {
        let is_in_use = File::open(&path).is_ok_and(|it| matches!(it.try_lock(), Err(TryLockError::WouldBlock)));
        let removed =
            if is_in_use { Err(io::Error::other("a guest runs from them")) } else { Local(path.clone()).remove() };
        removed.unwrap_or_else(|error| {
            process::notice(format_args!("cannot remove the earlier layers in {path:?}: {error}"))
        });
    }
    let images = Vec::from_iter(state.moment.pmem.values().map(|digest| digest.held_beside(&files.state)));
    files.pmem_images().filter(|path| !images.contains(path)).for_each(|path| _ = fs::remove_file(path));
    let summary = format!(
        "saved {}{}{} to {} in {:.1?}",
        state.data_size(),
        match &state.base {
            Some(base) if base.layer.stamp != state.moment.stamp =>
                format!(" ({} changed)", state.manifest.data.size()),
            Some(_) => " (as a new base)".into(),
            None => String::new(),
        },
        match held.len() {
            0 => String::new(),
            1 => " and the disk".into(),
            count => format!(" and {count} disks"),
        },
        flags.folder.display(),
        start.elapsed()
    );
    print(if flags.json { serde_json::to_string(&snapshots::describe(&flags.folder)?)? } else { summary });
    for drive in state.moment.config.drives.iter().filter(|drive| !drive.is_read_only && flags.no_disks && !flags.stop)
    {
        let path = &drive.path_on_host;
        process::notice(format_args!(
            "the snapshot does not hold the disk {path:?}, and fits it only until the guest writes there; see --stop"
        ));
    }
    Ok(0)
}
