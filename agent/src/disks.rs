//! Leaves every mounted disk clean when the guest ends.

use rustix::fs::OFlags;
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_remount, unmount};
use rustix::process::{WaitOptions, wait};

use crate::sys;
use crate::text::{Text, complain, shown, text};

pub fn are_present() -> bool {
    let mut found = false;
    sys::for_each_name(c"/sys/block", |_| found = true);
    found
}

/// Every other process must have been killed. Inlined, its table would cost every guest memory.
#[inline(never)]
pub fn put_away() {
    if !sys::exists(c"/proc/mounts") {
        let _ = mount(c"proc", c"/proc", c"proc", MountFlags::empty(), None);
    }
    let mut table = [0; 16 << 10];
    let table = sys::read_file(c"/proc/mounts", &mut table).unwrap_or_default();
    let mounts = table.split(|&byte| byte == b'\n').filter_map(|line| {
        let mut fields = line.split(|&byte| byte == b' ');
        Some((fields.next()?.starts_with(b"/dev/"), fields.next()?))
    });
    if !mounts.clone().any(|(is_disk, _)| is_disk) {
        return;
    }
    // A process keeps its files open for a while after it is killed.
    while wait(WaitOptions::empty()).is_ok() {}
    // Later mounts may hide a disk, or hold a file on it open. Unmounting the root makes it read-only.
    for (is_disk, path) in mounts.rev() {
        let path = unescaped(path);
        let path = &*path;
        if unmount(path, UnmountFlags::empty()).is_ok() || !is_disk {
            continue;
        }
        // A swap file or a loop device prevents the remount, but not the freeze.
        let remounted = mount_remount(path, MountFlags::RDONLY, c"");
        if let Err(error) = remounted.or_else(|_| sys::open(path, OFlags::RDONLY).and_then(sys::freeze)) {
            complain(format_args!("bellows: cannot leave the disk at {} clean: {error}", shown(path)));
        }
    }
}

/// The table has a backslash and three octal digits for white space and for a backslash.
fn unescaped(path: &[u8]) -> Text {
    let (mut text, mut parts) = (text!(""), path.split(|&byte| byte == b'\\'));
    text.append(parts.next().unwrap_or_default());
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        text.append(&[digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7)]);
        text.append(rest);
    }
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_mount_point_gets_its_spaces_and_backslashes_back() {
        assert_eq!(&*super::unescaped(br"/my\040disk\134x\011"), c"/my disk\\x\t");
    }
}
