//! Opens what the API names, for a monitor that can open nothing itself.
//!
//! The broker is a child that is forked before the monitor is confined, and never sees a guest. It
//! ends when the monitor does. A process without one, such as a library's, does the same work itself.

mod channel;
pub mod checked;
mod clones;
mod cold_store;
mod commit;
mod copies;
mod disk_folder;
mod drafts;
pub mod held_image;
mod in_place;
pub mod passt;
mod private_copy;
mod records;
mod request;
mod rights;

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::OnceLock;

use bellows_layers::Operation;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{OFlags, SealFlags, fcntl_get_seals, fcntl_getfl};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, WaitOptions, waitpid};
use serde::{Deserialize, Serialize};

use crate::content::Stamp;
use crate::process;
use request::Action;

pub use channel::Channel;
pub use clones::{CloneRequest, SuccessorRequest};
pub use copies::{Copies, borrow};
pub use disk_folder::DiskFolder;
pub use drafts::{Draft, MemoryDraft};
pub use in_place::list_pages;
pub use private_copy::PrivateCopy;
pub use request::Request;
pub use rights::{Reach, Rights, derived_name};

/// How long the end of the monitor waits for that of the broker.
const TIMEOUT: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };

#[derive(Deserialize, Serialize)]
enum Message {
    /// These five have an answer.
    Open(Request),
    Do(Action),
    InFolder(OsString, Operation),
    /// The descriptor that comes with it.
    Reopen,
    /// The same.
    HoldImage(OsString),
    RemoveTemporary(OsString),
    /// Only the first counts, and a clone's second.
    Restrict(Rights),
    /// Remove every socket, and end.
    Finish,
}

/// An error's number, or else its text.
type Answer = Result<(), Result<i32, String>>;

struct Broker {
    id: Pid,
    channel: Channel,
    /// Held from a question to its answer.
    turn: Mutex<()>,
}

static BROKER: OnceLock<Broker> = OnceLock::new();

/// The process must have one thread. The broker closes its copies of `ours_alone`, and gives clones
/// the `flags`.
pub(crate) fn start(ours_alone: &[BorrowedFd<'_>], flags: &[OsString]) -> io::Result<()> {
    let (ours, theirs) = Channel::pair()?;
    let id = process::fork_helper(c"bellows broker", &[ours_alone, &[ours.0.as_fd()]].concat(), || {
        let (kills, served) = (process::oom_kills(), serve(&theirs, flags));
        drafts::abandon_all();
        copies::abandon_all();
        match served.map_err(|error| error.kind()) {
            Ok(()) => process::remove_all_temporary(),
            Err(io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) => process::tidy_after_kill(kills),
            // The monitor may well be alive, and needs its sockets.
            Err(cause) => process::notice(format_args!("the monitor's broker has failed: {cause}")),
        }
    })?;
    BROKER.get_or_init(|| Broker { id, channel: ours, turn: Mutex::new(()) });
    process::hand_over_temporary(finish);
    Ok(())
}

/// Succeeds if the monitor has ended in good order.
fn serve(monitor: &Channel, flags: &[OsString]) -> io::Result<()> {
    let mut rights: Option<Rights> = None;
    loop {
        let (message, descriptor) = monitor.receive()?;
        match message {
            Message::Reopen => give(monitor, descriptor.ok_or(Errno::MFILE.into()).and_then(reopen_memfd))?,
            Message::HoldImage(path) => {
                let image =
                    descriptor.filter(|_| rights.as_ref().is_none_or(|rights| rights.allow_beside_a_state(&path)));
                monitor.send(&answer(
                    image.ok_or_else(refusal).and_then(|it| held_image::hold(&it.into(), path.as_ref())),
                ))?
            }
            Message::Open(request) => {
                let is_allowed = rights.as_ref().is_none_or(|rights| rights.allow(&request));
                let opened = match &request {
                    _ if !is_allowed => Err(refusal()),
                    Request::Clone(clone) => {
                        clones::spawn(clone, flags, rights.as_ref().and_then(Rights::of_clones).as_ref())
                    }
                    Request::Successor(successor) => successor.spawn(flags, rights.as_ref()),
                    _ => request.perform(),
                };
                give(monitor, opened)?;
            }
            // A command that invites a save has seen to that itself.
            Message::Do(Action::Settle { .. }) if !rights.as_ref().is_none_or(Rights::allow_settling) => {
                monitor.send(&answer(Ok(())))?
            }
            Message::Do(action) if !rights.as_ref().is_none_or(|rights| rights.allow_action(&action)) => {
                monitor.send(&answer(Err(refusal())))?
            }
            Message::InFolder(folder, operation) => {
                let is_allowed = rights.as_ref().is_none_or(|rights| rights.allow_in_folder(&folder, &operation));
                match if is_allowed { operation.perform(folder.as_ref()) } else { Err(refusal()) } {
                    Ok(Some(file)) => give(monitor, Ok(file.into()))?,
                    other => monitor.send(&answer(other.map(drop)))?,
                }
            }
            Message::Do(action) => monitor.send(&answer(action.perform()))?,
            Message::RemoveTemporary(path) => request::remove_temporary(&path),
            Message::Restrict(next) if rights.as_ref().is_none_or(|rights| rights.yield_to(&next)) => {
                rights = Some(next)
            }
            Message::Restrict(_) => {}
            Message::Finish => return Ok(()),
        }
    }
}

fn refusal() -> io::Error {
    io::Error::other("the monitor has given up that right, which it keeps only if it is started with --api-sock")
}

fn give(monitor: &Channel, opened: io::Result<OwnedFd>) -> io::Result<()> {
    opened
        .and_then(|it| monitor.send_with(&Answer::Ok(()), it.as_fd()))
        .or_else(|error| monitor.send(&answer(Err(error))))
}

fn answer(result: io::Result<()>) -> Answer {
    result.map_err(|error| error.raw_os_error().ok_or_else(|| error.to_string()))
}

/// No other file, since the monitor may have a descriptor of one that it must not read.
fn reopen_memfd(file: impl AsFd) -> io::Result<OwnedFd> {
    let is_ours = fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) && fcntl_getfl(&file)?.contains(OFlags::RDWR);
    if is_ours {
        File::open(format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())).map(OwnedFd::from)
    } else {
        Err(refusal())
    }
}

