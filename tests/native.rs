//! `bellows stress` and `bellows bench` on host threads. These tests assert counts, and never times.

use std::process::{Command, Stdio};

use bellows_tests::{Rows, assert_caught, assert_passed, eventually, json_of, sized};
use guest_mm::index::Design;
use rustix::process::{Pid, Signal, kill_process};

const EVERYTHING: &str = "inflate deflate report plug unplug alloc map free protect unprotect";
const BRIEFLY: &str = "--repeat 1 --seconds 0.001 --json";

fn bellows(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bellows-under-test"));
    command.args(["--host", "emulated"]).args(words.split(' '));
    command
}

/// A stress run on host threads, which lasts three times as long in the long run.
fn stress(seconds: u32, flags: &str) -> (i32, serde_json::Value) {
    json_of(&mut bellows(&format!("stress --guest native --seconds {} --seed 1 --json {flags}", seconds * sized(1, 3))))
}

#[test]
fn a_seeded_stress_run_passes() {
    for cpus in [1, 8] {
        let outcome = stress(3, &format!("--cpus {cpus}"));
        assert_passed(&outcome, "native", EVERYTHING);
        assert_eq!(outcome.1["seed"], 1);
        for count in ["shootdowns_cancelled", "delegations", "recalls"] {
            assert!(outcome.1[count].as_u64() > Some(0), "{count}");
        }
    }
}

#[test]
fn every_other_index_passes_a_stress_run() {
    for index in &Design::ALL[1..] {
        let outcome = stress(2, &format!("--index {index}"));
        assert_passed(&outcome, "native", EVERYTHING);
        assert_eq!(outcome.1["index"], index.name());
    }
}

#[test]
fn every_save_and_fork_of_a_stress_run_is_restored_whole() {
    let outcome = stress(6, "--saves --forks");
    assert_passed(&outcome, "native", &format!("{EVERYTHING} save diff fork"));
}

#[test]
fn i7_64_vcpus_press_on_a_limit_beside_saves_and_forks() {
    for (more, captures) in [("--cpus 64", ""), ("--cpus 8 --saves --forks", " save diff fork")] {
        let outcome = stress(6, &format!("--limit {more}"));
        assert_passed(&outcome, "native", &format!("{EVERYTHING}{captures}"));
        assert!(outcome.1["limit_mib"] == 32 && outcome.1["starved_faults"].as_u64() > Some(0), "{:#}", outcome.1);
    }
}

#[test]
fn the_shortest_run_of_one_vcpu_reaches_its_limit_and_every_operation() {
    let (status, report) = json_of(&mut bellows("stress --guest native --cpus 1 --limit 80M --seconds 0.001 --json"));
    assert!(status == 0 && report["refaults"].as_u64() > Some(0), "{status}: {report:#}");
}

#[test]
fn i7_i1_stress_catches_a_fill_past_the_limit_and_a_write_that_an_eviction_misses() {
    for (mistake, cause) in [("I7", "under a limit of 32 MiB"), ("UnprotectedEviction", "and should be")] {
        let mut command = bellows("stress --guest native --cpus 16 --limit --seconds 300 --seed 77 --json");
        let (status, report) = json_of(command.env("GUEST_MM_SABOTAGE", mistake));
        assert!(status == 1 && report["failure"]["cause"].as_str().unwrap().contains(cause), "{report:#}");
    }
}

#[test]
fn the_cold_stores_rows_run_beside_their_baselines() {
    let mut command = bellows(&format!("bench evict refault hot-set {BRIEFLY} --quick --scratch"));
    let rows = Rows::new(&json_of(command.arg(env!("CARGO_TARGET_TMPDIR"))));
    assert!(rows.0.len() == 4 && rows.0.iter().all(|row| row["ratio"].is_number()));
    assert!(rows.figure("refault", "refaults") < 64.0 && rows.figure("refault/scattered", "resident_mib") <= 2.0);
    assert!(rows.figure("hot-set", "evicted_mib") > 128.0);
}

#[test]
fn guests_in_a_pool_keep_their_data_beside_their_baselines() {
    let mut command = bellows(&format!("bench density pool-shift wake {BRIEFLY} --quick --scratch"));
    let rows = Rows::new(&json_of(command.arg(env!("CARGO_TARGET_TMPDIR"))));
    assert!(rows.figure("density", "value") >= 20.0 && rows.figure("density", "baseline") >= 16.0);
    assert!(rows.figure("pool-shift", "ratio") > 0.0);
    assert!(rows.figure("wake", "resident_mib") >= 8.0 && rows.figure("wake", "baseline_resident_mib") == 8.0);
}

