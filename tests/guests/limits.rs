//! Linux under a limit, hibernated, and sizing itself.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::{Duration, Instant};

use bellows_tests::{Api, GREETING, Process, Terminal, eventually, tiny_kernel};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::lab::*;
use crate::saved::{OnDisk, Saved, assert_refused, with};

crate::tests![
    i7_a_guest_holds_more_than_its_limit[Userfaultfd],
    a_confined_pager_reads_a_cold_store_and_a_memory_file_through_io_uring[Userfaultfd],
    a_guest_sizes_itself_up_and_down,
    a_program_that_outruns_auto_size_waits_and_is_not_killed,
    i13_a_fork_fits_or_is_refused_and_the_parent_outlives_its_clones[Userfaultfd],
    a_killed_monitor_leaves_no_store[Userfaultfd],
    a_hibernated_guest_wakes_with_its_data_and_is_saved_and_forked_cold[Userfaultfd],
    a_full_store_pauses_the_guest_and_loses_nothing[Userfaultfd],
    people_limit_a_running_guest_and_watch_it[Userfaultfd],
];

/// A size of the whole process, by the host kernel's count.
fn status(guest: &Guest, name: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", guest.console.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}

fn with_memory(mut config: Value, settings: Value) -> Value {
    config["memory"] = with(config["memory"].take(), settings);
    config
}

fn i7_a_guest_holds_more_than_its_limit() {
    let (limit, data) = sized((96, 104), (192, 320));
    let mut guest = Guest::boot(&with_memory(config(1, 512), json!({ "limit_mib": limit, "cold_path": "cold" })));
    guest.shell(&format!("pattern fill /tmp/data {data} && pattern check /tmp/data {data}"));
    let (peak, memory, store) =
        (status(&guest, "VmHWM"), guest.api.get("/memory"), guest.path("cold").metadata().unwrap());
    println!("emulated: the process peaked at {} MiB under a limit of {limit} MiB: {memory}", peak / MIB);
    assert!(peak <= (limit + 24) * MIB && memory["refaulted_bytes"].as_u64() > Some((data - limit) * MIB));
    assert!(store.mode() & 0o777 == 0o600 && store.len() <= 2 * memory["stored_bytes"].as_u64().unwrap());
    let over_the_store = json!({ "snapshot_path": "state", "mem_file_path": "cold", "pause": true });
    assert_refused(&guest, "PUT /snapshot/create", over_the_store, "cold store");
    guest.api.send("PUT /actions", json!({ "action_type": "Stop" }));
    assert!(guest.console.wait().success() && !guest.path("cold").exists());
}

/// The reads that have ended in the monitor's rings, by the host kernel's count.
fn ring_reads(guest: &Guest) -> u64 {
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", guest.console.id())).unwrap();
    let about = String::from_iter(descriptors.filter_map(|entry| fs::read_to_string(entry.unwrap().path()).ok()));
    about
        .lines()
        .filter_map(|line| line.strip_prefix("CqTail:"))
        .map(|count| count.trim().parse::<u64>().unwrap())
        .sum()
}

fn a_confined_pager_reads_a_cold_store_and_a_memory_file_through_io_uring() {
    // Neither 9p nor a tmpfs suits a ring.
    let disk = OnDisk::new();
    let hibernate = |guest: &Guest| assert_eq!(guest.api.call("PUT /memory/hibernate", "").0, 200);

    let mut guest = Guest::boot(&with_memory(config(1, 128), json!({ "cold_path": disk.folder.path() })));
    guest.shell("pattern fill /tmp/data 8");
    hibernate(&guest);
    guest.shell("pattern check /tmp/data 8");
    assert!(ring_reads(&guest) > 0);
    let saved = Saved::at(&disk.folder, "saved");
    guest.api.send("PUT /snapshot/create", saved.create(json!({ "pause": true })));
    drop(guest);

    let mut guest = saved.restore("managed", json!({}));
    guest.shell("pattern check /tmp/data 8");
    assert!(ring_reads(&guest) > 0);
    hibernate(&guest);
    guest.shell("pattern check /tmp/data 8");
}

fn a_guest_sizes_itself_up_and_down() {
    let mut config = with_memory(config(1, 256), json!({ "auto_size": true }));
    config["boot-source"] = boot_source("init_on_alloc=0");
    config["memory-hotplug"] = json!({ "total_size_mib": 1536, "block_size_mib": sized(16, 2) });
    config["balloon"] =
        json!({ "amount_mib": 0, "deflate_on_oom": true, "stats_polling_interval_s": 2, "free_page_reporting": true });
    // A failure then shows the readings that the governor went by.
    let mut guest = Guest::boot_with(&config, |mut command| {
        command.args(["--level", "trace", "--module", "bellows_vmm::vm::sizing"]);
        command
    });
    eventually("the drivers are up", || guest.api.get("/memory")["drivers_ready"] == true);
    assert_refused(&guest, "PATCH /hotplug/memory", json!({ "requested_size_mib": 128 }), "sizes itself");
    // At rest once the guest has reported what its boot has freed.
    let (mut idle, mut polls) = (0, 0);
    eventually("the guest is idle", || {
        let before = std::mem::replace(&mut idle, guest.host_bytes());
        polls = if before.abs_diff(idle) < MIB { polls + 1 } else { 0 };
        polls > 50
    });
    assert_eq!(guest.api.figure("plugged_bytes"), 256 * MIB);

    // At full speed.
    let bulk = sized(384, 1024);
    guest.shell(&format!("pattern fill /tmp/first 16 && pattern fill /tmp/bulk {bulk} && pattern fill /tmp/last 16"));
    // It acts on statistics a tick after it has asked for them, which on a quick host may be after the files have gone.
    let (mut most, mut since) = (0, Instant::now());
    eventually("the governor has answered all of that", || {
        if std::mem::replace(&mut most, guest.api.figure("target_bytes")) != most {
            since = Instant::now();
        }
        since.elapsed() > Duration::from_secs(2)
    });
    assert!(guest.api.figure("plugged_bytes") > bulk * MIB);
    guest.shell(
        "pattern check /tmp/first 16 && pattern check /tmp/last 16 && grep 'oom_kill 0' /proc/vmstat && rm /tmp/*",
    );
    let mut size = most;
    eventually("it is back at its boot size and near its idle memory", || {
        let before = std::mem::replace(&mut size, guest.api.figure("target_bytes"));
        assert!(size <= before, "it has grown again");
        guest.api.figure("plugged_bytes") == 256 * MIB && guest.host_bytes() <= idle + idle / 5
    });
    println!(
        "emulated: it grew to {} MiB; on the host {} MiB idle, and {} MiB afterwards",
        most / MIB,
        idle / MIB,
        guest.host_bytes() / MIB
    );
}

fn a_program_that_outruns_auto_size_waits_and_is_not_killed() {
    let folder = scratch();
    let mut guest = Process::spawn(run(&folder, "--max-memory 1G --auto-size -- sh"));
    guest.shell("dd if=/dev/zero of=/dev/null bs=170M count=1 2>/dev/null");

    // Without the balloon's statistics no memory comes, so the allocation wins the race on any host.
    let api = Api::connect(&folder.path().join("vm1.sock"));
    guest.shell("cd /sys/bus/virtio/drivers/virtio_balloon && balloon=$(echo virtio*) && echo $balloon >unbind");
    let size = api.figure("plugged_bytes");
    guest.shell(&format!("dd if=/dev/zero of=/dev/null bs={size} count=1 2>/dev/null & true"));
    guest.shell("until grep -q over_high /proc/$!/stack; do kill -0 $! || exit; usleep 200000; done");
    assert_eq!(api.figure("plugged_bytes"), size);
    guest.shell("echo $balloon >bind && wait $! && grep 'oom_kill 0' /proc/vmstat");

    api.send("PATCH /memory", json!({ "auto_size": false }));
    guest.shell("mount -t cgroup2 none /sys/fs/cgroup && cd /sys/fs/cgroup/bellows");
    guest.shell("until grep -q max memory.high; do usleep 200000; done");
    // The agent has stopped looking, and must be told.
    api.send("PATCH /memory", json!({ "auto_size": true }));
    guest.shell("while grep -q max memory.high; do usleep 200000; done");
}

/// A guest that costs no boot, and has `mib` of data: its initrd.
fn tiny_guest(folder: &tempfile::TempDir, mib: u64, flags: &str) -> std::process::Command {
    fs::write(folder.path().join("kernel"), tiny_kernel(false)).unwrap();
    fs::write(folder.path().join("initrd"), noise(mib * MIB)).unwrap();
    bellows(folder, &format!("run --kernel kernel --initrd initrd --memory 128M {flags}"))
}

fn i13_a_fork_fits_or_is_refused_and_the_parent_outlives_its_clones() {
    let (cgroup, folder) = (Cgroup::new("fork"), scratch());
    let allow = |bytes: u64| fs::write(cgroup.0.join("memory.max"), bytes.to_string()).unwrap();
    let kills = || {
        let events = fs::read_to_string(cgroup.0.join("memory.events")).unwrap();
        events.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse::<u64>().ok()).unwrap()
    };
    let fork = |words: &str| {
        let done = bellows(&folder, &format!("fork {words}")).output().unwrap();
        (done.status.success(), String::from_utf8(done.stderr).unwrap())
    };
    let mut parent = Process::spawn(cgroup.holding(tiny_guest(&folder, 48, "--limit 64M")));
    parent.expect(GREETING);
    let api = Api::connect(&folder.path().join("vm1.sock"));
    // The image does not fit, nor the clones' processes.
    for words in ["--id vm1 --limit none", "--id vm1 --count 30"] {
        allow(96 * MIB);
        let (is_done, said) = fork(words);
        assert!(!is_done && said.contains("the fork does not fit into memory"), "{words}: {said}");
        eventually("only the monitor and its broker are left", || cgroup.processes() == 2);
        assert_eq!(api.get("/")["state"], "Running");
    }
    assert_eq!(kills(), 0);
    allow(144 * MIB);

    for words in ["--id vm1 --limit none", "--id vm2"] {
        let (is_done, said) = fork(words);
        assert!(is_done, "{words}: {said}");
        allow(256 * MIB);
    }
    // The youngest goes first, although it has the least memory of its own. Only the order is ours: the kernel goes on
    // killing until a victim's memory is back, which may take several of them.
    let earlier = scores_of_killed_monitors().len();
    // The cut grows until the kernel can no longer reclaim it.
    let mut cut = 0;
    eventually("two monitors have been killed", || {
        cut += MIB / 16;
        allow(cgroup.figure("memory.current") - cut);
        allow(256 * MIB);
        scores_of_killed_monitors().len() >= earlier + 2
    });
    assert_eq!(scores_of_killed_monitors()[earlier..][..2], ["1000", "700"]);
}

