//! `bellows run`: a shell or a command in a guest.

use std::io::{self, IsTerminal};
use std::sync::{Arc, mpsc};

use anyhow::Result;
use guest_mm::ByteSize;

use super::arguments::Run;
use super::{console, output_failed, placement, registry};
use crate::api::{self, Listener, Monitor};
use crate::config::{BalloonConfig, ConfigError, HotplugConfig, MAX_MIB, VmConfig};
use crate::guest::{BOOT_ARGS, Ending, Images, Job, Streams};
use crate::process::{self, terminal};
use crate::{Exit, Host, Options, Vm};

/// The exit status when the guest ends without one from its command.
const NO_STATUS: u8 = 125;

/// At this many times its boot size, a guest spends a quarter of that on page descriptors.
const SAFE_GROWTH: u64 = 16;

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
        config.check()?;

        let source = &mut config.boot_source;
        source.boot_args = Some(format!("{BOOT_ARGS} {}", self.boot_args.as_deref().unwrap_or_default()));
        source.initrd_path = self.initrd.clone();
        if let Some(kernel) = &self.kernel {
            // A wrong kernel is reported before anything is downloaded for it.
            source.kernel_image_path = kernel.clone();
            source.check()?;
        }
        if self.kernel.is_none() || self.initrd.is_none() {
            let default = Images::prepare()?;
            source.kernel_image_path = self.kernel.clone().unwrap_or(default.kernel);
            source.initrd_path.get_or_insert(default.initrd);
        }
        config.plan(Vec::new())?;
        Ok(config)
    }
}

pub(super) fn run(arguments: Run, host: Host) -> Result<u8> {
    let config = arguments.config()?;
    if let Some(reason) = placement::reason_to_move(host) {
        arguments.id.as_deref().map(registry::check_free).transpose()?;
        arguments.api_sock.as_deref().map(api::check_free).transpose()?;
        let paths = config.boot_source.paths().chain(arguments.api_sock.as_deref());
        return placement::move_over(reason, Some(config.max_size()), paths);
    }
    let chosen = arguments.api_sock.as_deref().map(Listener::new).transpose()?;
    if config.max_size().mib() > config.boot_size().mib() * SAFE_GROWTH + HotplugConfig::MIN_SLOT_MIB {
        tracing::warn!(
            "Linux keeps track of plugged memory in boot memory, and may not grow past {SAFE_GROWTH} times --memory"
        );
    }
    let (id, named) = registry::enter(arguments.id)?;
    if terminal::is_interactive() && arguments.command.is_empty() {
        console::announce(&id);
    }
    let serve = |vm: &Arc<Vm>| api::serve(chosen.into_iter().chain([named]), &Monitor::of(id, vm.clone()));
    if arguments.initrd.is_some() && arguments.command.is_empty() {
        run_own_init(&config, host, serve)
    } else {
        run_job(&config, host, arguments.command, serve)
    }
}

fn run_own_init(config: &VmConfig, host: Host, serve: impl FnOnce(&Arc<Vm>) -> io::Result<()>) -> Result<u8> {
    let (exited, exit) = mpsc::channel();
    let mut options = Options::new(io::stdout(), move |exit| _ = exited.send(exit));
    (options.host, options.on_console_error) = (host, output_failed);
    let vm = Arc::new(Vm::start(config, options)?);
    serve(&vm).and_then(|()| console::attach(vm.clone()))?;
    let exit = exit.recv()?;
    vm.flush_console();
    conclude(&vm, exit, None)
}

fn run_job(
    config: &VmConfig,
    host: Host,
    command: Vec<std::ffi::OsString>,
    serve: impl FnOnce(&Arc<Vm>) -> io::Result<()>,
) -> Result<u8> {
    let is_shell = command.is_empty();
    let command = if is_shell { vec!["sh".into()] } else { command };
    let on_terminal = terminal::is_interactive() && (is_shell || io::stderr().is_terminal());
    let (session, ending) = if on_terminal {
        Job::new(command, Streams::Terminal(terminal::window_size())).start(
            config,
            host,
            io::stdout(),
            output_failed,
        )?
    } else {
        let streams = Streams::Pipes { stdout: Box::new(io::stdout()), stderr: Box::new(io::stderr()) };
        Job::new(command, streams).start(config, host, io::stderr(), output_failed)?
    };
    serve(&session.vm)?;
    let fed = session.clone();
    if on_terminal { console::attach(fed.vm) } else { console::read_input(false, move |bytes| fed.send(bytes)) }?;

    let ending = ending.recv()?;
    session.flush();
    match ending {
        Ending::Status(status) => Ok(status),
        Ending::Guest { exit, command_started: false } => conclude(&session.vm, exit, Some("before its init started")),
        Ending::Guest { exit, .. } => conclude(&session.vm, exit, (!is_shell).then_some("before the command ended")),
    }
}

/// The exit status for a guest that has ended by itself, perhaps `too_early`.
fn conclude(vm: &Vm, exit: Exit, too_early: Option<&str>) -> Result<u8> {
    terminal::restore();
    match (exit, too_early) {
        (Exit::Failed(error), _) => return Err(error.into()),
        (Exit::Reboot, _) if vm.reset_was_warm() => {
            process::notice("the guest's kernel has panicked: its reason is above")
        }
        (_, Some(when)) => {
            process::notice(format_args!("the guest shut down {when}; --boot-args loglevel=7 shows more"))
        }
        (_, None) => return Ok(0),
    }
    Ok(NO_STATUS)
}
