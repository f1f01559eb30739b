//! Keeps writers off a file until its reader has let go.
//!
//! While a read lease lasts, Linux holds up whoever opens the file for writing or truncates it, and signals the
//! lease's holder. After `fs.lease-break-time`, 45 s by default, it ends the lease and lets the writer in.

#![allow(unsafe_code)] // The commands of fcntl for leases.

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};

use parking_lot::Mutex;
use signal_hook::iterator::{Handle, Signals};

use super::{FileSystem, FileTimes};

const F_SETSIG: c_int = linux_raw_sys::general::F_SETSIG as c_int;
const F_GETSIG: c_int = linux_raw_sys::general::F_GETSIG as c_int;
/// Unlike the usual `SIGIO`, it does no harm before there is a handler.
const BREAK: c_int = libc::SIGURG;

fn fcntl(file: &File, command: c_int, argument: c_int) -> io::Result<c_int> {
    // SAFETY: the commands that this module uses take a number, and touch no memory.
    let result = unsafe { libc::fcntl(file.as_raw_fd(), command, argument) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

fn set_lease(file: &File, kind: c_int) -> io::Result<()> {
    // Left to itself, Linux signals nobody for a lease that another thread than the first has taken.
    let taken = [(libc::F_SETOWN, std::process::id() as c_int), (F_SETSIG, BREAK), (libc::F_SETLEASE, kind)]
        .into_iter()
        .try_for_each(|(command, argument)| fcntl(file, command, argument).map(drop));
    taken.inspect_err(|_| _ = fcntl(file, F_SETSIG, 0))
}

pub struct Lease {
    file: Arc<File>,
    found: FileTimes,
    /// Once it has been ended, whether the file was as found until then.
    verdict: Mutex<Option<bool>>,
}

impl Lease {
    /// `file` is open for reading only. The error says why it cannot be protected.
    pub fn take(file: &Arc<File>) -> io::Result<Self> {
        Self::of_kind(file, libc::F_RDLCK)
    }

    /// For a writer who has the file to itself. It keeps readers off too.
    pub fn take_for_writing(file: &File) -> io::Result<Self> {
        Self::of_kind(&file.try_clone()?.into(), libc::F_WRLCK)
    }

    /// Whether Linux says that the file is open anywhere else, for reading or for writing. Its `flock` stays.
    pub fn is_open_elsewhere(file: &File) -> bool {
        let taken = FileSystem::of(file).is_local().then(|| set_lease(file, libc::F_WRLCK));
        match taken {
            Some(Ok(())) => _ = fcntl(file, libc::F_SETLEASE, libc::F_UNLCK),
            Some(Err(error)) => return error.kind() == io::ErrorKind::WouldBlock,
            None => {}
        }
        false
    }

    /// Whether this opening of a file has a lease, broken or not. `F_GETLEASE` cannot tell a broken one from one
    /// that has run out. The latter has lost its signal.
    pub fn is_on(file: &File) -> bool {
        fcntl(file, F_GETSIG, 0).is_ok_and(|signal| signal == BREAK)
    }

    fn of_kind(file: &Arc<File>, kind: c_int) -> io::Result<Self> {
        if !FileSystem::of(file).is_local() {
            return Err(io::Error::other("its file system may change it unseen"));
        }
        set_lease(file, kind).map_err(|error| match error.raw_os_error() {
            Some(libc::EAGAIN) => io::Error::other("another process has it open for writing"),
            Some(libc::EACCES) => io::Error::other("only its owner, or a process with CAP_LEASE, can keep writers off"),
            _ => io::Error::other(format!("the host gives no lease on it: {error}")),
        })?;
        Ok(Self { file: file.clone(), found: FileTimes::of(file), verdict: Mutex::default() })
    }

    /// Whether a writer waits, or has waited long enough.
    fn is_broken(&self) -> bool {
        !fcntl(&self.file, libc::F_GETLEASE, 0).is_ok_and(|kind| kind == libc::F_RDLCK)
    }

    fn is_intact(&self) -> bool {
        Self::is_on(&self.file) || FileTimes::of(&self.file) == self.found
    }

    /// Whether all that was read of the file during the lease is what it held at the start.
    pub fn has_held(&self) -> bool {
        self.verdict.lock().unwrap_or_else(|| self.is_intact())
    }

    /// Lets writers in, and gives up the file's `flock` too. Returns [`Self::has_held`].
    pub fn end(&self) -> bool {
        *self.verdict.lock().get_or_insert_with(|| {
            let is_intact = self.is_intact();
            let _ = self.file.unlock();
            // That fails if it has run out.
            let _ = fcntl(&self.file, libc::F_SETLEASE, libc::F_UNLCK);
            is_intact
        })
    }

    /// Prepares a thread that calls `on_break` when a writer comes. That must stop using the file, and
    /// [end](Self::end) the lease.
    pub fn watch(self, on_break: impl FnOnce(&Self) + Send + 'static) -> io::Result<Watch> {
        let (lease, mut signals) = (Arc::new(self), Signals::new([BREAK])?);
        let (watched, stop) = (lease.clone(), signals.handle());
        let body = move || {
            vmm_sys_util::signal::unblock_signal(BREAK).expect("the signal exists");
            if watched.is_broken() || signals.forever().any(|_| watched.is_broken()) {
                on_break(&watched);
            }
        };
        Ok(Watch { lease, stop, body: Mutex::new(Some(Box::new(body))), thread: Mutex::default() })
    }
}

impl Drop for Lease {
    /// A broker that was forked meanwhile has the descriptor too, so closing it would not do.
    fn drop(&mut self) {
        self.end();
    }
}

/// Dropping it ends the lease, once `on_break` has returned.
pub struct Watch {
    pub lease: Arc<Lease>,
    stop: Handle,
    body: Mutex<Option<Box<dyn FnOnce() + Send>>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Watch {
    /// The thread inherits the caller's seccomp filter. One of its own would cost a fifth of a restore.
    pub fn start(&self) -> io::Result<()> {
        let Some(body) = self.body.lock().take() else { return Ok(()) };
        Builder::new().name("lease".into()).spawn(body).map(|thread| *self.thread.lock() = Some(thread))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.stop.close();
        // A panic there has been reported already.
        let _ = self.thread.get_mut().take().map(JoinHandle::join);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn i12_a_writer_waits_until_the_reader_has_let_go() {
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        let path = folder.path().join("file");
        // Another test's child could hold a descriptor of this process open for writing.
        assert!(std::process::Command::new("sh").args(["-c", "echo old >$0"]).arg(&path).status().unwrap().success());
        let (file, (read, reading)) = (Arc::new(File::open(&path).unwrap()), mpsc::channel());
        let theirs = file.clone();
        let watch = Lease::take(&file).unwrap().watch(move |lease| {
            let mut bytes = [0; 3];
            std::thread::sleep(std::time::Duration::from_millis(50));
            theirs.read_exact_at(&mut bytes, 0).unwrap();
            read.send((bytes, lease.has_held(), lease.end())).unwrap();
        });
        watch.as_ref().unwrap().start().unwrap();
        let writer = File::create(&path).unwrap();
        assert_eq!(reading.recv().unwrap(), (*b"old", true, true));
        assert!(Lease::take(&file).err().unwrap().to_string().contains("open for writing"));
        drop(writer);
    }
}
