//! Saves and restores of Linux.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Instant;

use bellows_tests::{Api, Process, TIMEOUT, Terminal, eventually};
use rustix::process::Signal;
use serde_json::json;

use crate::lab::*;
use crate::saved::{Saved, assert_refused, paging_in_memory};

crate::tests![
    data_holds_through_inflates_diffs_and_saves_over_the_file_in_use[Userfaultfd],
    memory_that_the_host_has_swapped_out_is_saved,
    a_save_that_fails_or_is_killed_leaves_the_earlier_one,
    people_save_inspect_and_restore_with_a_working_set[Userfaultfd],
];

const CHECK: &str = "pattern check /tmp/kept 8";
const DIFF: &str = "Diff";
const FULL: &str = "Full";

fn mappings(guest: &Guest) -> usize {
    let maps = fs::read_to_string(format!("/proc/{}/maps", guest.console.id())).unwrap();
    maps.lines().filter(|line| line.contains(".memory")).count()
}

/// Each generation starts from the one file that all of them are merged into.
fn data_holds_through_inflates_diffs_and_saves_over_the_file_in_use() {
    let (folder, mut config) = (scratch(), elastic(config(1, 160)));
    config["machine-config"]["track_dirty_pages"] = true.into();
    let (mut guest, [base, diff, full]) =
        (Guest::boot(&config), ["base", "diff", "full"].map(|name| Saved::at(&folder, name)));
    guest.shell("pattern fill /tmp/kept 8 && pattern fill /tmp/0 8");
    assert_refused(&guest, "PUT /snapshot/create", base.create(json!({})), "only a paused one");
    guest.set_state("Paused");
    let resident = guest.api.figure("resident_bytes");
    base.write(&guest, FULL);
    assert_eq!(base.memory.metadata().unwrap().len(), (160 + 128) * MIB);
    assert!(base.on_disk() <= resident + MIB && guest.api.figure("resident_bytes") <= resident + MIB);
    guest.set_state("Resumed");

    for (round, (paging, mode)) in (1..).zip([("kernel", "file"), ("managed", "managed"), ("auto", paging_in_memory())])
    {
        guest.ask_hotplug(if round % 2 == 1 { 32 } else { 0 });
        guest.ask_balloon(if round % 2 == 1 { 24 } else { 0 });
        guest.shell(&format!("pattern check /tmp/{0} 8 && rm /tmp/{0} && pattern fill /tmp/{round} 8", round - 1));
        guest.reach_target();
        assert_eq!(mappings(&guest), if round == 2 { 2 } else { 0 });
        // The save finds the balloon on its way.
        guest.ask_balloon(12);
        guest.set_state("Paused");
        base.write(&guest, DIFF);
        full.write(&guest, FULL);
        assert!(base.has_the_memory_of(&full), "the diff of round {round} is incomplete");

        let mut next = base.restore(paging, json!({ "track_dirty_pages": true }));
        assert_eq!(next.api.get("/memory")["paging"], mode);
        guest.set_state("Resumed");
        guest.shell(CHECK);
        next.reach_target();
        assert_eq!(
            next.shell(&format!("{CHECK} && dmesg | grep -c 'reseeded due to virtual machine fork'")),
            round.to_string()
        );
        guest = next;
    }

    // A diff in a file of its own is small, and is refused until all of it is merged.
    let sibling = &mut base.restore("auto", json!({}));
    guest.shell("pattern fill /tmp/last 2");
    guest.set_state("Paused");
    diff.write(&guest, DIFF);
    assert!(diff.on_disk() < full.on_disk() / 3, "{} of {} bytes", diff.on_disk(), full.on_disk());
    let (merged, mut next) = (Saved { state: diff.state.clone(), ..full.clone() }, Guest::unstarted(|command| command));
    assert_refused(&next, "PUT /snapshot/load", diff.load(json!({})), "a diff alone");
    assert_refused(&next, "PUT /snapshot/load", merged.load(json!({})), "has not been merged");
    diff.lay_over(&full, 20);
    assert_refused(&next, "PUT /snapshot/load", merged.load(json!({})), "half merged");
    diff.lay_over(&full, usize::MAX);
    let deprecated =
        json!({ "snapshot_path": merged.state, "mem_file_path": merged.memory, "enable_diff_snapshots": true });
    next.api.send("PUT /snapshot/load", deprecated);
    assert_eq!(next.api.get("/")["state"], "Paused");
    next.set_state("Resumed");
    next.shell("pattern check /tmp/last 2");

    // Both still run from the file that this replaces, and a diff knows that it does not belong there.
    assert_refused(
        &guest,
        "PUT /snapshot/create",
        base.create(json!({ "snapshot_type": DIFF })),
        "not what the last save",
    );
    base.write(&guest, FULL);
    guest.set_state("Resumed");
    [&mut guest, sibling].into_iter().for_each(|guest| _ = guest.shell(&format!("{CHECK} && pattern check /tmp/3 8")));
}

