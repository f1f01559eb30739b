//! The emulated host's side: runs the command, and carries its streams and requests.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use bellows_confine::process;
use bellows_confine::process::terminal::WindowSize;
use bellows_confine::relay::protocol::{CLONES, RELAY_VARIABLE, Refusal, RelayRequest, Reply, receive, send};
use parking_lot::RwLock;
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, mount_bind, unmount};
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use crate::mux::{Mux, Receiver, Side};
use crate::protocol::{Order, Outcome, Task, finish_splices, pump, serve_each, splice};

/// Exists on the emulated host alone.
const FOLDER: &str = "/dev/bellows";
const REQUESTS: &str = "/dev/bellows/relay";

/// Held for reading by each request while it lasts.
static SERVING: RwLock<()> = RwLock::new(());

/// The command has ended, and its clones have not.
static ONLY_CLONES: AtomicBool = AtomicBool::new(false);

pub fn relay(port: &Path) -> Result<u8> {
    // It ends by killing every other process, which must never happen on a real machine.
    let is_init = rustix::process::getppid() == Some(Pid::INIT);
    ensure!(is_init && Path::new(FOLDER).is_dir(), "this command is for the emulated host's own use");
    let port = File::options().read(true).write(true).open(port)?;
    let (mux, opened) = Mux::new(Side::Inside, port.try_clone()?, port);
    let (mut orders, mut reports) = mux.open()?;
    let task: Task = receive(&mut orders)?;
    let ((stdin, _), (_, stdout), (_, mut stderr)) = (opened.recv()?, opened.recv()?, opened.recv()?);

    serve_each(UnixListener::bind(REQUESTS)?, move |client| _ = pass_on(&mux, &client));
    thread::spawn(move || {
        for mut stream in opened {
            thread::spawn(move || {
                UnixStream::connect(receive::<OsString>(&mut stream.0)?)
                    .map(|socket| splice(Side::Inside, &socket, stream))
            });
        }
    });

    let (mut command, [feed, output, errors], notices) = prepare(&task)?;
    let (spawned, mut notices) = (command.spawn(), File::from(notices));
    drop(command);
    let outcome = match spawned {
        Ok(mut child) => {
            let (group, terminal) = (Pid::from_child(&child), feed.try_clone()?);
            // A pipe's end must not be kept open, or the command would never see its input end.
            let terminal = task.terminal.map(|_| terminal);
            thread::spawn(move || pass_orders_on(orders, group, terminal));
            thread::spawn(|| pump(Keys(stdin), feed));
            thread::spawn(|| pump(output, stdout));
            thread::spawn(|| pump(errors, stderr));
            let status = child.wait()?;
            outlast_clones(&mut notices);
            let _ = kill_process_group(Pid::INIT, Signal::KILL);

            drop(SERVING.write());
            finish_splices();
            status.signal().map_or(Outcome::Exited(status.code().unwrap_or(0) as u8), Outcome::Killed)
        }
        Err(error) => {
            writeln!(stderr, "bellows: cannot run {:?} on the emulated host: {error}", task.command[0])?;
            drop((stdout, stderr));
            Outcome::Exited(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
        }
    };
    drop(notices);
    rustix::fs::sync();
    send(&mut reports, &outcome)?;
    // The outside stops the host once it has everything.
    loop {
        thread::park();
    }
}

fn resize(terminal: &File, size: WindowSize) -> io::Result<()> {
    Ok(tcsetwinsize(terminal, Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 })?)
}

/// Waits for the clones of a guest that came here by itself, since they would end with the host.
fn outlast_clones(notices: &mut File) {
    let Ok(lock) = File::open(Path::new(FOLDER).join(CLONES)) else { return };
    if lock.try_lock().is_err() {
        ONLY_CLONES.store(true, SeqCst);
        let _ = notices.write_all(b"bellows: the emulated host stays up for the guest's clones; Ctrl-C ends them\r\n");
        let _ = lock.lock();
    }
}

/// Input, of which Ctrl-C ends the clones once no command has the terminal.
struct Keys(Receiver);