#[test]
fn trapped_faults_and_two_vcpus_run_beside_their_baselines() {
    let flags = format!("--vcpus 2 --variants none --quick {BRIEFLY}");
    let rows = Rows::new(&json_of(&mut bellows(&format!("bench trapped-fault hotplug {flags}"))));
    assert!(["trapped-fault", "trapped-fault/slow-source"].iter().all(|name| rows.figure(name, "faults_per_op") > 0.9));
    assert!(rows.0.len() == 5 && rows.figure("hotplug/speedup", "ratio") > 0.0);
}

#[test]
fn a_stress_run_of_linux_refuses_saves() {
    let done = bellows("stress --guest linux --saves").output().unwrap();
    assert!(!done.status.success() && String::from_utf8_lossy(&done.stderr).contains("use --guest builtin or native"));
}

/// The run ends as soon as it has found something.
const UNTIL_CAUGHT: &str = "stress --guest native --cpus 4 --seconds 300 --seed 77";

#[test]
fn i2_stress_catches_a_discard_that_outlasts_its_take_back() {
    let done = bellows(UNTIL_CAUGHT).env("GUEST_MM_SABOTAGE", "I2").output().unwrap();
    let text = String::from_utf8(done.stdout).unwrap();
    let shown = ["FAILED: the word at 0x", "is 0x0, and should be", "Address: 0x", " write ", "--seed 77"];
    assert!(done.status.code() == Some(1) && shown.iter().all(|part| text.contains(part)), "{text}");
}

#[test]
fn i3_stress_catches_a_fill_that_lands_after_a_discard() {
    let history = assert_caught(&json_of(bellows(UNTIL_CAUGHT).arg("--json").env("GUEST_MM_SABOTAGE", "I3")));
    assert!(["report", "inflate", "free", "unplug"].iter().any(|name| history.contains(name)), "{history}");
}

#[test]
fn i5_stress_catches_a_hole_that_the_kernel_would_fill() {
    let (status, report) = json_of(bellows(UNTIL_CAUGHT).arg("--json").env("GUEST_MM_SABOTAGE", "OpenHole"));
    assert!(status == 1 && report["failure"]["cause"].as_str().unwrap().contains("an unplugged page"), "{report:#}");
}

/// The cause that a run with forks gives for a mistake, at an address.
fn caught_in_a_fork(mistake: &str) -> String {
    let (status, report) = json_of(bellows(UNTIL_CAUGHT).args(["--forks", "--json"]).env("GUEST_MM_SABOTAGE", mistake));
    assert!(status == 1 && report["failure"]["address"].is_string(), "{report:#}");
    report["failure"]["cause"].as_str().unwrap().into()
}

/// The copy then reads zeros, or is refused a page that is unplugged.
#[test]
fn i4_stress_catches_a_discard_that_overtakes_a_live_copy() {
    let cause = caught_in_a_fork("I4");
    assert!(cause.starts_with("in a fork, ") || cause.contains("a copy has yet to read"), "{cause}");
}

#[test]
fn i4_stress_catches_a_write_that_overtakes_a_live_copy() {
    let cause = caught_in_a_fork("UnprotectedCopy");
    assert!(cause.starts_with("in a fork, ") && cause.contains("and should be"), "{cause}");
}

#[test]
fn the_snapshot_rows_run_beside_their_baselines_and_leave_no_file() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut command = bellows(&format!("bench restore-stream restore-working-set save-sparse fork-pause {BRIEFLY}"));
    let rows = Rows::new(&json_of(command.args(["--quick", "--scratch"]).arg(folder.path())));
    assert_eq!(rows.0.len(), 8);
    assert!(rows.0.iter().all(|row| row["kind"] == "native" && row["ratio"].is_number() && row["met"].is_null()));
    assert!(rows.figure("restore-stream", "faults_per_op") < 0.1);
    assert!(rows.figure("save-sparse", "disk_mib") <= 34.0);
    assert_eq!(rows.figure("fork-pause/small-pages", "huge_share"), 0.0);
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn the_rows_of_layers_run_beside_their_baselines_and_store_only_the_change() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut command = bellows(&format!("bench fork-ready fork-again save-again fork-disk disk/layered {BRIEFLY}"));
    let rows = Rows::new(&json_of(command.args(["--quick", "--scratch"]).arg(folder.path())));
    assert_eq!(rows.0.len(), 10);
    assert!(rows.0.iter().all(|row| row["kind"] == "native" && row["ratio"].is_number() && row["met"].is_null()));
    for (name, figure) in [("fork-again", "copied_mib"), ("save-again", "disk_mib")] {
        assert!(rows.figure(name, figure) * 50.0 < rows.figure(name, &format!("baseline_{figure}")), "{name}");
    }
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn a_cold_row_refuses_a_folder_in_memory() {
    let (status, document) = json_of(&mut bellows("bench restore-working-set --quick --scratch /dev/shm --json"));
    assert!(status == 1 && document["errors"][0].as_str().unwrap().contains("needs a disk"), "{document}");
}

