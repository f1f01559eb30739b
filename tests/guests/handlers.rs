//! Restores whose memory comes from `bellows pager`.

use std::fs::{self, File};
use std::time::Duration;

use bellows_tests::{eventually, state_file};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::lab::*;
use crate::saved::{Saved, assert_refused, pager, with};

crate::tests![
    i6_faults_on_every_vcpu_go_on_beside_the_balloon_and_through_a_save[Userfaultfd],
    // Its guest has seen processor features that an older KVM does not offer.
    the_state_file_of_the_first_format_loads[Userfaultfd, Linux(6, 12)],
];

const TRACING: &str = "/sys/kernel/debug/tracing";

/// The faults of which KVM has told the guest, so that it runs another task, and not yet of their end.
fn waiting_tasks() -> usize {
    let trace = fs::read_to_string(format!("{TRACING}/trace")).unwrap();
    let [begun, ended] = ["kvm_async_pf_not_present:", "kvm_async_pf_ready:"].map(|event| trace.matches(event).count());
    begun.saturating_sub(ended)
}

fn i6_faults_on_every_vcpu_go_on_beside_the_balloon_and_through_a_save() {
    let (folder, mut guest) = (scratch(), Guest::boot(&with_balloon(config(2, 160))));
    let [first, second] = ["first", "second"].map(|name| Saved::at(&folder, name));
    // Only a program's own touch is a fault that the guest can wait for, so these keep their data in variables.
    let task = |name| {
        let bytes = sized(1_000_000, 3_000_000);
        let (fill, is_whole) = (format!("x=$(yes {name} | head -c {bytes})"), format!("[ ${{#x}} = {} ]", bytes - 1));
        format!("({fill}; echo >/tmp/ready; read _ </tmp/{name}; {is_whole} && echo >/tmp/done) &")
    };
    guest.shell(&format!("kept='/tmp/kept {}' && pattern fill $kept", sized(2, 16)));
    guest.shell("mkfifo /tmp/a /tmp/b /tmp/ready /tmp/done && exec 3<>/tmp/done 4<>/tmp/ready");
    // On the emulator, a pipe between two vCPUs is very slow.
    guest.shell("taskset -p 1 $$");
    guest.shell(&format!("{} {} read _ <&4 && read _ <&4", task("a"), task("b")));
    guest.api.send("PUT /snapshot/create", first.create(json!({ "pause": true })));

    guest = Guest::unstarted(|command| command);
    assert_refused(&guest, "PUT /snapshot/load", first.through_handler(&folder, json!({})), "reach the handler");
    // While it records, each page is a fault.
    let handler = pager(&folder, &first, " --working-set set --record 600");
    guest.api.send("PUT /snapshot/load", first.through_handler(&folder, json!({})));
    assert_eq!(guest.api.get("/memory")["paging"], "external");
    guest.ask_balloon(sized(8, 48));
    guest.shell("(pattern check $kept & taskset 2 pattern check $kept && wait $!)");
    guest.settle();
    guest.ask_balloon(0);
    guest.reach_target();

    let trace = |on: &str| {
        for event in ["not_present", "ready"] {
            fs::write(format!("{TRACING}/events/kvm/kvm_async_pf_{event}/enable"), on).unwrap();
        }
    };
    trace("1");
    guest.console.send("echo >/tmp/a; echo >/tmp/b\n");
    eventually("a task waits for its page", || {
        handler.signal(Signal::CONT);
        std::thread::sleep(Duration::from_millis(20));
        handler.signal(Signal::STOP);
        std::thread::sleep(Duration::from_millis(50));
        waiting_tasks() > 0
    });
    guest.set_state("Paused");
    assert!(waiting_tasks() > 0);
    trace("0");
    handler.signal(Signal::CONT);
    second.write(&guest, "Full");
    guest.set_state("Resumed");
    let finish = "read _ <&3 && read _ <&3 && pattern check $kept";
    guest.shell(finish);
    second.restore("managed", json!({})).shell(finish);
}

fn the_state_file_of_the_first_format_loads() {
    let (folder, mut guest) = (scratch(), Guest::counter(|command| command, &[]));
    let saved = Saved::at(&folder, "first");
    // The emulated host's TSC runs at this machine's rate, and cannot be scaled.
    guest.api.send("PUT /snapshot/create", saved.create(json!({ "pause": true })));
    let rate = state_file::body(&fs::read(&saved.state).unwrap())["machine"]["vcpus"][0]["tsc_khz"].clone();
    let write = |change: &dyn Fn(&mut Value)| {
        let changed = state_file::changed(state_file::FIRST, |body| {
            // Its memory file was too large to keep, so it is made to name an empty one.
            body["stamp"] = "0".repeat(32).into();
            body["memory"] = with(body["memory"].take(), json!({ "data": "", "checksums": [], "witnesses": [] }));
            for vcpu in body["machine"]["vcpus"].as_array_mut().unwrap() {
                vcpu["tsc_khz"] = rate.clone();
                change(vcpu);
            }
        });
        fs::write(&saved.state, changed).unwrap();
    };
    File::create(&saved.memory).unwrap().set_len(256 * MIB).unwrap();
    let _handler = pager(&folder, &saved, "");
    guest = Guest::unstarted(|command| command);
    fs::write(guest.path("disk"), noise(MIB)).unwrap();
    let load = saved.through_handler(&folder, json!({ "resume_vm": false }));

    // Each entry of the CPUID has 40 bytes. In the second, which is leaf 1, this sets every bit of ECX.
    write(&|vcpu| {
        let mut leaves = vcpu["cpuid"].as_str().unwrap().to_owned();
        leaves.replace_range(2 * 60..2 * 64, "ffffffff");
        vcpu["cpuid"] = leaves.into();
    });
    assert_refused(&guest, "PUT /snapshot/load", load.clone(), "this host lacks");
    write(&|_| {});
    guest.api.send("PUT /snapshot/load", load);
    let (memory, config) = (guest.api.get("/memory"), guest.api.get("/vm/config"));
    assert_eq!([&memory["plugged_bytes"], &memory["ballooned_bytes"]], [160 * MIB, 16 * MIB]);
    assert_eq!([&memory["drivers_ready"], &config["machine-config"]["vcpu_count"]], [&json!(true), &json!(2)]);
    // Its disk is known by any name.
    let alias = json!({ "snapshot_path": "state", "mem_file_path": "./disk" });
    assert_refused(&guest, "PUT /snapshot/create", alias, "one of the VM's disks");
    let alias = json!({
        "api_sock": "clone", "vsock_override": { "uds_path": "other" },
        "network_overrides": [{ "iface_id": "eth0", "host_dev_name": "other" }],
        "drive_overrides": [{ "drive_id": "data", "path_on_host": "./disk" }],
    });
    assert_refused(&guest, "PUT /fork", json!({ "api_socks": [alias] }), "the writable disk");
    assert_eq!(guest.api.get("/balloon/statistics")["total_memory"], 125_095_936);
    assert!(guest.path("vsock").exists());
}
