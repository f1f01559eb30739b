//! The process of one clone, which a broker starts.

use std::io::Write;
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::thread::Builder;
use std::time::Duration;

use anyhow::Result;
use bellows_confine::broker::Rights;
use bellows_confine::process::{self, LogStyle, one_line};
use bellows_confine::relay;
use bellows_confine::roles::{self, Role};
use bellows_confine::socket::Purpose;
use bellows_devices::Overflow;

use super::console_socket::{Console, Protocol, Stream, attach_socket};
use super::seat::Seat;
use super::vm_process::{self, Ending, Hosting, Traits, VmProcess};
use super::{FAILED, confinement};
use crate::api::Listener;
use crate::config::CloneConfig;
use crate::resources::HOST;
use crate::snapshot::Parent;
use crate::vm::job::Pipes;
use crate::{Host, Options, Vm};

#[derive(clap::Args)]
#[group(id = "clone")]
pub(super) struct Flags {
    #[arg(value_parser = |json: &str| serde_json::from_str::<CloneConfig>(json))]
    config: CloneConfig,
    #[arg(value_parser = |json: &str| serde_json::from_str::<Rights>(json))]
    rights: Rights,
    #[command(flatten)]
    confinement: confinement::Flags,
}

/// A clone that runs.
struct Started {
    vm: Arc<Vm>,
    ending: mpsc::Receiver<Ending>,
    hosting: Hosting,
}

/// Tells the console's client how the clone ends.
fn report(console: &Console, status: Result<u8>) -> Result<u8> {
    let status =
        status.inspect_err(|error| _ = writeln!(console.writer(Stream::Stderr), "bellows: {}\r", one_line(&**error)));
    console.finish(*status.as_ref().unwrap_or(&FAILED));
    status
}

fn outputs(console: &Console) -> Pipes {
    [Stream::Stdout, Stream::Stderr].map(|stream| Box::new(console.writer(stream)) as _)
}

pub(super) fn serve(flags: Flags, host: Host) -> Result<u8> {
    let (parent, console) = (Arc::new(Parent(vm_process::channel_on_stdin()?)), Console::default());
    let Started { vm, ending, hosting } = match start(flags, host, &parent, &console) {
        Ok(started) => started,
        Err(error) => {
            parent.give_up(one_line(&*error));
            // The channel closes with the process, and so after its sockets have gone.
            std::mem::forget(parent);
            return report(&console, Err(error));
        }
    };
    let ending = ending.recv()?;
    let here = move |vm: &Vm| {
        // After a rollback it is dropped unused, since the parent's layers are then of no use.
        let _parent = parent;
        vm_process::finish(vm, ending, Traits::default())
    };
    report(&console, hosting.finish(vm, outputs(&console), here))
}

/// Ends the process without waiting for any thread, since each may be waiting for a page that never comes.
fn give_up(console: &Console, cause: anyhow::Error) {
    process::log_last_words(one_line(&*cause));
    let _ = report(console, Err(cause));
    process::exit(FAILED)
}

fn start(flags: Flags, host: Host, parent: &Arc<Parent>, console: &Console) -> Result<Started> {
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
    let fixtures = Listener::fixtures([&api])?;
    // The parent may have been taken over, and all that follows is its word.
    flags.confinement.confine_to(flags.rights, host, Role::Starter, &Vec::from_iter(ours))?;
    process::start_log()?;
    parent.confirm()?;

    let (load, layers) = parent.receive_vm(clone)?;
    let theirs = console.clone();
    roles::spawn(Role::Memory, "parent", move || {
        layers.await_whole().unwrap_or_else(|error| give_up(&theirs, error.into()))
    })?;
    let on_pipes = load.job().is_some_and(|job| job.on_pipes);
    let options = |on_exit| {
        let mut options = Options::new(console.writer(if on_pipes { Stream::Stderr } else { Stream::Stdout }), on_exit);
        (options.host, options.console_overflow) = (host, Overflow::Drop);
        options
    };
    let (vm, ending) = vm_process::restore_paused(load, options, outputs(console))?;
    let seat = Seat::of(&vm);
    if !listeners.is_empty() {
        let seat = seat.clone();
        console.serve(listeners, on_pipes, move |bytes| seat.offer(bytes, Duration::ZERO))?;
    }
    parent.confirm()?;
    let traits = Traits { has_own_identity: !clone.keep_identity, ..Traits::default() };
    let hosting = VmProcess { id, listeners: vec![api], fixtures, traits }.open(&seat, parent.await_start()?)?;
    let _ = parent.confirm();
    let _ = parent.report(vm.await_identity());
    let (listened, console) = (parent.clone(), console.clone());
    let listen = move || listened.await_verdict().unwrap_or_else(|error| give_up(&console, error));
    // Where the host refuses a thread, the guest's end waits for the fork's.
    Builder::new().name("parent".into()).spawn(listen).map(drop).or_else(|_| parent.await_verdict())?;
    Ok(Started { vm, ending, hosting })
}
