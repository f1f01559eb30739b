//! Leaves the initrd for the root file system, and starts that system's own init.

use core::ffi::CStr;

use linux_raw_sys::general::{RAMFS_MAGIC, TMPFS_MAGIC};
use rustix::fd::OwnedFd;
use rustix::fs::{AtFlags, Mode, OFlags, fchmod, fstat, fstatfs, openat, symlink, unlinkat};
use rustix::mount::mount_move;
use rustix::process::{chdir, chroot};

use crate::protocol::TOOLS;
use crate::root::{Mounted, NEW_ROOT};
use crate::text::{Text, complain, shown, strings, text};
use crate::{mounts, sys};

/// Where the tools are after the switch. It is in memory, so the disk stays as it is.
pub const TOOL_FOLDER: &str = "/dev/.bellows";

/// A job on a read-only root keeps the initrd's `/tmp`, to have somewhere to write.
pub fn enter(root: &Mounted, has_job: bool) -> sys::Result {
    if let Err(error) = keep_tools() {
        complain(format_args!("bellows: cannot copy the tools to {TOOL_FOLDER}: {error}"));
    }
    chdir(NEW_ROOT)?;
    for path in [c"/dev", c"/proc", c"/sys"] {
        sys::make_folder(&path[1..]);
        if let Err(error) = carry_over(path) {
            complain(format_args!("bellows: cannot mount {} in the root file system: {error}", shown(path)));
            mounts::detach(path);
        }
    }
    if !(has_job && root.read_only && carry_over(c"/tmp").is_ok()) {
        mounts::detach(c"/tmp");
    }
    let initrd = sys::open(c"/", OFlags::RDONLY)?;
    if matches!(fstatfs(&initrd)?.f_type as u32, RAMFS_MAGIC | TMPFS_MAGIC) {
        empty(&initrd, fstat(&initrd)?.st_dev);
    }
    mount_move(c".", c"/")?;
    Ok(chroot(c".")?)
}

/// Moves a mount to the same place under the working folder.
fn carry_over(path: &CStr) -> sys::Result {
    Ok(mount_move(path, &path[1..])?)
}

fn keep_tools() -> sys::Result {
    let path = |name| text!("{TOOL_FOLDER}/{name}");
    sys::make_folder(&path(""));
    let (program, copy) = (sys::map_file(c"/proc/self/exe")?, sys::open(&path("agent"), sys::REPLACE)?);
    sys::write_all(&copy, program)?;
    fchmod(copy, Mode::from(0o755))?;
    Ok(TOOLS.into_iter().try_for_each(|tool| symlink(c"agent", &*path(tool)))?)
}

/// Deletes what is in `folder`, but never follows a link or enters another file system.
fn empty(folder: &OwnedFd, file_system: u64) {
    sys::for_each_entry(folder, |name| {
        let inner = openat(folder, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty());
        if let Some(inner) = inner.ok().filter(|inner| fstat(inner).is_ok_and(|about| about.st_dev == file_system)) {
            empty(&inner, file_system);
        }
        let _ = unlinkat(folder, name, AtFlags::empty()).or_else(|_| unlinkat(folder, name, AtFlags::REMOVEDIR));
    });
}

/// Runs `init=`, or the first that Linux would find, with the arguments and the environment that
/// the kernel gave to the agent. If it returns, that is with a message for the user.
pub fn become_init(chosen: Option<&str>) -> Text {
    let (mut words, mut environment) = ([0; 4096], [0; 4096]);
    let words = sys::read_file(c"/proc/self/cmdline", &mut words).unwrap_or(b"init\0");
    let environment = sys::read_file(c"/proc/self/environ", &mut environment).unwrap_or_default();
    let [words, environment] = [words, environment].map(|list| sys::pointers_to(|| strings(list)));
    let usual = ["/sbin/init", "/etc/init", "/bin/init", "/bin/sh"].into_iter().filter(|_| chosen.is_none());
    let mut failure = None;
    for name in chosen.into_iter().chain(usual) {
        let path = text!("{name}");
        words[0] = path.as_ptr();
        let error = sys::execute(&path, words, environment);
        failure.get_or_insert((name, error));
    }
    let (name, error) = failure.expect("one was tried");
    text!("cannot run {name} from the root file system: {error}; name another with init=")
}