#[test]
fn the_timed_targets_run_beside_their_baselines() {
    let names = "map-2t alloc-2t query-contended map-1t scaling-2t first-touch inflate-ack reclaim-scattered growth \
        query-1t reclaim-parallel";
    let outcome = json_of(&mut bellows(&format!("bench {names} metadata-1t --pin {BRIEFLY}")));
    let (rows, document) = (Rows::new(&outcome), &outcome.1);
    assert!(names.split(' ').all(|name| rows.figure(name, "ratio") > 0.0) && rows.figure("metadata-1t", "value") > 0.0);
    let threads = u64::from(rustix::thread::sched_getaffinity(None).unwrap().count());
    assert!(document["settings"]["pin"] == true && document["host"]["threads"] == threads);
    assert!((1..=threads).contains(&document["host"]["cores"].as_u64().unwrap()));
    assert_eq!(document["version"], env!("CARGO_PKG_VERSION"));
    // A search that passed the holes would touch hundreds of thousands.
    assert_eq!(rows.figure("growth/alloc", "extents"), 1e6);
    assert!(["query", "map", "alloc"].iter().all(|name| rows.figure(&format!("growth/{name}"), "value") < 200.0));
}

#[test]
fn i8_512_vcpus_share_next_to_no_line_and_the_trace_sees_contention() {
    let rows = Rows::new(&json_of(&mut bellows(&format!("bench shared-lines-512 {BRIEFLY}"))));
    assert!(rows.0.iter().all(|row| row["kind"] == "traced" && row["vcpus"] == 512));
    // It is above 0, since epochs advance.
    assert!(rows.figure("shared-lines-512", "value") <= 0.01);
    for variant in ["global-lock", "no-separators", "no-arenas", "no-scalable-counter"] {
        assert!(rows.figure(&format!("shared-lines-512/{variant}"), "value") >= 0.2, "{variant}");
    }
}

#[test]
fn i8_the_whole_path_shares_few_lines_and_the_trace_sees_a_global_lock() {
    let rows = Rows::new(&json_of(&mut bellows(&format!("bench shared-lines-path-512 {BRIEFLY}"))));
    let figure = |name| rows.figure("shared-lines-path-512", name);
    assert!(figure("value") <= 0.05, "{:#?}", rows.0);
    assert!(figure("baseline_hottest_line_per_op") > 2.0 * figure("hottest_line_per_op"), "{:#?}", rows.0);
    // Beside four requests, each page that the drain has taken costs a fault.
    let counts = [figure("operations"), figure("operations") * figure("host_faults_per_op")];
    assert_eq!(counts.map(|count| count.round() as u64), [4 + 256 + 512, 256 + 512].map(|each| 512 * each));
}

#[test]
fn the_model_times_the_serial_steps_of_bellows_and_of_the_host() {
    let rows = Rows::new(&json_of(&mut bellows(&format!("bench serial-share --quick {BRIEFLY}"))));
    assert!(rows.0.len() == 6 && rows.0.iter().all(|row| row["kind"] == "model"));
    for row in &rows.0 {
        let [cores, share] = ["value", "share"].map(|name| row[name].as_f64().unwrap());
        assert!((cores * share - 1.0).abs() < 1e-9, "{row}");
    }
}

#[test]
fn every_sweep_runs_in_every_variant_and_makes_a_page() {
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("<a> & ü.html");
    let rows = Rows::new(&json_of(bellows(&format!("bench sweeps --vcpus 3,1 {BRIEFLY} --html")).arg(&page)));
    let timed: Vec<_> = rows.0.iter().filter(|row| row["kind"] == "native").collect();
    assert_eq!(timed.len(), (15 * 8 + 7) * 2);
    let cores = std::thread::available_parallelism().unwrap().get() as u64;
    for row in timed {
        assert!(row["reclaimer_load"].is_number() && row["ratio"].is_number(), "{row}");
        // A pager runs beside each vCPU that faults.
        let threads = row["vcpus"].as_u64().unwrap() * if row["faults_per_op"].as_f64() > Some(0.01) { 2 } else { 1 };
        assert!(row["oversubscribed"] == true || threads <= cores, "{row}");
        assert!(row["oversubscribed"] == false || threads + 1 > cores, "{row}");
    }
    let faults = |name| rows.figure(name, "faults_per_op");
    let load = |name| rows.figure(name, "reclaimer_load");
    let all_faults = |name| rows.figure(name, "host_faults_per_op");
    assert!(all_faults("local") < 0.1 && all_faults("local/no-lazy-shootdowns") > 0.9, "absorbing skips the faults");
    assert!(rows.figure("unmap-low/finished", "pages_freed_per_op") >= 4.0, "each round ends with a drain");
    assert!(faults("fault-low") < 0.1 && faults("fault-low/no-delegation") > 0.2, "the kernel serves these");
    assert!(faults("map-low") == 0.0 && load("unmap-low") > 0.0);

    let page = std::fs::read_to_string(page).unwrap();
    assert_eq!(page.matches("<svg").count(), 17);
    let places = ["of 4 targets", "<svg", "<table"].map(|part| page.find(part).expect(part));
    assert!(places.is_sorted(), "the summary and the curves come before any table");
    assert!(page.contains("&lt;a&gt; &amp; ü.html") && page.contains("<h2>Method") && page.contains("<h2>Machine"));
    assert!(["<script", "<link", "src=", "href=", "NaN"].iter().all(|part| !page.contains(part)));
}

