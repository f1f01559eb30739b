//! Reads and `Stop` while something else is stuck, and commands that meet a suspended monitor.

use std::fs;
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::process::Stdio;

use bellows_tests::{Api, GREETING, Process, eventually, tiny_kernel};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tempfile::TempDir;

use crate::lab::*;
use crate::saved::Saved;

crate::tests![
    i13_reads_and_stop_answer_while_a_handler_and_a_reader_are_stuck[Userfaultfd],
    i13_reads_and_stop_answer_while_a_load_is_stuck,
    a_suspended_monitor_is_shown_as_silent_and_holds_up_no_other,
];

const RUN: &str = "run --kernel kernel --initrd kernel --memory 64M";
const PIPE_BYTES: usize = 64 << 10;
const READS: [&str; 5] = ["/", "/version", "/vm/config", "/machine-config", "/memory"];
const READS_OF_A_VM: [&str; 3] = ["/memory/map", "/memory/arenas", "/snapshot/progress"];

fn site() -> TempDir {
    let folder = scratch();
    fs::write(folder.path().join("kernel"), tiny_kernel(false)).unwrap();
    folder
}

fn start(folder: &TempDir, id: &str) -> (Process, Api) {
    let mut vm = Process::spawn(bellows(folder, &format!("{RUN} --id {id} --api-sock {id}")));
    vm.expect(GREETING);
    (vm, Api::connect(&folder.path().join(id)))
}

fn stop(api: &Api) {
    api.send("PUT /actions", json!({ "action_type": "Stop" }));
}

/// The two monitors wait out their deadlines side by side.
fn i13_reads_and_stop_answer_while_a_handler_and_a_reader_are_stuck() {
    let folder = site();
    let [saved, unfinished] = ["saved", "unfinished"].map(|name| Saved::at(&folder, name));
    let (mut first, api) = start(&folder, "first");
    api.send("PUT /snapshot/create", saved.create(json!({ "pause": true })));
    stop(&api);
    assert!(first.wait().success());

    let mut handler =
        Process::spawn(bellows(&folder, &format!("pager --socket uffd --mem-file {}", saved.memory.display())));
    handler.expect_message("\n");
    let mut guest = Guest::unstarted(|command| command);
    let backend = json!({ "backend_type": "Uffd", "backend_path": folder.path().join("uffd") });
    guest.api.send("PUT /snapshot/load", saved.load(json!({ "mem_backend": backend })));
    handler.signal(Signal::STOP);
    let socket = guest.path("api");
    let _save = Api::begin(&socket, "PUT /snapshot/create", &unfinished.create(json!({ "pause": true })));
    let is_stuck = |task: PathBuf| fs::read_to_string(task.join("wchan")).is_ok_and(|it| it == "handle_userfault");
    let is_the_save = |(name, task): (String, PathBuf)| name == "api call" && is_stuck(task);
    eventually("the save waits for a page", || threads(&guest.console).into_iter().any(is_the_save));
    // Nobody has to end that pause.
    assert_eq!(guest.api.get("/")["state"], "Running");
    let calls = ["Paused", "Resumed"].repeat(10).into_iter();
    let mut calls = Vec::from_iter(calls.map(|state| Api::begin(&socket, "PATCH /vm", &json!({ "state": state }))));

    let (_unread, mut full) = io::pipe().unwrap();
    full.write_all(&vec![0; PIPE_BYTES]).unwrap();
    let mut command = bellows(&folder, &format!("{RUN} --api-sock unread"));
    let mut writer = command.stdin(Stdio::null()).stdout(full.try_clone().unwrap()).stderr(full).spawn().unwrap();
    let unread = Api::connect(&folder.path().join("unread"));
    let is_writing = |task: io::Result<fs::DirEntry>| {
        fs::read_to_string(task.unwrap().path().join("syscall")).is_ok_and(|call| call.starts_with("1 0x1 "))
    };
    eventually("its console waits", || fs::read_dir(format!("/proc/{}/task", writer.id())).unwrap().any(is_writing));

    for api in [&guest.api, &unread] {
        READS.iter().chain(&READS_OF_A_VM).for_each(|path| drop(api.get(path)));
    }
    let mut status = [0; 12];
    Api::begin(&socket, "GET /memory/metrics", &json!({})).read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");
    stop(&unread);
    stop(&guest.api);
    let refusal = io::read_to_string(calls.remove(0)).unwrap();
    assert!(refusal.starts_with("HTTP/1.1 400") && refusal.contains("save or fork is stuck"), "{refusal}");
    guest.console.expect_message("ends without waiting for a save or a fork");
    assert_eq!(guest.console.wait().code(), Some(1));
    eventually("the other ends", || writer.try_wait().unwrap().is_some());
    assert_eq!(writer.wait().unwrap().code(), Some(1));
    let names = || fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    eventually("nothing is left", || !names().any(|name| name.starts_with("un")) && !socket.exists());
}

