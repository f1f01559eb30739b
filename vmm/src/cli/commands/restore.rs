//! `bellows restore`: a saved guest, on this terminal.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bellows_confine::broker::Draft;
use bellows_confine::process::{self, output_failed, terminal};
use bellows_confine::{files, relay};
use rustix::fs::{Access, access};

use super::detach::Readiness;
use super::folder::{Files, Saved};
use super::roll_back::roll_back;
use super::{inspect, launch, limit, nodes, placement, publish, seconds};
use crate::cli::console;
use crate::cli::seat::Seat;
use crate::cli::vm_process::{finish, restore_paused, standard_outputs};
use crate::config::*;
use crate::random::suffix;
use crate::snapshot::{Load, State};
use crate::{Host, Options};

#[derive(clap::Args)]
#[group(id = "restore")]
pub(in crate::cli) struct Flags {
    #[command(flatten)]
    saved: Saved,
    /// Roll this running VM back to the snapshot. It keeps its name, sockets, console, taps and limit
    #[arg(long, value_name = "ID", value_parser = check_name)]
    #[arg(conflicts_with_all = ["record", "paging", "disks", "swapped", "disks_in", "rm", "taps", "published", "vsock", "limiting", "binding", "terms", "launch"])]
    into: Option<String>,
    /// Read all files first even if they are known to be unchanged, to find damage that their disk has done
    #[arg(long)]
    verify: bool,
    /// The folder in which the guest's disks are made [default: beside the snapshot]
    #[arg(long, value_name = "FOLDER")]
    disks_in: Option<PathBuf>,
    /// Remove the guest's disks when it ends, with all that it has written
    #[arg(long, conflicts_with = "disks")]
    rm: bool,
    /// Keep the pages that the guest touches in so many seconds, for later restores to prefetch
    #[arg(long, value_name = "SECONDS", value_parser = seconds::parse)]
    record: Option<Duration>,
    /// Who fills a page on first touch. All but `managed` share the file's pages. Live snapshots and forks need `managed`, or `auto` and a file on a tmpfs
    #[arg(long, value_enum, default_value_t)]
    paging: Paging,
    /// Go on in these images, in the order of the drives. Each must be as at the save; may be repeated
    #[arg(long = "disk", value_name = "PATH")]
    disks: Vec<PathBuf>,
    /// Take any image for this drive (disk0, disk1...), which the guest must not have mounted; may be repeated
    #[arg(long, value_name = "DRIVE")]
    swapped: Vec<String>,
    /// Other taps, for its interfaces in their order; may be repeated
    #[arg(long = "tap", value_name = "NAME")]
    taps: Vec<String>,
    /// For a guest of `run --net`, lead a TCP port of the host's loopback to one of the guest's; may be repeated
    #[arg(long = "publish", short = 'p', value_name = "HOST:GUEST", value_parser = publish::parse)]
    published: Vec<PublishedPort>,
    /// Another socket for vsock
    #[arg(long, value_name = "PATH")]
    vsock: Option<PathBuf>,
    #[command(flatten)]
    limiting: limit::Flags,
    #[command(flatten)]
    binding: nodes::Flags,
    #[command(flatten)]
    launch: launch::Flags,
}

