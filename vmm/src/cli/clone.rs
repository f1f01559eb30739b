//! The process of one clone, which a broker starts.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::Result;
use bellows_confine::broker::{self, Reach, Rights};
use bellows_confine::process::{self, LogStyle, one_line};
use bellows_confine::relay;
use bellows_confine::roles::Role;
use bellows_confine::socket::Purpose;
use bellows_devices::Overflow;

use super::console_socket::{Console, Protocol, Stream, attach_socket};
use super::vm_process::{self, Ending, VmProcess};
use super::{FAILED, confinement};
use crate::api::Listener;
use crate::config::CloneConfig;
use crate::resources::HOST;
use crate::snapshot::Parent;
use crate::{Host, Options, Vm};

#[derive(clap::Args)]
#[group(id = "clone")]
pub(super) struct Flags {
    #[arg(value_parser = |json: &str| serde_json::from_str::<CloneConfig>(json))]
    config: CloneConfig,
    #[arg(value_parser = |json: &str| serde_json::from_str::<Rights>(json))]
    rights: Option<Rights>,
    #[command(flatten)]
    confinement: confinement::Flags,
}

pub(super) fn serve(flags: Flags, host: Host) -> Result<u8> {
    let (parent, console) = (Parent(io::stdin().as_fd().try_clone_to_owned()?.into()), Console::default());
    rustix::stdio::dup2_stdin(
        std::fs::File::open("/dev/null")
            .or_else(|_| io::pipe().map(|pipe| std::os::fd::OwnedFd::from(pipe.0).into()))?,
    )?;
    let (vm, ending) = match start(flags, host, &parent, &console) {
        Ok(started) => started,
        Err(error) => {
            parent.give_up(one_line(&*error));
            // The channel closes with the process, and so after its sockets have gone.
            std::mem::forget(parent);
            return Err(error);
        }
    };
    drop(parent);
    let status = vm_process::finish(&vm, ending.recv()?)
        .inspect_err(|error| _ = writeln!(console.writer(Stream::Stderr), "bellows: {}\r", one_line(&**error)));
    console.finish(*status.as_ref().unwrap_or(&FAILED));
    status
}

fn start(
    flags: Flags,
    host: Host,
    parent: &Parent,
    console: &Console,
) -> Result<(Arc<Vm>, std::sync::mpsc::Receiver<Ending>)> {
    parent.await_greeting()?;
    let (clone, id) = (&flags.config, flags.config.id.clone().unwrap_or_default());
    let log = clone.log_path.as_deref().map(|path| HOST.sink("log", path)).transpose()?;
    process::log_like_firecracker(id.clone(), LogStyle::default(), log);
    relay::keep_host_up()?;
    let api = Listener::new(&clone.api_sock).map_err(|refusal| refusal.cause())?;
    let listen = |(path, protocol): (std::path::PathBuf, _)| {
        relay::listen(&path, Purpose::Api)
            .map(|listener| (listener, protocol))
            .map_err(|cause| anyhow::anyhow!("cannot create the console socket {path:?}: {cause}"))
    };
    let attach = clone.console_sock.as_ref().and_then(|console| attach_socket(&clone.api_sock, console));
    let sockets = [attach.zip(Some(Protocol::Framed)), clone.console_sock.clone().zip(Some(Protocol::Raw))];
    let listeners = sockets.into_iter().flatten().map(listen).collect::<Result<Vec<_>>>()?;
    let ours =
        [parent.0.as_fd(), api.as_fd()].into_iter().chain(listeners.iter().map(|(listener, _)| listener.as_fd()));
    flags.confinement.confine(host, Role::Starter, &Vec::from_iter(ours))?;
    // The parent may have been taken over, and all that follows is its word.
    let reach = if flags.rights.is_some() { Reach::Commands } else { Reach::Clients };
    flags.rights.into_iter().for_each(broker::restrict);
    process::start_log()?;
    parent.confirm()?;

    let load = parent.receive_vm(clone)?;
    let on_pipes = load.job().is_some_and(|job| job.on_pipes);
    let options = |on_exit| {
        let mut options = Options::new(console.writer(if on_pipes { Stream::Stderr } else { Stream::Stdout }), on_exit);
        (options.host, options.console_overflow) = (host, Overflow::Drop);
        options
    };
    let pipes = [Stream::Stdout, Stream::Stderr].map(|stream| Box::new(console.writer(stream)) as _);
    let (vm, ending) = vm_process::restore_paused(load, options, pipes)?;
    if !listeners.is_empty() {
        let fed = vm.clone();
        console.serve(listeners, on_pipes, move |bytes| fed.offer_to_job(bytes))?;
    }
    parent.confirm()?;
    VmProcess { id, listeners: vec![api], reach }.open(&vm, parent.await_start()?)?;
    // A parent that has gone by now takes no clone with it.
    let _ = parent.confirm();
    let _ = parent.report(vm.await_identity());
    Ok((vm, ending))
}
