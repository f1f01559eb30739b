//! Turns a tree into an ext4 image without root. It uses the tree's own e2fsprogs, so this machine
//! needs none, and the image has no feature that the guest's `e2fsck` does not know.

use std::fmt::Write;
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};
use bellows_confine::process::{self, Progress};

use super::{Tree, output};

impl Tree {
    pub fn write_ext4(&self, image: &Path, bytes: u64) -> Result<()> {
        let _progress = Progress::new("making the file system");
        File::create(image)?.set_len(bytes)?;
        let mut mke2fs = self.program("mke2fs");
        mke2fs.env("MKE2FS_CONFIG", self.root.join("etc/mke2fs.conf"));
        mke2fs.args(["-q", "-t", "ext4", "-L", "debian", "-E", "root_owner=0:0,no_copy_xattrs", "-d"]);
        output(mke2fs.arg(&self.root).arg(image))?;
        self.set_owners(image)
    }

    fn program(&self, name: &str) -> Command {
        let libraries = "usr/lib/x86_64-linux-gnu";
        let mut command = Command::new(self.root.join(libraries).join("ld-linux-x86-64.so.2"));
        command.current_dir(&self.root).args(["--library-path", libraries]).arg(Path::new("usr/sbin").join(name));
        command
    }

    /// mke2fs copies the owners, and here every file belongs to the user.
    fn set_owners(&self, image: &Path) -> Result<()> {
        let mut script = String::new();
        give_to_root(&self.root, "", &mut script)?;
        let groups = fs::read_to_string(self.root.join("etc/group"))?;
        for (path, group) in &self.groups {
            let id = groups.lines().find_map(|line| line.strip_prefix(&format!("{group}:"))?.split(':').nth(1));
            writeln!(script, "sif \"{path}\" gid {}", id.with_context(|| format!("Debian has no group {group}"))?)?;
        }
        let script_path = self.root.with_file_name("owners");
        fs::write(&script_path, script)?;
        let mut debugfs = self.program("debugfs");
        let done = process::tie(debugfs.args(["-w", "-f"]).arg(script_path).arg(image)).output()?;
        // Its status says nothing of commands that fail. Its first line is its version.
        match String::from_utf8_lossy(&done.stderr).lines().nth(1) {
            None if done.status.success() => Ok(()),
            complaint => bail!("debugfs cannot set the files' owners: {}", complaint.unwrap_or("no reason given")),
        }
    }
}

fn give_to_root(folder: &Path, inside: &str, script: &mut String) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let path = format!("{inside}/{}", entry.file_name().display());
        writeln!(script, "sif \"{path}\" uid 0\nsif \"{path}\" gid 0")?;
        if entry.file_type()?.is_dir() {
            give_to_root(&entry.path(), &path, script)?;
        }
    }
    Ok(())
}
