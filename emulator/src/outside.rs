//! This machine's side: it stands in for the command, and does what that asks for out here.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use bellows_confine::process;
use bellows_confine::process::terminal::{self, Input};
use bellows_confine::relay::protocol::{MOVED_VARIABLE, Refusal, RelayRequest, Reply, receive, send};
use bellows_confine::{folders, socket};
use rustix::fs::Mode;

use crate::assets::Assets;
use crate::mux::{Mux, Receiver, Side, Stream};
use crate::protocol::{Order, Outcome, Task, finish_splices, pump, serve_each, splice, try_pump};
use crate::qemu::{HostSize, Qemu};

/// The exit status when the emulated host itself fails.
const HOST_FAILED: u8 = 125;
const BOOT_TIMEOUT: Duration = Duration::from_secs(300);
/// Under a nested guest that exits often, QEMU now and then loses the host's timer interrupt, and
/// the host stands still until any other interrupt arrives. So one does, this often.
const PULSE: Duration = Duration::from_millis(200);
const LAST_OUTPUT: Duration = Duration::from_secs(2);
/// So many requests to end are passed on. The next one ends the emulated host, which may be stuck.
const POLITE_REQUESTS: usize = 2;

/// Answers what a monitor on the emulated host asks about a disk image out here, until it asks no more.
pub type ImageReader = fn(&File, &mut dyn Read, &mut dyn Write) -> io::Result<()>;

/// Runs `command` on an emulated host, and ends the process as that ends.
pub fn run(command: Vec<OsString>, assets: &Assets, size: HostSize, reader: ImageReader) -> Result<u8> {
    run_task(&task(command)?, assets, size, reader)
}

/// The same with this process's own command line.
pub fn run_again(size: HostSize, reader: ImageReader) -> Result<u8> {
    let mut task = task([std::env::current_exe()?.into()].into_iter().chain(std::env::args_os().skip(1)).collect())?;
    task.environment.push((MOVED_VARIABLE.into(), "1".into()));
    run_task(&task, &Assets::prepare(None)?, size, reader)
}

fn run_task(task: &Task, assets: &Assets, size: HostSize, reader: ImageReader) -> Result<u8> {
    let (qemu, link) = Qemu::start(assets, size)?;
    let (mux, opened) = Mux::new(Side::Outside, link.try_clone()?, link);
    let outcome = opened
        .recv_timeout(BOOT_TIMEOUT)
        .map_err(io::Error::other)
        .and_then(|job| attend(task, &mux, job, opened, reader));
    let last_words = qemu.last_words();
    match outcome {
        Ok(Outcome::Exited(status)) => Ok(status),
        Ok(Outcome::Killed(signal @ (libc::SIGINT | libc::SIGTERM))) => process::die_of(signal),
        Ok(Outcome::Killed(libc::SIGKILL)) if last_words.contains("Out of memory") => {
            let advice = "give it more with `bellows emulate --memory SIZE -- COMMAND`";
            process::notice(format_args!("the emulated host ran out of its {} of memory: {advice}", size.memory));
            Ok(HOST_FAILED)
        }
        Ok(Outcome::Killed(signal)) => Ok(128 + signal as u8),
        Err(_) => {
            terminal::restore();
            let _ = io::stderr().write_all(last_words.as_bytes());
            process::notice("the emulated host went down, which is no failure of the command: run it again");
            Ok(HOST_FAILED)
        }
    }
}

fn task(command: Vec<OsString>) -> Result<Task> {
    // The command is root there, and would pick other folders by itself.
    let folders = [(folders::CACHE_VARIABLE, folders::cache()?), (folders::RUNTIME_VARIABLE, folders::runtime()?)];
    let umask = rustix::process::umask(Mode::empty());
    rustix::process::umask(umask);
    Ok(Task {
        command,
        environment: std::env::vars_os().chain(folders.map(|(name, path)| (name.into(), path.into()))).collect(),
        folder: std::env::current_dir().context("the current folder is gone (change to another)")?.into(),
        umask: umask.bits(),
        terminal: terminal::is_interactive().then(terminal::window_size),
        errors_on_terminal: io::stderr().is_terminal(),
    })
}