#[test]
fn the_designs_stand_side_by_side_and_the_trace_tells_them_apart() {
    let folder = tempfile::tempdir().unwrap();
    let rows =
        Rows::new(&json_of(bellows(&format!("bench designs --vcpus 1,3 {BRIEFLY} --html page")).current_dir(&folder)));
    let figures = |name: &str, kind: &str, vcpus: u64| {
        let found = rows.0.iter().filter(|row| row["name"] == name && row["kind"] == kind && row["vcpus"] == vcpus);
        Vec::from_iter(
            found.map(|row| (row["index"].as_str(), row["value"].as_f64().unwrap(), row["baseline"].as_f64().unwrap())),
        )
    };
    let all = Vec::from_iter(Design::ALL.iter().map(|design| Some(design.name())));
    for name in ["index-map", "index-map-large", "index-resize", "index-alloc", "index-query"] {
        assert_eq!(Vec::from_iter(figures(name, "native", 3).iter().map(|row| row.0)), all, "{name}");
    }
    let apart = figures("index-lines", "traced", 512);
    let scaling = Vec::from_iter(apart.iter().filter(|row| row.1 < 0.01).flat_map(|row| row.0));
    assert_eq!((apart.len(), scaling), (all.len(), vec!["skiplist", "radix", "page-table"]));
    for (name, most) in [("refcache", 0.01), ("ldu", 0.15), ("ldu/global-log", 0.25)] {
        let [(None, lines, baseline)] = figures(name, "traced", 512)[..] else { panic!("no one row {name}") };
        assert!(lines < most && baseline >= 0.99, "{name} moves {lines} lines, and its baseline {baseline}");
    }
    assert!(
        ["full", "disjoint", "random"].iter().all(|name| figures(&format!("arrbench-{name}"), "native", 3).len() == 1)
    );
    let page = std::fs::read_to_string(folder.path().join("page")).unwrap();
    assert!(page.contains("</i>page-table-rw</span>") && !page.contains("NaN"));
}

#[test]
fn each_named_index_gets_its_rows_and_only_the_default_has_targets() {
    let flags = format!("--index radix,skiplist,radix --vcpus 2 {BRIEFLY}");
    let rows = Rows::new(&json_of(&mut bellows(&format!("bench map-1t metadata-1t local index-alloc {flags}"))));
    let label = |row: &serde_json::Value| format!("{} {} {}", row["name"], row["index"], !row["met"].is_null());
    let expected = "map-1t skiplist true, map-1t radix false, metadata-1t skiplist true, metadata-1t radix false, \
        local skiplist false, local radix false, local/finished skiplist false, index-alloc skiplist false, \
        index-alloc radix false, index-alloc/no-shortcuts skiplist false";
    assert_eq!(Vec::from_iter(rows.0.iter().map(label)).join(", ").replace('"', ""), expected);
}

#[test]
fn an_interrupted_benchmark_keeps_the_rows_that_it_has() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = bellows("bench map-1t sweeps --repeat 1 --seconds 0.5 --json --html page");
    let child = command.current_dir(&folder).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    eventually("the first row is on the page", || folder.path().join("page").metadata().is_ok());
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    let document: serde_json::Value = serde_json::from_slice(&child.wait_with_output().unwrap().stdout).unwrap();
    assert!(document["rows"][0]["name"] == "map-1t" && document["errors"][0] == "interrupted", "{document}");
    assert!(std::fs::read_to_string(folder.path().join("page")).unwrap().contains("interrupted"));
}

#[test]
fn the_baseline_has_enough_mappings_for_the_most_vcpus() {
    let rows = Rows::new(&json_of(&mut bellows(&format!("bench map-high --vcpus 512 --variants none {BRIEFLY}"))));
    assert!(rows.figure("map-high", "baseline") > 0.0);
}