/// With a pager of ours the page table knows those pages, and without one `mincore` would call them absent.
fn memory_that_the_host_has_swapped_out_is_saved() {
    let (folder, cgroup) = (scratch(), Cgroup::new("swapped"));
    fs::write(folder.path().join("swap"), vec![0; 96 * MIB as usize]).unwrap();
    let swap = format!("losetup /dev/loop0 {}/swap", folder.path().display());
    [&swap, "mkswap /dev/loop0", "swapon /dev/loop0"].into_iter().for_each(busybox);
    let push_out = |guest: &Guest, saved: &Saved| {
        guest.set_state("Paused");
        // It fails when there is nothing more to take.
        let _ = fs::write(cgroup.0.join("memory.reclaim"), "200M");
        assert!(cgroup.figure("memory.swap.current") > 8 * MIB);
        saved.write(guest, FULL);
    };
    let [first, second] = ["first", "second"].map(|name| Saved::at(&folder, name));
    let mut guest = Guest::boot_with(&config(1, 128), |command| cgroup.holding(command));
    guest.shell("pattern fill /tmp/kept 8");
    push_out(&guest, &first);

    guest = Guest::unstarted(|command| cgroup.holding(command));
    guest.api.send("PUT /snapshot/load", first.load(json!({})));
    guest.shell("pattern fill /tmp/more 12");
    push_out(&guest, &second);
    second.restore("auto", json!({})).shell(&format!("{CHECK} && pattern check /tmp/more 12"));
    drop(guest);
    ["swapoff /dev/loop0", "losetup -d /dev/loop0"].into_iter().for_each(busybox);
}

fn a_save_that_fails_or_is_killed_leaves_the_earlier_one() {
    let (folder, mut guest) = (Tmpfs::new("50%"), Guest::boot(&config(1, 128)));
    let saved = Saved::at(&folder, "only");
    let files = || fs::read_dir(folder.path()).unwrap().count();
    guest.shell("pattern fill /tmp/kept 8");
    guest.api.send("PUT /snapshot/create", saved.create(json!({ "pause": true })));

    folder.resize(&(saved.on_disk() + 4 * MIB).to_string());
    for how in [json!({ "pause": true }), json!({ "live": true })] {
        assert_refused(&guest, "PUT /snapshot/create", saved.create(how), "No space left");
        guest.shell(CHECK);
        assert_eq!(files(), 2);
    }
    folder.resize("1g");
    // A guest on another emulated host may run from a file of this machine, so no diff goes into that.
    let (shared, file) = (tempfile::tempdir().unwrap(), |saved: &Saved| saved.memory.metadata().unwrap().ino());
    let outside = Saved::at(&shared, "outside");
    let files_after = [FULL, DIFF].map(|kind| {
        guest.api.send("PUT /snapshot/create", outside.create(json!({ "snapshot_type": kind, "pause": true })));
        file(&outside)
    });
    assert_ne!(files_after[0], files_after[1]);
    let kill_in = |guest: Guest, body: serde_json::Value, has_begun: &dyn Fn() -> bool| {
        let _call = Api::begin(&guest.path("api"), "PUT /snapshot/create", &body);
        let start = Instant::now();
        while !has_begun() {
            assert!(start.elapsed() < TIMEOUT, "the save was never seen under way");
            std::thread::yield_now();
        }
        guest.console.signal(Signal::KILL);
        eventually("the broker has removed the unfinished files", || files() == 2);
    };
    guest.shell("rm /tmp/kept");
    let draft = Saved { memory: saved.memory.with_added_extension("partial"), ..saved.clone() };
    kill_in(guest, saved.create(json!({ "live": true })), &|| draft.memory.exists() && draft.on_disk() > MIB);

    let mut guest = saved.restore("auto", json!({}));
    guest.shell(CHECK);
    // One that is killed between its two renames has left the new state beside the old.
    let (old_state, other) = (fs::read(&saved.state).unwrap(), Saved::at(&folder, "other"));
    guest.shell("touch /tmp/newer");
    guest.api.send("PUT /snapshot/create", saved.create(json!({ "pause": true })));
    fs::rename(&saved.state, &other.state).and(fs::write(&saved.state, old_state)).unwrap();
    let mut next = Guest::unstarted(|command| command);
    assert_refused(&next, "PUT /snapshot/load", saved.load(json!({})), "belongs to another snapshot");
    fs::rename(&other.state, saved.state.with_added_extension("next")).unwrap();
    let elsewhere = json!({ "pause": true, "mem_file_path": "/absent/memory" });
    assert_refused(&guest, "PUT /snapshot/create", saved.create(elsewhere), "/absent/memory");
    next.api.send("PUT /snapshot/load", saved.load(json!({})));
    next.shell("test -e /tmp/newer");
    assert_eq!(files(), 2);
}

