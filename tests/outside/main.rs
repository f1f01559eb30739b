//! Bellows as a person on this machine meets it, while its guests run on the emulated host.

mod containers;
mod played;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use bellows_tests::{Api, Process, Terminal, default_guest, eventually};
use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use serde_json::{Value, json};
use tempfile::TempDir;

const BELLOWS: &str = env!("CARGO_BIN_EXE_bellows-under-test");

/// A user's folder, with a name that a shell or QEMU would trip over.
struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        Self(TempDir::with_prefix("a b,'ü$").unwrap())
    }

    fn bellows(&self, words: &str) -> Command {
        let mut command = Command::new(BELLOWS);
        command.current_dir(self.0.path()).env("BELLOWS_RUNTIME_DIR", self.0.path());
        command.args(["--host", "emulated"]).args(words.split(' '));
        command
    }

    /// Whether it succeeded, and all that it said.
    fn ask(&self, words: &str) -> (bool, String) {
        let done = self.bellows(words).output().unwrap();
        (done.status.success(), String::from_utf8([done.stdout, done.stderr].concat()).unwrap())
    }

    fn is_tidy(&self) -> bool {
        fs::read_dir(self.0.path()).unwrap().next().is_none()
    }
}

fn children(process: &Process) -> Vec<String> {
    let listed = fs::read_to_string(format!("/proc/{0}/task/{0}/children", process.id())).unwrap();
    listed.split_whitespace().map(|id| format!("/proc/{id}")).collect()
}

#[test]
fn the_demo_passes() {
    let (passed, said) = Desk::new().ask("demo");
    assert!(passed && said.contains("Figures: emulated") && said.matches("intact").count() == 8, "{said}");
}

