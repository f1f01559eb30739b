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
mod permits;
mod private_copy;
mod records;
mod request;
mod rights;
mod witness;

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bellows_layers::Operation;
use bellows_on_call::PATIENCE;
use parking_lot::Mutex;
use rustix::event::PollFlags;
use rustix::fs::{OFlags, SealFlags, fcntl_get_seals, fcntl_getfl};
use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions, waitpid};
use serde::{Deserialize, Serialize};

use crate::content::Stamp;
use crate::poll::is_ready_within;
use crate::process;
use request::Action;

pub use channel::Channel;
pub use clones::{CloneRequest, SuccessorRequest, Task};
pub use copies::{Copies, borrow};
pub use disk_folder::DiskFolder;
pub use drafts::{Draft, MemoryDraft};
pub use in_place::list_pages;
pub use permits::PASST;
pub use private_copy::PrivateCopy;
pub use request::{Request, TapPart};
pub use rights::{CREDENTIALS, DiskRight, Fixtures, Rights};
pub use witness::{MOST_UNREAD, is_worth_showing};

/// How long the end of the monitor waits for that of the broker.
const TIMEOUT: Duration = Duration::from_secs(2);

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
    Restrict(Fixtures),
    KeepDisk(DiskRight),
    GiveUpDisk(String),
    KillSuccessor,
    /// The client's connection comes with it.
    BeginCall(u64),
    EndCall(u64),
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

