//! Disks: a Debian root file system, a full host, and changes to a running drive.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::process::Command;

use bellows_tests::{Process, eventually};
use serde_json::{Value, json};

use crate::lab::*;
use crate::saved::{Saved, assert_refused};

crate::tests![
    a_root_file_system_survives_writes_a_reboot_and_fsck,
    drives_fail_are_limited_and_are_replaced,
    i12_fstrim_gives_space_back_and_the_trimmed_disk_restores
];

#[track_caller]
fn assert_clean(disk: &Path) {
    let done = Command::new("/sbin/e2fsck").arg("-fn").arg(disk).output().unwrap();
    let said = String::from_utf8_lossy(&done.stdout);
    // It passes a journal that is still to be replayed, with a warning.
    assert!(done.status.success() && !said.contains("journal"), "{said}");
}

fn file_mib() -> u64 {
    sized(2, 8)
}

/// So that the check reads the disk.
fn write_and_check(file: &str) -> String {
    format!(
        "pattern fill {file} {0} && sync && echo 3 >/proc/sys/vm/drop_caches && pattern check {file} {0}",
        file_mib()
    )
}

/// First through `bellows run` and the Sync engine, and then as Firecracker's root device, with Async and its own init.
fn a_root_file_system_survives_writes_a_reboot_and_fsck() {
    let folder = scratch();
    let disk = debian_disk(&shelved("bellows"), &folder);
    let mut run =
        Process::spawn(bellows(&folder, "run --memory 256M --max-memory 384M --api-sock api --disk debian -- bash"));
    assert_eq!(run.shell("dpkg-query -W -f '${Package}' base-files"), "base-files");
    assert_eq!(run.shell(DEV_CHECK), DEV_RESULT);
    assert_eq!(run.shell("cat <(echo substituted); echo apart >/dev/stderr"), "substituted");
    run.expect_message("apart\n");
    run.shell(&write_and_check("/root/quiet"));
    while_memory_cycles(&folder.path().join("api"), || drop(run.shell(&write_and_check("/root/cycling"))));
    // This one is still in the guest's cache when the command ends.
    run.send("pattern fill /root/last 2; exit 7\n");
    assert_eq!(run.wait().code(), Some(7));
    assert_clean(&disk);

    let mut config = elastic(config(1, 256));
    let mut root = json!({ "drive_id": "root", "path_on_host": disk, "is_root_device": true });
    (root["cache_type"], root["io_engine"]) = ("Writeback".into(), "Async".into());
    config["drives"] = json!([drive(folder.path(), "other", 1), root]);
    let mut guest = Guest::boot(&config);
    guest.shell("PATH=$PATH:/dev/.bellows; test /proc/1/root/etc/debian_version -ef /etc/debian_version");
    // bash's codes for the terminal come first.
    assert!(guest.shell(DEV_CHECK).ends_with(DEV_RESULT));
    guest.shell("grep -x 'write back' /sys/block/vda/queue/write_cache");
    guest.shell(&format!("pattern check /root/quiet {0} && pattern check /root/cycling {0}", file_mib()));
    guest.shell("pattern check /root/last 2");
    while_memory_cycles(&guest.path("api"), || drop(guest.shell(&write_and_check("/root/async"))));
    guest.api.send("PUT /actions", json!({ "action_type": "SendCtrlAltDel" }));
    guest.end_with("", "has reset its machine");
    assert_clean(&disk);
}

/// The image `name`, of which the host has none yet.
fn drive(folder: &Path, name: &str, mib: u64) -> Value {
    File::create(folder.join(name)).unwrap().set_len(mib * MIB).unwrap();
    json!({ "drive_id": name, "path_on_host": folder.join(name), "is_root_device": false })
}

