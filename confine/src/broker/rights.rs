//! What the broker still does once a guest runs, and may have taken the monitor over: work on what the VM has, and on what a client
//! of the API is naming just now.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use bellows_layers::Operation;
use serde::{Deserialize, Serialize};

use super::permits::{self, CloneNames, Permit};
use super::{Action, CloneRequest, Request, Task, copies, witness};

/// More than the API serves at once.
const MOST_CALLS: usize = 32;
/// The files in a folder for TLS: the authority's certificate, the host's own, and that one's key.
pub const CREDENTIALS: [&str; 3] = ["ca.pem", "cert.pem", "key.pem"];

/// The image of one of the VM's drives.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct DiskRight {
    pub id: String,
    pub path: OsString,
    pub is_writable: bool,
}

/// What a VM has for all its life.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Fixtures {
    /// The addresses at which the API listens.
    pub api: Vec<OsString>,
    pub vsock: Option<OsString>,
    pub has_passt: bool,
    pub cold_path: Option<OsString>,
    /// Where `restore --record` writes.
    pub working_set: Option<OsString>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
enum Stage {
    /// No guest has run, so the monitor may name anything.
    #[default]
    Starting,
    /// A clone builds its VM from what its parent says.
    Cloning,
    Running,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Rights {
    stage: Stage,
    pub fixtures: Fixtures,
    pub disks: Vec<DiskRight>,
    /// The drives whose image has come since the guest's start.
    pub newcomers: BTreeSet<String>,
    /// By the monitor's number for each call that is being served.
    calls: BTreeMap<u64, Vec<Permit>>,
}

impl Rights {
    fn permits(&self) -> impl Iterator<Item = &Permit> {
        self.calls.values().flatten()
    }

    fn has(&self, permit: &Permit) -> bool {
        self.stage == Stage::Starting || self.permits().any(|held| held == permit)
    }

    /// Only the first call counts.
    pub(super) fn restrict(&mut self, fixtures: Fixtures) {
        if self.stage != Stage::Running {
            (self.stage, self.fixtures, self.calls) = (Stage::Running, fixtures, BTreeMap::new());
        }
    }

    pub(super) fn keep_disk(&mut self, disk: DiskRight) {
        if !self.disks.contains(&disk) && self.has(&Permit::Disk(disk.clone())) {
            self.give_up_disk(&disk.id);
            self.newcomers.extend((self.stage == Stage::Running).then(|| disk.id.clone()));
            self.disks.push(disk);
        }
    }

    pub(super) fn give_up_disk(&mut self, id: &str) {
        self.disks.retain(|disk| disk.id != id);
        self.newcomers.remove(id);
    }

    /// Grants what the client of `connection` has named.
    pub(super) fn begin_call(&mut self, number: u64, connection: OwnedFd) {
        let has_room =
            self.stage == Stage::Running && self.calls.len() < MOST_CALLS && !self.calls.contains_key(&number);
        let requests = has_room.then(|| witness::unread(connection, &self.fixtures.api)).flatten();
        for (route, body) in requests.into_iter().flatten() {
            let permits = permits::of(route, &body, &self.disks);
            self.fixtures.has_passt |= permits.iter().any(|permit| matches!(permit, Permit::Passt(_)));
            self.calls.entry(number).or_default().extend(permits);
        }
    }

    pub(super) fn end_call(&mut self, number: u64) {
        self.calls.remove(&number);
    }

    fn named_clone(&self, clone: &CloneRequest) -> Option<&CloneNames> {
        self.permits().find_map(|permit| match permit {
            Permit::Clone(named)
                if (&named.api_sock, &named.console_sock, &named.log_path)
                    == (&clone.api_sock, &clone.console_sock, &clone.log_path) =>
            {
                Some(&**named)
            }
            _ => None,
        })
    }

    /// Those that a clone has until it has built its VM. `None` if no client has asked for it.
    pub(super) fn of_clone(&self, clone: &CloneRequest) -> Option<Self> {
        let named = self.named_clone(clone)?;
        let permits = named.permits(&self.disks).chain(self.fixtures.has_passt.then_some(Permit::Passt(Vec::new())));
        let cold_path = named.cold_path.clone().map(Into::into).or(self.fixtures.cold_path.clone());
        let fixtures = Fixtures { cold_path, ..Fixtures::default() };
        Some(Self { stage: Stage::Cloning, fixtures, calls: [(0, permits.collect())].into(), ..Self::default() })
    }

