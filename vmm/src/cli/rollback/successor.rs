//! The process that takes a VM's place, which a broker starts.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};

use anyhow::{Context, Error, Result, ensure};
use bellows_confine::broker::{Channel, Fixtures, Rights, SuccessorRequest};
use bellows_confine::process::{self, one_line};
use bellows_confine::roles::{self, Role};

use super::Line;
use super::handover::{Answer, Estate, Interface};
use super::plan::{Plan, Replacement, plan};
use crate::api::Listener;
use crate::cli::console_socket::Stream;
use crate::cli::seat::Seat;
use crate::cli::vm_process::{self, Ending, Hosting, VmProcess};
use crate::cli::{FAILED, confinement};
use crate::config::check_name;
use crate::resources::{HOST, Link};
use crate::vm::Backends;
use crate::{Host, Options, Vm};

#[derive(clap::Args)]
#[group(id = "successor")]
pub(in crate::cli) struct Flags {
    #[arg(value_parser = |json: &str| serde_json::from_str::<SuccessorRequest>(json))]
    request: SuccessorRequest,
    /// Those of the VM, as its broker has them.
    #[arg(value_parser = |json: &str| serde_json::from_str::<Rights>(json))]
    rights: Rights,
    #[command(flatten)]
    confinement: confinement::Flags,
}

/// A paused VM that is ready to take over.
struct Heir {
    vm: Arc<Vm>,
    ending: mpsc::Receiver<Ending>,
    process: VmProcess,
    line: Arc<Line>,
    replacements: Vec<Replacement>,
    scratch: Vec<String>,
    resumes: bool,
}

fn build(Flags { request, rights, confinement }: Flags, host: Host, link: &Channel) -> Result<Heir> {
    confinement.confine(host, Role::Starter, &[link.as_fd()])?;
    let no_room = "there is no room for a descriptor";
    let (estate, line) = link.receive::<Estate>()?;
    let line = Arc::new(Line(line.context(no_room)?.into()));
    let next = || -> Result<OwnedFd> { link.receive::<()>()?.1.context(no_room) };
    let listeners = (0..estate.listeners).map(|_| next().map(Listener::from)).collect::<Result<_>>()?;
    let tap = |Interface { tap, queues, has_claim, .. }: &Interface| {
        ensure!(*queues > 0, "the tap {tap:?} has no queue");
        let queues = (0..*queues).map(|_| next().map(Arc::new)).collect::<Result<_>>()?;
        Ok((tap.clone(), Link { queues, claim: has_claim.then(next).transpose()?.map(Arc::new) }))
    };
    let taps = estate.interfaces.iter().map(tap).collect::<Result<_>>()?;
    let vsock = rights.fixtures.vsock.as_ref().map(|path| next().map(|socket| (path.into(), socket))).transpose()?;

    // New disks are named after it.
    check_name(&request.id).map_err(Error::msg)?;
    let Plan { load, replacements, scratch } = plan(&request, &estate, &rights)?;
    let console = line.writer(if load.job().is_some_and(|job| job.on_pipes) { Stream::Stderr } else { Stream::Stdout });
    let options = |on_exit| {
        let mut options = Options::new(console, on_exit);
        // The cold store's name is the keeper's.
        options.backends = Backends::inherited(taps, estate.published.clone(), vsock, HOST);
        (options.host, options.is_clone) = (host, true);
        (options.on_console_error, options.keeps_new_disks) = (drop, false);
        options
    };
    let pipes = [Stream::Stdout, Stream::Stderr].map(|stream| Box::new(line.writer(stream)) as _);
    let (vm, ending) = vm_process::restore_paused(load, options, pipes)?;
    let fixtures = Fixtures { api: rights.fixtures.api, ..Fixtures::default() };
    let process = VmProcess { id: request.id, listeners, fixtures, traits: estate.traits };
    Ok(Heir { vm, ending, process, line, replacements, scratch, resumes: request.resumes })
}

/// Passes the keeper's input on for as long as the VM is this process's, and ends the process with the keeper.
fn follow_keeper(line: &Arc<Line>, seat: Seat, hosting: &Hosting, has_input_ended: bool) -> std::io::Result<()> {
    let (watched, line, succession) = (line.clone(), line.clone(), hosting.succession());
    std::thread::Builder::new().name("keeper".into()).spawn(move || {
        watched.await_keepers_end();
        process::exit(FAILED)
    })?;
    let feed = move || {
        has_input_ended.then(|| seat.send(&[]));
        let next = || {
            line.await_input();
            // What is typed after a rollback is the next successor's.
            let outcome = succession.outcome.lock();
            outcome.is_none().then(|| line.take_input())?
        };
        std::iter::from_fn(next).for_each(|bytes| seat.send(&bytes));
    };
    roles::spawn(Role::Vsock, "input", feed).map(drop)
}

/// Does all that can fail before it tells the earlier VM to go, and removes that one's disks only afterwards (I13).
fn take_over(heir: Heir, link: &Channel) -> Result<impl FnOnce() + use<>> {
    let Heir { vm, ending, process, line, replacements, scratch, resumes } = heir;
    link.send(&Answer::Ok(()))?;
    // The earlier VM is paused from here on.
    let ((has_input_ended, _), seat, traits) = (link.receive()?, Seat::of(&vm), process.traits);
    let commit = |hosting: &Hosting| {
        follow_keeper(&line, seat.clone(), hosting, has_input_ended)?;
        vm.keep_new_disks().map_err(std::io::Error::other)?;
        link.send(&Answer::Ok(()))?;
        for Replacement { drive_id, path, old } in replacements {
            vm.replace_folder(&drive_id, &path, old)
                .unwrap_or_else(|error| tracing::warn!("{error}; it keeps its new name"));
        }
        for drive in vm.config().drives.into_iter().filter(|drive| scratch.contains(&drive.drive_id)) {
            vm.remove_at_the_end(drive.path_on_host).unwrap_or_else(|error| tracing::warn!("{error}"));
        }
        Ok(())
    };
    let hosting = process.open_on(Some(line.clone()), &seat, resumes, commit)?;
    let _ = link.send(&Answer::Ok(()));
    Ok(move || {
        let ending = ending.recv();
        if !hosting.is_retired() {
            let status = ending.map_err(Into::into).and_then(|ending| vm_process::finish(&vm, ending, traits));
            // The keeper then ends at once, and a client that has asked for this end is owed its answer.
            crate::api::await_answers();
            line.finish(status.map_err(|error| one_line(&*error)));
        }
    })
}

pub(in crate::cli) fn serve(flags: Flags, host: Host) -> Result<u8> {
    let link = vm_process::channel_on_stdin()?;
    process::log_for_people();
    match build(flags, host, &link).and_then(|heir| take_over(heir, &link)) {
        Ok(await_end) => {
            drop(link);
            await_end();
            Ok(0)
        }
        Err(error) => {
            let _ = link.send(&Answer::Err(one_line(&*error)));
            // The channel closes with the process, and so after its new disks have gone.
            std::mem::forget(link);
            Ok(FAILED)
        }
    }
}
