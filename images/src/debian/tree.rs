//! The files of a minimal Debian, as they are after dpkg has unpacked its packages. No maintainer
//! script runs, so the few files that a system cannot do without are written here instead.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use bellows_confine::process::Progress;

use super::{Apt, output};

const PACKAGES: [&str; 4] = ["?essential", "mawk", "e2fsprogs", "busybox"];
/// What the Essential packages lack, and busybox has.
const APPLETS: [(&str, &[&str]); 2] =
    [("sbin", &["init", "halt", "poweroff", "reboot"]), ("bin", &["ip", "ping", "nc", "wget", "ps", "free", "vi"])];
/// A kernel that boots without an initrd gives a bare `/dev`.
/// busybox kills processes only after the last actions, when their open files have prevented the remount.
const INITTAB: &str = "::sysinit:/bin/sh -c 'mountpoint -q /proc || mount -t proc proc /proc'
::sysinit:/bin/sh -c 'cd /dev && mkdir -p pts shm && ln -sfn /proc/self/fd fd && n=0 && for s in in out err; do ln -sf fd/$n std$s; n=$((n+1)); done'
::sysinit:/bin/sh -c 'mountpoint -q /dev/pts || mount -t devpts -o gid=5,mode=620,ptmxmode=666 devpts /dev/pts'
::sysinit:/bin/sh -c 'mountpoint -q /dev/shm || mount -t tmpfs tmpfs /dev/shm'
ttyS0::respawn:-/bin/bash
::ctrlaltdel:/sbin/reboot
::shutdown:/bin/sh -c 'kill -TERM -1; sleep 1; kill -KILL -1; sleep 0.2' 2>/dev/null
::shutdown:/bin/busybox umount -a -r -t ext2,ext3,ext4
";
const FILES: [(&str, &str); 6] = [
    ("etc/inittab", INITTAB),
    ("etc/fstab", ""),
    ("etc/hostname", "bellows\n"),
    ("etc/machine-id", ""),
    ("etc/hosts", "127.0.0.1 localhost bellows\n::1 localhost\n"),
    // Packages for several architectures have the architecture in their files' names.
    ("var/lib/dpkg/info/format", "1\n"),
];
const COPIES: [(&str, &str); 4] = [
    ("etc/passwd", "usr/share/base-passwd/passwd.master"),
    ("etc/group", "usr/share/base-passwd/group.master"),
    ("etc/profile", "usr/share/base-files/profile"),
    ("etc/nsswitch.conf", "usr/share/libc-bin/nsswitch.conf"),
];
const LINKS: [(&str, &str); 4] = [
    ("usr/bin/awk", "mawk"),
    ("usr/bin/which", "which.debianutils"),
    ("etc/mtab", "/proc/mounts"),
    ("var/run", "/run"),
];

pub struct Tree {
    pub(super) root: PathBuf,
    /// Files that belong to another group than root's, with that group's name.
    pub(super) groups: BTreeSet<(String, String)>,
}

impl Tree {
    pub fn download(apt: &Apt, root: PathBuf) -> Result<Self> {
        // With an empty status file, apt takes nothing for installed.
        let mut arguments = vec!["install", "--download-only", "--no-install-recommends"];
        arguments.extend(["-o", "Dir::State::status=/dev/null"].into_iter().chain(PACKAGES));
        // The alternative to it brings all of Perl.
        arguments.extend(apt.release.bookworm.then_some("usr-is-merged"));
        apt.fetch("downloading a minimal Debian", &arguments)?;

        let (progress, packages) = (Progress::new("unpacking"), apt.downloads()?);
        let (mut tree, mut status) = (Self { root, groups: BTreeSet::new() }, String::new());
        for (done, package) in packages.iter().enumerate() {
            status += &tree.unpack(package).with_context(|| format!("cannot unpack {package:?}"))?;
            progress.set(done as f64 / packages.len() as f64);
        }
        tree.write("var/lib/dpkg/status", status)?;
        tree.merge_usr().context("cannot merge /usr")?;
        tree.furnish()?;
        Ok(tree)
    }