fn people_save_inspect_and_restore_with_a_working_set() {
    let folder = scratch();
    let say = |words: &str| {
        let done = bellows(&folder, words).output().unwrap();
        (done.status.success(), String::from_utf8([done.stdout, done.stderr].concat()).unwrap())
    };
    let expect = |words: &str, works: bool, says: &str| {
        let said = say(words);
        assert!(said.0 == works && said.1.contains(says), "`{words}` said: {}", said.1);
    };
    let faults = || {
        let memory = &serde_json::from_str::<serde_json::Value>(&say("status --json").1).unwrap()["memory"];
        [&memory["faults"], &memory["kvm"]["ept_faults"]].map(|count| count.as_u64().unwrap())
    };
    fs::write(folder.path().join("disk"), noise(MIB)).unwrap();
    let (_terminal, mut shell) = Terminal::spawn(&run(&folder, "--disk disk --no-root -- sh"));
    shell.quieten_shell();
    shell.shell("pattern fill /tmp/kept 8");
    expect("snapshot --live --no-disks earlier", true, "does not hold the disk");
    shell.shell(&format!("{CHECK} && echo mark | dd of=/dev/vda conv=fsync"));
    expect("snapshot --stop saved", true, "saved ");
    assert_eq!(shell.wait().code(), Some(125));
    expect("inspect --verify saved", true, "verified");
    expect("restore earlier", false, "has changed since the snapshot");

    let mut recorded = Process::spawn(bellows(&folder, "restore saved --record 600"));
    recorded.shell(&format!("{CHECK} && head -c 4 /dev/vda | grep mark"));
    let unaided = faults();
    recorded.send("exit 7\n");
    recorded.expect_message("recorded a working set");
    assert_eq!(recorded.wait().code(), Some(7));

    let mut aided = Process::spawn(bellows(&folder, "restore saved --paging managed"));
    aided.shell(CHECK);
    let [trapped, in_kvm] = faults();
    println!("{trapped} trapped faults and {in_kvm} of KVM's, against {unaided:?}");
    assert!(trapped < unaided[0] / 4);
    // Only from this version on can KVM map pages ahead of the guest.
    assert_eq!(in_kvm < unaided[1] / 3, crate::conditions::linux() >= (6, 11));
    expect("stop", true, "");
    assert!(aided.wait().success());

    // Each of these needs the blocks back that the restore has lent to the host's cache.
    let memory_file = folder.path().join("saved/memory");
    for (words, says) in
        [("snapshot --live later", "saved "), ("hibernate", ""), ("resize --limit 96M", "limit 96 MiB")]
    {
        let mut aided = Process::spawn(bellows(&folder, "restore saved --paging managed"));
        aided.shell("pattern fill /tmp/new 4");
        let pid = aided.id();
        let is_mapped =
            || fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().contains(memory_file.to_str().unwrap());
        assert!(is_mapped());
        expect(words, true, says);
        assert!(!is_mapped());
        aided.shell(&format!("{CHECK} && pattern check /tmp/new 4"));
        expect("stop", true, "");
        assert!(aided.wait().success());
    }
    let mut later = Process::spawn(bellows(&folder, "restore later"));
    later.shell(&format!("{CHECK} && pattern check /tmp/new 4"));
    expect("stop", true, "");
    assert!(later.wait().success());

    let inside = |name: &str| folder.path().join("saved").join(name);
    let tracked = json!({ "working_set_path": inside("working-set"), "track_dirty_pages": true, "resume_vm": false });
    let (guest, diff) = (
        Saved { state: inside("state"), memory: inside("memory") }.restore("managed", tracked),
        Saved::at(&folder, "diff"),
    );
    diff.write(&guest, "Diff");
    assert!(diff.on_disk() < MIB, "a guest that has not run has a diff of {} bytes", diff.on_disk());
}
