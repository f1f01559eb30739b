//! `bellows run`: a shell or a command in a guest.

use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, mpsc};

use anyhow::{Result, ensure};
use bellows_confine::folders;
use bellows_confine::process::{output_failed, terminal};
use bellows_images::roots::Root;
use bellows_images::{BOOT_ARGS, Images};
use guest_mm::ByteSize;

use super::arguments::Run;
use super::detach::Readiness;
use super::job::{Job, Streams};
use super::{cp, placement};
use crate::agent::Command;
use crate::cli::console;
use crate::cli::seat::Seat;
use crate::cli::vm_process::{Ending, VmProcess, conclude, standard_outputs};
use crate::config::*;
use crate::resources::HOST;
use crate::{Host, Options, Vm};

/// At this many times its boot size, a guest spends a quarter of that on page descriptors.
const SAFE_GROWTH: u64 = 16;
/// What a guest has on passt's network. Each has a network of its own.
const PASST_MAC: MacAddress = MacAddress(*b"\x02bell\x0f");
/// The most that passt takes.
const PASST_MTU: u16 = 65_520;

fn drive(number: usize, word: &Path) -> DriveConfig {
    let read_only = word.as_os_str().as_bytes().strip_suffix(b":ro").map(OsStr::from_bytes);
    // Snapshots and forks name it from other folders.
    let path = Path::new(read_only.unwrap_or(word.as_os_str()));
    let drive = DriveConfig::new(format!("disk{number}"), folders::absolute(path));
    DriveConfig { is_read_only: read_only.is_some(), cache_type: CacheType::Writeback, ..drive }
}

impl Run {
    fn has_network(&self) -> bool {
        self.net || !self.published.is_empty()
    }

    /// What the agent is to run, by Docker's rules for an image. `None` if the guest has an init of its own.
    fn job(&self, root: Option<&Root>) -> Result<Option<Command>> {
        let asks_nothing =
            self.command.is_empty() && root.is_none() && self.copies.is_empty() && self.surroundings.is_empty();
        ensure!(
            asks_nothing || !self.own_init,
            "--env, --workdir and --user are for a command, and --own-init runs none"
        );
        if asks_nothing && (self.initrd.is_some() || self.own_init) {
            return Ok(None);
        }
        let (nothing, texts) = (Default::default(), |all: &[String]| Vec::from_iter(all.iter().map(OsString::from)));
        let image = root.map_or(&nothing, |root| &root.process);
        let (entrypoint, by_default) = match &self.entrypoint {
            Some(program) => (Vec::from_iter((!program.is_empty()).then(|| program.clone())), Vec::new()),
            None => (texts(&image.entrypoint), texts(&image.command)),
        };
        let command = Command {
            words: [entrypoint, if self.command.is_empty() { by_default } else { self.command.clone() }].concat(),
            environment: texts(&image.environment),
            folder: image.folder.as_ref().map(|folder| Path::new("/").join(folder).into()),
            user: image.user.clone(),
            ..Command::default()
        };
        self.surroundings.apply(command).map(Some)
    }

    fn config(&self, root: Option<&Root>, has_job: bool) -> Result<VmConfig> {
        let by_default = ByteSize::from_mib(self.memory.mib().saturating_mul(4).min(MAX_MIB)).max(self.memory);
        let most = self.max_memory.unwrap_or(by_default);
        if most < self.memory {
            let flaw = format!("--max-memory {most} is less than --memory {}: raise it, or leave it out", self.memory);
            return Err(ConfigError::Value(flaw).into());
        }
        let mut config = VmConfig { pci: self.enable_pci, ..VmConfig::default() };
        (config.machine.vcpu_count, config.machine.mem_size_mib) = (self.cpus, self.memory.mib());
        config.vcpu_hotplug = self.max_cpus.map(crate::config::VcpuHotplugConfig::new);
        config.numa = self.binding.section();
        self.nodes.inspect(|&count| config.numa.get_or_insert_default().node_count = Some(count));
        let step = HotplugConfig::MIN_SLOT_MIB * u64::from(config.nodes().get());
        let above = most.saturating_sub(self.memory).mib().next_multiple_of(step);
        config.hotplug = (above > 0).then(|| HotplugConfig::new(above));
        config.balloon = Some(BalloonConfig {
            deflate_on_oom: true,
            free_page_reporting: true,
            stats_polling_interval_s: 2,
            ..BalloonConfig::default()
        });
        let memory = &mut config.memory;
        memory.index = self.index;
        (memory.paging, memory.pager_threads, memory.hotplug_devices) =
            (self.paging, self.pager_threads, self.hotplug_devices);
        config.drives = (0..).zip(&self.disks).map(|(number, word)| drive(number, word)).collect();
        config.drives.iter_mut().take(1).for_each(|first| first.is_root_device = self.own_init);
        config.network_interfaces =
            (0..).zip(&self.taps).map(|(number, tap)| NetworkConfig::new(format!("eth{number}"), tap)).collect();
        config.vsock = self.vsock.as_ref().map(VsockConfig::new);
        config.network_interfaces.extend(self.has_network().then(|| NetworkConfig {
            publish: self.published.clone(),
            guest_mac: Some(PASST_MAC),
            mtu: Some(PASST_MTU),
            ..NetworkConfig::new("eth0", NetworkConfig::PASST)
        }));
        config.pmem.extend(root.map(|root| PmemConfig { read_only: true, ..PmemConfig::new("root", &root.path) }));
        config.agent = has_job && (config.virtio_count() < config.most_virtio_devices() || !self.copies.is_empty());
        self.limiting.apply(&mut config);
        config.check_whole()?;

        let source = &mut config.boot_source;
        let root = if self.disks.is_empty() || self.no_root || root.is_some() { "" } else { " bellows.root=auto" };
        source.boot_args = Some(format!("{BOOT_ARGS}{root} {}", self.boot_args.as_deref().unwrap_or_default()));
        source.initrd_path = self.initrd.clone();
        if let Some(kernel) = &self.kernel {
            // A wrong kernel is reported before anything is downloaded for it.
            source.kernel_image_path = kernel.clone();
            source.check(HOST)?;
        }
        if self.kernel.is_none() || self.initrd.is_none() {
            let default = Images::prepare()?;
            source.kernel_image_path = self.kernel.clone().unwrap_or(default.kernel);
            source.initrd_path.get_or_insert(default.initrd);
        }
        config.plan(HOST, Vec::new())?;
        Ok(config)
    }
}