fn i13_reads_and_stop_answer_while_a_load_is_stuck() {
    let mut guest = Guest::unstarted(|command| command);
    guest.api.get("/");
    let broker = Pid::from_raw(only_child(&guest.console).parse().unwrap()).unwrap();
    kill_process(broker, Signal::STOP).unwrap();
    let _load = Api::begin(&guest.path("api"), "PUT /snapshot/load", &Saved::at(&guest.folder, "any").load(json!({})));
    let tasks = format!("/proc/{}/task", guest.console.id());
    let asks_the_broker = |task: io::Result<fs::DirEntry>| {
        fs::read_to_string(task.unwrap().path().join("syscall")).is_ok_and(|call| call.starts_with("47 "))
    };
    eventually("the load waits for its file", || fs::read_dir(&tasks).unwrap().any(asks_the_broker));
    READS.iter().for_each(|path| drop(guest.api.get(path)));
    stop(&guest.api);
    assert!(guest.console.wait().success());
    // It may have ended already, since the host wakes a stopped process whose group is orphaned.
    let _ = kill_process(broker, Signal::CONT);
    eventually("the socket is gone", || !guest.path("api").exists());
}

fn a_suspended_monitor_is_shown_as_silent_and_holds_up_no_other() {
    let folder = site();
    let [(mut suspended, _), (mut awake, _)] = ["vm1", "vm2"].map(|id| start(&folder, id));
    suspended.signal(Signal::STOP);
    let state = format!("/proc/{}/status", suspended.id());
    eventually("it is suspended", || fs::read_to_string(&state).unwrap().contains("State:\tT"));
    let say = |words: &str| {
        let done = bellows(&folder, words).output().unwrap();
        let said = String::from_utf8([done.stdout, done.stderr].concat()).unwrap();
        (done.status.code().unwrap(), said.split_whitespace().collect::<Vec<_>>().join(" "))
    };
    // The cause shows that no command has waited for a timeout.
    let cause = format!("its process is suspended: let it go on with `kill -CONT {}`", suspended.id());
    let cases: [(&str, i32, &[&str]); 6] = [
        ("status", 1, &["vm1: silent", "vm2: running"]),
        ("status --json", 1, &[r#""state":"Silent""#, r#""state":"Running""#]),
        ("top --once --interval 0.1", 0, &["vm1 silent", "vm2 running"]),
        ("resize 96M --id vm1", 1, &[]),
        ("snapshot saved --id vm1", 1, &[]),
        ("stop --id vm1", 1, &[]),
    ];
    for (words, status, parts) in cases {
        let (code, said) = say(words);
        let says_all = parts.iter().chain([&&*cause]).all(|part| said.contains(part));
        assert!(code == status && says_all, "{words} gave {code}: {said}");
    }
    // A long `top` fills its queue of connections so.
    let address = rustix::net::SocketAddrUnix::new(folder.path().join("vm1.sock")).unwrap();
    let connect = || {
        let socket = rustix::net::socket(rustix::net::AddressFamily::UNIX, rustix::net::SocketType::STREAM, None);
        socket.and_then(|socket| {
            rustix::io::ioctl_fionbio(&socket, true).and_then(|()| rustix::net::connect(socket, &address))
        })
    };
    while connect().is_ok() {}
    assert!(say("status").1.contains("vm1: silent, since it takes no more connections"));
    assert_eq!(say("stop --id vm2"), (0, String::new()));
    assert!(awake.wait().success());
    suspended.signal(Signal::CONT);
    Api::connect(&folder.path().join("vm1.sock")).get("/");
    assert_eq!(say("stop"), (0, String::new()));
    assert!(suspended.wait().success());
}
