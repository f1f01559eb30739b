//! `bellows fork`.

use std::fs::File;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use guest_mm::ByteSize;
use serde_json::{Value, json};

use super::arguments::Selector;
use super::run_state::Pause;
use super::{copying, disk_copy, limit, print, registry};
use crate::broker::derived_name;
use crate::config::*;
use crate::process;
use crate::snapshot::Fork;

#[derive(clap::Args)]
#[group(id = "fork")]
pub(super) struct Flags {
    /// How many clones
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=Fork::MOST as i64))]
    count: u16,
    /// A tap for each interface of each clone; may be repeated
    #[arg(long = "tap", value_name = "NAME")]
    taps: Vec<String>,
    /// Each clone's limit on host memory, or `none`. A clone with one shares no pages [default: the parent's]
    #[arg(long, value_name = "SIZE", value_parser = limit::parse)]
    limit: Option<ByteSize>,
    #[command(flatten)]
    vm: Selector,
}

/// Each clone's disks and vsock socket are named after the parent's, with its id at the end.
fn plan(
    config: &VmConfig,
    id: String,
    limit: Option<ByteSize>,
    taps: &mut impl Iterator<Item = String>,
) -> Result<CloneConfig> {
    let disk = |drive: &DriveConfig| {
        let path = &drive.path_on_host;
        ensure!(
            path.is_absolute(),
            "the guest's disk {path:?} has a relative path, so it cannot be copied: use PUT /fork"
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
        drive_overrides: config.drives.iter().filter(|drive| !drive.is_read_only).map(disk).collect::<Result<_>>()?,
        id: Some(id),
        limit_mib: limit.map(ByteSize::mib),
        ..CloneConfig::default()
    })
}

/// The copy is removed when the process ends, unless it is kept.
fn copy_disk(from: &Path, to: &Path) -> Result<()> {
    let copied = File::open(from).and_then(|from| {
        let mode = from.metadata()?.permissions().mode();
        let create = || File::options().write(true).create_new(true).mode(mode).open(to);
        disk_copy::copy(&from, &process::create_temporary(to.into(), create)?)
    });
    copied.with_context(|| format!("cannot copy the disk {from:?} to {to:?}"))
}

pub(super) fn fork(flags: Flags) -> Result<u8> {
    let (api, count) = (flags.vm.find()?, usize::from(flags.count));
    let config = VmConfig::parse(api.get::<Value>("/vm/config")?.to_string().as_bytes())?;
    config.check_clones_limit(flags.limit.map(ByteSize::mib))?;
    let (given, needed) = (flags.taps.len(), count * config.network_interfaces.len());
    ensure!(
        given == needed,
        "each interface of each clone needs a tap of its own: give --tap {needed} times, and not {given}"
    );
    // A name is passed over if an earlier clone has left its disks, which hold that one's data.
    let writable = || config.drives.iter().filter(|drive| !drive.is_read_only).map(|drive| &drive.path_on_host);
    let ids = registry::free_names()?.filter(|id| !writable().any(|path| derived_name(path, id).exists()));
    let mut taps = flags.taps.into_iter();
    let clones = ids.take(count).map(|id| plan(&config, id, flags.limit, &mut taps)).collect::<Result<Vec<_>>>()?;

    // Disks are copied as they are at the moment of the fork.
    let must_pause = writable().next().is_some();
    let pause = if must_pause { Pause::new(&api)? } else { None };
    let copies = || clones.iter().flat_map(|clone| writable().zip(&clone.drive_overrides));
    copies().try_for_each(|(from, to)| copy_disk(from, &to.path_on_host))?;
    let body = serde_json::to_value(&clones).map(|clones| json!({ "api_socks": clones }))?;
    // A parent that ran on before its memory was taken would give the clones memory that is newer than their disks.
    let reply = Pause::hold(pause.as_ref(), || {
        // From here on a clone may have them, also if this process is killed.
        copies().for_each(|(_, copy)| process::keep_temporary(&copy.path_on_host));
        let reply = copying::put(&api, "forking", "/fork", &body);
        // A parent may have ended after its clones had started.
        let unused = clones.iter().filter(|clone| reply.is_err() && !registry::is_live(&clone.api_sock));
        unused.flat_map(|clone| &clone.drive_overrides).for_each(|copy| _ = std::fs::remove_file(&copy.path_on_host));
        reply
    })?;
    drop(pause);

    for clone in &clones {
        let disks = clone.drive_overrides.iter().map(|it| format!(", disk {}", it.path_on_host.display()));
        let vsock = clone.vsock_override.iter().map(|it| format!(", vsock {}", it.uds_path.display()));
        print(format_args!("{}{}", clone.id.as_deref().unwrap_or_default(), String::from_iter(disks.chain(vsock))));
    }
    let figure = |name: &str| reply[name].as_u64().unwrap_or(0);
    let (image, pause) = (ByteSize::new(figure("image_bytes")), Duration::from_micros(figure("pause_us")));
    let how = match reply["live"].as_bool() {
        _ if must_pause => "was paused while its disks were copied".into(),
        Some(true) => format!("paused for {pause:.1?}"),
        _ => format!("paused for {pause:.1?}, since its paging allows no live copy"),
    };
    process::notice(format_args!(
        "the image holds {image}, and the parent {how}; `bellows attach --id NAME` gives a clone's console"
    ));
    Ok(0)
}
