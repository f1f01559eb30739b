//! What the host kernel says of a confined monitor. Every other test here runs under the same filters.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use bellows_tests::{Api, Process, eventually};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::conditions::has_userfaultfd;
use crate::lab::*;

crate::tests![
    every_thread_is_confined_and_the_guest_outlives_its_broker,
    landlock_keeps_the_monitor_from_every_path,
    a_guest_and_its_clone_run_under_custom_filters,
];

/// Each thread's name, and how many seccomp filters it has added to those of the tests' own process.
fn filters(monitor: &Process) -> Vec<(String, u32)> {
    let describe = |task: PathBuf| {
        let status = fs::read_to_string(task.join("status")).ok()?;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
        Some((field("Name:").into(), field("Seccomp_filters:").parse::<u32>().unwrap()))
    };
    let (_, inherited): (String, _) = describe("/proc/self".into()).unwrap();
    threads(monitor)
        .into_iter()
        .filter_map(|(_, task)| describe(task))
        .map(|(name, filters)| (name, filters - inherited))
        .collect()
}

fn every_thread_is_confined_and_the_guest_outlives_its_broker() {
    let mut config = elastic(config(1, 192));
    let drive =
        json!({ "drive_id": "d", "path_on_host": shelved("initrd"), "is_root_device": false, "is_read_only": true });
    (config["drives"], config["entropy"]) = (json!([drive]), json!({}));
    config["network-interfaces"] = json!([{ "iface_id": "n", "host_dev_name": "confined0" }]);
    config["vsock"] = json!({ "guest_cid": 3, "uds_path": "vsock" });
    let mut guest = Guest::boot(&config);

    // A thread has the process's filter and its own. One that the dispatcher starts has that one's too.
    let staying =
        ["api", "fc_vcpu 0", "signals", "dispatcher"].into_iter().chain(has_userfaultfd().then_some("pager 1"));
    let on_call = ["reclaimer", "balloon", "disk d", "net n", "vsock", "entropy", "input", "output"];
    let mut unseen = Vec::from_iter(staying.map(|name| (name, 2)).chain(on_call.map(|name| (name, 3))));
    let mut balloon_mib = [8, 16].into_iter().cycle();
    eventually("each kind of thread has been seen with its filters", || {
        guest.console.send("\n");
        guest.set_state("Paused");
        guest.set_state("Resumed");
        guest.ask_balloon(balloon_mib.next().unwrap());
        guest.reach_target();
        let found = filters(&guest.console);
        assert!(found.iter().all(|(_, filters)| *filters >= 2), "{found:?}");
        unseen.retain(|&(name, least)| !found.iter().any(|thread| thread.0 == name && thread.1 >= least));

        // A vCPU may wait for any of them, so none has a lower priority or another policy.
        for (_, task) in threads(&guest.console) {
            let Ok(stat) = fs::read_to_string(task.join("stat")) else { continue };
            let fields = Vec::from_iter(stat.rsplit_once(") ").unwrap().1.split(' '));
            assert_eq!([fields[16], fields[38]], ["0", "0"], "{stat}");
        }
        unseen.is_empty()
    });

    let broker = only_child(&guest.console);
    let held = fs::read_dir(format!("/proc/{broker}/fd")).unwrap().map(|fd| fs::read_link(fd.unwrap().path()).unwrap());
    assert_eq!(held.filter(|file| file.starts_with("/dev")).count(), 0, "the broker keeps a device or an image");
    kill_process(Pid::from_raw(broker.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    let (status, reply) = guest.api.call("PATCH /drives/d", r#"{"drive_id": "d", "path_on_host": "config"}"#);
    assert!(status == 400 && reply.to_string().contains("broker has been killed"), "{reply}");
    guest.shell("test $(head -c 4 /dev/vda) = 0707");
    guest.console.signal(Signal::HUP);
    assert_eq!(guest.console.wait().code(), Some(156));
}

/// The monitor may open `/dev/kvm` as that was at its start. So one that is put there later is as
/// any other file: only Landlock stands in the way, and what the broker opens is still served.
fn landlock_keeps_the_monitor_from_every_path() {
    for (flag, status) in [("--no-seccomp", 400), ("--no-landlock", 204)] {
        let folder = scratch();
        let mut monitor = Process::spawn(bellows(&folder, &format!("--api-sock api {flag}")));
        let api = Api::connect(&folder.path().join("api"));
        api.send("PUT /boot-source", boot_source(""));
        assert_eq!(filters(&monitor).iter().all(|(_, filters)| *filters == 0), flag == "--no-seccomp");

        let device = fs::metadata("/dev/kvm").unwrap();
        mknodat(CWD, "/dev/kvm.new", FileType::CharacterDevice, Mode::from_raw_mode(device.mode()), device.rdev())
            .unwrap();
        fs::rename("/dev/kvm.new", "/dev/kvm").unwrap();
        let reply = api.call("PUT /actions", r#"{"action_type": "InstanceStart"}"#);
        assert!(reply.0 == status && (status == 204 || reply.1.to_string().contains("Permission denied")), "{reply:?}");

        let broker = only_child(&monitor);
        monitor.signal(Signal::KILL);
        monitor.wait();
        eventually("the broker has ended too", || {
            !fs::read_to_string(format!("/proc/{broker}/status")).is_ok_and(|it| !it.contains("zombie"))
        });
    }
}

/// Firecracker 1.17's seccompiler has made the file from the `filters.json` beside it.
fn a_guest_and_its_clone_run_under_custom_filters() {
    let mut guest = Guest::boot_with(&config(1, 128), |mut command| {
        let path = command.get_current_dir().unwrap().join("filters");
        fs::write(path, include_bytes!("../fixtures/filters.bpf")).unwrap();
        command.args(["--seccomp-filter", "filters"]);
        command
    });
    assert!(filters(&guest.console).iter().all(|(_, filters)| *filters >= 2));
    let fork = json!({ "api_socks": [guest.path("clone")] }).to_string();
    assert_eq!(guest.api.call("PUT /fork", &fork).0, 200);
    Api::connect(&guest.path("clone")).send("PUT /actions", json!({ "action_type": "Stop" }));

    // So it is these that a clone gets.
    fs::write(guest.path("filters"), "{}").unwrap();
    let (status, reply) = guest.api.call("PUT /fork", &json!({ "api_socks": [guest.path("other")] }).to_string());
    assert!(status == 400 && reply.to_string().contains("no file of seccompiler's"), "{reply}");
    assert_eq!(guest.shell("echo alive"), "alive");
}
