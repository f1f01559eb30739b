//! Terminals: the serial port, and those of further commands.

use rustix::fd::{AsFd, OwnedFd};
use rustix::fs::OFlags;
use rustix::process::{getpid, ioctl_tiocsctty};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};
use rustix::termios::{LocalModes, OptionalActions, Winsize, tcgetattr, tcsetattr, tcsetpgrp, tcsetwinsize};

use crate::sys::{self, Result};

/// A new pseudo-terminal: our end, and the command's.
pub fn open_pair() -> Result<(OwnedFd, OwnedFd)> {
    let ours = sys::open(c"/dev/ptmx", OFlags::RDWR | OFlags::NOCTTY)?;
    unlockpt(&ours)?;
    let theirs = ioctl_tiocgptpeer(&ours, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    Ok((ours, theirs))
}

fn change_local_modes(terminal: impl AsFd, change: impl FnOnce(&mut LocalModes)) -> Result {
    let mut settings = tcgetattr(&terminal)?;
    change(&mut settings.local_modes);
    Ok(tcsetattr(terminal, OptionalActions::Now, &settings)?)
}

/// Turns off echo, line editing and signals.
pub fn make_raw(terminal: impl AsFd) -> Result {
    change_local_modes(terminal, |modes| *modes = LocalModes::empty())
}

/// Makes it the session's own. Until a command has the foreground, Ctrl-C would come to process 1 and pass for
/// Ctrl-Alt-Del, so no key sends a signal yet.
pub fn take_control(terminal: impl AsFd, rows: u16, columns: u16) -> Result {
    change_local_modes(&terminal, |modes| modes.remove(LocalModes::ISIG))?;
    ioctl_tiocsctty(&terminal)?;
    resize(terminal, rows, columns)
}

pub fn resize(terminal: impl AsFd, rows: u16, columns: u16) -> Result {
    Ok(tcsetwinsize(terminal, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })?)
}

/// For the leader of a process group.
pub fn take_foreground(terminal: impl AsFd) -> Result {
    tcsetpgrp(&terminal, getpid())?;
    change_local_modes(terminal, |modes| modes.insert(LocalModes::ISIG))
}