/// A sealed memfd, for reading only.
pub fn reopen(file: &File) -> io::Result<File> {
    let Some(broker) = BROKER.get() else { return reopen_memfd(file).map(File::from) };
    let _turn = broker.turn.lock();
    let reopened = await_answer(&broker.channel, broker.channel.send_with(&Message::Reopen, file.as_fd()))?;
    reopened.map(File::from).ok_or(Errno::MFILE.into())
}

/// Has `path`, which lies beside a state file that is being written, hold what `image` does.
pub fn hold_image(image: &File, path: &Path) -> io::Result<()> {
    let Some(broker) = BROKER.get() else { return held_image::hold(image, path) };
    let _turn = broker.turn.lock();
    await_answer(&broker.channel, broker.channel.send_with(&Message::HoldImage(path.into()), image.as_fd())).map(drop)
}

fn exchange(channel: &Channel, message: &Message) -> io::Result<Option<OwnedFd>> {
    await_answer(channel, channel.send(message))
}

fn await_answer(channel: &Channel, asked: io::Result<()>) -> io::Result<Option<OwnedFd>> {
    let explain = |error: io::Error| match error.kind() {
        io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => {
            io::Error::other("the monitor's broker has been killed")
        }
        _ => error,
    };
    let (answer, descriptor) = asked.and_then(|()| channel.receive::<Answer>()).map_err(explain)?;
    answer.map(|()| descriptor).map_err(|error| error.map_or_else(io::Error::other, io::Error::from_raw_os_error))
}

fn ask(channel: &Channel, request: Request) -> io::Result<OwnedFd> {
    // The kernel drops a descriptor for which there is no room.
    exchange(channel, &Message::Open(request))?.ok_or(Errno::MFILE.into())
}

fn act(action: Action) -> io::Result<()> {
    let Some(broker) = BROKER.get() else { return action.perform() };
    let _turn = broker.turn.lock();
    exchange(&broker.channel, &Message::Do(action)).map(drop)
}

pub fn open<T: From<OwnedFd>>(request: Request) -> io::Result<T> {
    let Some(broker) = BROKER.get() else { return request.perform().map(T::from) };
    let _turn = broker.turn.lock();
    ask(&broker.channel, request).map(T::from)
}