/// The `oom_score_adj` of each process but a broker that the kernel has killed for want of memory, in turn.
fn scores_of_killed_monitors() -> Vec<String> {
    let log = Command::new("/proc/1/root/bin/busybox").arg("dmesg").output().unwrap().stdout;
    let log = String::from_utf8_lossy(&log);
    let kills = log.lines().filter_map(|line| line.split_once("Killed process ")?.1.split_once(' '));
    let mut kills = Vec::from_iter(kills.filter(|(_, about)| !about.contains("broker")));
    kills.dedup_by_key(|(pid, _)| *pid);
    kills.iter().map(|(_, about)| about.rsplit_once("oom_score_adj:").unwrap().1.into()).collect()
}

fn a_killed_monitor_leaves_no_store() {
    let folder = scratch();
    let mut guest = Process::spawn(tiny_guest(&folder, 2, "--cold-path cold"));
    guest.expect(GREETING);
    assert!(bellows(&folder, "hibernate").status().unwrap().success());
    let (stored, data) = (fs::read(folder.path().join("cold")).unwrap(), noise(2 * MIB));
    assert!(stored.len() > data.len() && !stored.windows(16).any(|bytes| *bytes == data[4096..][..16]));
    guest.signal(Signal::KILL);
    eventually("the store has gone", || !folder.path().join("cold").exists());
}

