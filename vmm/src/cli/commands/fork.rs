//! `bellows fork`.

use std::ffi::OsString;
use std::os::unix::fs::FileTypeExt;
use std::time::Duration;

use anyhow::{Result, ensure};
use bellows_agent::frame::Kind;
use bellows_client::Client;
use bellows_confine::files::derived_name;
use bellows_confine::process;
use guest_mm::ByteSize;
use serde_json::{Value, json};

use super::arguments::Selector;
use super::{copying, exec, fan_out, limit, pool, print, registry, seconds};
use crate::MemoryReport;
use crate::agent::{Command, Settings};
use crate::config::*;
use crate::snapshot::Fork;
use crate::vm::Demand;

const GROWTH: ByteSize = ByteSize::from_mib(8);

#[derive(clap::Args)]
#[group(id = "fork")]
pub(in crate::cli) struct Flags {
    /// How many clones
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=Fork::MOST as i64))]
    count: u16,
    /// A tap for each interface of each clone; may be repeated
    #[arg(long = "tap", value_name = "NAME")]
    taps: Vec<String>,
    /// Each clone's limit on host memory, or `none` [default: the parent's]
    #[arg(long, value_name = "SIZE", value_parser = limit::parse)]
    limit: Option<ByteSize>,
    /// Have the clones join the pool of `bellows pool`, as those of a guest in it always do
    #[arg(long)]
    pool: bool,
    #[command(flatten)]
    terms: pool::Terms,
    /// Give the clones the parent's host name, MAC addresses and machine id, and not their own
    #[arg(long)]
    keep_identity: bool,
    /// Remove each clone's disks when it ends, with all that it has written
    #[arg(long)]
    rm: bool,
    /// Return as soon as the clones run. They end if the parent is killed before it has copied its memory
    #[arg(long)]
    no_wait: bool,
    /// Print one JSON object for each clone, with the status and the output of its COMMAND
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    vm: Selector,
    #[command(flatten)]
    surroundings: exec::Surroundings,
    /// Kill the COMMAND after so long
    #[arg(long, value_name = "SECONDS", value_parser = seconds::parse, requires = "command")]
    timeout: Option<Duration>,
    /// Run this in each clone, with its number from 0 on in BELLOWS_CLONE_INDEX. The clones stay afterwards
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// The drives of which each clone gets its own disk. It shares a raw image that is read-only, and no layered one, which may go
/// with its parent.
fn copied(config: &VmConfig) -> impl Iterator<Item = &DriveConfig> {
    config.drives.iter().filter(|drive| drive.socket.is_none() && (!drive.is_read_only || drive.path_on_host.is_dir()))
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
        network_overrides: config.taps().zip(taps).map(tap).collect(),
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

impl Flags {
    /// Gives the `clones` their shares, if they are to be in the pool. Returns the MiB that it keeps for their new layer.
    fn join(&self, parent: &Client, config: &VmConfig, clones: &mut [CloneConfig]) -> Result<Option<u64>> {
        let memory: MemoryReport = parent.get("/memory")?;
        if !self.pool && memory.share_mib.is_none() {
            ensure!(self.terms.is_empty(), "--floor and --weight are for clones in a pool: add --pool");
            return Ok(None);
        }
        // The parent goes on growing meanwhile.
        let data = parent.get::<Demand>("/memory/demand")?.data_bytes;
        let most = (data + data / 8 + GROWTH.bytes()).min(memory.plugged_bytes);
        let guests = Vec::from_iter(clones.iter().map(|it| (it.id.clone().unwrap_or_default(), it.api_sock.clone())));
        let admitted = pool::admit(&guests, &self.terms, config, ByteSize::new(most))?;
        clones.iter_mut().zip(admitted.shares_mib).for_each(|(clone, share)| clone.share_mib = Some(share));
        Ok(Some(admitted.room_mib))
    }

    /// What each clone is to run. It is refused before there is any, and waits for a parent that is still starting.
    fn command(&self, parent: &Client) -> Result<Option<Command>> {
        if self.command.is_empty() {
            ensure!(self.surroundings.is_empty(), "--env, --workdir and --user are for a command: add one after --");
            return Ok(None);
        }
        let command = self.surroundings.apply(Command {
            words: self.command.clone(),
            timeout: self.timeout,
            ..Command::default()
        })?;
        command.settings()?;
        exec::ask(parent, Kind::Start, &Settings::default())?.finish(&[], || true, |_, _| ())?;
        Ok(Some(command))
    }
}

pub(super) fn fork(flags: Flags) -> Result<u8> {
    let (api, count) = (flags.vm.find()?, usize::from(flags.count));
    let (config, command) = (registry::config(&api)?, flags.command(&api)?);
    config.check_clones_limit(flags.limit.map(ByteSize::mib))?;
    let (given, needed) = (flags.taps.len(), count * config.taps().count());
    ensure!(
        given == needed,
        "each interface of each clone needs a tap of its own: give --tap {needed} times, and not {given}"
    );
    // A name is passed over if an earlier clone has left its disks, which hold that one's data.
    let ids =
        registry::free_names()?.filter(|id| !copied(&config).any(|it| derived_name(&it.path_on_host, id).exists()));
    let mut taps = flags.taps.iter().cloned();
    let mut clones = ids.take(count).map(|id| plan(&config, id, &flags, &mut taps)).collect::<Result<Vec<_>>>()?;
    let room_mib = flags.join(&api, &config, &mut clones)?;

    // The monitor does all the rest, and gives it up if this process ends.
    let mut body = json!({ "api_socks": serde_json::to_value(&clones)?, "copy_disks": true, "wait": !flags.no_wait });
    room_mib.inspect(|&mib| body["room_mib"] = mib.into());
    let reply = copying::put(&api, "forking", "/fork", &body)?;

    for clone in clones.iter().filter(|_| !flags.json && command.is_none()) {
        print(describe(clone));
    }
    mention(&reply, flags.no_wait);
    let running =
        Vec::from_iter(clones.iter().map(|it| (it.id.as_deref().unwrap_or_default(), Client(it.api_sock.clone()))));
    let ends = command.map(|command| fan_out::run(&running, &command, flags.json)).unwrap_or_default();
    for (index, clone) in clones.iter().enumerate() {
        match ends.get(index) {
            end if flags.json => {
                let (mut object, disks) =
                    (reply["clones"][index].clone(), clone.drive_overrides.iter().map(|it| &it.path_on_host));
                (object["index"], object["disks"]) = (index.into(), json!(Vec::from_iter(disks)));
                object["vsock"] = json!(clone.vsock_override.as_ref().map(|it| &it.uds_path));
                end.and_then(|end| end.1.as_object())
                    .into_iter()
                    .flatten()
                    .for_each(|(name, value)| object[name] = value.clone());
                print(object);
            }
            Some((status, _)) => process::notice(format_args!("status {status} from {}", describe(clone))),
            None => {}
        }
    }
    Ok(ends.iter().map(|end| end.0).find(|&status| status != 0).unwrap_or(0))
}

fn describe(clone: &CloneConfig) -> String {
    let disks = clone.drive_overrides.iter().map(|it| format!(", disk {}", it.path_on_host.display()));
    let vsock = clone.vsock_override.iter().map(|it| format!(", vsock {}", it.uds_path.display()));
    format!("{}{}", clone.id.as_deref().unwrap_or_default(), String::from_iter(disks.chain(vsock)))
}

/// What the monitor's `reply` says of the fork as a whole.
fn mention(reply: &Value, is_early: bool) {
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
        (if is_early { "up to " } else { "" }, (copied < image).then(|| format!(", of which {copied} are new")));
    let new = new.unwrap_or_default();
    process::notice(format_args!(
        "the image holds {most}{image}{new}, and the parent {how}; `bellows attach --id NAME` gives a clone's console"
    ));
}
