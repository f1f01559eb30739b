//! Further commands and files in a running guest, from the command line and through the API.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use bellows_tests::{Process, Terminal, eventually};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::conditions::has_userfaultfd;
use crate::lab::{MIB, noise};
use crate::sandbox::{Sandbox, finish};

crate::tests![
    commands_run_side_by_side_and_files_go_both_ways,
    commands_run_in_clones_and_after_a_restore_and_no_output_is_lost,
    a_guest_without_the_driver_keeps_its_streams_and_says_why_it_takes_no_more,
];

fn each_command_has_its_own_streams_status_and_signals(sandbox: &Sandbox) {
    let mut waiting = Process::spawn(
        sandbox.command("exec $ trap 'echo caught; exit 7' TERM; echo up; read a; echo $a; sleep 999 & wait"),
    );
    waiting.expect("up\n");
    let data = noise(2 * MIB);
    let done = finish(&mut sandbox.command("exec -e N=3 -w /tmp $ cat; echo $N $OWN $PWD >&2; exit 42"), &data);
    assert!(done.status == 42 && done.bytes == data && done.errors == "3 own /tmp\n", "{}", done.errors);
    waiting.send("mine\n");
    waiting.expect("mine\n");
    waiting.signal(Signal::TERM);
    waiting.expect("caught\n");
    assert_eq!(waiting.wait().code(), Some(7));

    assert_eq!(sandbox.say("exec --user 12:34 $ id -u; id -g"), "12\n34");
    sandbox.assert_fails("exec --timeout 1 $ trap '' TERM; sleep 999", 124, "killed after");
    sandbox.assert_fails("exec --timeout 1 $ kill -STOP $PPID", 124, "killed after");
    sandbox.assert_fails("exec absent", 127, "no command \"absent\"");
    sandbox.assert_fails("exec --id other true", 125, "other");
    // What it leaves behind holds its outputs open.
    assert_eq!(sandbox.say("exec $ sleep 999 & echo left"), "left");

    let mut dropped =
        Process::spawn(sandbox.command("exec $ trap 'touch /tmp/hung-up' HUP; echo up; sleep 999 & wait"));
    dropped.expect("up\n");
    drop(dropped);
    eventually("it gets a hang-up", || sandbox.attempt("exec test -e /tmp/hung-up").status == 0);
}

fn a_command_gets_a_terminal(sandbox: &Sandbox) {
    let (terminal, mut shell) = Terminal::spawn(&sandbox.command("exec -t sh"));
    shell.quieten_shell();
    assert_eq!(shell.shell("stty size"), "33 111");
    shell.send("sh -c 'echo asleep; sleep 999'\n");
    shell.expect("asleep");
    shell.send("\x03");
    shell.expect("\n");
    assert_eq!(shell.try_shell("(exit $?)").0, 130);
    shell.send("exit 3\n");
    assert!(shell.wait().code() == Some(3) && terminal.is_as_found());
    assert_eq!(sandbox.say("exec -t stty size"), "24 80");
    assert_eq!(finish(&mut sandbox.command("exec -t $ cat >/dev/null"), b"no line").status, 0);
}

fn files_go_both_ways(sandbox: &Sandbox) {
    let (data, name) = (noise(3 * MIB), "tree/a b/ü\n$x");
    sandbox.write(name, &data);
    sandbox.write("tree/empty", "");
    fs::set_permissions(sandbox.at("tree/empty"), Permissions::from_mode(0o750)).unwrap();
    symlink("a b", sandbox.at("tree/link")).unwrap();
    assert_eq!(sandbox.attempt("cp tree :/tmp --json").objects()[0]["bytes"], 3 * MIB);
    sandbox.say("cp vm1:/tmp/tree back");
    assert!(fs::read(sandbox.at(&name.replace("tree", "back"))).unwrap() == data);
    assert_eq!(sandbox.at("back/empty").metadata().unwrap().permissions().mode() & 0o7777, 0o750);
    assert_eq!(fs::read_link(sandbox.at("back/link")).unwrap().to_str(), Some("a b"));
    sandbox.assert_fails("cp :/tmp/absent .", 1, "absent");

    // First a link that leads out, and then a folder of its name.
    sandbox.write("outside/kept", "kept");
    let outside = sandbox.at("outside");
    sandbox.say(&format!(
        "exec $ mkdir -p /tmp/1 /tmp/2/way; ln -s {} /tmp/1/way; echo >/tmp/2/way/kept",
        outside.display()
    ));
    sandbox.say("cp :/tmp/1/. back");
    sandbox.attempt("cp :/tmp/2/. back");
    assert_eq!(fs::read_to_string(outside.join("kept")).unwrap(), "kept");
}

