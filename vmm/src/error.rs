//! Why a VM cannot start, refuses a request, or stops.

use std::io;
use std::path::PathBuf;

use guest_mm::{ByteSize, Gpa, Stall};

use crate::config::ConfigError;
use crate::{GateError, SnapshotError};

/// A refused request has changed nothing.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The configuration, or a file that it names, is wrong.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// KVM cannot be used here.
    #[error(transparent)]
    Gate(#[from] GateError),
    /// The host's processor cannot address all of the guest's memory.
    #[error("the guest's memory would end at {end}, and this processor reaches {limit}: give it less")]
    Unaddressable {
        /// The top of the guest's memory.
        end: ByteSize,
        /// The top of what KVM can map.
        limit: ByteSize,
    },
    /// The address space failed.
    #[error(transparent)]
    Memory(#[from] guest_mm::Error),
    /// A snapshot cannot be written or used.
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
    /// Another guest or drive has this image, and one of the two would write to it.
    #[error(
        "the disk {0:?} is in use: stop the guest that has it, give this one a copy, or make it read-only for both"
    )]
    DiskInUse(PathBuf),
    /// A call to KVM or to the host kernel failed.
    #[error("cannot {action}")]
    Host {
        /// What was tried.
        action: &'static str,
        /// The host's reason.
        source: io::Error,
    },
    /// The request needs a device that the VM was started without.
    #[error("the VM has no {0}: configure it before boot")]
    NoDevice(&'static str),
    /// The request needs the guest's help.
    #[error("the guest has not started its {0} driver: wait for it to boot, or load the driver")]
    NoDriver(&'static str),
    /// A vCPU did not come to a halt.
    #[error(
        "a vCPU cannot pause, most likely because nothing reads the console or a page does not come: the VM runs on"
    )]
    Busy,
    /// A device, a vCPU or an earlier request has stood still for too long.
    #[error("{0} is stuck, perhaps on a disk or a page-fault handler: try again once that answers")]
    Stuck(String),
    /// The request must wait until the cold store lets the VM go on.
    #[error("the VM is held up, since {0}")]
    Stalled(Stall),
    /// Only a paused VM has a state to save.
    #[error("the VM is running or has ended: only a paused one can be saved")]
    NotPaused,
    /// A saved machine does not fit this host, or its configuration.
    #[error("cannot restore the snapshot: {0}")]
    Unrestorable(String),
    /// The guest used memory that it does not have.
    #[error("the guest touched memory at {0} that is unplugged or protected")]
    Forbidden(Gpa),
    /// KVM cannot go on with a vCPU.
    #[error("vCPU {0} stopped with {1}")]
    Vcpu(u32, String),
}

pub(crate) fn host_call<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Error {
    move |source| Error::Host { action, source: source.into() }
}

pub(crate) const FOR_MEMORY: &str = "free some memory, or raise `ulimit -v` or vm.max_map_count";

/// What helps when the host runs short, by the error's number.
const REMEDIES: [(i32, &str); 4] = [
    (libc::EMFILE, "raise the limit on descriptors (`ulimit -n`)"),
    (libc::ENFILE, "raise the host's fs.file-max"),
    (libc::ENOMEM, FOR_MEMORY),
    (libc::EAGAIN, "for more threads, raise `ulimit -u`, `ulimit -v`, pids.max or vm.max_map_count"),
];

/// An error and its causes, on one line. A shortage of the host's gets its remedy.
pub(crate) fn one_line(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    let mut line = String::new();
    for letter in causes.map(ToString::to_string).collect::<Vec<_>>().join(": ").chars() {
        match letter {
            '\n' => line.push(' '),
            // A name from a file or a request must not reach a terminal as commands.
            _ if letter.is_control() => line.extend(letter.escape_debug()),
            _ => line.push(letter),
        }
    }
    // By its words, since a cause may have come as text from the broker, a clone or another process's API.
    for (number, remedy) in REMEDIES {
        let cause = format!("(os error {number})");
        if let Some(at) =
            line.rfind("(os error ").filter(|&at| line[at..].starts_with(&cause) && !line.contains(remedy))
        {
            // Advice that follows the cause was meant for other ones.
            let end = line[at..].find("; ").map_or(line.len(), |advice| at + advice);
            line.replace_range(end.., &format!("; {remedy}"));
        }
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortage_gets_its_own_remedy_once() {
        let said = |number| {
            one_line(&ConfigError::File {
                role: "kernel",
                path: "k".into(),
                cause: io::Error::from_raw_os_error(number),
            })
        };
        assert!(said(libc::ENOENT).ends_with("check the path and its permissions"));
        let short = said(libc::EMFILE);
        assert!(short.ends_with("(os error 24); raise the limit on descriptors (`ulimit -n`)"), "{short}");
        assert_eq!(one_line(&io::Error::other(short.clone())), short);
        let quoted = "cannot read \"a (os error 12); b\": it is missing (os error 2)";
        assert_eq!(one_line(&io::Error::other(quoted)), quoted);
        assert_eq!(one_line(&io::Error::other("a\nb\x1b[2J")), "a b\\u{1b}[2J");
    }
}