fn drives_fail_are_limited_and_are_replaced() {
    let (folder, small) = (scratch(), scratch());
    busybox(&format!("mount -t tmpfs -o size=1m small {}", small.path().display()));
    let mut drives = [
        drive(small.path(), "sync", 8),
        drive(small.path(), "async", 8),
        drive(folder.path(), "fixed", 1),
        drive(folder.path(), "stub", 0),
    ];
    (drives[1]["io_engine"], drives[2]["is_read_only"]) = ("Async".into(), true.into());
    drives[3]["path_on_host"] = "/dev/null".into();
    let mut config = config(1, 192);
    config["drives"] = json!(drives);
    let mut guest = Guest::boot(&config);

    for (device, image, room) in [("vda", "sync", "3m"), ("vdb", "async", "5m")] {
        let write = |mib| format!("dd if=/dev/zero of=/dev/{device} bs=256k count={mib} oflag=direct");
        let (status, said) = guest.console.try_shell(&write(8));
        assert!(status == 1 && said.contains("Input/output error"), "{said}");
        guest.console.expect_message(&format!("disk {image}: the guest gets an I/O error"));
        guest.console.expect_message("No space left on device");
        // Once there is room again, the disk works again.
        busybox(&format!("mount -o remount,size={room} {}", small.path().display()));
        guest.shell(&write(8));
    }
    guest.shell("grep 1 /sys/block/vdc/ro && grep 'write through' /sys/block/vdc/queue/write_cache");

    let mut real = drive(folder.path(), "real", 4);
    File::options().write(true).open(folder.path().join("real")).unwrap().write_all_at(b"patched", 3 * MIB).unwrap();
    assert_eq!(guest.api.call("PATCH /drives/stub", r#"{"drive_id": "stub"}"#).0, 400);
    let refused = guest.api.call("PATCH /drives/stub", r#"{"drive_id": "stub", "path_on_host": "absent"}"#);
    assert_eq!(
        (refused.0, &guest.api.get("/vm/config")["drives"][3]["path_on_host"]),
        (400, &drives[3]["path_on_host"])
    );
    guest.api.send("PATCH /drives/stub", json!({ "drive_id": "stub", "path_on_host": real["path_on_host"].take() }));
    eventually("the guest sees the new size", || guest.console.try_shell("grep -x 8192 /sys/block/vdd/size").0 == 0);
    guest.shell("test $(dd if=/dev/vdd bs=1M skip=3 count=1 iflag=direct | head -c 7) = patched");

    // What another process writes is kept from the guest and from a save, until the drive is patched.
    let (image, save) = (folder.path().join("real"), Saved::at(&folder, "saved").create(json!({ "pause": true })));
    guest.api.send("PUT /snapshot/create", save.clone());
    fs::write(&image, b"foreign ".repeat(MIB as usize)).unwrap();
    let read_foreign = "test $(dd if=/dev/vdd bs=4k count=1 iflag=direct | head -c 7) = foreign";
    assert!(guest.console.try_shell(read_foreign).1.contains("Input/output error"));
    guest.console.expect_message("another process has changed the image under the guest");
    assert_refused(&guest, "PUT /snapshot/create", save, "PATCH the drive to accept it");
    guest.api.send("PATCH /drives/stub", json!({ "drive_id": "stub", "path_on_host": image }));
    guest.shell(read_foreign);

    // One request empties this bucket for days.
    let limit = |guest: &Guest, size: u64| {
        let limiter = json!({ "bandwidth": { "size": size, "refill_time": 1_000_000 } });
        guest.api.send("PATCH /drives/stub", json!({ "drive_id": "stub", "rate_limiter": limiter }));
    };
    limit(&guest, 512);
    let read = "dd if=/dev/vdd bs=4k count=1 iflag=direct";
    guest.shell(&format!("{read} of=/dev/null; {{ {read} of=/tmp/late & }}"));
    eventually("the second waits", || guest.console.try_shell("grep '^ *1 ' /sys/block/vdd/inflight").0 == 0);
    guest.shell("dd if=/dev/vdc of=/dev/null bs=4k count=8 iflag=direct && test ! -s /tmp/late");
    guest.finish_job(|guest| limit(guest, 0));
    guest.shell("test -s /tmp/late");

    guest.end_with("poweroff -f", "has powered off");
    busybox(&format!("umount {}", small.path().display()));
    assert_eq!(fs::read(folder.path().join("fixed")).unwrap(), vec![0; MIB as usize]);
}

fn i12_fstrim_gives_space_back_and_the_trimmed_disk_restores() {
    let folder = scratch();
    let (mut config, image) = (config(1, 192), folder.path().join("data"));
    config["drives"] = json!([drive(folder.path(), "data", 64)]);
    assert!(
        Command::new("/sbin/mke2fs").args(["-q", "-t", "ext4", "-b", "4096"]).arg(&image).status().unwrap().success()
    );
    let mut guest = Guest::boot(&config);
    let used = || image.metadata().unwrap().blocks() * 512;
    guest.shell(
        "mkdir /data && mount -o noinit_itable /dev/vda /data && pattern fill /data/kept 2 && sync && fstrim /data",
    );
    let before = used();
    guest.shell("pattern fill /data/gone 8 && sync");
    assert!(used() >= before + 8 * MIB);
    guest.shell("rm /data/gone && sync && fstrim /data");
    // The rest is what the journal has grown by.
    assert!(used() < before + MIB / 4, "{before} and then {}", used());

    // The load reads the copy anew, so the digest must have followed.
    let (saved, copy) = (Saved::at(&folder, "saved"), folder.path().join("copy"));
    guest.api.send("PUT /snapshot/create", saved.create(json!({ "stop": true })));
    fs::copy(&image, &copy).unwrap();
    let mut guest = saved.restore("auto", json!({ "drive_overrides": [{ "drive_id": "data", "path_on_host": copy }] }));
    guest.shell("echo 3 >/proc/sys/vm/drop_caches && pattern check /data/kept 2 && rm /data/kept && sync");
    guest.shell("fstrim /data && umount /data");
    assert_clean(&copy);
    guest.shell("blkdiscard /dev/vda");
    assert_eq!(copy.metadata().unwrap().blocks(), 0);
}
