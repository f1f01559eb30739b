//! Starts guests as a client of Firecracker would.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use bellows_tests::{Api, Process, default_guest, eventually};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const MIB: u64 = 1 << 20;
const BOOT_ARGS: &str = "console=ttyS0 loglevel=3 reboot=k panic=-1 pci=off memhp_default_state=online_movable";

/// Copies in the emulated host's own memory, where they are quick to read and charged to no test.
static SHELF: LazyLock<PathBuf> = LazyLock::new(|| {
    let (shelf, [kernel, bzimage, initrd]) = (Path::new("/dev/shelf"), default_guest(crate::BELLOWS.as_ref()));
    fs::create_dir_all(shelf).unwrap();
    for (name, from) in
        [("bellows", crate::BELLOWS.into()), ("kernel", kernel), ("bzimage", bzimage), ("initrd", initrd)]
    {
        fs::copy(from, shelf.join(name)).unwrap();
        fs::set_permissions(shelf.join(name), fs::Permissions::from_mode(0o755)).unwrap();
    }
    shelf.into()
});

pub fn shelved(name: &str) -> PathBuf {
    SHELF.join(name)
}

pub fn scratch() -> TempDir {
    TempDir::new_in(&*SHELF).unwrap()
}

pub fn bellows(folder: &TempDir, words: &str) -> Command {
    let mut command = Command::new(shelved("bellows"));
    command.current_dir(folder).env("BELLOWS_RUNTIME_DIR", folder.path()).args(words.split(' '));
    command
}

pub fn boot_source(extra_args: &str) -> Value {
    let boot_args = format!("{BOOT_ARGS} {extra_args}");
    json!({ "kernel_image_path": shelved("kernel"), "initrd_path": shelved("initrd"), "boot_args": boot_args })
}

/// A config file's content, with several pager shards although the host has one CPU.
pub fn config(vcpus: u32, mib: u64) -> Value {
    json!({
        "boot-source": boot_source(""),
        "drives": [],
        "machine-config": { "vcpu_count": vcpus, "mem_size_mib": mib },
        "memory": { "paging": "managed", "pager_threads": 2 },
    })
}

pub fn with_balloon(mut config: Value) -> Value {
    config["balloon"] = json!({ "amount_mib": 0, "deflate_on_oom": false });
    config
}

/// A guest at its shell.
pub struct Guest {
    pub console: Process,
    pub api: Api,
    pub folder: TempDir,
}

impl Guest {
    pub fn boot(config: &Value) -> Self {
        Self::boot_with(config, |command| command)
    }

    pub fn boot_with(config: &Value, adapt: impl FnOnce(Command) -> Command) -> Self {
        let folder = scratch();
        fs::write(folder.path().join("config"), config.to_string()).unwrap();
        let mut console = Process::spawn(adapt(bellows(&folder, "--api-sock api --config-file config")));
        console.quieten_shell();
        Self { console, api: Api::connect(&folder.path().join("api")), folder }
    }

    #[track_caller]
    pub fn shell(&mut self, line: &str) -> String {
        self.console.shell(line)
    }

    pub fn ask_balloon(&self, mib: u64) {
        self.api.send("PATCH /balloon", json!({ "amount_mib": mib }));
    }

    pub fn ask_hotplug(&self, mib: u64) {
        self.api.send("PATCH /hotplug/memory", json!({ "requested_size_mib": mib }));
    }

    /// Waits until the guest has the size that it was asked for.
    #[track_caller]
    pub fn reach_target(&self) {
        eventually("the guest reaches its target", || {
            let memory = self.api.get("/memory");
            memory["guest_bytes"] == memory["target_bytes"]
        });
    }

    /// The same, and until nothing is left to discard.
    #[track_caller]
    pub fn settle(&self) {
        self.reach_target();
        eventually("the discards are done", || self.api.figure("pending_bytes") == 0);
    }

    /// The monitor's anonymous memory, by the host kernel's count.
    pub fn host_bytes(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.console.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
    }

    /// Types a last command, which must end the process cleanly.
    #[track_caller]
    pub fn end_with(mut self, command: &str, logged: &str) {
        self.console.send(&format!("{command}\n"));
        self.console.expect(logged);
        assert!(self.console.wait().success() && !self.folder.path().join("api").exists());
    }
}
