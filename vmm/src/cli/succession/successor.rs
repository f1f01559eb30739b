//! The process that takes a VM's place, which a broker starts.

use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Error, Result};
use bellows_confine::broker::{Channel, Fixtures, Rights, SuccessorRequest, Task};
use bellows_confine::process::{self, one_line};
use bellows_confine::roles::{self, Role};
use bellows_migration::{Migration, Security};

use super::estate::{Estate, Holdings};
use super::handover::Answer;
use super::rollback::{DiskPlan, Replacement};
use super::{Line, rollback, upgrade};
use crate::cli::console_socket::Stream;
use crate::cli::seat::Seat;
use crate::cli::vm_process::{self, Ending, Hosting, VmProcess};
use crate::cli::{FAILED, confinement};
use crate::config::check_name;
use crate::migration::{Arrival, Reception, watched};
use crate::vm::job::JobState;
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
    disks: DiskPlan,
    resumes: bool,
    /// That of an upgrade.
    arrival: Option<Arrival>,
}

fn build(Flags { request, rights, confinement }: Flags, host: Host, link: &Channel) -> Result<Heir> {
    confinement.confine(host, Role::Starter, &[link.as_fd()])?;
    let (estate, Holdings { line, listeners, backends }) = Estate::inherit(link, &rights)?;
    // New disks are named after it.
    check_name(&request.id).map_err(Error::msg)?;
    let (on_exit, on_status, ending) = vm_process::endings();
    let options = |job: Option<&JobState>| {
        let console = line.writer(if job.is_some_and(|job| job.on_pipes) { Stream::Stderr } else { Stream::Stdout });
        let mut options = Options::new(console, on_exit);
        // The cold store's name is the keeper's.
        (options.backends, options.host, options.is_clone) = (backends, host, true);
        (options.on_console_error, options.keeps_new_disks) = (drop, false);
        options
    };
    let pipes = [Stream::Stdout, Stream::Stderr].map(|stream| Box::new(line.writer(stream)) as _);
    let (vm, disks, resumes, arrival) = match request.task {
        Task::RollBack { state, memory, resumes } => {
            let (load, disks) = rollback::plan(&request.id, [&state, &memory], &estate, &rights)?;
            let options = options(load.job());
            (load.restore_with_job(options, pipes, on_status)?, disks, resumes, None)
        }
        Task::Upgrade { .. } => {
            let (door, site, disks) = upgrade::inherit(link, &estate, &rights)?;
            let reception = Reception { migration: Migration::incoming(), link: (door, Security::Plain), site };
            let (vm, arrival) = reception.receive(options, pipes, on_status)?;
            (vm, disks, arrival.is_running, Some(arrival))
        }
    };
    let fixtures = Fixtures { api: rights.fixtures.api, ..Fixtures::default() };
    let process = VmProcess { id: request.id, listeners, fixtures, traits: estate.traits };
    Ok(Heir { vm: vm.into(), ending, process, line, disks, resumes, arrival })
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
            // What is typed after a hand-over is the next successor's.
            let outcome = succession.outcome.lock();
            outcome.is_none().then(|| line.take_input())?
        };
        std::iter::from_fn(next).for_each(|bytes| seat.send(&bytes));
    };
    roles::spawn(Role::Vsock, "input", feed).map(drop)
}

/// Does all that can fail before it tells the earlier VM to go, and removes that one's disks only afterwards (I13).
fn take_over(heir: Heir, link: &Channel) -> Result<impl FnOnce() + use<>> {
    let Heir { vm, ending, process, line, disks: DiskPlan { replacements, scratch }, resumes, arrival } = heir;
    // The earlier VM is paused from here on. In an upgrade it is already, and the guest's state says whether its input has ended.
    let has_input_ended = arrival.is_none() && link.send(&Answer::Ok(())).and_then(|()| link.receive())?.0;
    let (seat, traits) = (Seat::of(&vm), process.traits);
    let commit = |hosting: &Hosting| {
        let succession = hosting.succession();
        // Until the guest is this process's, the keeper's input is not.
        let _no_input = succession.outcome.lock();
        follow_keeper(&line, seat.clone(), hosting, has_input_ended)?;
        if let Some(mut arrival) = arrival {
            let migration = arrival.migration.clone();
            let look = || _ = link.is_closed_within(Duration::ZERO).then(|| migration.end());
            watched(look, || arrival.await_verdict(&vm)).map_err(std::io::Error::other)?;
        } else {
            vm.keep_new_disks().map_err(std::io::Error::other)?;
            link.send(&Answer::Ok(()))?;
        }
        for Replacement { drive_id, path, old } in replacements {
            vm.replace_folder(&drive_id, &path, old)
                .unwrap_or_else(|error| tracing::warn!("{error}; it keeps its new name"));
        }
        for drive in vm.config().drives.into_iter().filter(|drive| scratch.contains(&drive.drive_id)) {
            vm.remove_at_the_end(drive.path_on_host).unwrap_or_else(|error| tracing::warn!("{error}"));
        }
        Ok(())
    };
    let hosting = process.serve(vm.metadata().clone())?.admit(Some(line.clone()), &seat, resumes, commit)?;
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