fn a_hibernated_guest_wakes_with_its_data_and_is_saved_and_forked_cold() {
    let (folder, mut config) = (scratch(), with_balloon(config(1, 192)));
    // It would otherwise touch each page before the balloon gets it.
    config["boot-source"] = boot_source("init_on_alloc=0");
    fs::write(folder.path().join("disk"), vec![0; 8 * MIB as usize]).unwrap();
    config["drives"] =
        json!([{ "drive_id": "disk", "is_root_device": false, "path_on_host": folder.path().join("disk") }]);
    let mut guest = Guest::boot(&config);
    guest.shell("pattern fill /tmp/data 48 && pattern fill /tmp/file 4 && pattern fill /tmp/gone 16");
    let hibernate =
        |guest: &Guest| assert!(bellows(&guest.folder, "hibernate --api-sock api").status().unwrap().success());
    hibernate(&guest);
    let at_once = status(&guest, "VmRSS");
    std::thread::sleep(std::time::Duration::from_secs(3));
    let (later, own) = (status(&guest, "VmRSS"), status(&guest, "RssAnon"));
    println!(
        "emulated: hibernated, the process has {} KiB, and 3 s later {}, of which {} are not code",
        at_once >> 10,
        later >> 10,
        own >> 10
    );
    assert!(at_once < 16 * MIB && later < 16 * MIB && guest.api.figure("cold_bytes") > 100 * MIB);

    let saved = Saved::at(&folder, "cold");
    guest.api.send("PUT /snapshot/create", saved.create(json!({ "live": true })));
    let [own_disk, saved_disk] = ["copy", "saved"].map(|name| {
        fs::copy(folder.path().join("disk"), folder.path().join(name)).unwrap();
        json!({ "drive_overrides": [{ "drive_id": "disk", "path_on_host": folder.path().join(name) }] })
    });
    let place = json!({ "api_sock": folder.path().join("clone.sock"), "console_sock": folder.path().join("clone.console"), "limit_mib": 64 });
    assert_eq!(guest.api.call("PUT /fork", &json!({ "api_socks": [with(place, own_disk)] }).to_string()).0, 200);
    assert!(guest.api.figure("resident_bytes") < 16 * MIB);

    // The disk reads from pages of the guest's cache that are cold by then, and the balloon takes such pages.
    guest.shell("exec 3</dev/vda && dd if=/tmp/file of=/dev/vda bs=4M 2>/dev/null && rm /tmp/gone");
    hibernate(&guest);
    // Before any input, which would bring the deleted file's pages back. Only the balloon lowers this sum.
    let unclaimed = |guest: &Guest| {
        let now = guest.api.get("/memory");
        now["cold_bytes"].as_u64().unwrap() + now["refaulted_bytes"].as_u64().unwrap()
    };
    let before = unclaimed(&guest);
    guest.ask_balloon(48);
    guest.settle();
    let taken = before.saturating_sub(unclaimed(&guest));
    println!("emulated: the balloon has taken {} MiB of cold pages", taken / MIB);
    assert!(taken > 8 * MIB);
    guest.shell("sync");
    guest.shell("dd if=/dev/vda of=/tmp/file bs=1M count=4 iflag=direct 2>/dev/null && pattern check /tmp/file 4");
    guest.shell("pattern check /tmp/data 48");
    drop(guest);

    let mut clone = Process::spawn(bellows(&folder, "attach --id clone"));
    clone.shell("pattern check /tmp/data 48");
    let api = Api::connect(&folder.path().join("clone.sock"));
    assert!(api.figure("private_bytes") < 64 * MIB && api.figure("limit_mib") == 64);
    api.send("PUT /actions", json!({ "action_type": "Stop" }));
    saved.restore("auto", saved_disk).shell("pattern check /tmp/data 48");
}

