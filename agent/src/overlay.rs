//! A root from an image: the read-only file system on the first pmem device, under a layer in memory.

use core::ffi::CStr;

use rustix::fs::{Mode, OFlags, chmod, mkdir};
use rustix::mount::{MountFlags, mount};

use crate::root::NEW_ROOT;
use crate::text::{Text, shown, text};
use crate::{mounts, sys};

const DEVICE: &CStr = c"/dev/pmem0";
const IMAGE: &CStr = c"/.bellows/image";
const LAYER: &CStr = c"/.bellows/layer";
/// Without the last option, a folder of the image could not be renamed.
const LAYERS: &CStr =
    c"lowerdir=/.bellows/image,upperdir=/.bellows/layer/files,workdir=/.bellows/layer/work,redirect_dir=on";

/// At [`NEW_ROOT`]. An error is a message for the user.
#[expect(clippy::result_large_err, reason = "there is no heap")]
pub fn mount_root() -> Result<(), Text> {
    let failure = |what: &'static str| {
        move |error: sys::Error| {
            text!("cannot mount {what}: {error}; the kernel needs virtio-pmem, EROFS with DAX, and overlayfs")
        }
    };
    // A kernel that has the driver built in may still be probing.
    (0..500).take_while(|_| !sys::exists(DEVICE)).for_each(|_| sys::sleep(10));
    [IMAGE, NEW_ROOT].into_iter().for_each(sys::make_folder);
    // The guest then maps the host's cache, and keeps no copy in its own.
    mount(DEVICE, IMAGE, c"erofs", MountFlags::RDONLY, c"dax=always")
        .map_err(Into::into)
        .map_err(failure("the image"))?;
    let layered = mounts::mount(c"tmpfs", LAYER, c"size=0").and_then(|()| {
        ["files", "work"].into_iter().for_each(|name| sys::make_folder(&text!("{}/{name}", shown(LAYER))));
        Ok(mount(c"overlay", NEW_ROOT, c"overlay", MountFlags::empty(), LAYERS)?)
    });
    layered.map_err(failure("the writable layer"))
}

/// Adds what programs expect of a root, and an image leaves to whoever runs it.
pub fn furnish() {
    if mkdir(c"/tmp", Mode::RWXU).is_ok() {
        let _ = chmod(c"/tmp", Mode::from(0o1777));
    }
    sys::make_folder(c"/etc");
    let hosts = sys::open(c"/etc/hosts", OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND);
    let _ = hosts.and_then(|file| sys::write_all(file, b"\n127.0.0.1 localhost\n::1 localhost\n127.0.1.1 bellows\n"));
    // A clone mounts its own over this.
    let _ = sys::open(c"/etc/machine-id", OFlags::WRONLY | OFlags::CREATE);
}
