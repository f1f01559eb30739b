//! Chooses the root file system and mounts it.

use core::ffi::CStr;

use crate::boot_args::BootArgs;
use crate::partitions;
use crate::runtime::{Text, shown};
use crate::sys::{self, MOUNT_READ_ONLY, MOUNT_SILENT};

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
        Some(name) if name.starts_with("/dev/") => Text::new(format_args!("{name}")),
        Some(name) => match name.strip_prefix("PARTUUID=") {
            Some(id) => partitions::find(id).ok_or_else(|| Text::new(format_args!("no partition has {name}")))?,
            None => return Err(Text::new(format_args!("root={name} must begin with /dev/ or PARTUUID="))),
        },
        None if args.automatic && holds_system(FIRST_DISK, args) => Text::new(format_args!("{}", shown(FIRST_DISK))),
        None => return Ok(None),
    };
    let (device, options) = (device.as_c_str(), Text::new(format_args!("{}", args.options)));
    let failure = |reason: &dyn core::fmt::Display| {
        Text::new(format_args!("cannot mount {} as the root: {reason}", shown(device)))
    };
    let protected = match sys::with_file(device, |disk| Ok(disk.is_write_protected())) {
        Err(sys::NO_SUCH_FILE) => return Err(failure(&"the guest has no such disk, or no driver for it")),
        result => result.map_err(|error| failure(&error))?,
    };
    // Linux mounts a `root=` read-only unless it is told otherwise.
    let read_only = protected || args.read_only.unwrap_or(args.root.is_some());
    match mount_any_kind(device, args, if read_only { MOUNT_READ_ONLY } else { 0 }, options.as_c_str()) {
        Ok(()) => Ok(Some(Mounted { read_only })),
        Err(sys::INVALID) => Err(failure(&"the kernel finds no file system on it that fits rootfstype and rootflags")),
        Err(sys::NOT_WRITABLE) => Err(failure(&"it is read-only, and its journal needs replaying")),
        Err(error) => Err(failure(&error)),
    }
}

/// Tries the kinds in `rootfstype=`, or else all that the kernel has for disks.
fn mount_any_kind(device: &CStr, args: &BootArgs<'_>, flags: usize, options: &CStr) -> sys::Result {
    let mut known = [0; 2048];
    let known = str::from_utf8(sys::read_file(c"/proc/filesystems", &mut known)?).unwrap_or_default();
    let known = known.lines().filter_map(|line| line.strip_prefix('\t')).filter(|_| args.kinds.is_none());
    sys::make_folder(NEW_ROOT);
    let mut failure = sys::INVALID;
    for kind in args.kinds.into_iter().flat_map(|kinds| kinds.split(',')).chain(known) {
        let kind = Text::new(format_args!("{kind}"));
        match sys::mount(device, NEW_ROOT, kind.as_c_str(), flags | MOUNT_SILENT, options) {
            Ok(()) => return Ok(()),
            Err(sys::INVALID | sys::NO_SUCH_DEVICE) => {}
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// Even a read-only mount replays the journal and deletes orphans, unless the device forbids it.
fn holds_system(device: &CStr, args: &BootArgs<'_>) -> bool {
    let probed = sys::with_file(device, |disk| {
        disk.protect_from_writes(true)?;
        let mount = |options| mount_any_kind(device, args, MOUNT_READ_ONLY, options);
        let found = mount(c"norecovery").or_else(|_| mount(c"")).and_then(|()| {
            let found = has_shell();
            sys::unmount(NEW_ROOT).and(found)
        });
        disk.protect_from_writes(false).and(found)
    });
    probed == Ok(true)
}

/// Looks from the inside, where absolute links lead to the disk's own files.
fn has_shell() -> sys::Result<bool> {
    sys::change_root(NEW_ROOT)?;
    let found = sys::exists(c"/bin/sh");
    sys::change_root(c".").map(|()| found)
}
