//! Firecracker's way in: an API socket, a config file, or both.

use std::io;
use std::sync::{Arc, mpsc};

use anyhow::Result;
use bellows_devices::Overflow;

use super::arguments::Serve;
use super::{console, placement};
use crate::api::{self, Listener, Monitor};
use crate::config::VmConfig;
use crate::error::one_line;
use crate::process::{self, Level};
use crate::{Exit, Host, Options, Vm, emulate};

pub(super) fn serve(arguments: Serve, host: Host) -> Result<u8> {
    let Serve { api_sock, config_file, no_api, id, log_path, level } = arguments;
    let (socket, moving) = ((!no_api).then_some(api_sock), placement::reason_to_move(host));
    let log = log_path.as_deref().map(emulate::open_log).transpose()?.unwrap_or_else(|| Box::new(io::stdout()));
    // A process that moves leaves the logging to the one that it becomes.
    process::log_like_firecracker(id.clone(), if moving.is_some() { Level::Off } else { level }, log)?;
    let config = config_file.as_deref().map(VmConfig::from_file).transpose()?;
    config.as_ref().map(|config| config.plan(Vec::new())).transpose()?;

    if let Some(reason) = moving {
        socket.as_deref().map(api::check_free).transpose()?;
        let images = config.iter().flat_map(|config| config.boot_source.paths());
        let paths = [&socket, &config_file, &log_path].into_iter().filter_map(Option::as_deref).chain(images);
        return placement::move_over(reason, config.as_ref().map(VmConfig::max_size), paths);
    }

    let ((exited, exit), starts_at_once) = (mpsc::channel(), config.is_some());
    let monitor = Monitor::new(id.clone(), config.unwrap_or_default(), move |config| {
        let exited = exited.clone();
        let mut options = Options::new(io::stdout(), move |exit| _ = exited.send(exit));
        // As under Firecracker, a guest runs on although nobody reads its console.
        (options.host, options.console_overflow) = (host, Overflow::Drop);
        let vm = Arc::new(Vm::start(config, options)?);
        if process::terminal::is_interactive() {
            console::announce(&id);
        }
        console::attach(vm.clone())?;
        tracing::info!("the guest has started");
        Ok(vm)
    });
    let listener = socket.as_deref().map(Listener::new).transpose()?;
    if starts_at_once {
        monitor.start()?;
    }
    listener.map(|listener| api::serve([listener], &monitor)).transpose()?;
    let exit = exit.recv()?;
    monitor.vm()?.flush_console();
    match exit {
        Exit::PowerOff => tracing::info!("the guest has powered off"),
        Exit::Reboot => tracing::info!("the guest has reset its machine, which ends it"),
        Exit::Failed(error) => {
            if log_path.is_some() {
                tracing::error!("{}", one_line(&error));
            }
            return Err(error.into());
        }
    }
    Ok(0)
}
