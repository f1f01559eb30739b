//! Starts guests as a client of Firecracker would.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::{fmt, fs};

pub use bellows_tests::sized;
use bellows_tests::{Api, Process, eventually};
use serde_json::{Value, json};
use tempfile::TempDir;

pub use crate::conditions::best_paging;
pub use crate::shelf::{scratch, shelved};

pub const MIB: u64 = 1 << 20;
/// The emulated processor has no speculation controls, so mitigations cost time and ask nothing of a monitor.
const BOOT_ARGS: &str =
    "console=ttyS0 loglevel=3 reboot=k panic=-1 pci=off memhp_default_state=online_movable mitigations=off";

/// A line for a guest's shell that uses what any Linux has in `/dev`.
pub const DEV_CHECK: &str = "echo in | cat /dev/stdin >/dev/stdout; { echo err >/dev/stderr; } 2>&1; \
    echo fd | cat /dev/fd/3 3<&0; stat -c %a /dev/shm /dev/pts/ptmx; grep -cE ' /dev/(shm|pts|mqueue) ' /proc/mounts";
/// What it prints.
pub const DEV_RESULT: &str = "in\nerr\nfd\n1777\n666\n3";

pub fn bellows(folder: &TempDir, words: &str) -> Command {
    let mut command = Command::new(shelved("bellows"));
    command.current_dir(folder).env("BELLOWS_RUNTIME_DIR", folder.path()).args(words.split(' '));
    command
}

/// Keeps what a monitor remembers of files apart, and in the emulated host's own memory.
pub fn cached_in(cache: &TempDir) -> impl FnOnce(Command) -> Command {
    |mut command| {
        command.env("BELLOWS_CACHE_DIR", cache.path());
        command
    }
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
        "memory": { "paging": best_paging(), "pager_threads": 2 },
    })
}

pub fn with_balloon(mut config: Value) -> Value {
    config["balloon"] = json!({ "amount_mib": 0, "deflate_on_oom": false });
    config
}

/// The same, with hotplug memory too.
pub fn elastic(config: Value) -> Value {
    let mut config = with_balloon(config);
    config["memory-hotplug"] = json!({ "total_size_mib": 128 });
    config
}

/// Makes `debian` in `folder`.
pub fn debian_disk(bellows: &Path, folder: &TempDir) -> PathBuf {
    let disk = folder.path().join("debian");
    assert!(Command::new(bellows).args(["guest", "--disk"]).arg(&disk).status().unwrap().success());
    disk
}

/// Runs a program of the emulated host's own, since this machine may lack `ip`.
#[track_caller]
pub fn busybox(words: &str) {
    assert!(Command::new("/proc/1/root/bin/busybox").args(words.split(' ')).status().unwrap().success(), "{words}");
}

/// A scratch folder with a file system of its own, for a test to fill. Sizes are written as for `mount`.
pub struct Tmpfs(TempDir);

impl Tmpfs {
    pub fn new(size: &str) -> Self {
        let folder = scratch();
        busybox(&format!("mount -t tmpfs -o size={size} small {}", folder.path().display()));
        Self(folder)
    }

    pub fn resize(&self, size: &str) {
        busybox(&format!("mount -o remount,size={size} {}", self.path().display()));
    }
}

impl std::ops::Deref for Tmpfs {
    type Target = TempDir;

    fn deref(&self) -> &TempDir {
        &self.0
    }
}

impl Drop for Tmpfs {
    fn drop(&mut self) {
        busybox(&format!("umount -l {}", self.path().display()));
    }
}

/// Counts and limits the memory of what runs in it.
pub struct Cgroup(pub PathBuf);

impl Cgroup {
    pub fn new(name: &str) -> Self {
        let path = Path::new("/sys/fs/cgroup").join(name);
        fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory +pids").unwrap();
        fs::create_dir(&path).map(|()| Self(path)).unwrap()
    }

    /// The same command, in here from its first instruction.
    pub fn holding(&self, inner: Command) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", r#"echo $$ >"$0"/cgroup.procs && exec "$@""#]).arg(&self.0);
        command.arg(inner.get_program()).args(inner.get_args()).current_dir(inner.get_current_dir().unwrap());
        command.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command
    }

    /// With those that are still exiting, and without the kernel's threads, which KVM adds before Linux 6.12.
    pub fn processes(&self) -> usize {
        let is_user = |pid: &&str| {
            fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|status| !status.contains("\nPPid:\t2\n"))
        };
        fs::read_to_string(self.0.join("cgroup.procs")).unwrap().lines().filter(is_user).count()
    }

    pub fn is_empty(&self) -> bool {
        fs::read(self.0.join("cgroup.procs")).unwrap().is_empty()
    }

    pub fn figure(&self, name: &str) -> u64 {
        fs::read_to_string(self.0.join(name)).unwrap().trim().parse().unwrap()
    }
}

