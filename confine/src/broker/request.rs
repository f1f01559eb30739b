//! All that a monitor needs of the host's names: files, taps and sockets.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::Path;

use bellows_devices::net::Tap;
use bellows_layers::Name;
use rustix::fs::{OFlags, fcntl_setfl, fstatfs, inotify};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::drafts::{self, MemoryDraft};
use super::{CloneRequest, SuccessorRequest, checked, clones, cold_store, commit, copies, disk_folder, records};
use crate::address::Address;
use crate::content::{ContentId, Stamp};
use crate::files::{self, FileId};
use crate::socket::Purpose;
use crate::{process, relay};

/// Each gives a descriptor.
#[derive(Debug, Deserialize, Serialize)]
pub enum Request {
    /// A kernel, an initrd, a state file, a working set, a certificate or its key.
    Image(OsString),
    /// What waits to become this state file, after a save that was cut short. A confined monitor cannot resolve its name.
    Leftover(OsString),
    /// A memory file, to be read without spoiling its [`checked::Version`].
    Memory(OsString),
    /// What [`checked`] remembers under this name.
    Record {
        name: u64,
        writable: bool,
    },
    /// A raw image, or the folder of a layered disk.
    Disk {
        path: OsString,
        writable: bool,
    },
    /// An inotify descriptor that has an event whenever a writer has closed this disk.
    DiskWatch(OsString),
    /// On the emulated host: keeps the lock on a disk outside, for as long as it is open.
    DiskLock {
        path: OsString,
        writable: bool,
    },
    /// A folder of layers that a snapshot holds. A link there could lead out of the snapshot.
    HeldDisk(OsString),
    /// A file or a FIFO for the log, the metrics or the console.
    Sink(OsString),
    Tap(String, TapPart),
    /// A connection to a vhost-user back end.
    BackEnd(OsString),
    /// The socket of a new passt, which forwards these TCP ports of the host's loopback to the guest's.
    Passt(Vec<(u16, u16)>),
    /// vsock's socket.
    Listen(OsString, Purpose),
    /// The host's program for a port, beside that socket.
    Connect {
        socket: OsString,
        port: u32,
    },
    /// A socket on which a migration's source calls.
    Door(String),
    /// A connection to such an [`Address`].
    Peer(String),
    /// A file that is to take this name, unless one to spare has it.
    Draft {
        path: OsString,
        spare: Vec<FileId>,
        memory: Option<MemoryDraft>,
    },
    /// An empty file with no name, beside this one.
    Unnamed(OsString),
    /// A new file for evicted pages: at the path, `beside` it with no name, or else on some disk.
    ColdStore {
        path: Option<OsString>,
        beside: bool,
    },
    /// A pipe with the number of bytes of memory that the host and the cgroups have left.
    FreeMemory,
    /// A new process, and the channel to it.
    Clone(CloneRequest),
    /// The same.
    Successor(SuccessorRequest),
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum TapPart {
    /// One that has a single queue. Any other gives `EINVAL`.
    Whole,
    /// For one with several: what keeps other monitors off it, for as long as it is open.
    Claim,
    /// A further one of those.
    Queue,
}

/// What becomes of drafts, and of layered disks.
#[derive(Debug, Deserialize, Serialize)]
pub(super) enum Action {
    Commit(Vec<OsString>, Option<ContentId>),
    Abandon(OsString),
    MakeDisk(OsString),
    Copies(copies::Decision),
    Borrow(OsString),
    ReplaceDisk { new: OsString, path: OsString, old: FileId },
    RemoveDiskAtTheEnd(OsString),
    Settle { state: OsString, memory: OsString, stamp: Option<Stamp> },
}

impl Action {
    pub(super) fn perform(&self) -> io::Result<()> {
        match self {
            Self::Commit(paths, content) => return commit::commit(paths, *content),
            Self::Settle { state, memory, stamp } => return commit::settle(state.as_ref(), memory.as_ref(), *stamp),
            Self::MakeDisk(path) => return copies::make(path.as_ref()),
            Self::ReplaceDisk { new, path, old } => return disk_folder::replace(new.as_ref(), path.as_ref(), *old),
            Self::RemoveDiskAtTheEnd(path) => return process::expect_scratch_disk(path.into()),
            Self::Copies(decision) => copies::decide(decision),
            Self::Borrow(path) => copies::add_lender(path.as_ref()),
            Self::Abandon(path) => drafts::abandon(path),
        }
        Ok(())
    }
}

/// Without waiting, as a FIFO would have it.
fn open(path: &OsString, writable: bool) -> io::Result<File> {
    let file = File::options().read(true).write(writable).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    fcntl_setfl(&file, OFlags::empty())?;
    Ok(file)
}

fn open_image(path: &OsString) -> io::Result<File> {
    let file = open(path, false)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
}

/// The kernel's own files look regular, and a process's memory is one of them.
fn open_disk(path: &OsString, writable: bool) -> io::Result<File> {
    let (about, refuse) = (Path::new(path).metadata()?, |flaw| Err(io::Error::other(flaw)));
    // Clients use /dev/null for a drive that they patch later.
    let kind = about.file_type();
    let is_null = kind.is_char_device() && about.rdev() == rustix::fs::makedev(1, 3);
    if kind.is_dir() && [Name::Top, Name::NextTop].iter().any(|top| Path::new(path).join(top.to_string()).exists()) {
        return open(path, false);
    }
    if !kind.is_file() && !kind.is_block_device() && !is_null {
        return refuse("it is neither a regular file nor a block device, nor a folder with a top.qcow2");
    }
    let file = open(path, writable)?;
    match fstatfs(&file)?.f_type as libc::c_long {
        kind if kind == libc::PROC_SUPER_MAGIC as libc::c_long || kind == libc::SYSFS_MAGIC as libc::c_long => {
            refuse("it is one of the kernel's own files")
        }
        _ => Ok(file),
    }
}

fn watch_writers(path: &OsString) -> io::Result<OwnedFd> {
    let events = inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)?;
    inotify::add_watch(&events, path, inotify::WatchFlags::CLOSE_WRITE)?;
    Ok(events)
}

