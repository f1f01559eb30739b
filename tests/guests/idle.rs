//! An idle guest's threads end, and its devices work on whether or not the host gives it new ones.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;
use std::time::{Duration, Instant};

use bellows_tests::{Process, eventually};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use serde_json::json;

use crate::lab::*;

crate::tests![
    an_idle_guest_gives_up_its_threads_and_works_on_where_the_host_refuses_new_ones,
    i9_an_unread_console_holds_up_no_device_where_the_host_refuses_threads,
    nothing_polls_an_idle_guest_and_all_that_rests_goes_on_when_it_is_needed[Userfaultfd],
];

/// How the names of the threads start that stay.
const STAYING: [&str; 9] = ["bellows", "signals", "api", "dispatcher", "standby", "fc_vcpu", "pager", "digest", "kvm-"];

fn await_rest(monitor: &Process) {
    let busy = || {
        let all = threads(monitor).into_iter().map(|(name, _)| name);
        Vec::from_iter(all.filter(|name| !STAYING.iter().any(|start| name.starts_with(start))))
    };
    eventually(std::fmt::from_fn(|out| write!(out, "{:?} have ended", busy())), || busy().is_empty());
}

fn an_idle_guest_gives_up_its_threads_and_works_on_where_the_host_refuses_new_ones() {
    let (cgroup, folder, mut config) = (Cgroup::new("idle"), scratch(), elastic(config(1, 192)));
    let drive = |engine: &str| {
        let path = folder.path().join(engine);
        fs::write(&path, vec![0; 2 * MIB as usize]).unwrap();
        json!({ "drive_id": engine, "path_on_host": path, "is_root_device": false, "io_engine": engine })
    };
    (config["drives"], config["entropy"]) = (json!([drive("Sync"), drive("Async")]), json!({}));
    config["network-interfaces"] = json!([{ "iface_id": "n", "host_dev_name": "idle0" }]);
    config["vsock"] = json!({ "guest_cid": 3, "uds_path": "vsock" });
    let mut guest = Guest::boot_with(&config, |command| cgroup.holding(command));
    eventually("the drivers are up", || guest.api.get("/memory")["drivers_ready"] == true);

    for (round, most_threads) in [(1, "max"), (2, "1")] {
        await_rest(&guest.console);
        fs::write(cgroup.0.join("pids.max"), most_threads).unwrap();

        for (device, image) in [("vda", "Sync"), ("vdb", "Async")] {
            guest.shell(&format!("echo round {round} | dd of=/dev/{device} conv=fsync"));
            assert!(fs::read(folder.path().join(image)).unwrap().starts_with(format!("round {round}").as_bytes()));
        }
        assert_eq!(guest.shell("head -c 8192 /dev/hwrng | wc -c"), "8192");
        guest.shell("pattern fill /tmp/data 8 && pattern fill /tmp/more 24 && rm /tmp/more");
        guest.set_state("Paused");
        guest.set_state("Resumed");
        guest.ask_balloon(16 * round);
        guest.ask_hotplug(8 * round);
        guest.settle();
        guest.shell("pattern check /tmp/data 8");
    }
}

fn i9_an_unread_console_holds_up_no_device_where_the_host_refuses_threads() {
    let (cgroup, folder, mut config) = (Cgroup::new("unread"), scratch(), config(1, 128));
    let [disk, console] = ["disk", "console"].map(|name| folder.path().join(name));
    fs::write(&disk, vec![0; MIB as usize]).unwrap();
    config["drives"] = json!([{ "drive_id": "d", "path_on_host": disk, "is_root_device": false }]);
    fs::write(folder.path().join("config"), config.to_string()).unwrap();
    mknodat(CWD, &console, FileType::Fifo, Mode::RWXU, 0).unwrap();
    let mut unread = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(console).unwrap();
    let mut command = Command::new("sh");
    command
        .current_dir(&folder)
        .args(["-c", r#"exec "$0" --no-api --config-file config >console"#])
        .arg(shelved("bellows"));
    let mut monitor = Process::spawn(cgroup.holding(command));
    let write = |monitor: &mut Process, word: &str| {
        monitor.send(&format!("echo {word} | dd of=/dev/vda conv=fsync\n"));
        eventually("the guest has written", || fs::read(&disk).unwrap().starts_with(word.as_bytes()));
    };
    write(&mut monitor, "first");
    await_rest(&monitor);

    fs::write(cgroup.0.join("pids.max"), "1").unwrap();
    while unread.write(b"x").is_ok() {}
    monitor.send("echo stuck\n");
    let waits = |(_, task): (_, std::path::PathBuf)| {
        fs::read_to_string(task.join("wchan")).is_ok_and(|it| it.contains("pipe_write"))
    };
    eventually("the output waits for its reader", || threads(&monitor).into_iter().any(waits));
    write(&mut monitor, "second");
}

/// Until none of the monitor's threads but the vCPUs has run for longer than any of its ticks takes.
fn await_silence(monitor: &Process) {
    let switches = || {
        let others =
            threads(monitor).into_iter().filter(|(name, _)| !name.starts_with("fc_vcpu") && !name.starts_with("kvm-"));
        let status = |task: std::path::PathBuf| fs::read_to_string(task.join("status")).unwrap_or_default();
        let count = |text: String| String::from_iter(text.lines().filter(|line| line.contains("ctxt_switches")));
        Vec::from_iter(others.map(|(name, task)| (name, count(status(task)))))
    };
    let (mut seen, mut since) = (switches(), Instant::now());
    eventually(std::fmt::from_fn(|out| write!(out, "these are silent: {:?}", switches())), || {
        if std::mem::replace(&mut seen, switches()) != seen {
            since = Instant::now();
        }
        since.elapsed() > Duration::from_millis(2500)
    });
}

fn nothing_polls_an_idle_guest_and_all_that_rests_goes_on_when_it_is_needed() {
    let mut config = config(1, 384);
    config["balloon"] = json!({ "amount_mib": 0, "deflate_on_oom": true, "stats_polling_interval_s": 1 });
    config["memory"]["limit_mib"] = 160.into();
    let mut guest = Guest::boot(&config);
    let available = |guest: &Guest| guest.api.get("/balloon/statistics")["available_memory"].as_u64().unwrap();
    eventually("the driver is up", || guest.api.get("/memory")["statistics_age_ms"].is_u64());
    let before = available(&guest);
    await_silence(&guest.console);
    assert!(threads(&guest.console).iter().all(|(name, _)| name != "governor"));

    guest.shell("pattern fill /tmp/data 8");
    // It may take a busy host longer than a read waits.
    eventually("a read brings new statistics", || available(&guest) < before - 4 * MIB);
    assert_eq!(guest.api.figure("ballooned_bytes"), 0);
    await_silence(&guest.console);

    // Only faults tell the governor that the guest comes near its limit.
    guest.shell("pattern fill /tmp/more 64");
    eventually("the guest is asked for memory", || guest.api.figure("ballooned_bytes") > 0);
    await_silence(&guest.console);
    guest.set_state("Paused");
    guest.api.send("PATCH /memory", json!({ "limit_mib": 0 }));
    await_silence(&guest.console);
    guest.set_state("Resumed");
    eventually("it has that back", || guest.api.figure("ballooned_bytes") == 0);

    guest.shell("rm /tmp/more");
    guest.api.send("PATCH /memory", json!({ "hibernate_after_s": 2 }));
    for _ in 0..2 {
        eventually("it hibernates", || guest.api.get("/memory")["hibernating"] == true);
        await_silence(&guest.console);
        guest.shell("pattern check /tmp/data 8");
    }
}
