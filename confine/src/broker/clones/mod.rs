//! Starts the processes of a fork, and the successor of a rollback or an upgrade.

pub(super) mod free_memory;

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::event::PollFlags;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open};
use serde::{Deserialize, Serialize};

use super::{Channel, Rights};
use crate::process;

const COMMAND: &str = "clone";

/// A clone's settings. The broker looks only at the paths that the clone takes before it is confined.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct CloneRequest {
    pub api_sock: PathBuf,
    pub console_sock: Option<PathBuf>,
    pub log_path: Option<PathBuf>,
    #[serde(flatten)]
    pub others: serde_json::Map<String, serde_json::Value>,
}

/// A clone is the first to be killed for want of memory, until it has clones of its own. The scores differ by
/// thousandths of the cgroup's memory, of which the first parent may hold a little over half, beside its image.
fn rank_above_new_clones() {
    if std::env::args_os().nth(1).is_some_and(|command| command == COMMAND) {
        for id in [std::os::unix::process::parent_id(), std::process::id()] {
            let _ = std::fs::write(format!("/proc/{id}/oom_score_adj"), "700");
        }
    }
}

/// Starts this program again, or another `binary`, as a process of its own with the monitor's `flags`. Returns the channel to it.
fn start(
    (binary, subcommand): (Option<&Path>, &str),
    flags: &[OsString],
    prepare: impl FnOnce(&mut Command),
) -> io::Result<OwnedFd> {
    // The link holds also after the binary has been replaced. A jail has none, and the jailer gives a full path.
    let (own, name) =
        (Path::new("/proc/self/exe"), binary.map(Into::into).or(std::env::args_os().next()).unwrap_or_default());
    let program = if binary.is_none() && own.exists() { own.as_os_str() } else { &name };
    let (mut command, (ours, theirs)) = (Command::new(program), Channel::pair()?);
    command.arg0(&name).arg(subcommand).args(flags).stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
    prepare(process::detach(&mut command));
    command.spawn()?.wait().map(|_| ours.into())
}

/// It starts with these `rights`.
pub(super) fn spawn(clone: &CloneRequest, flags: &[OsString], rights: &Rights) -> io::Result<OwnedFd> {
    let arguments = [serde_json::to_string(clone)?, serde_json::to_string(rights)?];
    rank_above_new_clones();
    start((None, COMMAND), flags, |command| _ = process::sacrifice_first(command).args(arguments).stderr(Stdio::null()))
}

/// The process that is to take a VM's place. After an upgrade a later release reads it and the [`Rights`], so their names stay.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SuccessorRequest {
    pub id: String,
    pub task: Task,
}

/// Where a successor's guest comes from.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Task {
    RollBack {
        state: PathBuf,
        memory: PathBuf,
        resumes: bool,
    },
    /// The successor is this program, and takes the running guest.
    Upgrade {
        binary: PathBuf,
    },
}

impl SuccessorRequest {
    /// It learns of the VM's disks and sockets from these `rights`, and not from a monitor that may have been taken over.
    pub(super) fn spawn(&self, flags: &[OsString], rights: &Rights) -> io::Result<(OwnedFd, Option<Successor>)> {
        let arguments = [serde_json::to_string(self)?, serde_json::to_string(rights)?];
        // A bare name would be looked for in the `PATH`.
        let binary = if let Task::Upgrade { binary } = &self.task { Some(Path::new(".").join(binary)) } else { None };
        let link = start((binary.as_deref(), "successor"), flags, |it| _ = process::announce(it).args(arguments))?;
        let mut id = [0; 4];
        rustix::io::retry_on_intr(|| rustix::io::read(&link, &mut id))?;
        let open = |id| Some(Successor(id, pidfd_open(id, PidfdFlags::empty()).ok()?));
        Ok((link, Pid::from_raw(i32::from_ne_bytes(id)).and_then(open)))
    }
}

/// Its process, which leads a group.
pub(super) struct Successor(Pid, OwnedFd);

impl Successor {
    /// With what it has started. The id of one that has ended may be another's.
    pub(super) fn kill(self) {
        if !crate::poll::is_ready(&self.1, PollFlags::IN) {
            let _ = kill_process_group(self.0, Signal::KILL);
        }
    }
}
