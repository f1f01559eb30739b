//! Guests that are saved or forked before they have set their interrupts up.

use std::fs;
use std::time::Duration;

use bellows_tests::{Api, GREETING, Process, kernel_of};
use serde_json::json;

use crate::lab::*;
use crate::saved::Saved;

crate::tests![
    i13_a_guest_that_never_programs_its_interrupts_is_restored_and_forked,
    i13_linux_is_saved_all_through_its_boot_and_reseeds_its_random_numbers,
];

/// Echoes the console with interrupts on. It has no handlers, so any interrupt resets it.
const ECHO: &[u8] = &[
    0xb2, 0xf9, 0xb0, 0x01, 0xee, 0xb2, 0xfc, 0xb0, 0x02,
    0xee, // Open the port, which then raises its line for input.
    0xfb, // sti
    0xb2, 0xfd, 0xec, 0xa8, 0x01, 0x74, 0xf9, // Read the line status until a byte waits.
    0xb2, 0xf8, 0xec, 0xee, 0xeb, 0xf3, // Read it, write it, and start again.
];

fn assert_echoes(console: &mut Process) {
    console.send("alive\n");
    console.expect("alive\n");
}

fn i13_a_guest_that_never_programs_its_interrupts_is_restored_and_forked() {
    let (folder, mut guest) = (scratch(), Guest::unstarted(|command| command));
    let (saved, at) = (Saved::at(&folder, "saved"), |name| folder.path().join(name));
    fs::write(at("kernel"), kernel_of(ECHO)).unwrap();
    guest.api.send("PUT /boot-source", json!({ "kernel_image_path": at("kernel") }));
    guest.api.send("PUT /actions", json!({ "action_type": "InstanceStart" }));
    guest.console.expect(GREETING);
    assert_echoes(&mut guest.console);
    // The second is saved with the first restore's interrupt still to come.
    for resume in [false, true] {
        guest.api.send("PUT /snapshot/create", saved.create(json!({ "pause": true })));
        guest = saved.restore(best_paging(), json!({ "resume_vm": resume }));
    }
    assert_echoes(&mut guest.console);

    let clone = json!({ "api_sock": at("clone.sock"), "console_sock": at("clone.console"), "id": "clone" });
    let (status, reply) = guest.api.call("PUT /fork", &json!({ "api_socks": [clone] }).to_string());
    assert_eq!(status, 200, "{reply}");
    assert_echoes(&mut Process::spawn(bellows(&folder, "attach --id clone")));
    assert_eq!(Api::connect(&at("clone.sock")).get("/")["state"], "Running");
    assert!(bellows(&folder, "stop --id clone").status().unwrap().success());
}

/// The waits only spread the saves over the boot.
fn i13_linux_is_saved_all_through_its_boot_and_reseeds_its_random_numbers() {
    let (folder, mut guest) = (scratch(), Guest::unstarted(|command| command));
    let (saved, waits) = (Saved::at(&folder, "saved"), [0, 1, 3].map(Duration::from_secs));
    guest.api.send("PUT /boot-source", boot_source(""));
    guest.api.send("PUT /machine-config", json!({ "vcpu_count": 2, "mem_size_mib": 128 }));
    guest.api.send("PUT /actions", json!({ "action_type": "InstanceStart" }));
    for wait in waits {
        std::thread::sleep(wait);
        guest.set_state("Paused");
        saved.write(&guest, "Full");
        guest = saved.restore(best_paging(), json!({}));
    }
    // Its first prompt may have gone to an earlier monitor.
    guest.console.expect("# ");
    guest.console.send("\n");
    guest.console.quieten_shell();
    assert_eq!(guest.shell("nproc"), "2");
    assert_eq!(guest.shell("grep -m1 'model name' /proc/cpuinfo"), "model name\t: AMD EPYC");
    let reseeds =
        guest.shell("dmesg | sed '/Run .* as init process/q' | grep -c 'reseeded due to virtual machine fork'");
    // Those restores that come before the guest's driver share one.
    assert!((1..=waits.len()).contains(&reseeds.parse().unwrap()), "{reseeds}");
}