#[test]
fn a_command_gets_its_input_and_returns_its_streams_and_status() {
    let (desk, input) = (Desk::new(), (0..=255).cycle().take(150_001).collect::<Vec<u8>>());
    let mut command = desk.bellows("run --memory 160M -- sh -c");
    command
        .args([r#"cat /dev/stdin >/dev/stdout; sleep 1000 & printf '%s\n' "$0" >/dev/stderr; exit 42"#, "a 'b' $c ü"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let (mut stdin, sent) = (child.stdin.take().unwrap(), input.clone());
    std::thread::spawn(move || stdin.write_all(&sent));
    let done = child.wait_with_output().unwrap();
    let errors = String::from_utf8(done.stderr).unwrap();
    assert_eq!(done.status.code(), Some(42), "{errors}");
    assert!(done.stdout == input);
    assert_eq!(errors.matches("running on the emulated host").count(), 1);
    assert!(errors.ends_with("\na 'b' $c ü\n") && desk.is_tidy(), "{errors}");
}

#[test]
fn a_shell_takes_ctrl_c_and_is_resized_from_another_terminal() {
    let desk = Desk::new();
    let (terminal, mut shell) = Terminal::spawn(&desk.bellows("run --cpus 2 --memory 256M --max-memory 1G"));
    shell.quieten_shell();
    assert!(!terminal.is_as_found());
    assert_eq!(shell.shell("stty size"), "33 111");
    shell.send("sh -c 'echo asleep; sleep 1000'\n");
    shell.expect("asleep");
    shell.send("\x03");
    shell.expect("\n");
    assert_eq!(shell.try_shell("(exit $?)").0, 130);

    shell.shell("pattern fill /tmp/data 32");
    let total_mib = |shell: &mut Process| shell.shell("free -m | awk '/Mem/ {print $2}'").parse::<u64>().unwrap();
    let at_boot = total_mib(&mut shell);
    let (resized, said) = desk.ask("resize 768M");
    assert!(resized && said.contains("256 MiB -> 768 MiB"), "{said}");
    assert_eq!(total_mib(&mut shell), at_boot + 512);
    let (resized, said) = desk.ask("resize 191M --id vm1");
    assert!(resized, "{said}");
    let status: Value = serde_json::from_str(&desk.ask("status --json").1).unwrap();
    assert_eq!((&status["id"], &status["memory"]["guest_bytes"]), (&json!("vm1"), &json!(191 << 20)));
    assert!(desk.ask("status").1.contains("191 MiB (boots with 256 MiB, at most 1 GiB)"));
    for (words, cause) in [("resize 2G", "at most 1 GiB"), ("resize 8M", "has only"), ("run --id vm1", "already")] {
        let (done, said) = desk.ask(words);
        assert!(!done && said.contains(cause), "{said}");
    }
    shell.shell("pattern check /tmp/data 32");

    shell.send("exit 3\n");
    assert_eq!(shell.wait().code(), Some(3));
    assert!(terminal.is_as_found() && desk.is_tidy());
}

#[test]
fn the_api_socket_and_a_log_fifo_work_from_outside() {
    let (desk, [kernel, _, initrd]) = (Desk::new(), default_guest(BELLOWS.as_ref()));
    let (socket, fifo) = (desk.0.path().join("api"), desk.0.path().join("log"));
    rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, rustix::fs::Mode::RWXU).unwrap();
    let log = fs::File::options().read(true).write(true).open(&fifo).unwrap();
    let mut vm = Process::spawn(desk.bellows("--api-sock api --log-path log --id outer"));
    let (api, idle) = (Api::connect(&socket), Api::connect(&socket));
    assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    api.send(
        "PUT /boot-source",
        json!({ "kernel_image_path": kernel, "initrd_path": initrd, "boot_args": "console=ttyS0" }),
    );
    api.send("PUT /machine-config", json!({ "vcpu_count": 1, "mem_size_mib": 160 }));
    api.send("PUT /actions", json!({ "action_type": "InstanceStart" }));
    let line = BufReader::new(log).lines().next().unwrap().unwrap();
    assert!(line.contains("[outer:") && line.ends_with("the guest has started"), "{line}");
    vm.expect("Linux version");
    assert_eq!(idle.get("/")["state"], "Running");

    let emulator = children(&vm);
    vm.signal(Signal::TERM);
    assert_eq!(vm.wait().signal(), Some(Signal::TERM.as_raw()));
    assert!(!socket.exists() && emulator.len() == 1 && !fs::exists(&emulator[0]).unwrap());
}

#[test]
fn a_disk_and_vsock_work_from_outside() {
    let desk = Desk::new();
    let at = |name: &str| desk.0.path().join(name);
    fs::write(at("disk"), [0; 4096]).unwrap();
    let listener = UnixListener::bind(at("vsock_7")).unwrap();
    let mut command = desk.bellows("run --memory 192M --disk disk --vsock vsock -- sh -c");
    command.arg("wire vsock listen 5 receive /dev/vda && wire vsock connect 7 send /dev/vda");
    let mut vm = Process::spawn(command);
    vm.expect("listening");
    assert!(desk.ask("run --disk disk").1.contains("is in use"));

    let mut call = UnixStream::connect(at("vsock")).unwrap();
    call.write_all(b"CONNECT 5\nfrom outside").and_then(|()| call.shutdown(std::net::Shutdown::Write)).unwrap();
    assert!(std::io::read_to_string(call).unwrap().starts_with("OK "));
    let returned = std::io::read_to_string(listener.accept().unwrap().0).unwrap();
    assert!(vm.wait().success() && !at("vsock").exists());
    assert!(returned.starts_with("from outside\0") && returned == fs::read_to_string(at("disk")).unwrap());
}

#[test]
fn i12_i13_a_disk_that_is_overwritten_from_outside_costs_no_guest() {
    let desk = Desk::new();
    let disk = desk.0.path().join("disk");
    fs::write(&disk, [1; 1 << 16]).unwrap();
    let mut run = Process::spawn(desk.bellows("run --memory 192M --disk disk -- sh"));
    // That leaves the image in the emulated host's cache.
    run.shell("cat /dev/vda >/dev/null");
    fs::File::options().write(true).open(&disk).unwrap().write_all(&[2; 1 << 16]).unwrap();
    let (is_saved, said) = desk.ask("snapshot --stop saved");
    assert!(!is_saved && said.contains("another process has changed the image"), "{said}");
    assert_eq!(run.try_shell("dd if=/dev/vda of=/dev/null count=1 iflag=direct").0, 1);
    run.send("exit 7\n");
    assert_eq!(run.wait().code(), Some(7));
}

#[test]
fn any_command_has_kvm_our_files_and_our_signals() {
    let desk = Desk::new();
    fs::write(desk.0.path().join("given"), "from outside").unwrap();
    // A suite that was started in the background has the signal ignored, and would pass that on.
    let mut command = Command::new("env");
    command.current_dir(desk.0.path()).env("BELLOWS_RUNTIME_DIR", desk.0.path());
    command.args(["--default-signal=INT", BELLOWS]).args("emulate --memory 512M -- sh -c".split(' '));
    let script = "trap 'echo late >>written; exit 9' INT; grep -qw svm /proc/cpuinfo && test -c /dev/kvm || exit
                  ! grep -qwE 'erms|fsrm' /proc/cpuinfo || exit
                  exec 3>>written; cat given >&3; echo \"$WORD\"; while :; do sleep 1; done";
    command.arg(script).env("WORD", "ready");
    let mut process = Process::spawn(command);
    process.expect("ready");
    let written = || fs::read_to_string(desk.0.path().join("written")).unwrap();
    assert_eq!(written(), "from outside");
    process.signal(Signal::INT);
    assert_eq!((process.wait().code(), written().as_str()), (Some(9), "from outsidelate\n"));
}

/// They are what revives a host whose timer interrupt QEMU has lost.
#[test]
fn an_idle_emulated_host_keeps_getting_interrupts() {
    let desk = Desk::new();
    let mut command = desk.bellows("emulate --memory 512M -- sh -c");
    command.arg(
        "count() { awk '/-virtqueues/ {print $2}' /proc/interrupts; }
                 before=$(count); sleep 5; [ $(($(count) - before)) -ge 10 ]",
    );
    assert!(command.stdin(Stdio::null()).status().unwrap().success());
}

#[test]
fn output_that_cannot_be_written_is_an_error() {
    let full = fs::File::create("/dev/full").unwrap();
    let desk = Desk::new();
    let done = desk.bellows("emulate --memory 512M -- echo lost").stdout(full).output().unwrap();
    let errors = String::from_utf8(done.stderr).unwrap();
    assert!(done.status.code() == Some(1) && errors.contains("No space left"), "{errors}");
}

#[test]
fn a_socket_in_a_deep_folder_outlasts_a_lack_of_descriptors() {
    let desk = Desk::new();
    let deep = desk.0.path().join("d".repeat(120));
    fs::create_dir(&deep).unwrap();
    std::os::unix::fs::symlink(&deep, desk.0.path().join("short")).unwrap();
    let mut command = desk.bellows("--api-sock api");
    command.current_dir(&deep);
    let (mut vm, socket) = (Process::spawn(command), desk.0.path().join("short/api"));
    Api::connect(&socket).get("/");
    let limit = Rlimit { current: Some(32), maximum: Some(32) };
    prlimit(Pid::from_raw(vm.id() as i32), Resource::Nofile, limit).unwrap();
    let crowd: Vec<_> = (0..64).map(|_| Api::connect(&socket)).collect();
    eventually("it has no descriptor left", || fs::exists(format!("/proc/{}/fd/31", vm.id())).unwrap());
    drop(crowd);
    let api = Api::connect(&socket);
    assert_eq!(api.get("/")["state"], "Not started");
    for path in ["first", "second"] {
        api.send("PUT /vsock", json!({ "guest_cid": 3, "uds_path": path }));
    }
    api.send("PUT /actions", json!({ "action_type": "Stop" }));
    assert!(vm.wait().success());
    assert_eq!(["first", "second"].map(|name| deep.join(name).exists()), [false, true]);
}

#[test]
fn a_death_of_the_emulated_host_is_told_from_a_failure_of_the_command() {
    let desk = Desk::new();
    let mut command = desk.bellows("emulate --memory 512M -- sh -c");
    // Only the emulated host has that folder.
    command.arg("test -d /dev/bellows && echo c >/proc/sysrq-trigger");
    let (terminal, mut process) = Terminal::spawn(&command);
    process.expect("the emulated host went down");
    assert_eq!(process.wait().code(), Some(125));
    assert!(terminal.is_as_found());
}

#[test]
fn an_interrupted_download_leaves_nothing_in_the_cache() {
    let desk = Desk::new();
    let mut command = desk.bellows("guest");
    command.env("BELLOWS_CACHE_DIR", desk.0.path());
    let mut process = Process::spawn(command);
    eventually("apt is at work", || desk.0.path().join("unfinished/scratch/apt/errors").exists());
    process.signal(Signal::TERM);
    assert_eq!(process.wait().signal(), Some(Signal::TERM.as_raw()));
    fs::remove_file(desk.0.path().join("lock")).unwrap();
    assert!(desk.is_tidy());
}

#[test]
fn the_emulator_does_not_outlive_a_killed_bellows() {
    let desk = Desk::new();
    let mut process = Process::spawn(desk.bellows("emulate --memory 512M -- sh -c cat"));
    process.send("echoed\n");
    process.expect("echoed");
    let emulator = children(&process).remove(0);
    process.signal(Signal::KILL);
    let is_gone = || fs::read_to_string(format!("{emulator}/stat")).map_or(true, |stat| stat.contains(") Z "));
    eventually("the emulator ends", is_gone);
}

#[test]
fn a_benchmark_moves_only_the_rows_that_need_a_guest() {
    let mut command =
        Desk::new().bellows("bench local --guest native,builtin --vcpus 2 --variants none --repeat 1 --json");
    let (status, document) = bellows_tests::json_of(command.current_dir("/"));
    let kinds: Vec<_> =
        document["rows"].as_array().unwrap().iter().map(|row| (&row["name"], &row["kind"], &row["vcpus"])).collect();
    let expected = json!([["local", "native", 2], ["local/finished", "native", 2], ["local", "emulated", 2]]);
    assert_eq!((status, json!(kinds)), (0, expected));
}
