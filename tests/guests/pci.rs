//! Devices on PCI: their queues, their coming and going, and what snapshots and forks keep of that.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;

use bellows_devices::net::Tap;
use bellows_tests::{Api, eventually};
use serde_json::{Value, json};

use crate::conditions::has_userfaultfd;
use crate::lab::*;
use crate::layered::make_ext4;
use crate::sandbox::Sandbox;
use crate::saved::{Saved, assert_refused};

crate::tests![
    every_device_works_with_its_queues_and_a_snapshot_keeps_those_that_came_and_went,
    a_guest_without_hotplug_keeps_what_it_uses_and_its_clones_get_what_it_was_given,
];

const TAP: &str = "pci0";
const HOST: &str = "10.7.0.1";
const GUEST: &str = "10.7.0.2";

fn drive(id: &str, path: impl AsRef<std::path::Path>) -> Value {
    json!({ "drive_id": id, "path_on_host": path.as_ref(), "is_root_device": false, "cache_type": "Writeback" })
}

#[track_caller]
fn await_file(guest: &mut Guest, path: &str) {
    eventually(format_args!("the guest has {path}"), || guest.console.try_shell(&format!("test -e {path}")).0 == 0);
}

#[track_caller]
fn remove(api: &Api, path: &str) {
    assert_eq!(api.call(&format!("DELETE {path}"), ""), (204, Value::Null), "{path}");
}

/// How often the message of this `name` has come. It must be MSI-X's.
#[track_caller]
fn interrupts(guest: &mut Guest, name: &str) -> u64 {
    let line = guest.shell(&format!("grep 'PCI-MSI.*{name}$' /proc/interrupts | head -n 1"));
    assert!(!line.is_empty(), "the guest has no vector for {name}");
    line.split_whitespace().skip(1).map_while(|count| count.parse::<u64>().ok()).sum()
}

/// Each processor in turn gets some data over TCP, and returns it.
fn exchange(guest: &mut Guest) {
    busybox(&format!("ip address add {HOST}/24 dev {TAP}"));
    busybox(&format!("ip link set {TAP} up"));
    let (listener, data) = (TcpListener::bind((HOST, 0)).unwrap(), noise(MIB / 4));
    let back = format!("wire tcp connect {HOST} {} send /tmp/data", listener.local_addr().unwrap().port());
    for cpu in [1, 2] {
        let there = "wire tcp listen 5000 receive /tmp/data";
        guest
            .console
            .send(&format!("ip neigh flush dev eth0; taskset {cpu} sh -c '{there} && {back}' && echo do''ne\n"));
        guest.console.expect("listening");
        TcpStream::connect((GUEST, 5000)).unwrap().write_all(&data).unwrap();
        let mut returned = Vec::new();
        listener.accept().unwrap().0.read_to_end(&mut returned).unwrap();
        assert!(returned == data, "processor {cpu} has returned other bytes");
        guest.console.expect("done\n");
        let metadata = format!("taskset {cpu} wget -qO- http://169.254.169.254/name");
        guest.api.send("PUT /mmds", json!({ "name": format!("cpu {cpu}") }));
        assert_eq!(guest.shell(&metadata), format!("cpu {cpu}"));
    }
}

