//! Linux's own virtio-mem driver, alone and beside everything else.

use std::time::{Duration, Instant};

use bellows_tests::eventually;
use serde_json::{Value, json};

use crate::lab::{Guest, MIB, boot_source, config, sized, with_balloon};

crate::tests![
    i1_data_holds_while_faults_balloon_and_hotplug_race[Userfaultfd],
    i1_data_holds_in_that_race_under_kernel_paging[Time],
    i5_touching_unplugged_memory_stops_the_vm[Userfaultfd],
    i5_touching_an_empty_slot_stops_the_vm_under_kernel_paging,
];

fn elastic(vcpus: u32, paging: &str) -> Value {
    let mut config = with_balloon(config(vcpus, 256));
    // For each block that it unplugs, Linux waits for every vCPU, and here they share one CPU.
    config["memory-hotplug"] = json!({ "total_size_mib": 384, "block_size_mib": sized(64, 16) });
    config["memory"] = json!({ "paging": paging, "pager_threads": 3, "hotplug_devices": 3 });
    config
}

/// Every vCPU writes and checks fresh memory throughout. Nothing may stall, and no page may change.
fn race(vcpus: u32, paging: &str) {
    let mut config = elastic(vcpus, paging);
    // Otherwise most of the time goes to zeroing what is about to be given back.
    config["boot-source"] = boot_source("init_on_alloc=0");
    let mut guest = Guest::boot(&config);
    guest.ask_hotplug(384);
    guest.reach_target();
    assert_eq!(guest.shell("dmesg | grep -c 'virtio_mem.*requested size: 0x8000000'"), "3");
    guest.shell("pattern fill /tmp/kept 48");
    guest.shell(
        "churn() { until [ -e /tmp/stop ]; do f=/tmp/churn$1; taskset -c $1 pattern fill $f 6 && \
         pattern check $f 6 && rm $f && echo >>/tmp/rounds || touch /tmp/failed; usleep 300000; done; }",
    );
    guest.shell("for n in $(seq 0 $(($(nproc) - 1))); do churn $n & done");
    // Linux moves ballooned pages out of a block one at a time, with two requests each, and that takes minutes under
    // emulation. So the balloon is small during unplugs here, and guest-mm's tests have the large one.
    for (plugged, balloon) in [(128, 2), (384, sized(24, 96)), (384, 0), (0, 2), (0, 64)] {
        guest.ask_balloon(balloon);
        guest.ask_hotplug(plugged);
        let mut asked = Instant::now();
        eventually("the guest reaches its target", || {
            // Asking again cuts short the minutes that Linux waits after meeting a busy page.
            if asked.elapsed() > Duration::from_secs(40) {
                guest.ask_hotplug(plugged);
                asked = Instant::now();
            }
            guest.api.figure("guest_bytes") == (256 + plugged - balloon) * MIB
        });
    }
    guest.shell("touch /tmp/stop; wait; [ -s /tmp/rounds ] && [ ! -e /tmp/failed ] && pattern check /tmp/kept 48");
    guest.settle();
    assert_eq!(guest.api.figure("refused_faults"), 0);
    let arenas = guest.api.get("/memory/arenas");
    let asked_in = |kind: &str| {
        let of_kind =
            arenas.as_array().unwrap().iter().filter(|arena| arena["name"].as_str().unwrap().starts_with(kind));
        of_kind.map(|arena| arena["shootdowns_asked"].as_u64().unwrap()).sum::<u64>()
    };
    assert!(asked_in("vcpu") > asked_in("balloon") + asked_in("hotplug"), "vCPUs serve their own requests: {arenas}");
    assert!(guest.api.figure("freed_bytes") > 48 * MIB && guest.api.figure("resident_bytes") <= 192 * MIB);
}

fn i1_data_holds_while_faults_balloon_and_hotplug_race() {
    race(4, "managed");
}

fn i1_data_holds_in_that_race_under_kernel_paging() {
    race(2, "kernel");
}

fn touch_unplugged(paging: &str) {
    let mut guest = Guest::boot(&elastic(1, paging));
    guest.ask_hotplug(128);
    guest.reach_target();
    guest.shell("pattern fill /tmp/scratch 120 && rm /tmp/scratch");
    guest.ask_hotplug(0);
    guest.settle();
    assert_eq!(guest.api.call("PUT /memory/reclaim", "").0, 200);
    // The driver guards its region against /dev/mem.
    guest.console.send("rmmod virtio_mem && devmem 0x104567000\n");
    guest.console.expect_message("the guest touched memory at 0x104567000 that is unplugged");
    assert_eq!(guest.console.wait().code(), Some(1));
}

fn i5_touching_unplugged_memory_stops_the_vm() {
    touch_unplugged("managed");
}

fn i5_touching_an_empty_slot_stops_the_vm_under_kernel_paging() {
    touch_unplugged("kernel");
}
