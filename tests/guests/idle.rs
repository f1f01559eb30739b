//! An idle guest's threads end, and its devices work on whether or not the host gives it new ones.

use std::fs;

use bellows_tests::eventually;
use serde_json::json;

use crate::lab::*;

crate::tests![an_idle_guest_gives_up_its_threads_and_works_on_where_the_host_refuses_new_ones];

/// How the names of the threads start that stay.
const STAYING: [&str; 8] = ["bellows", "signals", "api", "dispatcher", "vcpu", "pager", "digest", "kvm-"];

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
        let busy = || {
            let all = threads(&guest.console).into_iter().map(|(name, _)| name);
            Vec::from_iter(all.filter(|name| !STAYING.iter().any(|start| name.starts_with(start))))
        };
        eventually(std::fmt::from_fn(|out| write!(out, "{:?} have ended", busy())), || busy().is_empty());
        fs::write(cgroup.0.join("pids.max"), most_threads).unwrap();

        // io_uring needs threads of the host's for a file like this.
        let disks = if round == 1 { &[("vda", "Sync"), ("vdb", "Async")][..] } else { &[("vda", "Sync")] };
        for (device, image) in disks {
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
