//! `bellows inspect`: what a snapshot holds, and whether it is whole.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::Result;
use bellows_confine::process::Progress;
use guest_mm::ByteSize;
use indicatif::HumanDuration;
use serde_json::json;

use super::folder::Saved;
use super::print;
use crate::snapshot::State;

#[derive(clap::Args)]
#[group(id = "inspect")]
pub(in crate::cli) struct Flags {
    #[command(flatten)]
    saved: Saved,
    /// Read the memory file even if it is known to be unchanged, to find damage that its disk has done
    #[arg(long)]
    verify: bool,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

pub(super) fn verify(state: &State, memory: &Path) -> Result<()> {
    let (progress, total) = (Progress::new("verifying"), state.manifest.data.size().bytes().max(1));
    Ok(state.verify_memory(memory, |done| progress.set(done.bytes() as f64 / total as f64))?)
}

/// The state is shown even if the memory file is then refused.
pub(super) fn inspect(flags: &Flags) -> Result<u8> {
    let files = flags.saved.files();
    let state = State::read_for(&files.state, &files.memory)?;
    let (moment, manifest, config) = (&state.moment, &state.manifest, &state.moment.config);
    let plugged: ByteSize = manifest.extents.iter().map(|extent| extent.0.size()).sum();
    let on_disk = |path: &Path| path.metadata().ok().map(|found| ByteSize::new(found.blocks() * 512));
    // A state file that is named alone is looked at alone.
    let memory = Some(&files.memory).filter(|path| flags.verify || !flags.saved.is_state_alone() || path.exists());
    let checked = memory.map(|path| if flags.verify { verify(&state, path) } else { Ok(state.check_memory(path)?) });
    let verdict = match &checked {
        None => "not given",
        Some(Ok(())) if flags.verify => "verified",
        Some(Ok(())) => "matches",
        Some(Err(_)) => "refused",
    };
    if flags.json {
        print(json!({
            "format": state.format,
            "bellows_version": state.bellows_version,
            "saved_at_ms": moment.time.duration_since(SystemTime::UNIX_EPOCH)?.as_millis(),
            "snapshot_type": state.snapshot_type,
            "plugged_bytes": plugged.bytes(),
            "ballooned_bytes": manifest.ballooned.size().bytes(),
            "data_bytes": manifest.data.size().bytes(),
            "memory_file": verdict,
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
            ("data", manifest.data.size().to_string()),
        ];
        rows.extend(moment.machine.summary());
        let access = |is_read_only| if is_read_only { "read-only" } else { "writable" };
        rows.extend(
            config
                .drives
                .iter()
                .map(|it| ("disk", format!("{}, {}", it.path_on_host.display(), access(it.is_read_only)))),
        );
        rows.extend(config.network_interfaces.iter().map(|it| ("tap", it.host_dev_name.clone())));
        rows.extend(config.vsock.iter().map(|it| ("vsock", it.uds_path.display().to_string())));
        rows.push(("memory file", format!("{verdict}{}", on_disk(&files.memory).map(space).unwrap_or_default())));
        rows.extend(on_disk(&files.working_set).map(|size| ("working set", size.to_string())));
        rows.into_iter().for_each(|(name, value)| print(format_args!("{name:<15}{value}")));
    }
    checked.transpose().map(|_| 0)
}