    /// What a successor may believe of the VM.
    pub(super) fn of_successor(&self) -> Self {
        Self { calls: BTreeMap::new(), ..self.clone() }
    }

    pub(super) fn allow_image_at(&self, path: &OsStr) -> bool {
        let is_beside = |state: &PathBuf| state.parent() == Path::new(path).parent();
        self.stage == Stage::Starting
            || self.permits().any(|it| matches!(it, Permit::ImagesBeside(state) if is_beside(state)))
    }

    fn allow_file(&self, path: &OsStr) -> bool {
        self.fixtures.working_set.as_deref() == Some(path) || self.has(&Permit::File(path.into()))
    }

    /// Of a drive or a pmem device that is being given to the VM.
    fn allow_image(&self, wanted: &OsStr, writable: bool) -> bool {
        self.permits().any(|permit| match permit {
            Permit::Disk(DiskRight { path, is_writable, .. }) | Permit::Pmem { path, is_writable } => {
                path == wanted && (*is_writable || !writable)
            }
            _ => false,
        })
    }

    pub(super) fn allow_action(&self, action: &Action) -> bool {
        match action {
            Action::MakeDisk(path) => self.has(&Permit::NewFolder(path.clone())),
            Action::RemoveDiskAtTheEnd(path) => self.has(&Permit::Scratch(path.clone())),
            Action::Settle { state, memory, .. } => self.allow_file(state) && self.allow_file(memory),
            Action::Borrow(_) | Action::ReplaceDisk { .. } => self.stage == Stage::Starting,
            // They reach only what has been granted before.
            Action::Commit(..) | Action::Abandon(_) | Action::Copies(_) => true,
        }
    }

    pub(super) fn allow_in_folder(&self, folder: &OsStr, operation: &Operation) -> bool {
        let may = |writable: bool| {
            self.disks.iter().any(|own| own.path == folder && (own.is_writable || !writable))
                || self.allow_image(folder, writable)
                || copies::is_undecided(folder.as_ref())
        };
        match operation {
            _ if self.stage == Stage::Starting => true,
            // A clone's later layers have names that its parent cannot know.
            Operation::Open(name) if name.is_sealed() && copies::is_lender(folder.as_ref()) => true,
            Operation::Open(_) => may(false),
            Operation::Link { from, name } => may(true) && self.allow_in_folder(from, &Operation::Open(*name)),
            _ => may(true),
        }
    }

    pub(super) fn allow(&self, request: &Request) -> bool {
        let Fixtures { vsock, cold_path, .. } = &self.fixtures;
        match request {
            _ if self.stage == Stage::Starting => true,
            Request::Record { .. } | Request::FreeMemory => true,
            // One with a name is made before the guest runs.
            Request::ColdStore { path, beside } => path == cold_path && (*beside || path.is_none()),
            Request::Disk { path, writable: false } if self.has(&Permit::Read(path.clone())) => true,
            Request::Disk { path, writable } | Request::DiskLock { path, writable } => {
                self.allow_image(path, *writable)
            }
            Request::DiskWatch(path) => self.allow_image(path, false),
            Request::BackEnd(socket) => self.has(&Permit::BackEnd(socket.clone())),
            Request::Tap(name, _) => self.has(&Permit::Tap(name.clone())),
            Request::Passt(published) => self.has(&Permit::Passt(published.clone())),
            Request::Listen(socket, _) => self.has(&Permit::Vsock(socket.clone())),
            Request::Connect { socket, .. } => vsock.as_ref() == Some(socket),
            Request::Memory(path) | Request::Leftover(path) => self.allow_file(path),
            Request::Draft { path, memory, .. } => {
                self.allow_file(path) && memory.iter().all(|it| self.allow_file(&it.state))
            }
            Request::Clone(clone) => self.named_clone(clone).is_some(),
            Request::Successor(successor) => self.has(&match successor.task.clone() {
                Task::RollBack { state, memory, .. } => Permit::Rollback { state, memory },
                Task::Upgrade { binary } => Permit::Binary(binary),
            }),
            Request::Peer(address) => self.has(&Permit::Peer(address.clone())),
            Request::Image(path) => self.permits().any(|permit| {
                matches!(permit, Permit::Credentials(folder) if CREDENTIALS.iter().any(|name| folder.join(name) == *path))
            }),
            Request::Door(_) | Request::HeldDisk(_) | Request::Sink(_) | Request::Unnamed(_) => false,
        }
    }
}

#[cfg(test)]
#[path = "rights_tests.rs"]
mod tests;
