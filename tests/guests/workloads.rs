//! `bellows stress` and `bellows bench` with real guests. These tests assert counts, and never times.

use bellows_tests::{Rows, assert_caught, assert_passed, json_of};

use crate::lab::{bellows, scratch, shelved, sized};

crate::tests![
    the_built_in_guest_passes_on_1_and_on_1024_vcpus [Userfaultfd],
    i2_the_built_in_guest_catches_a_discard_that_outlasts_its_take_back [Userfaultfd],
    i7_the_built_in_guest_presses_on_a_limit_with_64_vcpus [Userfaultfd],
    linux_passes_a_stress_run [Userfaultfd],
    the_built_in_guest_runs_every_sweep [Userfaultfd],
    the_linux_scenarios_give_every_row [Time, Userfaultfd],
    a_linux_scenario_runs_beside_a_peer [Userfaultfd],
    a_peer_that_is_no_monitor_is_named_and_other_rows_stand,
];

fn the_built_in_guest_passes_on_1_and_on_1024_vcpus() {
    for (cpus, seconds) in [(1, sized(3, 8)), (1024, sized(5, 10))] {
        let outcome =
            json_of(&mut bellows(&scratch(), &format!("stress --cpus {cpus} --seconds {seconds} --seed 1 --json")));
        assert_passed(&outcome, "emulated", "alloc map free protect unprotect");
        assert!(outcome.1["cpus"] == cpus && outcome.1["guest"] == "builtin");
    }
}

fn i2_the_built_in_guest_catches_a_discard_that_outlasts_its_take_back() {
    let outcome = json_of(bellows(&scratch(), "stress --seconds 300 --seed 1 --json").env("GUEST_MM_SABOTAGE", "I2"));
    assert!(assert_caught(&outcome).contains("write"));
}

fn i7_the_built_in_guest_presses_on_a_limit_with_64_vcpus() {
    let outcome = json_of(&mut bellows(&scratch(), "stress --cpus 64 --limit --seconds 5 --seed 1 --json"));
    assert_passed(&outcome, "emulated", "alloc map free protect unprotect");
    assert!(outcome.1["limit_mib"] == 32 && outcome.1["refaults"].as_u64() > Some(0), "{:#}", outcome.1);
}

fn linux_passes_a_stress_run() {
    let words = format!("stress --guest linux --cpus 2 --seconds {} --seed 1 --json", sized(8, 20));
    let outcome = json_of(&mut bellows(&scratch(), &words));
    assert_passed(&outcome, "emulated", "inflate deflate report plug unplug");
}

fn the_built_in_guest_runs_every_sweep() {
    let names = "alloc alloc-fault-modify local pipeline global map-low map-high map-fault-low map-fault-high \
        unmap-low unmap-high fault-low fault-high hotplug";
    let flags = "--guest builtin --vcpus 3 --variants no-lazy-shootdowns --repeat 1 --seconds 0.001 --json";
    let rows = Rows::new(&json_of(&mut bellows(&scratch(), &format!("bench {names} {flags}"))));
    assert!(rows.0.len() == 2 * 14 && rows.0.iter().all(|row| row["kind"] == "emulated"));

    let shootdowns = |name| rows.figure(name, "kvm_shootdowns_per_op");
    assert!(shootdowns("local") < 0.1 && shootdowns("local/no-lazy-shootdowns") > 0.5);
    assert!(rows.figure("fault-low", "ept_faults_per_op") >= 1.0);
}

fn the_linux_scenarios_give_every_row() {
    let rows = Rows::new(&json_of(&mut bellows(&scratch(), "bench linux --repeat 1 --json")));
    let names = "idle-overhead idle-resident boot-time inflate unplug api-latency disk-latency \
        disk/read disk/write net/send net/receive vsock/send vsock/receive restore-response \
        idle-clone/threads idle-clone/descriptors idle-clone/memory idle-clone/forked-memory \
        image-start cp/in cp/out image-shared";
    for name in names.split(' ') {
        assert!(rows.figure(name, "value") > 0.0);
    }
    assert!(rows.figure("inflate", "kvm_shootdowns") > 0.0 && rows.figure("idle-resident", "value") < 128.0);
}

/// Bellows speaks the API too, so it can be its own peer.
fn a_linux_scenario_runs_beside_a_peer() {
    let words = "bench restore-response --repeat 1 --json --peer";
    let rows = Rows::new(&json_of(bellows(&scratch(), words).arg(shelved("bellows"))));
    assert!(rows.figure("restore-response", "ratio") > 0.0);
}

fn a_peer_that_is_no_monitor_is_named_and_other_rows_stand() {
    let (status, document) = json_of(&mut bellows(&scratch(), "bench map-1t boot-time --repeat 1 --json --peer false"));
    let error = document["errors"][0].as_str().unwrap();
    assert!(status == 1 && error.contains("false\" failed: it ended before its API"), "{error}");
    assert_eq!((&document["rows"][0]["name"], &document["rows"][0]["kind"]), (&"map-1t".into(), &"emulated".into()));
}