fn every_device_works_with_its_queues_and_a_snapshot_keeps_those_that_came_and_went() {
    let (folder, mut config) = (scratch(), elastic(config(2, 256)));
    let at = |name: &str| folder.path().join(name);
    for (name, fill) in [("first", 1), ("early", 2), ("late", 3), ("last", 4)] {
        fs::write(at(name), vec![fill; 4 * MIB as usize]).unwrap();
    }
    make_ext4(&at("added"), 16);
    let pmem = |id: &str| json!({ "id": id, "path_on_host": at(id), "read_only": id != "last" });
    (config["drives"], config["pmem"]) = (json!([drive("first", at("first"))]), json!([pmem("early")]));
    config["drives"][0]["io_engine"] = "Async".into();
    config["network-interfaces"] = json!([{ "iface_id": "eth0", "host_dev_name": TAP }]);
    config["mmds-config"] = json!({ "network_interfaces": ["eth0"] });
    (config["vsock"], config["entropy"]) = (json!({ "guest_cid": 3, "uds_path": "vsock" }), json!({}));
    let tap = Tap::open_queue(TAP).unwrap();
    let mut guest = Guest::boot_with(&config, |mut command| {
        command.arg("--enable-pci");
        command
    });
    drop(tap);
    let rival = Guest::unstarted(|command| command);
    assert_refused(&rival, "PUT /network-interfaces/eth0", config["network-interfaces"][0].clone(), "stop the process");

    assert_eq!(
        guest.shell("ls /sys/bus/pci/devices | wc -l; ls /sys/block/vda/mq | wc -l; head -c 9 /dev/hwrng | wc -c"),
        "8\n2\n9"
    );
    guest.shell("for cpu in 1 2; do taskset $cpu dd if=/dev/vda of=/dev/null bs=4k count=1 iflag=direct; done");
    guest.shell(&format!("ip address add {GUEST}/24 dev eth0 && ip route add 169.254.169.254 dev eth0"));
    exchange(&mut guest);
    assert!(["req.0", "req.1", "input.0", "input.1"].into_iter().all(|queue| interrupts(&mut guest, queue) > 0));
    let said = guest.api.call("PUT /exec", &json!({ "command": ["echo", "over vsock"] }).to_string());
    assert_eq!(said.1["stdout"], "over vsock\n", "{said:?}");
    guest.ask_balloon(16);
    guest.ask_hotplug(8);
    guest.settle();

    assert_refused(&guest, "PUT /drives/first", drive("first", at("added")), "two devices have the drive_id");
    assert_refused(&guest, "PUT /drives/added", drive("added", at("absent")), "No such file");
    assert_refused(&guest, "PUT /drives/added", drive("added", at("first")), "is in use");
    assert_refused(
        &guest,
        "PUT /drives/a",
        json!({ "drive_id": "a", "socket": "s", "is_root_device": false }),
        if has_userfaultfd() { "paging" } else { "needs shared memory" },
    );
    guest.api.send("PUT /drives/added", drive("added", at("added")));
    guest.api.send("PUT /pmem/late", pmem("late"));
    guest.api.send("PUT /network-interfaces/eth1", json!({ "iface_id": "eth1", "host_dev_name": "pci1" }));
    ["/dev/vdb", "/dev/pmem1", "/sys/class/net/eth1"].into_iter().for_each(|path| await_file(&mut guest, path));
    guest.shell("mkdir /added && mount /dev/vdb /added && pattern fill /added/saved 1");
    // That leaves a gap among the slots and the addresses.
    remove(&guest.api, "/pmem/early");
    remove(&guest.api, "/drives/first");
    assert_eq!(guest.shell("ls /dev/vd* /dev/pmem* | cat"), "/dev/pmem1\n/dev/vdb");
    guest.set_state("Paused");
    assert!(guest.api.call("DELETE /drives/added", "").1.to_string().contains("resume the VM"));
    // The guest has yet to hear of this one.
    guest.api.send("PUT /drives/first", drive("first", at("first")));
    let saved = Saved::at(&folder, "saved");
    saved.write(&guest, "Full");
    drop(guest);

    // Its new tap has a single queue.
    let mut guest = saved.restore("auto", json!({}));
    exchange(&mut guest);
    await_file(&mut guest, "/dev/vda");
    guest.api.send("PUT /pmem/last", pmem("last"));
    await_file(&mut guest, "/dev/pmem0");
    let firsts = "for it in vda pmem1 pmem0; do dd if=/dev/$it bs=4k count=1 iflag=direct 2>/dev/null | head -c 1; done | hexdump -C";
    assert!(guest.shell(firsts).contains(" 01 03 04 "));
    guest.ask_balloon(0);
    guest.settle();
    // Nobody syncs or unmounts: the guest writes what it has cached before it lets go.
    guest.shell("pattern check /added/saved 1 && pattern fill /added/cached 1 && echo new >/dev/pmem0");
    ["/drives/added", "/pmem/last", "/network-interfaces/eth0"].into_iter().for_each(|path| remove(&guest.api, path));
    assert!(fs::read(at("last")).unwrap().starts_with(b"new\n"));
    eventually("its tap has gone", || !fs::exists(format!("/sys/class/net/{TAP}")).unwrap());
    assert_eq!(guest.api.get("/vm/config")["mmds-config"], Value::Null);
    assert!(guest.api.call("DELETE /drives/added", "").1.to_string().contains("no drive added: it has first"));
    guest.shell("umount /added");
    guest.api.send("PUT /drives/again", drive("again", at("added")));
    await_file(&mut guest, "/dev/vdb");
    guest.shell("mount /dev/vdb /added && pattern check /added/cached 1");
}

