//! `bellows run` on a host that has KVM.

use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use bellows_tests::{Api, Process, Terminal, eventually};
use rustix::process::Signal;

use crate::lab::{Guest, MIB, bellows, config, run, scratch, with_balloon};

crate::tests![
    a_command_that_cannot_finish_says_why,
    a_reader_that_leaves_ends_the_command,
    the_terminal_is_restored_on_every_exit,
    several_guests_are_told_apart,
    a_shell_outlasts_a_lack_of_memory_and_reports_a_panic,
    a_resize_that_fails_or_is_interrupted_goes_back,
];

fn a_command_that_cannot_finish_says_why() {
    let folder = scratch();
    for (rest, status, says) in [
        ("-- absent", 127, "no command \"absent\""),
        ("-- poweroff -f", 125, "before the command ended"),
        ("-- pattern fill /tmp/all 200", 137, "ran out of memory"),
    ] {
        let done = run(&folder, rest).stdin(Stdio::null()).output().unwrap();
        let errors = String::from_utf8_lossy(&done.stderr);
        assert!(done.status.code() == Some(status) && errors.contains(says), "{}: {errors}", done.status);
        assert!(done.stdout.is_empty());
    }
}

fn a_reader_that_leaves_ends_the_command() {
    let folder = scratch();
    let mut child = run(&folder, "-- yes").stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
    std::io::Read::read_exact(&mut child.stdout.take().unwrap(), &mut [0; 100]).unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(Signal::PIPE.as_raw()));
}

fn the_terminal_is_restored_on_every_exit() {
    let folder = scratch();
    let ends_with = |end: &dyn Fn(&mut Process)| {
        let (terminal, mut process) = Terminal::spawn(&run(&folder, "--id only"));
        eventually("the terminal is raw", || !terminal.is_as_found());
        end(&mut process);
        let status = process.wait();
        assert!(terminal.is_as_found(), "after {status}");
        status.code().or(status.signal().map(|signal| -signal)).unwrap()
    };
    let signals = [
        (Signal::SEGV, 150),
        (Signal::BUS, 149),
        (Signal::ABORT, -6),
        (Signal::HUP, 156),
        (Signal::INT, -2),
        (Signal::TERM, -15),
    ];
    for (signal, status) in signals {
        assert_eq!(ends_with(&|process| process.signal(signal)), status);
    }
    assert_eq!(ends_with(&|process| process.send("\x1dq")), 130);
    assert_eq!(ends_with(&|process| process.send("reboot -f\n")), 0);
    assert!(std::fs::read_dir(&folder).unwrap().next().is_none());
}

fn several_guests_are_told_apart() {
    let folder = scratch();
    let _first = Process::spawn(run(&folder, "--api-sock chosen"));
    assert_eq!(Api::connect(&folder.path().join("vm1.sock")).get("/")["id"], "vm1");
    let _second = Process::spawn(run(&folder, "--max-memory 160M --index radix"));
    Api::connect(&folder.path().join("vm2.sock")).get("/");
    let say = |words| bellows(&folder, words).output().map(|done| [done.stdout, done.stderr].concat()).unwrap();
    let cases = [
        ("status", "vm2: running"),
        ("status --id vm2", "index: radix"),
        ("resize 200M", "choose one of vm1, vm2"),
        ("resize 200M --id vm2", "at most 160 MiB"),
        ("resize 200M --api-sock chosen", "160 MiB -> 200 MiB"),
    ];
    for (words, part) in cases {
        let said = String::from_utf8(say(words)).unwrap();
        assert!(said.contains(part), "{words}: {said}");
    }
}

fn a_shell_outlasts_a_lack_of_memory_and_reports_a_panic() {
    let folder = scratch();
    let (_terminal, mut shell) = Terminal::spawn(&run(&folder, "-- sh"));
    shell.quieten_shell();
    shell.shell("pattern fill /tmp/kept 8");
    shell.send("exec pattern fill /tmp/all 200\n");
    shell.expect("ran out of memory");
    shell.quieten_shell();
    shell.shell("rm /tmp/all && pattern check /tmp/kept 8");
    shell.send("echo c >/proc/sysrq-trigger\n");
    shell.expect("kernel has panicked");
    assert_eq!(shell.wait().code(), Some(125));
}

/// This guest sends no statistics, so nothing tells `resize` beforehand that the size is too small.
fn a_resize_that_fails_or_is_interrupted_goes_back() {
    let mut config = with_balloon(config(1, 160));
    config["balloon"]["deflate_on_oom"] = true.into();
    let mut guest = Guest::boot(&config);
    guest.shell("pattern fill /tmp/data 16");
    for interrupted in [true, false] {
        let mut resize = Process::spawn(bellows(&guest.folder, "resize 8M --api-sock api"));
        eventually("the balloon grows", || guest.api.figure("ballooned_bytes") > 0);
        if interrupted {
            resize.signal(Signal::INT);
        }
        resize.expect_message(if interrupted { "interrupted" } else { "got no further" });
        resize.expect_message("is back at 160 MiB");
        assert!(!resize.wait().success());
        assert_eq!(["guest_bytes", "target_bytes"].map(|name| guest.api.figure(name)), [160 * MIB; 2]);
    }
    guest.shell("pattern check /tmp/data 16");
}
