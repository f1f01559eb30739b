//! What the whole-product tests share: a process to talk to, an API client, and readers of reports.

mod api;
mod kernel;
mod process;
pub mod registry;
mod reports;
pub mod state_file;
mod transcript;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use bellows_images::debian::Apt;

pub use api::Api;
pub use kernel::{GREETING, kernel_of, tiny_kernel};
pub use process::{Process, Terminal};
pub use reports::{Rows, assert_caught, assert_passed, json_of};

/// How long anything may take before it counts as stalled. It is no speed target.
pub const TIMEOUT: Duration = Duration::from_secs(400);

/// Whether this is the long run, which `.ci/full` asks for.
pub fn is_long() -> bool {
    std::env::var_os("BELLOWS_TEST_LONG").is_some()
}

/// The size of a load whose size is not what is tested.
pub fn sized<T>(usual: T, long: T) -> T {
    if is_long() { long } else { usual }
}

/// Polls until `holds` says so, more and more rarely. `what` is formatted only for a failure.
#[track_caller]
pub fn eventually(what: impl Display, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TIMEOUT, "never happened: {what}");
        std::thread::sleep((start.elapsed() / 4).clamp(Duration::from_millis(5), Duration::from_millis(100)));
    }
}

/// The default guest's `kernel`, `bzimage` and `initrd`, which `bellows` downloads if need be.
pub fn default_guest(bellows: &Path) -> [PathBuf; 3] {
    let done = Command::new(bellows).arg("guest").stderr(Stdio::inherit()).output().unwrap();
    assert!(done.status.success(), "the default guest cannot be prepared");
    let paths: serde_json::Value = serde_json::from_slice(&done.stdout).unwrap();
    ["kernel", "bzimage", "initrd"].map(|name| paths[name].as_str().unwrap().into())
}

/// Debian's `qemu-img`, which is downloaded into the cache the first time.
pub fn qemu_img() -> Command {
    qemu_tool("qemu-img")
}

/// Any program of its package.
pub fn qemu_tool(name: &str) -> Command {
    let download = |into: &Path, scratch: &Path| Apt::new(scratch)?.unpack_program("qemu-img", &["qemu-utils"], into);
    let root = bellows_confine::folders::cached("qemu-utils-1", download).expect("qemu-img cannot be downloaded");
    let libraries = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"].map(|folder| root.join(folder));
    let mut command = Command::new(root.join("usr/bin").join(name));
    command.env("LD_LIBRARY_PATH", std::env::join_paths(libraries).unwrap());
    command
}

/// The same for `passt`, which needs no library of its own.
pub fn passt() -> PathBuf {
    let download = |into: &Path, scratch: &Path| Apt::new(scratch)?.unpack_program("passt", &["passt"], into);
    bellows_confine::folders::cached("passt-1", download).expect("passt cannot be downloaded").join("usr/bin/passt")
}