fn a_guest_without_hotplug_keeps_what_it_uses_and_its_clones_get_what_it_was_given() {
    let sandbox = Sandbox::new();
    sandbox.say("run -d --id vm --enable-pci --boot-args acpiphp.disable=1 $ sleep 9999");
    let (api, shell) = (sandbox.api("vm"), |id: &str, line: &str| sandbox.say(&format!("exec --id {id} $ {line}")));
    make_ext4(&sandbox.at("data"), 16);
    api.send("PUT /drives/data", drive("data", sandbox.at("data")));
    shell("vm", "test ! -e /dev/vda && echo 1 >/sys/bus/pci/rescan && mkdir /data && mount /dev/vda /data");
    shell("vm", "pattern fill /data/kept 1");
    let (status, refusal) = api.call("DELETE /drives/data", "");
    let address = shell("vm", "basename $(readlink -f /sys/block/vda/device/..)");
    assert!(status == 400 && refusal.to_string().contains(&format!("which is {address} there")), "{refusal}");

    sandbox.say("snapshot --id vm saved");
    shell("vm", "rm /data/kept && sync");
    sandbox.say("restore --into vm saved");
    let clone = sandbox.attempt("fork --id vm --json").objects()[0]["id"].as_str().unwrap().to_owned();
    let check = "echo 3 >/proc/sys/vm/drop_caches && pattern check /data/kept 1 && umount /data";
    for id in [&clone, "vm"] {
        shell(id, &format!("{check} && echo 1 >/sys/block/vda/device/../remove"));
        remove(&sandbox.api(id), "/drives/data");
        assert_eq!(shell(id, "echo 1 >/sys/bus/pci/rescan; ls /sys/block | grep -c vd; true"), "0");
    }

    let (api, mut fixed) = (sandbox.api("vm"), drive("data", sandbox.at("data")));
    fixed["is_read_only"] = true.into();
    api.send("PUT /drives/data", fixed);
    sandbox.say("snapshot --id vm fixed");
    remove(&api, "/drives/data");
    // A save finishes one that was cut short, also under a relative name, and even if it then fails.
    let (state, waiting) = (sandbox.at("fixed/state"), sandbox.at("fixed/state.next"));
    let whole = fs::read(&state).unwrap();
    fs::rename(&state, &waiting).and_then(|()| fs::copy(sandbox.at("saved/state"), &state)).unwrap();
    let copies = json!([{ "drive_id": "absent", "path_on_host": "fixed/copy" }]);
    let save = json!({ "snapshot_path": "fixed/state", "mem_file_path": "fixed/memory", "pause": true, "drive_copies": copies });
    let (_, refusal) = api.call("PUT /snapshot/create", &save.to_string());
    assert!(refusal.to_string().contains("absent"), "{refusal}");
    assert!(fs::read(&state).unwrap() == whole && !waiting.exists());

    // A disk that has come in the place of the saved one stays as it is, whether that was read-only or not.
    let kept = || fs::metadata(sandbox.at("data.vm")).unwrap().ino();
    let before = kept();
    api.send("PUT /drives/data", drive("data", sandbox.at("data.vm")));
    sandbox.say("restore --into vm fixed");
    remove(&sandbox.api("vm"), "/drives/data");
    sandbox.api("vm").send("PUT /drives/data", drive("data", sandbox.at("data.vm")));
    sandbox.say("restore --into vm saved");
    assert_eq!(kept(), before);

    // So does one that has taken the saved one's path too. The saved one itself is rolled back, also after it has been away.
    let put = |name: &str| sandbox.api("vm").send("PUT /drives/data", drive("data", sandbox.at(name)));
    let rename = |from: &str, to: &str| fs::rename(sandbox.at(from), sandbox.at(to)).unwrap();
    let unplug = || remove(&sandbox.api("vm"), "/drives/data");
    let disks = || fs::read_dir(sandbox.at("")).unwrap().count();
    shell("vm", "umount /data && echo 1 >/sys/block/vda/device/../remove");
    unplug();
    make_ext4(&sandbox.at("other"), 16);
    put("other");
    sandbox.say("snapshot --id vm stranger");
    sandbox.say("restore --into vm stranger");
    unplug();
    put("data.vm");
    sandbox.say("snapshot --id vm layered");
    unplug();
    put("data.vm");
    let count = disks();
    sandbox.say("restore --into vm layered");
    assert!(kept() != before && disks() == count);
    unplug();
    rename("data.vm", "moved");
    rename("other.vm", "data.vm");
    let before = kept();
    put("data.vm");
    sandbox.say("restore --into vm layered");
    assert!(kept() == before && disks() == count + 1);
}
