//! Linux's own balloon driver.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use bellows_tests::eventually;
use serde_json::json;

use crate::lab::{Guest, MIB, boot_source, config, with_balloon};

crate::tests![
    statistics_arrive_and_free_pages_are_reported,
    a_guest_that_needs_its_balloon_makes_progress,
    i2_a_driver_that_is_reloaded_keeps_its_data,
    a_user_without_userfaultfd_gets_kernel_paging,
];

/// A guest that zeroes freed pages reports them only if the device knows about poison.
fn statistics_arrive_and_free_pages_are_reported() {
    let mut config = with_balloon(config(1, 384));
    config["boot-source"] = boot_source("init_on_free=1");
    config["balloon"]["stats_polling_interval_s"] = 600.into();
    config["balloon"]["free_page_reporting"] = true.into();
    let mut guest = Guest::boot(&config);
    guest.api.send("PATCH /balloon/statistics", json!({ "stats_polling_interval_s": 1 }));
    assert_eq!(guest.api.get("/balloon")["stats_polling_interval_s"], 1);
    guest.shell("pattern fill /tmp/kept 32 && pattern fill /tmp/scratch 192");
    let figure = |guest: &Guest, name: &str| guest.api.get("/balloon/statistics")[name].as_u64().unwrap();
    eventually("the statistics show the files", || figure(&guest, "disk_caches") >= 224 * MIB);
    let total_kib: u64 = guest.shell("awk '/MemTotal/ {print $2}' /proc/meminfo").parse().unwrap();
    assert_eq!((figure(&guest, "total_memory"), figure(&guest, "actual_pages")), (total_kib << 10, 0));

    guest.shell("rm /tmp/scratch");
    eventually("the host has the memory back", || guest.host_bytes() < 160 * MIB);
    guest.shell("pattern fill /tmp/again 192 && pattern check /tmp/again 192 && pattern check /tmp/kept 32");
}

fn a_guest_that_needs_its_balloon_makes_progress() {
    let mut config = with_balloon(config(2, 256));
    config["balloon"]["deflate_on_oom"] = true.into();
    let mut guest = Guest::boot(&config);
    // It can never get there, so the driver keeps trying.
    guest.ask_balloon(250);
    eventually("the balloon is large", || guest.api.figure("ballooned_bytes") > 160 * MIB);
    guest.shell("pattern fill /tmp/data 96 && pattern check /tmp/data 96");
    assert_eq!(guest.shell("awk '/oom_kill/ {print $2}' /proc/vmstat"), "0");
    assert!(guest.api.figure("ballooned_bytes") < 128 * MIB);
    assert_eq!(guest.api.get("/balloon")["amount_mib"], 250);
}

fn i2_a_driver_that_is_reloaded_keeps_its_data() {
    let mut guest = Guest::boot(&with_balloon(config(1, 256)));
    guest.shell("pattern fill /tmp/scratch 128 && rm /tmp/scratch");
    guest.ask_balloon(128);
    guest.reach_target();
    guest.shell("rmmod virtio_balloon && pattern fill /tmp/data 128");
    assert_eq!(guest.api.call("PATCH /balloon", r#"{"amount_mib": 0}"#).0, 400);
    guest.shell("pattern check /tmp/data 128 && pattern thin /tmp/data 128 && insmod /lib/modules/*/virtio_balloon.ko");
    guest.settle();
    guest.shell("pattern check-thin /tmp/data 128");

    // The check itself can fail.
    guest.shell("dd if=/dev/zero of=/tmp/data bs=4096 seek=1000 count=64 conv=notrunc");
    assert_eq!(guest.console.try_shell("pattern check-thin /tmp/data 128").0, 1);
}

fn a_user_without_userfaultfd_gets_kernel_paging() {
    let allow =
        |path: &std::path::Path| std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o777)).unwrap();
    // This is the emulated host's device.
    allow("/dev/kvm".as_ref());
    let mut config = with_balloon(config(1, 256));
    config["memory"] = json!({});
    let mut guest = Guest::boot_with(&config, |mut command| {
        allow(command.get_current_dir().unwrap());
        command.uid(65534).gid(65534).args(["--log-path", "log"]);
        command
    });
    let log = std::fs::read_to_string(guest.folder.path().join("log")).unwrap();
    assert_eq!(log.matches("using kernel paging, since no userfaultfd can be opened").count(), 1, "{log}");
    assert_eq!(guest.api.get("/memory")["paging"], "kernel");
    guest.shell("pattern fill /tmp/data 64 && pattern thin /tmp/data 64");
    guest.ask_balloon(160);
    guest.settle();
    assert!(guest.host_bytes() < 104 * MIB, "{} MiB are still backed", guest.host_bytes() / MIB);
    guest.shell("pattern check-thin /tmp/data 64");
}
