//! `bellows fork`.

use std::os::unix::fs::FileTypeExt;
use std::time::Duration;

use anyhow::{Result, ensure};
use bellows_confine::broker::derived_name;
use bellows_confine::process;
use guest_mm::ByteSize;
use serde_json::json;

use super::arguments::Selector;
use super::{copying, limit, print, registry};
use crate::config::*;
use crate::snapshot::Fork;

#[derive(clap::Args)]
#[group(id = "fork")]
pub(in crate::cli) struct Flags {
    /// How many clones
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=Fork::MOST as i64))]
    count: u16,
    /// A tap for each interface of each clone; may be repeated
    #[arg(long = "tap", value_name = "NAME")]
    taps: Vec<String>,
    /// Each clone's limit on host memory, or `none`. A clone with one shares no pages [default: the parent's]
    #[arg(long, value_name = "SIZE", value_parser = limit::parse)]
    limit: Option<ByteSize>,
    /// Give the clones the parent's host name, MAC addresses and machine id, and not their own
    #[arg(long)]
    keep_identity: bool,
    /// Remove each clone's disks when it ends, with all that it has written
    #[arg(long)]
    rm: bool,
    /// Return as soon as the clones run. They end if the parent is killed before it has copied its memory
    #[arg(long)]
    no_wait: bool,
    #[command(flatten)]
    vm: Selector,
}

/// The drives of which each clone gets its own disk. It shares a raw image that is read-only, and no layered one, which may go
/// with its parent.
fn copied(config: &VmConfig) -> impl Iterator<Item = &DriveConfig> {
    config.drives.iter().filter(|drive| !drive.is_read_only || drive.path_on_host.is_dir())
}

/// Each clone's disks and vsock socket are named after the parent's, with its id at the end.
fn plan(config: &VmConfig, id: String, flags: &Flags, taps: &mut impl Iterator<Item = String>) -> Result<CloneConfig> {
    let disk = |drive: &DriveConfig| {
        let path = &drive.path_on_host;
        ensure!(
            path.is_absolute(),
            "the guest's disk {path:?} has a relative path, so it cannot be copied: use PUT /fork"
        );
        ensure!(
            path.exists() || !path.to_string_lossy().contains(char::REPLACEMENT_CHARACTER),
            "the guest's disk {path:?} has a path that is not UTF-8, which the API cannot name"
        );
        ensure!(
            !path.starts_with("/dev") || !path.metadata().is_ok_and(|about| about.file_type().is_block_device()),
            "a copy of the disk {path:?} would lie in /dev, which is memory: give the guest a link to it from another folder"
        );
        Ok(DriveOverride::new(&drive.drive_id, derived_name(path, &id)))
    };
    let tap =
        |(it, host_dev_name): (&NetworkConfig, _)| NetworkOverride { iface_id: it.iface_id.clone(), host_dev_name };
    Ok(CloneConfig {
        api_sock: registry::entry(&id)?,
        console_sock: Some(registry::console(&id)?),
        network_overrides: config.network_interfaces.iter().zip(taps).map(tap).collect(),
        vsock_override: config
            .vsock
            .as_ref()
            .map(|vsock| VsockOverride { uds_path: derived_name(&vsock.uds_path, &id) }),
        drive_overrides: copied(config).map(disk).collect::<Result<_>>()?,
        id: Some(id),
        limit_mib: flags.limit.map(ByteSize::mib),
        keep_identity: flags.keep_identity,
        remove_disks: flags.rm,
        ..CloneConfig::default()
    })
}

pub(super) fn fork(flags: Flags) -> Result<u8> {
    let (api, count) = (flags.vm.find()?, usize::from(flags.count));
    let config = registry::config(&api)?;
    config.check_clones_limit(flags.limit.map(ByteSize::mib))?;
    let (given, needed) = (flags.taps.len(), count * config.network_interfaces.len());
    ensure!(
        given == needed,
        "each interface of each clone needs a tap of its own: give --tap {needed} times, and not {given}"
    );
    // A name is passed over if an earlier clone has left its disks, which hold that one's data.
    let ids =
        registry::free_names()?.filter(|id| !copied(&config).any(|it| derived_name(&it.path_on_host, id).exists()));
    let mut taps = flags.taps.iter().cloned();
    let clones = ids.take(count).map(|id| plan(&config, id, &flags, &mut taps)).collect::<Result<Vec<_>>>()?;

    // The monitor does all the rest, and gives it up if this process ends.
    let body = json!({ "api_socks": serde_json::to_value(&clones)?, "copy_disks": true, "wait": !flags.no_wait });
    let reply = copying::put(&api, "forking", "/fork", &body)?;

    for clone in &clones {
        let disks = clone.drive_overrides.iter().map(|it| format!(", disk {}", it.path_on_host.display()));
        let vsock = clone.vsock_override.iter().map(|it| format!(", vsock {}", it.uds_path.display()));
        print(format_args!("{}{}", clone.id.as_deref().unwrap_or_default(), String::from_iter(disks.chain(vsock))));
    }
    for clone in reply["clones"].as_array().into_iter().flatten().filter(|clone| clone["identity"] == "pending") {
        let id = clone["id"].as_str().unwrap_or_default();
        process::notice(format_args!(
            "{id} has not answered, so it may still have its parent's name and MAC addresses"
        ));
    }
    let figure = |name: &str| reply[name].as_u64().unwrap_or(0);
    let (image, pause) = (ByteSize::new(figure("image_bytes")), Duration::from_micros(figure("pause_us")));
    let how = match reply["live"].as_bool() {
        Some(true) => format!("paused for {pause:.1?}"),
        _ => format!("paused for {pause:.1?}, since its paging allows no live copy"),
    };
    let copied = ByteSize::new(figure("copied_bytes"));
    let (most, new) =
        (if flags.no_wait { "up to " } else { "" }, (copied < image).then(|| format!(", of which {copied} are new")));
    let new = new.unwrap_or_default();
    process::notice(format_args!(
        "the image holds {most}{image}{new}, and the parent {how}; `bellows attach --id NAME` gives a clone's console"
    ));
    Ok(0)
}