fn a_full_store_pauses_the_guest_and_loses_nothing() {
    let small = Tmpfs::new("32m");
    let mut guest = Guest::boot(&with_memory(config(2, 256), json!({ "limit_mib": 112, "cold_path": small.path() })));
    let stall = |guest: &Guest| guest.api.get("/memory")["stall"].as_str().map(String::from);
    // Once there is space again, and once the limit is raised.
    let remedies: [&dyn Fn(&Guest); 2] =
        [&|_| small.resize("64m"), &|guest| guest.api.send("PATCH /memory", json!({ "limit_mib": 240 }))];
    guest.console.send("pattern fill /tmp/data 144; echo \"<filled>$?\"\n");
    for remedy in remedies {
        guest.console.expect_message("the guest is paused, since the cold store is full (No space left on device");
        // The first stalls may end by themselves, when a pager gives up its stock or a segment falls empty. All of that is
        // over within a second of the guest's last fault.
        let (mut faults, mut since) = (0, Instant::now());
        eventually("the stall lasts", || {
            if std::mem::replace(&mut faults, guest.api.figure("faults")) != faults || stall(&guest).is_none() {
                since = Instant::now();
            }
            since.elapsed() > Duration::from_secs(2)
        });
        guest.console.skip_messages();
        let (memory, evicted) = (guest.api.get("/memory"), guest.api.figure("evicted_bytes"));
        assert!(stall(&guest).unwrap().contains("is full") && guest.api.get("/")["state"] == "Paused");
        assert!(memory["resident_bytes"].as_u64().unwrap() + memory["staged_bytes"].as_u64().unwrap() <= 112 * MIB);
        // This is no pause that a client could rely on.
        assert_eq!(guest.api.get("/")["resumes_by_itself"], true);
        assert_refused(&guest, "PATCH /vm", json!({ "state": "Paused" }), "is full");
        assert_refused(
            &guest,
            "PUT /snapshot/create",
            Saved::at(&guest.folder, "a").create(json!({ "pause": true })),
            "is full",
        );
        remedy(&guest);
        eventually("the guest goes on", || {
            stall(&guest).is_none() || guest.api.figure("evicted_bytes") > evicted + 16 * MIB
        });
    }
    guest.console.expect("<filled>0");
    guest.shell("pattern check /tmp/data 144");
    assert_eq!(guest.api.get("/")["state"], "Running");
    // A stall that begins in a pause does not make that last.
    guest.console.skip_messages();
    guest.set_state("Paused");
    guest.api.send("PATCH /memory", json!({ "limit_mib": 64 }));
    guest.console.expect_message("the guest is paused");
    assert!(guest.api.get("/")["resumes_by_itself"].is_null());
    ["Paused", "Resumed"].into_iter().for_each(|state| guest.set_state(state));
    guest.api.send("PATCH /memory", json!({ "limit_mib": 240 }));
    guest.shell("true");
    guest.api.send("PUT /snapshot/create", Saved::at(&guest.folder, "a").create(json!({ "pause": true })));
    // It can be ended while it waits for pages.
    guest.console.skip_messages();
    guest.console.send("pattern check /tmp/data 144\n");
    guest.api.send("PATCH /memory", json!({ "limit_mib": 64 }));
    guest.console.expect_message("the guest is paused");
    guest.console.signal(Signal::TERM);
    assert!(!guest.console.wait().success() && !guest.path("api").exists());
}

