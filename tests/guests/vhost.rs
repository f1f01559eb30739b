//! Disks that QEMU's storage daemon serves over vhost-user.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use bellows_tests::{Process, eventually, qemu_tool};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::lab::*;
use crate::saved::{Saved, assert_refused};

crate::tests![a_back_end_serves_a_guest_whose_memory_is_freed_and_never_copied];

/// It serves the images `one` and `two` in `folder`, each at its name with `.sock`.
fn daemon(folder: &Path) -> Process {
    let mut command = qemu_tool("qemu-storage-daemon");
    for name in ["one", "two"] {
        fs::write(folder.join(name), vec![0; 8 * MIB as usize]).unwrap();
        let export = format!(
            "vhost-user-blk,id={name},node-name={name},writable=on,num-queues=2,addr.type=unix,addr.path={name}.sock"
        );
        command.args(["--blockdev", &format!("file,node-name={name},filename={name}"), "--export", &export]);
    }
    command
        .args(["--chardev", "socket,id=qmp,path=qmp,server=on,wait=off", "--monitor", "chardev=qmp"])
        .current_dir(folder);
    let daemon = Process::spawn(command);
    eventually("the daemon listens", || folder.join("qmp").exists());
    daemon
}

fn resize(folder: &Path, name: &str, bytes: u64) {
    let mut qmp = UnixStream::connect(folder.join("qmp")).unwrap();
    let order = json!({ "execute": "block_resize", "arguments": { "node-name": name, "size": bytes } });
    writeln!(qmp, "{}{order}", json!({ "execute": "qmp_capabilities" })).unwrap();
    let answer = BufReader::new(qmp).lines().nth(2).unwrap().unwrap();
    assert!(answer.contains("return"), "{answer}");
}

/// What the files of its memory hold, by the host's count.
fn held(guest: &Guest) -> u64 {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", guest.console.id())).unwrap().map(|it| it.unwrap().path());
    let ours =
        descriptors.filter(|it| fs::read_link(it).is_ok_and(|name| name.to_string_lossy().contains("bellows guest")));
    ours.map(|file| file.metadata().unwrap().blocks() * 512).sum()
}

fn a_back_end_serves_a_guest_whose_memory_is_freed_and_never_copied() {
    let (folder, mut config) = (scratch(), elastic(config(2, 192)));
    let (daemon, at) = (daemon(folder.path()), |name: &str| folder.path().join(name));
    let drive = |id: &str| -> Value {
        json!({ "drive_id": id, "socket": at(&format!("{id}.sock")), "is_root_device": false, "cache_type": "Writeback" })
    };
    (config["drives"], config["memory"], config["pci"]) = (json!([drive("one")]), json!({}), true.into());
    let mut guest = Guest::boot(&config);
    assert_eq!(guest.shell("ls /sys/block/vda/mq | wc -l; cat /sys/block/vda/queue/write_cache"), "2\nwrite back");

    // The back end reads and writes plugged memory too.
    guest.ask_hotplug(64);
    guest.reach_target();
    guest.shell("pattern fill /tmp/data 4 && pattern fill /tmp/filler 72");
    guest.shell("taskset 1 dd if=/tmp/data of=/dev/vda bs=1M oflag=direct conv=fsync && rm /tmp/data");
    let read_back =
        "taskset 2 dd if=/dev/vda of=/tmp/data bs=1M count=4 iflag=direct && pattern check /tmp/data 4 && rm /tmp/data";
    guest.shell(read_back);
    let full = held(&guest);
    guest.shell("rm /tmp/filler");
    guest.ask_hotplug(0);
    guest.settle();
    let unplugged = held(&guest);
    guest.shell("pattern fill /tmp/filler 48 && rm /tmp/filler");
    let refilled = held(&guest);
    guest.ask_balloon(80);
    guest.settle();
    let ballooned = held(&guest);
    assert!(
        full > unplugged + 48 * MIB && refilled > ballooned + 24 * MIB,
        "{full} {unplugged} {refilled} {ballooned}"
    );
    // A reset stops the back end's queues, and a start sets them up anew.
    guest.shell("cd /sys/bus/virtio/drivers/virtio_blk && it=$(echo virtio*) && echo $it >unbind && echo $it >bind");
    guest.shell(read_back);

    let saved = Saved::at(&folder, "saved");
    assert_refused(&guest, "PUT /snapshot/create", saved.create(json!({ "pause": true })), "cannot be saved");
    assert_refused(&guest, "PUT /fork", json!({ "api_socks": [at("clone")] }), "cannot be saved, forked");
    assert_refused(&guest, "PATCH /memory", json!({ "limit_mib": 64 }), "vhost-user");
    assert_refused(&guest, "PUT /memory/hibernate", json!({}), "vhost-user");
    assert_refused(&guest, "PATCH /drives/one", json!({ "drive_id": "one", "path_on_host": "x" }), "drive_id alone");
    assert!(!saved.state.exists() && !saved.memory.exists());
    resize(folder.path(), "one", 16 * MIB);
    eventually("the guest sees the new size", || guest.shell("cat /sys/block/vda/size") == "32768");
    // One that is slow to answer keeps its disk.
    daemon.signal(Signal::STOP);
    assert_refused(&guest, "PATCH /drives/one", json!({ "drive_id": "one" }), "has not answered");
    daemon.signal(Signal::CONT);
    guest.api.send("PATCH /drives/one", json!({ "drive_id": "one" }));
    guest.shell(read_back);

    let _silent = UnixListener::bind(at("silent.sock")).unwrap();
    assert_refused(&guest, "PUT /drives/silent", drive("silent"), "has not answered");
    guest.api.send("PUT /drives/two", drive("two"));
    eventually("the guest has it", || guest.console.try_shell("test -e /dev/vdb").0 == 0);
    guest.shell("echo second | dd of=/dev/vdb conv=fsync");
    assert_eq!(guest.api.call("DELETE /drives/two", "").0, 204);
    assert!(fs::read(at("two")).unwrap().starts_with(b"second\n"));

    daemon.signal(Signal::KILL);
    guest.console.expect_message("its back end has gone");
    assert_eq!(guest.shell("echo alive"), "alive");
}