/// The process must have one thread. The broker closes its copies of `ours_alone`, starts with these `rights`, and gives clones
/// the `flags`.
pub(crate) fn start(ours_alone: &[BorrowedFd<'_>], rights: Rights, flags: &[OsString]) -> io::Result<()> {
    let (ours, theirs) = Channel::pair()?;
    let id = process::fork_helper(c"bellows broker", &[ours_alone, &[ours.0.as_fd()]].concat(), || {
        let (kills, served) = (process::oom_kills(), serve(&theirs, rights, flags));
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
fn serve(monitor: &Channel, mut rights: Rights, flags: &[OsString]) -> io::Result<()> {
    let mut successor = None;
    loop {
        let has_message = |within| is_ready_within(monitor, PollFlags::IN, within);
        if !has_message(PATIENCE) {
            process::trim_first_thread();
            has_message(Duration::MAX);
        }
        let (message, descriptor) = monitor.receive()?;
        match message {
            Message::Reopen => give(monitor, descriptor.ok_or(Errno::MFILE.into()).and_then(reopen_memfd))?,
            Message::HoldImage(path) => {
                let image = descriptor.filter(|_| rights.allow_image_at(&path));
                monitor.send(&answer(
                    image.ok_or_else(refusal).and_then(|it| held_image::hold(&it.into(), path.as_ref())),
                ))?
            }
            Message::Open(request) => {
                let opened = match &request {
                    _ if !rights.allow(&request) => Err(refusal()),
                    Request::Clone(clone) => {
                        rights.of_clone(clone).ok_or_else(refusal).and_then(|it| clones::spawn(clone, flags, &it))
                    }
                    Request::Successor(wanted) => wanted.spawn(flags, &rights.of_successor()).map(|(link, process)| {
                        successor = process;
                        link
                    }),
                    _ => request.perform(),
                };
                give(monitor, opened)?;
            }
            Message::Do(action) if !rights.allow_action(&action) => monitor.send(&answer(Err(refusal())))?,
            Message::InFolder(folder, operation) => {
                let is_allowed = rights.allow_in_folder(&folder, &operation);
                match if is_allowed { operation.perform(folder.as_ref()) } else { Err(refusal()) } {
                    Ok(Some(file)) => give(monitor, Ok(file.into()))?,
                    other => monitor.send(&answer(other.map(drop)))?,
                }
            }
            Message::Do(action) => monitor.send(&answer(action.perform()))?,
            Message::RemoveTemporary(path) => request::remove_temporary(&path),
            Message::Restrict(fixtures) => rights.restrict(fixtures),
            Message::KeepDisk(disk) => rights.keep_disk(disk),
            Message::GiveUpDisk(id) => rights.give_up_disk(&id),
            Message::KillSuccessor => successor.take().into_iter().for_each(clones::Successor::kill),
            Message::BeginCall(number) => {
                descriptor.into_iter().for_each(|connection| rights.begin_call(number, connection))
            }
            Message::EndCall(number) => rights.end_call(number),
            Message::Finish => return Ok(()),
        }
    }
}

fn refusal() -> io::Error {
    io::Error::other(
        "the broker has not seen a client of the API name that: send the request in one piece, on a connection that is idle",
    )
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

/// It takes effect before any later request, and has no answer. A broker that is gone has no rights either.
fn tell(message: &Message) -> io::Result<()> {
    match BROKER.get().map(|broker| broker.channel.send(message)) {
        Some(Err(error)) if !matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) => {
            Err(error)
        }
        _ => Ok(()),
    }
}

/// Before the guest's first instruction. From then on the broker serves these, the VM's disks, and what a client names.
pub fn restrict(fixtures: Fixtures) -> io::Result<()> {
    tell(&Message::Restrict(fixtures))
}

/// Says that a drive has this image from now on. After [`restrict`] that counts only during the call that has named it.
pub fn keep_disk(disk: DiskRight) -> io::Result<()> {
    tell(&Message::KeepDisk(disk))
}

pub fn give_up_disk(id: &str) -> io::Result<()> {
    tell(&Message::GiveUpDisk(id.into()))
}

/// The latest that has been started.
pub fn kill_successor() -> io::Result<()> {
    tell(&Message::KillSuccessor)
}

/// While it lives, the broker grants what a client's request names.
pub struct Call(u64);

impl Call {
    /// The request must stay unread in its `connection` until the call's last use of the broker.
    pub fn begin(connection: BorrowedFd<'_>) -> Self {
        // Relaxed: it only hands out numbers.
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let number = NEXT.fetch_add(1, Relaxed);
        // Whatever then needs the broker says what is wrong.
        BROKER.get().inspect(|broker| _ = broker.channel.send_with(&Message::BeginCall(number), connection));
        Self(number)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let _ = tell(&Message::EndCall(self.0));
    }
}

/// Has the broker remove the process's sockets.
fn finish() {
    let Some(Broker { id, channel, .. }) = BROKER.get() else { return };
    let _ = channel.send(&Message::Finish);
    if channel.is_closed_within(TIMEOUT) {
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
        let broker = std::thread::spawn(move || serve(&theirs, Rights::default(), &[]));
        let granted = || {
            let requests = [
                Request::Connect { socket: at("vsock"), port: 1 },
                Request::Disk { path: at("disk"), writable: false },
                Request::Draft { path: at("disk"), spare: Vec::new(), memory: None },
                Request::Disk { path: at("disk"), writable: true },
                Request::Connect { socket: at("other"), port: 1 },
                Request::BackEnd(at("other_1")),
                Request::Image(at("disk")),
                Request::Sink(at("log")),
                Request::ColdStore { path: Some(at("")), beside: false },
                Request::Disk { path: "/proc/self/mem".into(), writable: false },
            ];
            let granted = requests.map(|request| if ask(&ours, request).is_ok() { 'y' } else { 'n' });
            exchange(&ours, &Message::Do(Action::Abandon(at("disk")))).unwrap();
            String::from_iter(granted)
        };
        assert_eq!(granted(), "yyyyyyyyyn");
        ours.send(&Message::Restrict(Fixtures { vsock: Some(at("vsock")), ..Fixtures::default() })).unwrap();
        assert_eq!(granted(), "ynnnnnnnnn");
        let unasked = CloneRequest { api_sock: at("clone").into(), ..CloneRequest::default() };
        assert!(ask(&ours, Request::Clone(unasked)).is_err());
        drop(ours);
        assert!(broker.join().unwrap().is_err());
    }
}
