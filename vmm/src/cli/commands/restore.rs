//! `bellows restore`: a saved guest, on this terminal.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use bellows_confine::process::{self, output_failed, terminal};
use bellows_confine::relay;

use super::folder::{self, Files, Saved};
use super::{inspect, launch, limit, placement, seconds};
use crate::cli::console;
use crate::cli::vm_process::{finish, restore_paused};
use crate::config::*;
use crate::snapshot::{Load, State};
use crate::{Host, Options};

#[derive(clap::Args)]
#[group(id = "restore")]
pub(in crate::cli) struct Flags {
    #[command(flatten)]
    saved: Saved,
    /// Read the memory file first even if it is known to be unchanged, to find damage that its disk has done
    #[arg(long)]
    verify: bool,
    /// Keep the pages that the guest touches in so many seconds, for later restores to prefetch
    #[arg(long, value_name = "SECONDS", value_parser = seconds::parse)]
    record: Option<Duration>,
    /// Who fills a page on first touch. Only `managed` gives live snapshots and forks; the others share the file's pages
    #[arg(long, value_enum, default_value_t)]
    paging: Paging,
    /// Copies of the guest's disks from the moment of the save, in their order; may be repeated
    #[arg(long = "disk", value_name = "PATH")]
    disks: Vec<PathBuf>,
    /// Take any image for this drive (disk0, disk1...), which the guest must not have mounted; may be repeated
    #[arg(long, value_name = "DRIVE")]
    swapped: Vec<String>,
    /// Other taps, for its interfaces in their order; may be repeated
    #[arg(long = "tap", value_name = "NAME")]
    taps: Vec<String>,
    /// Another socket for vsock
    #[arg(long, value_name = "PATH")]
    vsock: Option<PathBuf>,
    #[command(flatten)]
    limiting: limit::Flags,
    #[command(flatten)]
    launch: launch::Flags,
}

impl Flags {
    fn load(&self, files: &Files) -> Result<Load> {
        let (state, mut request) =
            (State::read_for(&files.state, &files.memory)?, SnapshotLoad::new(&files.state, &files.memory));
        let (drives, interfaces) = (&state.moment.config.drives, &state.moment.config.network_interfaces);
        for (what, given, saved) in
            [("--disk", self.disks.len(), drives.len()), ("--tap", self.taps.len(), interfaces.len())]
        {
            ensure!(given <= saved, "{what} is given {given} times, and the saved guest has {saved} of those");
        }
        for id in &self.swapped {
            let known = Vec::from_iter(drives.iter().map(|drive| &*drive.drive_id));
            ensure!(known.contains(&&**id), "the saved guest has no drive {id}: it has {known:?}");
        }
        for (place, drive) in drives.iter().enumerate() {
            let (given, saved) = (self.disks.get(place).map(std::path::absolute).transpose()?, &drive.path_on_host);
            let swapped = self.swapped.contains(&drive.drive_id);
            if given.is_some() || swapped {
                let path = given.unwrap_or(saved.clone());
                request.drive_overrides.push(DriveOverride { swapped, ..DriveOverride::new(&drive.drive_id, path) });
            } else if state.moment.disks.has_another_time(drive) {
                bail!("the disk {saved:?} has changed since the snapshot: give a copy from then with --disk");
            }
        }
        let tap = |(it, name): (&NetworkConfig, &String)| NetworkOverride {
            iface_id: it.iface_id.clone(),
            host_dev_name: name.clone(),
        };
        request.network_overrides = interfaces.iter().zip(&self.taps).map(tap).collect();
        request.vsock_override = self.vsock.clone().map(|uds_path| VsockOverride { uds_path });
        (request.record_working_set, request.clock_realtime) = (self.record.is_some(), true);
        let mut settings = VmConfig::default();
        settings.memory.paging = self.paging;
        self.limiting.apply(&mut settings);
        Ok(Load::open(&request, &settings)?)
    }
}

pub(super) fn restore(flags: Flags, host: Host) -> Result<u8> {
    let files = flags.saved.files();
    let mut load = flags.load(&files)?;
    // A command that moves has done this already.
    if flags.verify && !relay::has_moved() {
        inspect::verify(&load.state, &files.memory)?;
    }
    if let Some(reason) = placement::reason_to_move(host) {
        let crate::snapshot::State { moment, manifest, .. } = load.into_state();
        // That host cannot keep this machine's writers off the memory file, so it also holds a copy of that.
        let memory = moment.config.max_size().saturating_add(manifest.data.size());
        // A refusal need not wait for the emulated host.
        moment.disks.open(&moment.config.drives)?;
        let paths = [&*files.state, &files.memory].into_iter().chain(moment.config.cold_path.as_deref());
        return flags.launch.move_over(reason, &moment.config, memory, paths);
    }
    if flags.record.is_some() {
        folder::invite(&files.working_set)?;
    } else if files.working_set.exists() {
        load.prefetch(&files.working_set).unwrap_or_else(|error| tracing::warn!("{error}; it is left out"));
    }
    let vm_process = flags.launch.enter(host)?;

    let on_pipes = load.job().is_some_and(|job| job.on_pipes);
    let options = |on_exit| {
        let console =
            if on_pipes { Box::new(io::stderr()) as Box<dyn io::Write + Send> } else { Box::new(io::stdout()) };
        let mut options = Options::new(console, on_exit);
        (options.host, options.on_console_error) = (host, output_failed);
        options
    };
    let (vm, ending) = restore_paused(load, options, [Box::new(io::stdout()), Box::new(io::stderr())])?;
    if terminal::is_interactive() && !on_pipes {
        console::announce(&vm_process.id);
    }
    let fed = vm.clone();
    if on_pipes { console::read_input(false, move |bytes| fed.send_to_job(bytes)) } else { console::attach(fed) }?;
    vm_process.open(&vm, true)?;

    let early = flags.record.and_then(|time| ending.recv_timeout(time).ok());
    if flags.record.is_some() {
        match vm.save_working_set(&files.working_set) {
            Ok(size) => process::notice(format_args!("recorded a working set of {size}")),
            Err(error) => process::notice(error),
        }
    }
    finish(&vm, early.or_else(|| ending.recv().ok()).ok_or(anyhow!("the VM has gone"))?)
}