fn people_limit_a_running_guest_and_watch_it() {
    let folder = scratch();
    let mut guest = Process::spawn(run(&folder, "--max-memory 512M -- sh"));
    guest.shell("pattern fill /tmp/data 16");
    let said = |words: &str| {
        let done = bellows(&folder, words).output().unwrap();
        String::from_utf8([done.stdout, done.stderr].concat()).unwrap()
    };
    assert!(said("resize 416M").contains("-> 416 MiB"));
    assert!(said("resize --limit 1M").contains("choose 2 to"));
    assert!(said("resize --limit 64M").contains("limit 64 MiB; on the host"));
    let api = Api::connect(&folder.path().join("vm1.sock"));
    eventually("the guest is asked for what it can spare", || api.figure("ballooned_bytes") > 128 * MIB);
    assert!(said("fork --limit 1M").starts_with("bellows: the limit (limit_mib) cannot be 1 MiB"));
    assert!(said("status").contains("is borrowed for the limit"));
    assert!(said("status").contains("limit       64 MiB") && api.figure("resident_bytes") < 64 * MIB);

    let (terminal, mut top) = Terminal::spawn(&bellows(&folder, "top --interval 0.2"));
    ["vm1", "Guest-physical", "pager"].into_iter().for_each(|word| _ = top.expect(word));
    top.send("q");
    assert!(top.wait().success() && terminal.is_as_found());
    let plain = said("top --interval 0.2");
    assert!(["vm1", "running", "█", "▒", "oo", "··", "balloon"].iter().all(|part| plain.contains(part)), "{plain}");
    let (mut socket, mut metrics) = (UnixStream::connect(folder.path().join("vm1.sock")).unwrap(), String::new());
    socket
        .write_all(b"GET /memory/metrics HTTP/1.0\r\n\r\n")
        .and_then(|()| socket.read_to_string(&mut metrics))
        .unwrap();
    let limit = format!("\nbellows_memory_limit_bytes{{vm=\"vm1\"}} {}\n", 64 * MIB);
    assert!(metrics.contains("Content-Type: text/plain; version=0.0.4") && metrics.contains(&limit), "{metrics}");

    assert!(said("resize --auto-size").contains("sizes itself") && said("resize 256M").contains("--auto-size off"));
    // What runs already is held back too, and the guest gets its own setting back afterwards.
    guest.shell("until grep -q bellows /proc/$$/cgroup; do usleep 200000; done; grep 1 /proc/sys/vm/overcommit_memory");
    said("resize --limit none --auto-size off");
    guest.shell("until grep 0 /proc/sys/vm/overcommit_memory; do usleep 200000; done");
    eventually("the guest has its memory back", || api.figure("ballooned_bytes") == 0);
    guest.shell("pattern check /tmp/data 16");
}
