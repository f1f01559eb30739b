//! `bellows run`: a shell or a command in a guest.

use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, mpsc};

use anyhow::Result;
use bellows_confine::folders;
use bellows_confine::process::{output_failed, terminal};
use bellows_images::{BOOT_ARGS, Images};
use guest_mm::ByteSize;

use super::arguments::Run;
use super::job::{Job, Streams};
use super::placement;
use crate::cli::console;
use crate::cli::seat::Seat;
use crate::cli::vm_process::{Ending, VmProcess, conclude, standard_outputs};
use crate::config::*;
use crate::resources::HOST;
use crate::{Host, Options, Vm};

/// At this many times its boot size, a guest spends a quarter of that on page descriptors.
const SAFE_GROWTH: u64 = 16;

fn drive(number: usize, word: &Path) -> DriveConfig {
    let read_only = word.as_os_str().as_bytes().strip_suffix(b":ro").map(OsStr::from_bytes);
    // Snapshots and forks name it from other folders.
    let path = Path::new(read_only.unwrap_or(word.as_os_str()));
    let drive = DriveConfig::new(format!("disk{number}"), folders::absolute(path));
    DriveConfig { is_read_only: read_only.is_some(), cache_type: CacheType::Writeback, ..drive }
}

impl Run {
    fn config(&self) -> Result<VmConfig> {
        let by_default = ByteSize::from_mib(self.memory.mib().saturating_mul(4).min(MAX_MIB)).max(self.memory);
        let most = self.max_memory.unwrap_or(by_default);
        if most < self.memory {
            let flaw = format!("--max-memory {most} is less than --memory {}: raise it, or leave it out", self.memory);
            return Err(ConfigError::Value(flaw).into());
        }
        let mut config = VmConfig::default();
        (config.machine.vcpu_count, config.machine.mem_size_mib) = (self.cpus, self.memory.mib());
        let above = most.saturating_sub(self.memory).mib().next_multiple_of(HotplugConfig::MIN_SLOT_MIB);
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
        self.limiting.apply(&mut config);
        config.check_whole()?;

        let source = &mut config.boot_source;
        let root = if self.disks.is_empty() || self.no_root { "" } else { " bellows.root=auto" };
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
    let config = arguments.config()?;
    if let Some(reason) = placement::reason_to_move(host) {
        return arguments.launch.move_over(reason, &config, config.max_size(), config.paths());
    }
    // With auto size, the agent gives the kernel some of the plugged memory.
    let is_too_large = config.max_size().mib() > config.boot_size().mib() * SAFE_GROWTH + HotplugConfig::MIN_SLOT_MIB;
    if is_too_large && !config.memory.auto_size {
        tracing::warn!(
            "Linux keeps track of plugged memory in boot memory, and may not grow past {SAFE_GROWTH} times --memory"
        );
    }
    let vm_process = arguments.launch.enter(host)?;
    if terminal::is_interactive() && arguments.command.is_empty() {
        console::announce(&vm_process.id);
    }
    if (arguments.initrd.is_some() || arguments.own_init) && arguments.command.is_empty() {
        run_own_init(&config, host, vm_process)
    } else {
        run_job(&config, host, arguments.command, vm_process)
    }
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

fn run_job(config: &VmConfig, host: Host, command: Vec<OsString>, mut vm_process: VmProcess) -> Result<u8> {
    let is_shell = command.is_empty();
    vm_process.traits.owes_a_status = !is_shell;
    let too_early = vm_process.traits.too_early();
    let command = if is_shell { vec!["sh".into()] } else { command };
    let on_terminal = terminal::is_interactive() && (is_shell || io::stderr().is_terminal());
    let (session, ending) = if on_terminal {
        Job::new(command, Streams::Terminal(terminal::window_size())).prepare(
            config,
            host,
            io::stdout(),
            output_failed,
        )?
    } else {
        let streams = Streams::Pipes { stdout: Box::new(io::stdout()), stderr: Box::new(io::stderr()) };
        Job::new(command, streams).prepare(config, host, io::stderr(), output_failed)?
    };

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
