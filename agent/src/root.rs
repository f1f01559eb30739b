//! Chooses the root file system and mounts it.

use core::ffi::CStr;

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, unmount};
use rustix::process::chroot;

use crate::boot_args::BootArgs;
use crate::partitions;
use crate::sys::{self, Error};
use crate::text::{Text, shown, text};

pub const NEW_ROOT: &CStr = c"/.bellows/root";
const FIRST_DISK: &CStr = c"/dev/vda";

/// A file system is at `NEW_ROOT`.
pub struct Mounted {
    pub read_only: bool,
}

/// `None` if the guest is to stay in its initrd. An error is a message for the user.
#[expect(clippy::result_large_err, reason = "there is no heap")]
pub fn mount(args: &BootArgs<'_>) -> Result<Option<Mounted>, Text> {
    let device = match args.root {
        Some(name) if name.starts_with("/dev/") => text!("{name}"),
        Some(name) => match name.strip_prefix("PARTUUID=") {
            Some(id) => partitions::find(id).ok_or_else(|| text!("no partition has {name}"))?,
            None => return Err(text!("root={name} must begin with /dev/ or PARTUUID=")),
        },
        None if args.automatic && holds_system(FIRST_DISK, args) => text!("{}", shown(FIRST_DISK)),
        None => return Ok(None),
    };
    let (device, options) = (&*device, text!("{}", args.options));
    let failure = |reason: &dyn core::fmt::Display| text!("cannot mount {} as the root: {reason}", shown(device));
    let protected = match sys::open(device, OFlags::RDONLY).map(sys::is_write_protected) {
        Err(Error(Errno::NOENT)) => return Err(failure(&"the guest has no such disk, or no driver for it")),
        result => result.map_err(|error| failure(&error))?,
    };
    // Linux mounts a `root=` read-only unless it is told otherwise.
    let read_only = protected || args.read_only.unwrap_or(args.root.is_some());
    match mount_any_kind(device, args, if read_only { MountFlags::RDONLY } else { MountFlags::empty() }, &options) {
        Ok(()) => Ok(Some(Mounted { read_only })),
        Err(Error(Errno::INVAL)) => {
            Err(failure(&"the kernel finds no file system on it that fits rootfstype and rootflags"))
        }
        Err(Error(Errno::ROFS)) => Err(failure(&"it is read-only, and its journal needs replaying")),
        Err(error) => Err(failure(&error)),
    }
}

/// Tries the kinds in `rootfstype=`, or else all that the kernel has for disks.
fn mount_any_kind(device: &CStr, args: &BootArgs<'_>, flags: MountFlags, options: &CStr) -> sys::Result {
    let mut known = [0; 2048];
    let known = str::from_utf8(sys::read_file(c"/proc/filesystems", &mut known)?).unwrap_or_default();
    let known = known.lines().filter_map(|line| line.strip_prefix('\t')).filter(|_| args.kinds.is_none());
    sys::make_folder(NEW_ROOT);
    let mut failure = Error(Errno::INVAL);
    for kind in args.kinds.into_iter().flat_map(|kinds| kinds.split(',')).chain(known) {
        let kind = text!("{kind}");
        // Silently, since most kinds are not the disk's.
        match rustix::mount::mount(device, NEW_ROOT, &*kind, flags | MountFlags::SILENT, options) {
            Ok(()) => return Ok(()),
            Err(Errno::INVAL | Errno::NODEV) => {}
            Err(error) => failure = Error(error),
        }
    }
    Err(failure)
}

/// Even a read-only mount replays the journal and deletes orphans, unless the device forbids it.
fn holds_system(device: &CStr, args: &BootArgs<'_>) -> bool {
    let probed = sys::open(device, OFlags::RDONLY).and_then(|disk| {
        sys::protect_from_writes(&disk, true)?;
        let mount = |options| mount_any_kind(device, args, MountFlags::RDONLY, options);
        let found = mount(c"norecovery").or_else(|_| mount(c"")).and_then(|()| {
            let found = has_shell();
            unmount(NEW_ROOT, UnmountFlags::empty()).map_err(Error).and(found)
        });
        sys::protect_from_writes(&disk, false).and(found)
    });
    probed == Ok(true)
}

/// Looks from the inside, where absolute links lead to the disk's own files.
fn has_shell() -> sys::Result<bool> {
    chroot(NEW_ROOT)?;
    let found = sys::exists(c"/bin/sh");
    Ok(chroot(c".").map(|()| found)?)
}
