//! A rollback or an upgrade, from the side of the VM that is replaced.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bellows_confine::broker::{self, Channel, Request, SuccessorRequest, Task};
use bellows_migration::{Migration, Mode, Plan, Security};
use parking_lot::Mutex;

use super::estate::Estate;
use super::{Line, upgrade};
use crate::api::{Acceptors, Listener, Succeed};
use crate::cli::seat::{Occupant, Seat};
use crate::cli::vm_process::Traits;
use crate::config::{SnapshotRollback, Upgrade};
use crate::vm::Backends;
use crate::{Vm, migration};

/// How long the end of a new binary is waited for, which may be any program.
const ENDING: Duration = Duration::from_secs(5);

/// Why the successor gives up, if it does.
pub(super) type Answer = Result<(), String>;

/// What is left of a process that has been succeeded.
pub(in crate::cli) enum Retired {
    /// It keeps the name of vsock's socket.
    Keeper(Arc<Line>, Backends),
    Successor,
}

/// What a process needs to hand its VM's place on.
pub(in crate::cli) struct Succession {
    id: String,
    traits: Traits,
    seat: Seat,
    listeners: Vec<Listener>,
    acceptors: Acceptors,
    /// That of a process which is a successor itself.
    line: Option<Arc<Line>>,
    /// Held during a hand-over, and while a successor takes input from its line.
    pub(in crate::cli) outcome: Mutex<Option<Retired>>,
}

/// A successor that has been started.
struct Heir {
    link: Channel,
    /// If this process is to become the keeper.
    keepers_end: Option<Arc<Line>>,
}

impl Heir {
    fn hear(&self) -> Result<()> {
        let answer = self.link.receive::<Answer>().map_or(Err("its process has ended".into()), |received| received.0);
        answer.map_err(|cause| anyhow!(cause))
    }

    fn occupant(&self) -> Occupant {
        self.keepers_end.clone().map_or(Occupant::Nobody, Occupant::Successor)
    }
}

/// A successor that has gone may have said why.
fn unless_gone(sent: io::Result<()>) -> io::Result<()> {
    sent.or_else(|error| {
        if matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) {
            Ok(())
        } else {
            Err(error)
        }
    })
}

impl Succession {
    pub(in crate::cli) fn new(
        (id, traits): (String, Traits),
        seat: Seat,
        (listeners, acceptors): (Vec<Listener>, Acceptors),
        line: Option<Arc<Line>>,
    ) -> Self {
        Self { id, traits, seat, listeners, acceptors, line, outcome: Mutex::default() }
    }

    fn vm(&self) -> Result<Arc<Vm>> {
        let Occupant::Vm(vm) = self.seat.occupant() else { bail!("the VM has been replaced meanwhile: ask again") };
        Ok(vm)
    }

    fn start(&self, vm: &Vm, task: Task) -> Result<Heir> {
        let (keepers_end, line) = match &self.line {
            Some(line) => (None, line.clone()),
            None => Channel::pair().map(|(ours, theirs)| (Some(Arc::new(Line(ours))), Line(theirs).into()))?,
        };
        let request = Request::Successor(SuccessorRequest { id: self.id.clone(), task });
        let link = Channel::from(broker::open::<OwnedFd>(request).context("cannot start a monitor")?);
        unless_gone(Estate::bequeath(&link, (vm, self.traits), &line, &self.listeners))?;
        Ok(Heir { link, keepers_end })
    }

    /// For a VM whose place the `heir` has taken.
    fn retire(&self, vm: &Vm, heir: &Heir) -> Retired {
        self.acceptors.stop();
        let mut backends = vm.backends();
        backends.links.clear();
        heir.keepers_end.clone().map_or(Retired::Successor, |line| Retired::Keeper(line, backends))
    }
}

/// Each returns once the successor has the VM's place, or else with the VM as it was.
impl Succeed for Succession {
    fn roll_back(&self, request: &SnapshotRollback) -> Result<()> {
        let vm = self.vm()?;
        vm.check_copyable()?;
        let _no_copy = vm.history()?;
        let SnapshotRollback { snapshot_path: state, mem_file_path: memory, resume_vm } = request.clone();
        let heir = self.start(&vm, Task::RollBack { state, memory, resumes: resume_vm.unwrap_or(true) })?;
        // Its new disks are gone by the time that the caller hears of a failure.
        let give_up = |error: anyhow::Error| {
            heir.link.hang_up();
            error.context("cannot roll back, so the guest goes on")
        };
        heir.hear().map_err(give_up)?;

        let (mut outcome, was_running) = (self.outcome.lock(), !vm.is_paused());
        vm.pause().map_err(Into::into).map_err(give_up)?;
        // A merge works on a folder by its name, which is about to be another's.
        vm.cancel_merges();
        let _ = heir.link.send(&self.seat.give_to(heir.occupant()));
        if let Err(error) = heir.hear().map_err(give_up) {
            self.seat.give_to(Occupant::Vm(vm.clone()));
            was_running.then(|| vm.resume());
            return Err(error);
        }
        *outcome = Some(self.retire(&vm, &heir));
        // It says so once its disks have their names, and its guest runs.
        let runs = heir.hear();
        vm.stop();
        runs.context("the guest has been rolled back, and its new monitor has been killed at once")
    }

    fn upgrade(&self, request: &Upgrade, migration: &Migration, is_awaited: &(dyn Fn() -> bool + Sync)) -> Result<()> {
        let (vm, plan) = (self.vm()?, migration::plan(Mode::PreCopy, request.downtime_ms, None)?);
        let fate = || if vm.goes_on() { ", so the guest goes on" } else { "" };
        let refusal = || format!("cannot upgrade to {:?}{}", request.binary_path, fate());
        let departure = vm.depart(true)?;
        upgrade::check_room(&vm).with_context(refusal)?;
        let heir = self.start(&vm, Task::Upgrade { binary: request.binary_path.clone() }).with_context(refusal)?;
        let (switchboard, theirs) = Channel::pair()?;
        unless_gone(upgrade::bequeath(&heir.link, &vm, theirs))?;
        let dial = || {
            let (ours, theirs) = UnixStream::pair()?;
            switchboard.send_with(&(), theirs.as_fd()).map(|()| ours.into())
        };
        // This also keeps a successor's own input in the line, for the next.
        let mut outcome = self.outcome.lock();
        let link = ((&dial as _, Security::Plain), Plan { is_local: true, ..plan });
        let departure = migration::send((&vm, departure), migration, link, is_awaited).map_err(|error| {
            drop(switchboard);
            // One that has failed by itself knows best why. Its new disks go with it.
            let own = heir.link.is_closed_within(ENDING).then(|| heir.link.receive::<Answer>());
            // One that hangs would keep the disks' locks, and its copy of the memory.
            if own.is_none() && broker::kill_successor().is_ok() {
                heir.link.is_closed_within(ENDING);
            }
            match own {
                Some(Ok((Err(cause), _))) if migration.has_lost_its_peer() => anyhow!(cause),
                Some(_) if migration.has_lost_its_peer() => {
                    anyhow!("it has ended, or is no Bellows that can take a guest")
                }
                _ => error,
            }
            .context(refusal())
        })?;
        *outcome = Some(self.retire(&vm, &heir));
        let runs = heir.hear();
        vm.disown_disks();
        departure.leave(|| _ = self.seat.give_to(heir.occupant()));
        runs.context("the guest has been upgraded, and its new monitor has been killed at once")
    }
}
