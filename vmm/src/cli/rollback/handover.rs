//! A rollback, from the side of the VM that is replaced.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow, bail};
use bellows_confine::broker::{self, Channel, Request, SuccessorRequest};
use bellows_confine::files::FileId;
use guest_mm::Paging;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Line;
use crate::Vm;
use crate::api::{Acceptors, Listener};
use crate::cli::seat::{Occupant, Seat};
use crate::cli::vm_process::Traits;
use crate::config::{NetworkConfig, PublishedPort, SnapshotRollback};
use crate::resources::Link;
use crate::vm::Backends;

/// Why the successor gives up, if it does.
pub(super) type Answer = Result<(), String>;

/// What it learns of the VM. Descriptors follow: the line, the listeners, the taps, and vsock's socket if there is one.
#[derive(Deserialize, Serialize)]
pub(super) struct Estate {
    pub(super) listeners: usize,
    pub(super) interfaces: Vec<Interface>,
    pub(super) published: Vec<PublishedPort>,
    /// Each drive's image, by its id.
    pub(super) drives: BTreeMap<String, FileId>,
    /// The disks that go with the VM.
    pub(super) scratch_disks: Vec<OsString>,
    pub(super) limit_mib: Option<u64>,
    pub(super) share_mib: Option<u64>,
    pub(super) evicts_ahead: bool,
    pub(super) hibernate_after_s: Option<u32>,
    pub(super) has_pagers: bool,
    pub(super) traits: Traits,
    pub(super) first_mac: Option<[u8; 6]>,
}

/// One of the VM's. Its descriptors are the queues, and then the claim.
#[derive(Deserialize, Serialize)]
pub(super) struct Interface {
    pub(super) id: String,
    pub(super) tap: String,
    pub(super) queues: usize,
    pub(super) has_claim: bool,
}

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
    /// That of a process which is a successor itself.
    line: Option<Arc<Line>>,
    pub(in crate::cli) acceptors: OnceLock<Acceptors>,
    /// Held during a rollback, and while a successor takes input from its line.
    pub(in crate::cli) outcome: Mutex<Option<Retired>>,
}

fn hear(link: &Channel) -> Result<()> {
    let answer = link.receive::<Answer>().map_or(Err("its process has ended".into()), |received| received.0);
    answer.map_err(|cause| anyhow!("cannot roll back, so the guest goes on: {cause}"))
}

impl Succession {
    pub(in crate::cli) fn new(
        id: String,
        traits: Traits,
        seat: Seat,
        listeners: &[Listener],
        line: Option<Arc<Line>>,
    ) -> io::Result<Self> {
        let listeners = listeners.iter().map(Listener::try_clone).collect::<io::Result<_>>()?;
        Ok(Self { id, traits, seat, listeners, line, acceptors: OnceLock::new(), outcome: Mutex::default() })
    }

    fn bequeath(&self, vm: &Vm, link: &Channel, line: &Line) -> io::Result<()> {
        let (config, backends) = (vm.config(), vm.backends());
        let links = config.network_interfaces.iter().map(|it| (it, &backends.links[&it.host_dev_name]));
        let interface = |(section, link): (&NetworkConfig, &Link)| Interface {
            id: section.iface_id.clone(),
            tap: section.host_dev_name.clone(),
            queues: link.queues.len(),
            has_claim: link.claim.is_some(),
        };
        let estate = Estate {
            listeners: self.listeners.len(),
            interfaces: links.clone().map(interface).collect(),
            published: config.published_ports(),
            drives: vm.disk_files(),
            scratch_disks: vm.scratch_disks().into_iter().map(Into::into).collect(),
            limit_mib: config.memory.limit_mib,
            share_mib: config.memory.share_mib,
            evicts_ahead: config.memory.evict_ahead,
            hibernate_after_s: config.memory.hibernate_after_s,
            has_pagers: matches!(vm.space().paging(), Paging::Managed | Paging::SharedImage),
            traits: self.traits,
            first_mac: config.network_interfaces.first().and_then(|it| it.guest_mac).map(|mac| mac.0),
        };
        link.send_with(&estate, line.0.as_fd())?;
        let taps = links.flat_map(|(_, link)| link.queues.iter().chain(&link.claim)).map(AsFd::as_fd);
        let mut others = self.listeners.iter().map(AsFd::as_fd).chain(taps).chain(backends.vsock_descriptor());
        others.try_for_each(|descriptor| link.send_with(&(), descriptor))
    }

    /// Returns once the successor has the VM's place, or else with the VM as it was.
    pub(in crate::cli) fn roll_back(&self, request: &SnapshotRollback) -> Result<()> {
        let Occupant::Vm(vm) = self.seat.occupant() else { bail!("the VM has been rolled back meanwhile: ask again") };
        vm.check_copyable()?;
        let _no_copy = vm.history()?;
        let (keepers_end, line) = match &self.line {
            Some(line) => (None, line.clone()),
            None => Channel::pair().map(|(ours, theirs)| (Some(Arc::new(Line(ours))), Line(theirs).into()))?,
        };
        let SnapshotRollback { snapshot_path: state, mem_file_path: memory, resume_vm } = request.clone();
        let request = SuccessorRequest { id: self.id.clone(), state, memory, resumes: resume_vm.unwrap_or(true) };
        let link =
            Channel::from(broker::open::<OwnedFd>(Request::Successor(request)).context("cannot start a monitor")?);
        // One that has gone may have said why.
        let sent = self
            .bequeath(&vm, &link, &line)
            .or_else(|it| if it.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(it) });
        // Its new disks are gone by the time that the caller hears of a failure.
        let give_up = |_: &anyhow::Error| link.hang_up();
        sent.map_err(Into::into).and_then(|()| hear(&link)).inspect_err(give_up)?;

        let (mut outcome, was_running) = (self.outcome.lock(), !vm.is_paused());
        vm.pause().map_err(Into::into).inspect_err(give_up)?;
        // A merge works on a folder by its name, which is about to be another's.
        vm.cancel_merges();
        let heir = keepers_end.clone().map_or(Occupant::Nobody, Occupant::Successor);
        let has_input_ended = self.seat.give_to(heir);
        let _ = link.send(&has_input_ended);
        if let Err(error) = hear(&link).inspect_err(give_up) {
            self.seat.give_to(Occupant::Vm(vm.clone()));
            was_running.then(|| vm.resume());
            return Err(error);
        }
        self.acceptors.wait().stop();
        let mut backends = vm.backends();
        backends.links.clear();
        *outcome = Some(keepers_end.map_or(Retired::Successor, |line| Retired::Keeper(line, backends)));
        // It says so once its disks have their names, and its guest runs.
        let runs = link.receive::<Answer>();
        vm.stop();
        runs.map(drop).context("the guest has been rolled back, and its new monitor has been killed at once")
    }
}
