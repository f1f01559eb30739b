//! The file systems and the links in `/dev` that programs expect of any Linux.

use core::ffi::CStr;

use rustix::io::Errno;
use rustix::mount::MountFlags;

use crate::sys::{self, Error};
use crate::text::{complain, shown};

/// Each kind, with its place and options. Without a size, a tmpfs would stay at half of the boot memory however much
/// is plugged. Group 5 is `tty`.
const FILE_SYSTEMS: [(&CStr, &CStr, &CStr); 6] = [
    (c"devtmpfs", c"/dev", c""),
    (c"devpts", c"/dev/pts", c"gid=5,mode=620,ptmxmode=666"),
    (c"tmpfs", c"/dev/shm", c"size=0"),
    (c"proc", c"/proc", c""),
    (c"sysfs", c"/sys", c""),
    (c"tmpfs", c"/tmp", c"size=0"),
];
const LINKS: [(&CStr, &CStr); 4] = [
    (c"/dev/fd", c"/proc/self/fd"),
    (c"/dev/stdin", c"/proc/self/fd/0"),
    (c"/dev/stdout", c"/proc/self/fd/1"),
    (c"/dev/stderr", c"/proc/self/fd/2"),
];

pub fn set_up() {
    for (kind, path, options) in FILE_SYSTEMS {
        if let Err(error) = mount(kind, path, options) {
            complain(format_args!("bellows: cannot mount {}: {error}", shown(path)));
        }
    }
    // Small kernels have no message queues.
    let _ = mount(c"mqueue", c"/dev/mqueue", c"");
    for (path, target) in LINKS {
        if let Some(error) = rustix::fs::symlink(target, path).err().filter(|&error| error != Errno::EXIST).map(Error) {
            complain(format_args!("bellows: cannot create {}: {error}", shown(path)));
        }
    }
}

pub fn mount(kind: &CStr, path: &CStr, options: &CStr) -> sys::Result {
    sys::make_folder(path);
    Ok(rustix::mount::mount(kind, path, kind, MountFlags::empty(), options)?)
}

/// Unmounts it and everything below it, as soon as they are out of use.
pub fn detach(path: &CStr) {
    let _ = rustix::mount::unmount(path, rustix::mount::UnmountFlags::DETACH);
}