pub(super) fn run(arguments: Run, host: Host) -> Result<u8> {
    arguments.copies.iter().try_for_each(|copy| cp::split_copy(copy).map(drop))?;
    arguments.limiting.check(placement::reason_to_move(host))?;
    let root = arguments.source.prepare()?;
    let command = arguments.job(root.as_ref())?;
    let is_shell = command.as_ref().is_none_or(|command| command.words.is_empty());
    let command = command.map(|it| if is_shell { Command { words: vec!["sh".into()], ..it } } else { it });
    command.as_ref().map(Command::settings).transpose()?;
    let mut config = arguments.config(root.as_ref(), command.is_some())?;
    if arguments.launch.detaches() {
        return arguments.launch.detach(if config.agent { Readiness::Command } else { Readiness::Vm }, is_shell);
    }
    if let Some(reason) = placement::reason_to_move(host) {
        return arguments.launch.move_over(reason, &config, Some(config.max_size()), config.paths());
    }
    // With auto size, the agent gives the kernel some of the plugged memory.
    let is_too_large = config.max_size().mib() > config.boot_size().mib() * SAFE_GROWTH + HotplugConfig::MIN_SLOT_MIB;
    if is_too_large && !config.memory.auto_size {
        tracing::warn!(
            "Linux keeps track of plugged memory in boot memory, and may not grow past {SAFE_GROWTH} times --memory"
        );
    }
    let has_copies = !arguments.copies.is_empty();
    let preparations = [("image", root.is_some()), ("network", arguments.has_network()), ("waits", has_copies)];
    let mut furnisher = None;
    let furnish = |id: &str| {
        config.memory.share_mib = arguments.limiting.join(id, &config)?;
        furnisher = has_copies.then(|| cp::start_furnishing(id, &arguments.copies)).transpose()?;
        Ok(())
    };
    let mut vm_process = arguments.launch.enter(host, furnish)?;
    furnisher.map(cp::watch_furnisher).transpose()?;
    if terminal::is_interactive() && is_shell {
        console::announce(&vm_process.id);
    }
    let Some(command) = command else { return run_own_init(&config, host, vm_process) };
    vm_process.traits.owes_a_status = !is_shell;
    let streams = if terminal::is_interactive() && (is_shell || io::stderr().is_terminal()) {
        Streams::Terminal(terminal::window_size())
    } else {
        Streams::Pipes { stdout: Box::new(io::stdout()), stderr: Box::new(io::stderr()) }
    };
    let preparations = preparations.into_iter().filter_map(|(name, is_wanted)| is_wanted.then_some(name)).collect();
    run_job(&config, host, Job { command, preparations, streams, instruments: Default::default() }, vm_process)
}

fn run_own_init(config: &VmConfig, host: Host, vm_process: VmProcess) -> Result<u8> {
    let (exited, exit) = mpsc::channel();
    let mut options = Options::new(io::stdout(), move |exit| _ = exited.send(exit));
    (options.host, options.on_console_error) = (host, output_failed);
    let vm = Arc::new(Vm::paused(config, options)?);
    let seat = Seat::of(&vm);
    console::attach(seat.clone())?;
    let hosting = vm_process.open(&seat, true)?;
    let exit = exit.recv()?;
    hosting.finish(vm, standard_outputs(), |vm| {
        vm.finish_output();
        conclude(vm, exit, None)
    })
}

fn run_job(config: &VmConfig, host: Host, job: Job, vm_process: VmProcess) -> Result<u8> {
    let (too_early, on_terminal) = (vm_process.traits.too_early(), matches!(job.streams, Streams::Terminal(_)));
    let console =
        if on_terminal { Box::new(io::stdout()) as Box<dyn io::Write + Send> } else { Box::new(io::stderr()) };
    let (session, ending) = job.prepare(config, host, console, output_failed)?;

    let seat = Seat::of(&session.vm);
    if on_terminal { console::attach(seat.clone()) } else { console::feed(seat.clone()) }?;
    let hosting = vm_process.open(&seat, true)?;

    let ending = ending.recv()?;
    hosting.finish(session.vm, standard_outputs(), |vm| {
        vm.finish_output();
        match ending {
            Ending::Status(status) => Ok(status),
            Ending::Guest { exit, command_started: false } => {
                conclude(vm, exit, Some("before the command could start"))
            }
            Ending::Guest { exit, .. } => conclude(vm, exit, too_early),
        }
    })
}