impl Flags {
    /// Where the guest's own layer over the snapshot's disk `place` goes.
    fn new_disk(&self, state: &Path, place: usize) -> Result<PathBuf> {
        let state = std::fs::canonicalize(state)?;
        let snapshot = files::folder(&state);
        let name = snapshot.file_name().unwrap_or("snapshot".as_ref());
        let beside = snapshot.parent().filter(|folder| access(*folder, Access::WRITE_OK).is_ok());
        let folder = std::path::absolute(self.disks_in.as_deref().or(beside).unwrap_or(".".as_ref()))?;
        Ok(folder.join(name).with_added_extension(format!("disk{place}.{}", suffix()?)))
    }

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
        let held = state.disk_paths(&files.state);
        for (place, drive) in drives.iter().enumerate() {
            let (given, saved) = (self.disks.get(place).map(std::path::absolute).transpose()?, &drive.path_on_host);
            let swapped = self.swapped.contains(&drive.drive_id);
            if given.is_some() || swapped {
                let path = given.unwrap_or(saved.clone());
                request.drive_overrides.push(DriveOverride { swapped, ..DriveOverride::new(&drive.drive_id, path) });
            } else if held.contains_key(&drive.drive_id) {
                request.drive_copies.push(DriveCopy::new(&drive.drive_id, self.new_disk(&files.state, place)?));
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
        request.remove_disks = self.rm;
        let mut settings = VmConfig { numa: self.binding.section(), ..VmConfig::default() };
        settings.memory.paging = self.paging;
        self.limiting.apply(&mut settings);
        let mut load = Load::open(&request, &settings)?;
        Ok(load.publish(&self.published).map(|()| load)?)
    }
}

pub(super) fn restore(flags: Flags, host: Host) -> Result<u8> {
    let files = flags.saved.files();
    flags.limiting.check(placement::reason_to_move(host))?;
    if flags.launch.detaches() {
        return flags.launch.detach(Readiness::Vm, true);
    }
    // A command that moves has done this already.
    if flags.verify && !relay::has_moved() {
        inspect::verify(&State::read_for(&files.state, &files.memory)?, &files)?;
    }
    if let Some(id) = flags.into {
        return roll_back(id, &files);
    }
    let mut load = flags.load(&files)?;
    let lasting = load.lasting_disks();
    if let Some(reason) = placement::reason_to_move(host) {
        let state = load.into_state();
        let moment = &state.moment;
        // That host cannot keep this machine's writers off the memory file, so it also holds a copy of that.
        let memory = moment.config.max_size().saturating_add(state.data_size());
        // A refusal need not wait for the emulated host.
        moment.disks.open(&moment.config.drives)?;
        let paths = [&*files.state, &files.memory].into_iter().chain(moment.config.cold_path.as_deref());
        return flags.launch.move_over(reason, &moment.config, Some(memory), paths);
    }
    if flags.record.is_some() {
        // A folder that takes no file is better known before the recording.
        Draft::new(&files.working_set, &[]).with_context(|| format!("cannot write {:?}", files.working_set))?;
    } else if files.working_set.exists() {
        load.prefetch(&files.working_set).unwrap_or_else(|error| tracing::warn!("{error}; it is left out"));
    }
    let mut vm_process =
        flags.launch.enter(host, |id| flags.limiting.join(id, load.config()).map(|it| load.set_share(it)))?;
    vm_process.fixtures.working_set = flags.record.map(|_| files.working_set.clone().into());

    let on_pipes = load.job().is_some_and(|job| job.on_pipes);
    let options = |on_exit| {
        let console =
            if on_pipes { Box::new(io::stderr()) as Box<dyn io::Write + Send> } else { Box::new(io::stdout()) };
        let mut options = Options::new(console, on_exit);
        (options.host, options.on_console_error) = (host, output_failed);
        options
    };
    let (vm, ending) = restore_paused(load, options, standard_outputs())?;
    for path in lasting {
        process::notice(format_args!(
            "the guest's writes go to the disk {path:?}, which stays until you remove it; see --rm"
        ));
    }
    if terminal::is_interactive() && !on_pipes {
        console::announce(&vm_process.id);
    }
    let seat = Seat::of(&vm);
    if on_pipes { console::feed(seat.clone()) } else { console::attach(seat.clone()) }?;
    let traits = vm_process.traits;
    let hosting = vm_process.open(&seat, true)?;

    let early = flags.record.and_then(|time| ending.recv_timeout(time).ok());
    if flags.record.is_some() {
        match vm.save_working_set(&files.working_set) {
            Ok(size) => process::notice(format_args!("recorded a working set of {size}")),
            Err(error) => process::notice(error),
        }
    }
    let ending = early.or_else(|| ending.recv().ok()).ok_or(anyhow!("the VM has gone"))?;
    hosting.finish(vm, standard_outputs(), |vm| finish(vm, ending, traits))
}
