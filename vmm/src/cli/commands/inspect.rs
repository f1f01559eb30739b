//! `bellows inspect`: what a snapshot holds, and whether it is whole.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use bellows_confine::process::Progress;
use guest_mm::ByteSize;
use indicatif::HumanDuration;
use serde_json::{Value, json};

use super::folder::{self, Files, Saved};
use super::print;
use crate::config::DriveConfig;
use crate::disk::HeldDisk;
use crate::snapshot::State;

#[derive(clap::Args)]
#[group(id = "inspect")]
pub(in crate::cli) struct Flags {
    #[command(flatten)]
    saved: Saved,
    /// Read all files even if they are known to be unchanged, to find damage that their disk has done
    #[arg(long)]
    verify: bool,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

fn verify_memory(state: &State, files: &Files) -> Result<()> {
    let (progress, total) = (Progress::new("verifying"), state.data_size().bytes().max(1));
    let report = |done: ByteSize| progress.set((done.bytes() as f64 / total as f64).min(1.0));
    state.verify_memory(&files.memory, report)?;
    Ok(state.open_base(&files.state)?.map_or(Ok(()), |base| base.verify(report))?)
}

fn check_memory(state: &State, files: &Files) -> Result<()> {
    state.check_memory(&files.memory)?;
    Ok(state.open_base(&files.state)?.map_or(Ok(()), |base| base.check())?)
}

/// Reads the memory file and the disks, whatever is known of them.
pub(super) fn verify(state: &State, files: &Files) -> Result<()> {
    verify_memory(state, files)?;
    state.open_pmem(&files.state, true)?;
    state.disk_paths(&files.state).iter().try_for_each(|(id, folder)| Ok(state.open_disk(id, folder)?.verify()?))
}

fn verdict<E>(checked: Option<&Result<(), E>>, is_verified: bool) -> &'static str {
    match checked {
        None => "not given",
        Some(Ok(())) if is_verified => "verified",
        Some(Ok(())) => "matches",
        Some(Err(_)) => "refused",
    }
}

/// The state is shown even if another file is then refused.
pub(super) fn inspect(flags: &Flags) -> Result<u8> {
    let files = flags.saved.files();
    let state = State::read_for(&files.state, &files.memory)?;
    let (moment, manifest, config) = (&state.moment, &state.manifest, &state.moment.config);
    let plugged: ByteSize = manifest.extents.iter().map(|extent| extent.0.size()).sum();
    let on_disk = |path: &Path| path.metadata().ok().map(|found| ByteSize::new(found.blocks() * 512));
    // A state file that is named alone is looked at alone.
    let memory = Some(&files.memory).filter(|path| flags.verify || !flags.saved.is_state_alone() || path.exists());
    let checked =
        memory.map(|_| if flags.verify { verify_memory(&state, &files) } else { check_memory(&state, &files) });
    let held = state.disk_paths(&files.state);
    let check = if flags.verify { HeldDisk::verify } else { HeldDisk::check };
    let check_disk =
        |(id, folder): (&String, &PathBuf)| (id.clone(), state.open_disk(id, folder).and_then(|it| check(&it)));
    let disks = BTreeMap::from_iter(held.iter().filter(|_| memory.is_some()).map(check_disk));
    let disk_verdict = |id: &String| verdict(disks.get(id), flags.verify);
    let verdict = verdict(checked.as_ref(), flags.verify);
    if flags.json {
        print(json!({
            "format": state.format,
            "bellows_version": state.bellows_version,
            "saved_at_ms": moment.time.duration_since(SystemTime::UNIX_EPOCH)?.as_millis(),
            "snapshot_type": state.snapshot_type,
            "plugged_bytes": plugged.bytes(),
            "ballooned_bytes": manifest.ballooned.size().bytes(),
            "data_bytes": state.data_size().bytes(),
            "memory_file": verdict,
            "compressed": manifest.frames.is_some(),
            "incremental": state.base.is_some(),
            "disks": Value::from_iter(held.iter().map(|(id, folder)| {
                json!({ "drive_id": id, "folder": folder.to_string_lossy(), "layers": disk_verdict(id) })
            })),
            "config": config.to_json(),
        }));
    } else {
        let (age, space) =
            (HumanDuration(moment.time.elapsed().unwrap_or_default()), |size| format!(", {size} on disk"));
        let mut rows = vec![
            (
                "snapshot",
                format!(
                    "{:?}, format {}, by Bellows {}, {age} ago",
                    state.snapshot_type, state.format, state.bellows_version
                ),
            ),
            ("vCPUs", config.machine.vcpu_count.to_string()),
            ("memory", format!("{plugged} plugged (boots with {}, at most {})", config.boot_size(), config.max_size())),
            ("balloon", manifest.ballooned.size().to_string()),
            ("data", state.data_size().to_string()),
        ];
        rows.extend(moment.machine.summary());
        let access = |is_read_only| if is_read_only { "read-only" } else { "writable" };
        rows.extend(config.drives.iter().map(|DriveConfig { drive_id, path_on_host, is_read_only, .. }| {
            let copy = held.get(drive_id).map(|it| format!(", held in {}: {}", it.display(), disk_verdict(drive_id)));
            ("disk", format!("{}, {}{}", path_on_host.display(), access(*is_read_only), copy.unwrap_or_default()))
        }));
        rows.extend(
            config.pmem.iter().map(|it| ("pmem", format!("{}, {}", it.path_on_host.display(), access(it.read_only)))),
        );
        rows.extend(config.network_interfaces.iter().map(|it| ("tap", it.host_dev_name.clone())));
        rows.extend(config.vsock.iter().map(|it| ("vsock", it.uds_path.display().to_string())));
        let packing = folder::packing(manifest.frames.is_some(), state.base.is_some());
        rows.push((
            "memory file",
            format!("{verdict}{packing}{}", on_disk(&files.memory).map(space).unwrap_or_default()),
        ));
        rows.extend(on_disk(&files.working_set).map(|size| ("working set", size.to_string())));
        rows.into_iter().for_each(|(name, value)| print(format_args!("{name:<15}{value}")));
    }
    if checked.transpose()?.is_some() && config.pmem.iter().any(|it| state.held_pmem(it, &files.state).is_some()) {
        state.open_pmem(&files.state, flags.verify)?;
    }
    Ok(disks.into_values().try_for_each(|checked| checked).map(|()| 0)?)
}