/// Finishes a save of these two files that was cut short, or removes what it has left. `stamp` is that of the state
/// which waits beside the first, if one does.
pub fn settle(state: &Path, memory: &Path, stamp: Option<Stamp>) -> io::Result<()> {
    act(Action::Settle { state: state.into(), memory: memory.into(), stamp })
}

/// Undoes [`Request::Listen`] or [`Request::ColdStore`].
pub fn remove_temporary(path: &Path) {
    match BROKER.get() {
        Some(broker) => _ = broker.channel.send(&Message::RemoveTemporary(path.into())),
        None => request::remove_temporary(&path.into()),
    }
}

/// Takes effect before any later request. A broker that is gone has no rights either.
pub fn restrict(rights: Rights) {
    BROKER.get().inspect(|broker| _ = broker.channel.send(&Message::Restrict(rights)));
}

/// Has the broker remove the process's sockets.
fn finish() {
    let Some(Broker { id, channel, .. }) = BROKER.get() else { return };
    let _ = channel.send(&Message::Finish);
    // With no events asked for, only its end counts.
    if retry_on_intr(|| poll(&mut [PollFd::new(&channel.0, PollFlags::empty())], Some(&TIMEOUT))) == Ok(1) {
        let _ = waitpid(Some(*id), WaitOptions::empty());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn once_a_guest_runs_it_opens_only_what_that_guest_needs() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| OsString::from(folder.path().join(name));
        std::fs::write(at("disk"), [0; 512]).unwrap();
        let _listeners = ["vsock_1", "other_1"].map(|name| std::os::unix::net::UnixListener::bind(at(name)).unwrap());
        let (ours, theirs) = Channel::pair().unwrap();
        let broker = std::thread::spawn(move || serve(&theirs, &[]));
        let draft = |name: &str| Request::Draft { path: at(name), spare: Vec::new(), memory: None };
        let granted = || {
            let requests = [
                Request::Disk { path: at("disk"), writable: false },
                Request::Connect { socket: at("vsock"), port: 1 },
                draft("invited"),
                draft("disk"),
                Request::Disk { path: at("disk"), writable: true },
                Request::Connect { socket: at("other"), port: 1 },
                Request::Image(at("disk")),
                Request::Sink(at("log")),
                Request::ColdStore { path: Some(at("")), beside: false },
                Request::Disk { path: "/proc/self/mem".into(), writable: false },
            ];
            std::fs::write(at("invited.partial"), []).unwrap();
            let granted = requests.map(|request| if ask(&ours, request).is_ok() { 'y' } else { 'n' });
            ["invited", "disk"]
                .into_iter()
                .for_each(|name| _ = exchange(&ours, &Message::Do(Action::Abandon(at(name)))));
            String::from_iter(granted)
        };
        assert_eq!(granted(), "yyyyyyyyyn");

        let rights = |reach, is_writable| Rights {
            reach,
            vsock: Some(at("vsock")),
            disks: vec![(at("disk"), is_writable)],
            has_taps: false,
            has_passt: false,
            cold_path: None,
        };
        // The second try at wider rights must change nothing.
        for reach in [Reach::Commands, Reach::Clients] {
            ours.send(&Message::Restrict(rights(reach, false))).unwrap();
            assert_eq!(granted(), "nyynnnnnnn");
        }
        let elsewhere = CloneRequest { api_sock: at("clone").into(), ..CloneRequest::default() };
        assert!(ask(&ours, Request::Clone(elsewhere)).is_err());
        assert!(!rights(Reach::Nobody, false).allow(&draft("invited")));
        let of_a_clone = rights(Reach::Commands, true).of_clones().unwrap();
        let may_write = |name| of_a_clone.allow(&Request::Disk { path: at(name), writable: true });
        assert_eq!(["disk.vm2", "disk", "disk./../other", "other"].map(may_write), [true, false, false, false]);
        let with_passt = Rights { has_passt: true, ..of_a_clone.clone() };
        assert!(with_passt.allow(&Request::Passt(Vec::new())) && !with_passt.allow(&Request::Passt(vec![(80, 80)])));
        assert!(!of_a_clone.allow(&Request::Passt(Vec::new())));
        drop(ours);
        assert!(broker.join().unwrap().is_err());
    }
}