fn open_tap(name: &str, part: TapPart) -> io::Result<OwnedFd> {
    // A new one there would look right, and lead nowhere.
    if relay::has_moved() {
        return Err(io::Error::other("it cannot be reached from the emulated host"));
    }
    // Abstract names belong to the network's namespace, as a tap's does.
    let claim = || UnixListener::bind_addr(&SocketAddr::from_abstract_name(format!("bellows tap {name}"))?);
    let as_a_tap_would =
        |error: io::Error| if error.kind() == io::ErrorKind::AddrInUse { Errno::BUSY.into() } else { error };
    match part {
        TapPart::Whole => Tap::open(name).map(Into::into),
        TapPart::Queue => Tap::open_queue(name).map(Into::into),
        TapPart::Claim => claim().map(Into::into).map_err(as_a_tap_would),
    }
}

impl Request {
    pub(super) fn perform(&self) -> io::Result<OwnedFd> {
        Ok(match self {
            Self::Image(path) => open_image(path)?.into(),
            Self::Leftover(state) => open_image(&drafts::Draft::leftover(state.as_ref()).into())?.into(),
            Self::Memory(path) => open_image(path).inspect(checked::watch_accesses)?.into(),
            &Self::Record { name, writable } => records::open(name, writable)?.into(),
            Self::Disk { path, writable } => open_disk(path, *writable)?.into(),
            Self::DiskWatch(path) => watch_writers(path)?,
            Self::DiskLock { path, writable } => relay::lock_outside(path.as_ref(), *writable)?.into(),
            Self::HeldDisk(path) => {
                File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(path)?.into()
            }
            Self::Sink(path) => relay::open_sink(path.as_ref())?.into(),
            Self::Draft { path, spare, memory } => drafts::open(path, spare, memory.clone())?,
            Self::Unnamed(path) => tempfile::tempfile_in(files::folder(&drafts::resolve(path.as_ref())))?.into(),
            Self::ColdStore { path, beside } => cold_store::create(path.as_ref().map(Path::new), *beside)?.into(),
            Self::FreeMemory => clones::free_memory::report()?,
            Self::Clone(_) | Self::Successor(_) => {
                return Err(io::Error::other("only the `bellows` command can do that"));
            }
            Self::Tap(name, part) => open_tap(name, *part)?,
            Self::BackEnd(path) => crate::socket::connect(path.as_ref())?.into(),
            Self::Door(address) => address.parse::<Address>().map_err(io::Error::other)?.listen()?,
            Self::Peer(address) => address.parse::<Address>().map_err(io::Error::other)?.connect()?,
            Self::Passt(published) => super::passt::start(published)?,
            Self::Listen(path, purpose) => relay::listen(path.as_ref(), *purpose)?.into(),
            Self::Connect { socket, port } => {
                let mut path = socket.clone();
                path.push(format!("_{port}"));
                relay::connect(path.as_ref())?.into()
            }
        })
    }
}

/// Undoes [`Request::ColdStore`], or [`Request::Listen`] unless the socket is to last. It removes no other file.
pub(super) fn remove_temporary(path: &OsString) {
    relay::stop_listening(path.as_ref());
}