    fn write(&self, path: &str, content: impl AsRef<[u8]>) -> Result<()> {
        let path = self.root.join(path);
        let written =
            fs::write(&path, content).and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o644)));
        written.with_context(|| format!("cannot write {path:?}"))
    }

    /// Enters the package into dpkg's database too, and returns its part of the status file.
    fn unpack(&mut self, package: &Path) -> Result<String> {
        let dpkg_deb =
            |action, into: Option<&Path>| output(Command::new("dpkg-deb").arg(action).arg(package).args(into));
        let control = self.root.with_file_name("control");
        dpkg_deb("--extract", Some(&self.root))?;
        dpkg_deb("--control", Some(&control))?;
        let fields = fs::read_to_string(control.join("control"))?;
        let field = |name| fields.lines().find_map(|line| line.strip_prefix(name));
        let name = field("Package: ").context("it has no name")?;
        let architecture = if field("Multi-Arch: ") == Some("same") { ":amd64" } else { "" };
        let info = format!("var/lib/dpkg/info/{name}{architecture}");
        fs::create_dir_all(self.root.join("var/lib/dpkg/info"))?;
        fs::remove_file(control.join("control"))?;
        for entry in fs::read_dir(&control)? {
            let entry = entry?;
            fs::rename(entry.path(), self.root.join(format!("{info}.{}", entry.file_name().display())))?;
        }

        let mut list = String::new();
        for line in String::from_utf8(dpkg_deb("--contents", None)?)?.lines() {
            let (about, path) = line.split_once(" ./").context("its list of files has an unknown form")?;
            let path = path.split_once(" -> ").or(path.split_once(" link to ")).map_or(path, |(path, _)| path);
            let path = format!("/{}", if path.is_empty() { "." } else { path.trim_end_matches('/') });
            list += &format!("{path}\n");
            let group = about.split(' ').nth(1).and_then(|owner| Some(owner.split_once('/')?.1));
            self.groups.extend(group.filter(|&group| group != "root").map(|group| (path, group.into())));
        }
        self.write(&format!("{info}.list"), list)?;
        Ok(format!("{}\nStatus: install ok unpacked\n\n", fields.trim_end()))
    }

    /// Debian 12's packages still have files in these folders.
    fn merge_usr(&self) -> Result<()> {
        for name in ["bin", "sbin", "lib", "lib64"] {
            let (old, new) = (self.root.join(name), Path::new("usr").join(name));
            if !old.is_symlink() {
                merge(&old, &self.root.join(&new))?;
                symlink(new, old)?;
            }
        }
        Ok(())
    }

    fn furnish(&self) -> Result<()> {
        FILES.into_iter().try_for_each(|(path, content)| self.write(path, content))?;
        for (path, source) in COPIES {
            self.write(path, fs::read(self.root.join(source)).with_context(|| format!("Debian has no /{source}"))?)?;
        }
        // dpkg knows none of these links, so a package with the real program replaces them.
        let applets = APPLETS.iter().flat_map(|(folder, names)| {
            names.iter().map(move |name| (format!("usr/{folder}/{name}"), "/usr/bin/busybox"))
        });
        for (path, target) in applets.chain(LINKS.map(|(path, target)| (path.into(), target))) {
            let path = self.root.join(path);
            // `var/run` is an empty folder in its package.
            let _ = fs::remove_dir(&path);
            if path.symlink_metadata().is_err() {
                symlink(target, path)?;
            }
        }
        Ok(())
    }
}

/// Moves `from` to `to`. Where both have a name, one is a link to the other, and the file stays.
fn merge(from: &Path, to: &Path) -> Result<()> {
    match (from.symlink_metadata()?, to.symlink_metadata()) {
        (old, Ok(new)) if old.is_dir() && new.is_dir() => {
            for entry in fs::read_dir(from)?.collect::<Result<Vec<_>, _>>()? {
                merge(&entry.path(), &to.join(entry.file_name()))?;
            }
            fs::remove_dir(from)?;
        }
        (old, Ok(_)) if old.is_symlink() => fs::remove_file(from)?,
        _ => fs::rename(from, to)?,
    }
    Ok(())
}