fn attend(
    task: &Task,
    mux: &Arc<Mux>,
    (reports, mut orders): Stream,
    opened: mpsc::Receiver<Stream>,
    reader: ImageReader,
) -> io::Result<Outcome> {
    send(&mut orders, task)?;
    let ((_, stdin), (stdout, _), (stderr, _)) = (mux.open()?, mux.open()?, mux.open()?);
    let raw = task.terminal.is_some();
    thread::spawn(move || pump(Input::new(raw), stdin));
    // The channel closes when both have passed everything on.
    let (writing, written) = mpsc::channel::<()>();
    pass_output(stdout, io::stdout(), writing.clone());
    pass_output(stderr, io::stderr(), writing);

    // Orders go through a thread of their own, so that a stuck host cannot keep a signal from acting.
    let ((order, ordered), mut requests) = (mpsc::channel(), 0);
    thread::spawn(move || {
        loop {
            let order = match ordered.recv_timeout(PULSE) {
                Ok(order) => order,
                Err(mpsc::RecvTimeoutError::Timeout) => Order::Pulse,
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            };
            if send(&mut orders, &order).is_err() {
                return;
            }
        }
    });
    process::intercept_signals(move |signal| {
        requests += usize::from([libc::SIGINT, libc::SIGTERM, libc::SIGHUP].contains(&signal));
        let wanted =
            if signal == libc::SIGWINCH { Order::Resize(terminal::window_size()) } else { Order::Signal(signal) };
        requests <= POLITE_REQUESTS && order.send(wanted).is_ok()
    });
    let mux = mux.clone();
    thread::spawn(move || {
        for stream in opened {
            let mux = mux.clone();
            thread::spawn(move || serve_request(&mux, stream, reader));
        }
    });

    let outcome = receive(reports);
    process::intercept_signals(|_| false);
    // A killed command would not have waited for a reader either.
    let _ = written.recv_timeout(if matches!(outcome, Ok(Outcome::Exited(_))) { Duration::MAX } else { LAST_OUTPUT });
    finish_splices();
    outcome
}

/// The command learns of a reader that has left as it would out here. Any other failure it cannot
/// learn of, since its write has long succeeded.
fn pass_output(from: Receiver, to: impl Write + Send + 'static, writing: mpsc::Sender<()>) {
    thread::spawn(move || {
        if let Some(error) = try_pump(from, to).err().filter(|error| error.kind() != io::ErrorKind::BrokenPipe) {
            process::output_failed(error);
        }
        drop(writing);
    });
}

/// Ends its stream only when the request has been seen through, which the relay waits for.
fn serve_request(mux: &Arc<Mux>, (mut receiver, mut sender): Stream, reader: ImageReader) -> io::Result<()> {
    fn answer<T>(to: impl Write, result: io::Result<T>) -> io::Result<T> {
        let reply: Reply = result.as_ref().map(drop).map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse | io::ErrorKind::WouldBlock => Refusal::InUse,
            _ => Refusal::Other(error.to_string()),
        });
        send(to, &reply).and(result)
    }
    match receive(&mut receiver)? {
        RelayRequest::Sink(path) => {
            let fifo = answer(&mut sender, process::open_sink(Path::new(&path)))?;
            pump(receiver, process::Lossy(fifo));
        }
        RelayRequest::Lock { path, writable } => {
            let lock = |file: File| Ok(if writable { file.try_lock() } else { file.try_lock_shared() }.map(|()| file)?);
            let locked = answer(&mut sender, File::open(path).and_then(lock))?;
            reader(&locked, &mut receiver, &mut sender)?;
        }
        RelayRequest::Connect(path) => {
            let socket = answer(&mut sender, by_short_path(path.as_ref(), socket::connect))?;
            splice(Side::Outside, &socket, (receiver, sender));
        }
        RelayRequest::Listen { path, inner, purpose } => {
            let bind = || by_short_path(path.as_ref(), |path| socket::bind(path, purpose));
            let listener = answer(&mut sender, socket::create(path.as_ref(), purpose, bind))?;
            let mux = mux.clone();
            serve_each(listener.try_clone()?, move |client| {
                let _ = mux.open().and_then(|mut stream| {
                    send(&mut stream.1, &inner).map(|()| splice(Side::Outside, &client, stream))
                });
            });
            if io::copy(&mut receiver, &mut io::sink()).is_ok_and(|count| count > 0) {
                socket::remove(path.as_ref());
            }
            process::remove_temporary(path.as_ref());
            rustix::net::shutdown(&listener, rustix::net::Shutdown::Both)?;
        }
    }
    Ok(())
}

/// A path that was short and relative inside may be too long for a socket once it is absolute.
fn by_short_path<T>(path: &Path, reach: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match path.parent().zip(path.file_name()).filter(|_| path.as_os_str().len() > socket::LONGEST_PATH) {
        Some((folder, name)) => {
            let folder = File::open(folder)?;
            reach(&Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name))
        }
        None => reach(path),
    }
}
