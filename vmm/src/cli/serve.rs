//! Firecracker's way in: an API socket, a config file, or both.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use bellows_confine::broker::{self, Fixtures, Request};
use bellows_confine::process;
use bellows_confine::roles::Role;
use bellows_devices::Overflow;

use super::firecracker::Flags;
use super::seat::Seat;
use super::vm_process::standard_outputs;
use super::{confinement, console, placement};
use crate::api::{self, Listener, Monitor, Plan};
use crate::config::{LoggerConfig, MetricsConfig, VmConfig};
use crate::resources::HOST;
use crate::snapshot::{self, State};
use crate::vm::Backends;
use crate::{Exit, Host, Metadata, Options, Vm};

const METRICS_PERIOD: Duration = Duration::from_secs(60);

/// What the first thread waits for. It alone may build a VM, until it has built one.
enum Event {
    Launch(Plan, Backends, mpsc::Sender<Result<Arc<Vm>>>),
    /// The config file's guest could not be started.
    Refused(anyhow::Error),
    Ended(Exit),
    /// The command of a guest that `bellows run` had started has ended with this status.
    Finished(u8),
}

impl Flags {
    fn open_log(&self) -> Result<Option<File>> {
        let open = |path: &PathBuf| {
            broker::open(Request::Sink(path.into()))
                .with_context(|| format!("cannot log to {path:?} (choose another --log-path)"))
        };
        self.log_path.as_ref().map(open).transpose()
    }

    fn logger(&self) -> LoggerConfig {
        LoggerConfig {
            log_path: self.log_path.clone(),
            level: Some(self.level),
            show_level: Some(self.show_level),
            show_log_origin: Some(self.show_log_origin),
            module: self.module.clone(),
        }
    }
}

pub(super) fn serve(flags: Flags, host: Host) -> Result<u8> {
    let described = flags.describe_snapshot.as_deref().map(State::read).transpose()?.map(|state| state.format);
    if let Some(format) = described.or(flags.snapshot_version.then_some(snapshot::VERSION)) {
        super::print(format_args!("v{format}.0.0"));
        return Ok(0);
    }
    let (socket, moving) = (flags.socket(), placement::reason_to_move(host));
    // A process that moves never starts its log, and so leaves that to the one that it becomes.
    process::log_like_firecracker(flags.id.clone(), flags.logger().style(), flags.open_log()?);
    let config =
        flags.config_file.as_deref().map(|path| VmConfig::from_file_for(path, flags.enable_pci)).transpose()?;
    config.as_ref().map(|config| config.plan(HOST, Vec::new())).transpose()?;
    let metadata = Arc::new(flags.metadata()?);

    if let Some(reason) = moving {
        flags.confinement.custom_filters()?;
        #[cfg(feature = "commands")]
        return super::commands::serve_on_emulated_host(reason, &flags, config);
        #[cfg(not(feature = "commands"))]
        anyhow::bail!("guests would need the emulated host, since {reason}, and this build of Bellows has none");
    }

    let listener = socket.map(Listener::new).transpose()?;
    let fixtures = Listener::fixtures(&listener)?;
    let role = if config.is_some() { Role::Starter } else { Role::Loader };
    flags.confinement.confine(host, role, listener.as_ref().map(AsFd::as_fd).as_slice())?;
    process::start_log()?;
    let (events, awaited) = mpsc::channel();
    let launches = events.clone();
    let monitor = Monitor::new(flags.id.clone(), metadata.clone(), move |plan, backends| {
        let (answer, answered) = mpsc::channel();
        let _ = launches.send(Event::Launch(plan, backends, answer));
        answered.recv()?
    });
    flags.enable_pci.then(|| monitor.enable_pci()).transpose()?;
    monitor.note_logger(flags.logger());
    flags.start_up_times().for_each(|(name, time)| monitor.note_start_up(name, time));
    let metrics =
        flags.metrics_path.clone().map(|metrics_path| MetricsConfig { metrics_path, ..MetricsConfig::default() });
    metrics.map(|metrics| monitor.set_metrics(metrics)).transpose()?;
    let starts_at_once = config.map(|config| monitor.load(config)).transpose()?.is_some();
    let (served, refusals) = (monitor.clone(), events.clone());
    let start = move || {
        if starts_at_once {
            served.start().unwrap_or_else(|error| _ = refusals.send(Event::Refused(error)))
        }
    };
    api::serve(listener, &monitor, flags.http_api_max_payload_size, start)?;

    // Before the start the monitor must be left alone: whoever starts it waits for this thread.
    let mut period = Duration::MAX;
    let exit = loop {
        match awaited.recv_timeout(period) {
            Ok(Event::Launch(plan, backends, answer)) => {
                let launched = launch((&flags, &fixtures), host, plan, (backends, metadata.clone()), events.clone());
                if launched.as_ref().is_ok_and(|vm| vm.config().metrics.is_some()) {
                    period = METRICS_PERIOD;
                }
                _ = answer.send(launched);
            }
            Ok(Event::Refused(error)) => return Err(error),
            Ok(Event::Ended(exit)) => break Ok(exit),
            Ok(Event::Finished(status)) => break Err(status),
            Err(_) => monitor.flush_metrics()?,
        }
    };
    monitor.await_setup();
    monitor.vm()?.finish_output();
    monitor.flush_metrics()?;
    match exit {
        Ok(Exit::PowerOff) => tracing::info!("the guest has powered off"),
        Ok(Exit::Reboot) => tracing::info!("the guest has reset its machine, which ends it"),
        Ok(Exit::Stopped) => tracing::info!("the guest has been stopped"),
        Ok(Exit::Migrated) => tracing::info!("the guest has moved to another monitor"),
        Ok(Exit::Failed(error)) => return Err(error.into()),
        Err(status) => return Ok(status),
    }
    Ok(0)
}

fn launch(
    (flags, fixtures): (&Flags, &Fixtures),
    host: Host,
    plan: Plan,
    (backends, metadata): (Backends, Arc<Metadata>),
    events: mpsc::Sender<Event>,
) -> Result<Arc<Vm>> {
    let finished = events.clone();
    let mut options = Options::new(io::stdout(), move |exit| _ = events.send(Event::Ended(exit)));
    // As under Firecracker, a guest runs on although nobody reads its console.
    (options.host, options.console_overflow) = (host, Overflow::Drop);
    (options.boot_timer, options.backends, options.metadata) = (flags.boot_timer, backends, metadata);
    let (on_status, mut arrival) = (move |status| _ = finished.send(Event::Finished(status)), None);
    let (vm, resume, news) = match plan {
        Plan::Boot(config) => (Vm::paused(&config, options)?, true, "has started"),
        Plan::Restore { load, resume } => {
            (load.restore_with_job(options, standard_outputs(), on_status)?, resume, "has been restored")
        }
        Plan::Receive(reception) => {
            let (vm, arrived) = reception.receive(|_| options, standard_outputs(), on_status)?;
            arrival = Some(arrived);
            (vm, false, "has been received")
        }
    };
    let vm = Arc::new(vm);
    if process::terminal::is_interactive() {
        console::announce(&flags.id);
    }
    console::attach(Seat::of(&vm))?;
    confinement::tighten(&vm, fixtures.clone()).context("cannot restrict the broker")?;
    arrival.map(|arrival| arrival.conclude(vm.clone(), |_| ())).transpose()?;
    if resume {
        vm.resume();
    }
    tracing::info!("the guest {news}");
    Ok(vm)
}