impl Read for Keys {
    fn read(&mut self, keys: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(keys)?;
        if ONLY_CLONES.load(SeqCst) && keys[..count].contains(&3) {
            let _ = kill_process_group(Pid::INIT, Signal::INT);
        }
        Ok(count)
    }
}

/// The command, our ends of its input, output and errors, and a way to add to the last.
fn prepare(task: &Task) -> io::Result<(Command, [File; 3], OwnedFd)> {
    rustix::process::umask(rustix::fs::Mode::from_bits_retain(task.umask));
    let mut command = Command::new(&task.command[0]);
    command.args(&task.command[1..]).current_dir(&task.folder);
    command.env_clear().envs(task.environment.iter().cloned()).env(RELAY_VARIABLE, REQUESTS);
    let file = |end: OwnedFd| File::from(end);
    let (errors, stderr) = io::pipe()?;
    let notices = stderr.try_clone()?.into();
    process::lead_session(&mut command).stderr(stderr);
    let Some(size) = task.terminal else {
        let ((stdin, feed), (output, stdout)) = (io::pipe()?, io::pipe()?);
        command.stdin(stdin).stdout(stdout);
        return Ok((command, [feed.into(), output.into(), errors.into()].map(file), notices));
    };
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = file(openpt(flags)?);
    unlockpt(&ours)?;
    resize(&ours, size)?;
    let theirs = ioctl_tiocgptpeer(&ours, flags)?;
    if task.errors_on_terminal {
        command.stderr(theirs.try_clone()?);
    }
    command.stdin(theirs.try_clone()?).stdout(theirs);
    Ok((command, [ours.try_clone()?, ours, file(errors.into())], notices))
}

fn pass_orders_on(mut orders: Receiver, group: Pid, terminal: Option<File>) {
    while let Ok(order) = receive(&mut orders) {
        let group = if ONLY_CLONES.load(SeqCst) { Pid::INIT } else { group };
        match order {
            Order::Signal(signal) => _ = Signal::from_named_raw(signal).map(|signal| kill_process_group(group, signal)),
            Order::Pulse => {}
            Order::Resize(size) => _ = terminal.as_ref().map(|terminal| resize(terminal, size)),
        }
    }
}

/// Lays `inner` over a file that the outside has just made. 9p finds no file for as long as another process, such as a pool, holds
/// the answer of an earlier lookup. That one needs the processor to let go.
fn cover(path: &OsStr, inner: &OsStr) -> rustix::io::Result<()> {
    let pauses = [0].into_iter().chain([20; 250]).map(Duration::from_millis);
    let mut tries = pauses.inspect(|&pause| thread::sleep(pause)).map(|_| mount_bind(inner, path));
    tries.find(|tried| *tried != Err(Errno::NOENT)).unwrap_or(Err(Errno::NOENT))
}

/// Takes a request to the outside, and keeps it up for as long as the client is there.
fn pass_on(mux: &Arc<Mux>, client: &UnixStream) -> io::Result<()> {
    let serving = SERVING.read();
    let (request, (mut receiver, mut sender)) = (receive::<RelayRequest>(client)?, mux.open()?);
    send(&mut sender, &request)?;
    let mut reply: Reply = receive(&mut receiver)?;
    // The outside's socket is a dead file in here, so the real one is laid over it.
    let mut covered = None;
    if let (Ok(()), RelayRequest::Listen { path, inner, .. }) = (&reply, &request) {
        reply = cover(path, inner)
            .map_err(|errno| Refusal::Other(format!("it cannot be shared with the emulated host ({errno})")));
        covered = reply.is_ok().then_some((path, inner));
    }
    if send(client, &reply).is_ok() && reply.is_ok() {
        if let RelayRequest::Connect(_) | RelayRequest::Lock { .. } = request {
            // Its other end may stay open for ever, and the host's end must not wait for that.
            drop(serving);
            splice(Side::Inside, client, (receiver, sender));
            return Ok(());
        }
        pump(client, &mut sender);
    }
    if let Some((path, inner)) = covered {
        let _ = unmount(path, UnmountFlags::DETACH);
        let _ = std::fs::remove_file(inner);
    }
    drop(sender);
    pump(receiver, io::sink());
    Ok(())
}