fn the_api_needs_no_command_line(sandbox: &Sandbox) {
    let api = sandbox.api("vm1");
    let ask = |route: &str, body: Value| api.call(route, &body.to_string());
    api.send("PUT /files/write", json!({ "path": "/new/run", "data": "#!/bin/sh\ncat\n", "executable": true }));
    api.send("PUT /files/write", json!({ "path": "/new/run", "data": "echo $N >&2; exit 5", "append": true }));
    let (_, done) = ask("PUT /exec", json!({ "command": ["/new/run"], "env": { "N": "3" }, "stdin_base64": "/wA=" }));
    assert_eq!(json!([done["status"], done["stdout_base64"], done["stderr"]]), json!([5, "/wA=", "3\n"]), "{done}");
    assert_eq!(ask("PUT /exec", json!({ "command": ["sleep", "999"], "timeout_ms": 100 })).1["timed_out"], true);
    let read = ask("PUT /files/read", json!({ "path": "/new/run", "offset": 27 }));
    assert_eq!(read, (200, json!({ "data_base64": "ZXhpdCA1", "more": false })));
    let (status, refusal) = ask("PUT /files/read", json!({ "path": "/new/absent" }));
    assert!(status == 400 && refusal["fault_message"].as_str().unwrap().contains("/new/absent"), "{refusal}");

    // The frames as the manual has them.
    let (mut stream, mut answer) = (UnixStream::connect(sandbox.at("vm1.sock")).unwrap(), Vec::new());
    stream.write_all(b"PUT /agent HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: bellows-agent\r\n\r\n").unwrap();
    while !answer.ends_with(b"\r\n\r\n") {
        assert_eq!((&mut stream).take(1).read_to_end(&mut answer).unwrap(), 1);
    }
    assert!(answer.starts_with(b"HTTP/1.1 101"));
    stream.write_all(b"\x01\x12\0\0\0word=echo\0word=hi\0").and_then(|()| stream.read_to_end(&mut answer)).unwrap();
    assert!(answer.ends_with(b"\r\n\x12\0\0\0\0\x10\x03\0\0\0hi\n\x13\x02\0\0\0\0\0"), "{answer:?}");
}

fn commands_run_side_by_side_and_files_go_both_ways() {
    let sandbox = Sandbox::new();
    // With `auto`, a host without userfaultfd would add its notice to the log.
    let paging = if has_userfaultfd() { "managed" } else { "kernel" };
    let job = "echo out; echo err >&2; until [ -e /end ]; do sleep 1; done; exit 9";
    let line = format!("run --detach --json --paging {paging} -e OWN=own --vsock vsock $ {job}");
    assert_eq!(sandbox.attempt(&line).objects()[0]["id"], "vm1");
    each_command_has_its_own_streams_status_and_signals(&sandbox);
    a_command_gets_a_terminal(&sandbox);
    files_go_both_ways(&sandbox);
    the_api_needs_no_command_line(&sandbox);

    // The user's vsock socket gives no right to run commands.
    let (mut call, mut answer) = (UnixStream::connect(sandbox.at("vsock")).unwrap(), Vec::new());
    write!(call, "CONNECT {}\n\x01\x12\0\0\0word=echo\0word=hi\0", bellows_agent::protocol::SERVICE_PORT).unwrap();
    let _ = call.read_to_end(&mut answer);
    assert!(!answer.contains(&0x13), "{answer:?}");

    sandbox.say("pause");
    sandbox.assert_fails("exec true", 125, "paused");
    sandbox.say("resume");
    sandbox.attempt("exec touch /end");
    let log = sandbox.attempt("logs --follow");
    assert_eq!((log.status, log.text(), &*log.errors), (9, "out\n", "err\n"));
}

fn commands_run_in_clones_and_after_a_restore_and_no_output_is_lost() {
    const LAST: u32 = 300_000;
    let sandbox = Sandbox::new();
    let mut command = sandbox.command(&format!("run $ seq {LAST}; until [ -e /end ]; do sleep 1; done"));
    let mut first = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
    // Unread, the output fills every buffer on its way.
    let (mut output, mut said) = (first.stdout.take().unwrap(), vec![0; 2]);
    output.read_exact(&mut said).unwrap();

    let forked =
        sandbox.attempt("fork --count 2 --json $ hostname; echo $BELLOWS_CLONE_INDEX >&2; exit $BELLOWS_CLONE_INDEX");
    let ends = forked.objects().into_iter().map(|it| json!([it["id"], it["stdout"], it["stderr"], it["status"]]));
    let expected = json!([["vm2", "vm2\n", "0\n", 0], ["vm3", "vm3\n", "1\n", 1]]);
    assert_eq!((forked.status, Value::from_iter(ends)), (1, expected), "{}", forked.errors);
    assert_eq!(sandbox.say("fork --id vm2 $ hostname"), "vm4: vm4");

    let mut saver = Process::spawn(sandbox.command("snapshot --id vm1 --stop saved"));
    eventually("the guest is saved", || sandbox.at("saved").exists() || !saver.is_running());
    output.read_to_end(&mut said).and_then(|_| first.wait()).unwrap();
    assert!(saver.wait().success());
    sandbox.say("restore saved --detach --id again");
    eventually("all is written", || sandbox.attempt("logs --id again").text().ends_with(&format!("\n{LAST}\n")));
    sandbox.attempt("exec --id again touch /end");
    let rest = sandbox.attempt("logs --id again --follow");
    let whole = String::from_iter((1..=LAST).map(|number| format!("{number}\n")));
    assert!(rest.status == 0 && !rest.bytes.is_empty() && [said, rest.bytes].concat() == whole.as_bytes());
}

fn a_guest_without_the_driver_keeps_its_streams_and_says_why_it_takes_no_more() {
    let sandbox = Sandbox::new();
    let line = "run --boot-args module_blacklist=vmw_vsock_virtio_transport $ echo up; read a; echo $a; exit 3";
    let mut run = Process::spawn(sandbox.command(line));
    run.expect("up\n");
    sandbox.assert_fails("exec true", 125, "lacks the driver");
    run.send("typed\n");
    run.expect("typed\n");
    assert_eq!(run.wait().code(), Some(3));
}
