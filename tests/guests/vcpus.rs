//! Guests with more than 256 vCPUs, and vCPUs that come and go.

use std::fs;
use std::os::unix::net::UnixStream;

use bellows_tests::{Api, eventually};
use rustix::net::sockopt::socket_peercred;
use serde_json::json;

use crate::lab::*;
use crate::sandbox::Sandbox;
use crate::saved::Saved;

crate::tests![
    vcpus_come_and_go_and_snapshots_and_clones_keep_those_that_are_there,
    lines_and_messages_reach_a_vcpu_with_a_wide_id_also_after_a_restore,
];

fn plugged(api: &Api) -> u64 {
    api.get("/hotplug/vcpus")["plugged_vcpu_count"].as_u64().unwrap()
}

fn vcpus_come_and_go_and_snapshots_and_clones_keep_those_that_are_there() {
    let sandbox = Sandbox::new();
    let shell = |id: &str, line: &str| sandbox.say(&format!("exec --id {id} $ {line}"));
    let online = |id: &str| shell(id, "cat /sys/devices/system/cpu/online");
    sandbox.say("run -d --id vm --max-cpus 4 $ sleep 9999");
    assert_eq!(online("vm"), "0");
    sandbox.assert_fails("resize --id vm --cpus 5", 1, "room for 4 vCPUs cannot have 5");
    sandbox.assert_fails("resize --id vm --cpus 0", 1, "cannot have 0 vCPUs");

    assert_eq!(sandbox.say("resize --id vm --cpus 3"), "vCPUs 1 -> 3");
    assert_eq!(online("vm"), "0-2");
    assert!(sandbox.say("status --id vm").contains("vCPUs: 3"));
    shell("vm", "taskset -c 2 pattern fill /tmp/data 8");
    // The balloon's work follows its interrupt, and the vCPU that does it has an arena of its own.
    shell(
        "vm",
        "echo 2 >/proc/irq/$(awk -F: '/'$(basename /sys/bus/virtio/drivers/virtio_balloon/virtio*)'/ {print $1 + 0}' /proc/interrupts)/smp_affinity_list",
    );
    sandbox.say("resize --id vm 152M");
    sandbox.say("resize --id vm 144M");
    let arenas = sandbox.api("vm").get("/memory/arenas");
    assert!(arenas[2]["name"] == "vcpu 2" && arenas[2]["shootdowns_asked"].as_u64() > Some(0), "{arenas}");

    // One that the guest lets go of unasked comes back.
    shell("vm", "echo 1 >/sys/bus/acpi/devices/ACPI0007:01/eject");
    eventually("it is back", || {
        shell("vm", "dmesg | grep -c 'CPU1 has been hot-added'") == "2" && online("vm") == "0-2"
    });

    // The guest has yet to hear of this request.
    sandbox.say("pause --id vm");
    sandbox.assert_fails("resize --id vm --cpus 2", 1, "the VM is paused");
    sandbox.api("vm").send("PATCH /hotplug/vcpus", json!({ "requested_vcpu_count": 2 }));
    sandbox.say("snapshot --id vm saved");
    sandbox.say("stop --id vm");
    sandbox.say("restore saved -d --id again");
    eventually("the third has gone", || plugged(&sandbox.api("again")) == 2);
    assert_eq!(shell("again", "cat /sys/devices/system/cpu/present"), "0-1");

    assert_eq!(sandbox.say("resize --id again --cpus 1"), "vCPUs 2 -> 1");
    let clone = sandbox.attempt("fork --id again --json").objects()[0]["id"].as_str().unwrap().to_owned();
    assert_eq!(sandbox.say(&format!("resize --id {clone} --cpus 4")), "vCPUs 1 -> 4");
    assert_eq!([online(&clone), online("again")], ["0-3", "0"]);
    shell(&clone, "for n in 0 1 2 3; do taskset -c $n pattern check /tmp/data 8 || exit; done");

    // Those that have gone wait outside KVM, where the guest cannot start them.
    let monitor = socket_peercred(UnixStream::connect(sandbox.at("again.sock")).unwrap()).unwrap().pid.as_raw_nonzero();
    let is_in_kvm = |task: &std::path::Path| fs::read_to_string(task.join("syscall")).unwrap().starts_with("16 ");
    let in_kvm = || {
        let tasks = fs::read_dir(format!("/proc/{monitor}/task")).unwrap().map(|task| task.unwrap().path());
        let name = |task: std::path::PathBuf| {
            fs::read_to_string(task.join("comm")).ok().filter(|it| it.starts_with("fc_vcpu") && is_in_kvm(&task))
        };
        Vec::from_iter(tasks.filter_map(name))
    };
    eventually("only the first is in KVM", || in_kvm() == ["fc_vcpu 0\n"]);
}

/// One emulated CPU cannot keep up with so many timers, so Linux starts only the vCPUs that matter here.
fn lines_and_messages_reach_a_vcpu_with_a_wide_id_also_after_a_restore() {
    let (folder, mut config) = (scratch(), config(258, 320));
    (config["boot-source"], config["pci"], config["entropy"]) = (boot_source("maxcpus=1"), true.into(), json!({}));
    config["vcpu-hotplug"] = json!({ "max_vcpu_count": 260 });
    let mut guest = Guest::boot(&config);
    guest.api.send("PATCH /hotplug/vcpus", json!({ "requested_vcpu_count": 259 }));
    eventually("the new one runs", || guest.shell("awk '/^apicid/ {printf $3 \" \"}' /proc/cpuinfo") == "0 258");
    guest.shell("taskset -c 258 pattern fill /tmp/data 8");
    let sources = ["ttyS0", "virtio0-input"];
    for source in sources {
        guest.shell(&format!(
            "echo 258 >/proc/irq/$(awk -F: '/{source}/ {{print $1 + 0}}' /proc/interrupts)/smp_affinity_list"
        ));
    }
    let interrupt = |guest: &mut Guest| {
        let taken = |guest: &mut Guest| {
            sources.map(|source| {
                guest.shell(&format!("awk '/{source}/ {{print $3}}' /proc/interrupts")).parse::<u64>().unwrap()
            })
        };
        let before = taken(guest);
        assert_eq!(guest.shell("head -c 4096 /dev/hwrng | wc -c"), "4096");
        let after = taken(guest);
        assert!(after[0] > before[0] && after[1] > before[1], "{before:?} {after:?}");
    };
    interrupt(&mut guest);

    let saved = Saved::at(&folder, "saved");
    guest.set_state("Paused");
    saved.write(&guest, "Full");
    drop(guest);
    let mut guest = saved.restore("auto", json!({}));
    interrupt(&mut guest);
    guest.shell("taskset -c 258 pattern check /tmp/data 8");
    guest.api.send("PATCH /hotplug/vcpus", json!({ "requested_vcpu_count": 258 }));
    eventually("it has gone", || plugged(&guest.api) == 258);
    assert_eq!(guest.shell("head -c 4096 /dev/hwrng | wc -c; nproc"), "4096\n1");
}