/// `bellows run` on the default guest.
pub fn run(folder: &TempDir, rest: &str) -> Command {
    let (kernel, initrd) = (shelved("kernel"), shelved("initrd"));
    bellows(folder, &format!("run --kernel {} --initrd {} --memory 160M {rest}", kernel.display(), initrd.display()))
}

/// Each thread's name, and its folder in `/proc`.
pub fn threads(process: &Process) -> Vec<(String, PathBuf)> {
    let named = |task: PathBuf| Some((fs::read_to_string(task.join("comm")).ok()?.trim().into(), task));
    fs::read_dir(format!("/proc/{}/task", process.id())).unwrap().filter_map(|task| named(task.ok()?.path())).collect()
}

pub fn only_child(parent: &Process) -> String {
    fs::read_to_string(format!("/proc/{0}/task/{0}/children", parent.id())).unwrap().trim().into()
}

pub fn noise(bytes: u64) -> Vec<u8> {
    let words = (1..=bytes / 8).flat_map(|index| (index.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ bytes).to_le_bytes());
    words.collect()
}

/// Does `work` again and again while the balloon and hotplug memory go up and down, until they have
/// done so twice during it and have freed memory: a small step may meet only pages that were never touched. The guest
/// should have one vCPU: with two busy ones on the emulator's one CPU, Linux takes seconds to unplug a block.
pub fn while_memory_cycles(socket: &Path, mut work: impl FnMut()) {
    let (api, rounds, done) = (Api::connect(socket), AtomicU32::new(0), AtomicBool::new(false));
    let (freed, step) = (api.figure("freed_bytes"), sized(4, 16));
    let cycle = || {
        while !done.load(SeqCst) {
            for (balloon, plugged) in [(0, step), (step, 0)] {
                api.send("PATCH /balloon", json!({ "amount_mib": balloon }));
                let mut polls = 0;
                eventually("the guest reaches its target", || {
                    // After a block that was busy with I/O, Linux tries again when it is asked, or a minute later.
                    if polls % 30 == 0 {
                        api.send("PATCH /hotplug/memory", json!({ "requested_size_mib": plugged }));
                    }
                    polls += 1;
                    done.load(SeqCst) || is_at_target(&api)
                });
            }
            rounds.fetch_add(1, SeqCst);
        }
    };
    std::thread::scope(|scope| {
        let cycler = scope.spawn(cycle);
        let worked = catch_unwind(AssertUnwindSafe(|| {
            eventually("memory goes back to the host", || {
                while rounds.load(SeqCst) < 2 && !cycler.is_finished() {
                    work();
                }
                cycler.is_finished() || Api::connect(socket).figure("freed_bytes") > freed || {
                    work();
                    false
                }
            });
        }));
        done.store(true, SeqCst);
        worked.unwrap_or_else(|panic| resume_unwind(panic));
    });
}

fn is_at_target(api: &Api) -> bool {
    let memory = api.get("/memory");
    memory["guest_bytes"] == memory["target_bytes"]
}

/// Keeps a monitor's log off standard output, where it would mix with the console.
fn spawn_monitor(mut command: Command) -> Process {
    if command.get_args().all(|word| word != "--log-path") {
        command.args(["--log-path", "/dev/stderr"]);
    }
    Process::spawn(command)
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
        let mut console = spawn_monitor(adapt(bellows(&folder, "--api-sock api --config-file config")));
        console.quieten_shell();
        Self { console, api: Api::connect(&folder.path().join("api")), folder }
    }

    /// A monitor that waits for its configuration, or for a snapshot.
    pub fn unstarted(adapt: impl FnOnce(Command) -> Command) -> Self {
        let folder = scratch();
        let console = spawn_monitor(adapt(bellows(&folder, "--api-sock api --level warning")));
        Self { console, api: Api::connect(&folder.path().join("api")), folder }
    }

    pub fn set_state(&self, state: &str) {
        self.api.send("PATCH /vm", json!({ "state": state }));
    }

    #[track_caller]
    pub fn shell(&mut self, line: &str) -> String {
        self.console.shell(line)
    }

    /// Does `release`, which lets the shell's last background job succeed. The shell must be waiting
    /// by then: with its echo off, busybox takes a job that ends at the prompt for the end of input.
    #[track_caller]
    pub fn finish_job(&mut self, release: impl FnOnce(&Self)) {
        self.console.send("echo wai''ting; wait $!; echo \"<status>$?\"\n");
        self.console.expect("waiting\n");
        release(self);
        self.console.expect("<status>");
        assert_eq!(self.console.expect("\n"), "0");
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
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
        let what = fmt::from_fn(|out| write!(out, "the guest reaches its target: {}", self.api.get("/memory")));
        eventually(what, || is_at_target(&self.api));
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
        self.console.expect_message(logged);
        assert!(self.console.wait().success() && !self.folder.path().join("api").exists());
    }
}
