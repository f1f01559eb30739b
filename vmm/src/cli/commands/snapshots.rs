//! `bellows snapshots`: what each snapshot holds, needs and costs.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use bellows_confine::files::FileId;
use bellows_confine::process::{self, one_line};
use guest_mm::ByteSize;
use indicatif::HumanDuration;
use serde::Serialize;

use super::folder::{self, Files};
use super::{FAILED, print};
use crate::snapshot::{self, State};

#[derive(clap::Args)]
#[group(id = "snapshots")]
pub(in crate::cli) struct Flags {
    /// Snapshots, or folders that have snapshots in them
    #[arg(default_value = ".")]
    folders: Vec<PathBuf>,
    /// Print one JSON object for each snapshot
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Disk {
    drive_id: String,
    folder: String,
    bytes: u64,
    layers: usize,
}

#[derive(Serialize)]
pub(super) struct Listing {
    folder: String,
    saved_at_ms: u64,
    vcpus: u32,
    /// Of the pages that are not zeros.
    memory_bytes: u64,
    compressed: bool,
    incremental: bool,
    disks: Vec<Disk>,
    /// The devices whose images it holds.
    pmem: Vec<String>,
    /// What a restore must find or be given: `disk`, `pmem image`, `tap` or `vsock`, with its name at the save.
    needs: Vec<(&'static str, String)>,
    /// The space that removing it would free.
    own_bytes: u64,
    /// That of the layers which other snapshots or disks have too.
    shared_bytes: u64,
}

/// The space that `paths` take, as [`Listing`] has it. A file is shared if it has a name elsewhere.
fn costs(paths: impl Iterator<Item = PathBuf>) -> [u64; 2] {
    let mut files = HashMap::new();
    for about in paths.filter_map(|path| path.symlink_metadata().ok()) {
        files.entry(FileId::from(&about)).or_insert((about.blocks() * 512, about.nlink())).1 -= 1;
    }
    [true, false].map(|own| files.values().filter(|(_, others)| (*others == 0) == own).map(|(bytes, _)| bytes).sum())
}

pub(super) fn describe(folder: &Path) -> Result<Listing> {
    let files = Files::in_folder(folder);
    let state = State::read_for(&files.state, &files.memory)?;
    ensure!(files.memory.exists(), "its memory file is missing");
    let (config, held): (_, BTreeMap<_, _>) = (&state.moment.config, state.disk_paths(&files.state));
    let disk = |(id, path): (&String, &PathBuf)| {
        let view = state.open_disk(id, path)?.view;
        Ok(Disk {
            drive_id: id.clone(),
            folder: path.display().to_string(),
            bytes: view.bytes(),
            layers: view.layers().len(),
        })
    };
    let images = config.drives.iter().filter(|drive| !held.contains_key(&drive.drive_id));
    let needs = images.map(|drive| ("disk", drive.path_on_host.display().to_string()));
    let (held_images, others): (Vec<_>, Vec<_>) =
        config.pmem.iter().partition(|it| state.held_pmem(it, &files.state).is_some());
    let needs = needs.chain(others.into_iter().map(|it| ("pmem image", it.path_on_host.display().to_string())));
    let needs = needs.chain(config.taps().map(|it| ("tap", it.host_dev_name.clone())));
    let base = state.open_base(&files.state)?.and(state.base_folder(&files.state));
    let mut folders = files.layer_folders();
    folders.extend(held.values().cloned().chain(base));
    let layers = folders.iter().filter_map(|folder| fs::read_dir(folder).ok()).flatten().flatten().map(|it| it.path());
    let layers = layers.chain(files.pmem_images());
    let [own_bytes, shared_bytes] = costs(layers.chain([files.state.clone(), files.memory, files.working_set]));
    Ok(Listing {
        folder: folder.strip_prefix(".").ok().filter(|rest| *rest != "").unwrap_or(folder).display().to_string(),
        saved_at_ms: state.moment.time.duration_since(SystemTime::UNIX_EPOCH)?.as_millis() as u64,
        vcpus: config.machine.vcpu_count,
        memory_bytes: state.data_size().bytes(),
        compressed: state.manifest.frames.is_some(),
        incremental: state.base.is_some(),
        disks: held.iter().map(disk).collect::<Result<_>>()?,
        pmem: held_images.into_iter().map(|it| it.id.clone()).collect(),
        needs: needs.chain(config.vsock.iter().map(|it| ("vsock", it.uds_path.display().to_string()))).collect(),
        own_bytes,
        shared_bytes,
    })
}

/// To the nearest MiB, but for what is smaller.
fn size(bytes: u64) -> ByteSize {
    if bytes < 1 << 20 {
        ByteSize::new(bytes.next_multiple_of(1024))
    } else {
        ByteSize::from_mib((bytes + (1 << 19)) >> 20)
    }
}

fn show(listing: &Listing) {
    let Listing { folder, vcpus, disks, needs, .. } = listing;
    let saved_at = SystemTime::UNIX_EPOCH + std::time::Duration::from_millis(listing.saved_at_ms);
    print(format_args!(
        "{}, saved {} ago",
        folder.escape_debug(),
        HumanDuration(saved_at.elapsed().unwrap_or_default())
    ));
    let count = |count: usize, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let packing = folder::packing(listing.compressed, listing.incremental);
    let machine = [count(*vcpus as usize, "vCPU"), format!("{} of memory{packing}", size(listing.memory_bytes))];
    let disks =
        disks.iter().map(|it| format!("{} of {} in {}", it.drive_id, size(it.bytes), count(it.layers, "layer")));
    let images = listing.pmem.iter().map(|id| format!("the image of {}", id.escape_debug()));
    print(format_args!("  holds  {}", Vec::from_iter(machine.into_iter().chain(disks).chain(images)).join("; ")));
    let needs = Vec::from_iter(needs.iter().map(|(kind, name)| format!("the {kind} {name:?}")));
    print(format_args!("  needs  {}", if needs.is_empty() { "nothing else".into() } else { needs.join("; ") }));
    let shared = (listing.shared_bytes > 0).then(|| format!(", and shares {} with others", size(listing.shared_bytes)));
    print(format_args!("  costs  {}{}", size(listing.own_bytes), shared.unwrap_or_default()));
}

/// It checks no data, which `inspect` does. One that cannot be read hides no other.
pub(super) fn snapshots(flags: &Flags) -> Result<u8> {
    let is_snapshot = |folder: &PathBuf| snapshot::is_state_file(&Files::in_folder(folder).state);
    let mut found = Vec::new();
    for folder in &flags.folders {
        let entries = fs::read_dir(folder).with_context(|| format!("cannot list {folder:?}"))?;
        found.extend(entries.flatten().map(|entry| entry.path()).chain([folder.clone()]).filter(is_snapshot));
    }
    let (mut listings, mut status) = (Vec::new(), 0);
    for folder in &found {
        match describe(folder) {
            Ok(listing) => listings.push(listing),
            Err(error) => {
                process::notice(format_args!("{folder:?} cannot be restored: {}", one_line(&*error)));
                status = FAILED;
            }
        }
    }
    listings.sort_by_key(|listing| listing.saved_at_ms);
    for listing in &listings {
        if flags.json { print(serde_json::to_string(listing)?) } else { show(listing) }
    }
    if found.is_empty() && !flags.json {
        process::notice("found no snapshot: name its folder, or make one with `bellows snapshot FOLDER`");
    }
    Ok(status)
}
