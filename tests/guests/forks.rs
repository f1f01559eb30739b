//! Forks of a running Linux.

use std::collections::HashSet;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Stdio;
use std::time::UNIX_EPOCH;

use bellows_tests::{Api, Process, eventually};
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::conditions::{has_userfaultfd, linux};
use crate::lab::*;
use crate::layered::{content, make_ext4};
use crate::saved::{Saved, assert_refused, with};

crate::tests![
    i4_i11_both_sides_keep_their_data_through_a_fork_under_writes_and_an_inflate[Userfaultfd],
    ten_clones_share_what_their_parent_wrote,
    i1_a_clone_and_a_restored_guest_share_their_unchanged_copies_again_once_they_idle[Userfaultfd],
    a_clone_is_its_own_machine_before_its_next_command,
    i13_a_clone_that_never_answers_or_dies_meanwhile_is_named_and_fails_no_fork,
    people_fork_a_command_with_its_disk,
    a_clone_whose_etc_is_frozen_answers_and_learns_its_name_at_the_thaw,
];

/// A clone's place, under names that `bellows attach` and `bellows stop` find.
fn entry(folder: &TempDir, id: &str) -> Value {
    let at = |kind: &str| folder.path().join(id).with_extension(kind);
    json!({ "api_sock": at("sock"), "console_sock": at("console"), "id": id })
}

/// Stopped when it is dropped.
struct Clone<'a> {
    console: Process,
    api: Api,
    id: String,
    folder: &'a TempDir,
}

impl<'a> Clone<'a> {
    fn find(folder: &'a TempDir, id: &str) -> Self {
        let console = Process::spawn(bellows(folder, &format!("attach --id {id}")));
        Self { console, api: Api::connect(&folder.path().join(id).with_extension("sock")), id: id.into(), folder }
    }
}

impl Drop for Clone<'_> {
    fn drop(&mut self) {
        let _ = bellows(self.folder, &format!("stop --id {}", self.id)).output();
    }
}

#[track_caller]
fn fork(api: &Api, clones: Vec<Value>) -> Value {
    // Older hosts cannot write-protect the pages of a shared image, so a clone pauses for its own fork.
    let is_live = has_userfaultfd() && (linux() >= (6, 4) || api.get("/memory")["paging"] != "shared-image");
    let (status, reply) = api.call("PUT /fork", &json!({ "api_socks": clones }).to_string());
    assert!(status == 200 && reply["live"] == is_live, "{reply}");
    reply
}

fn i4_i11_both_sides_keep_their_data_through_a_fork_under_writes_and_an_inflate() {
    let (folder, mut config) = (scratch(), with_balloon(config(2, 192)));
    config["vsock"] = json!({ "guest_cid": 3, "uds_path": "vsock" });
    let own = |id: &str| with(entry(&folder, id), json!({ "vsock_override": { "uds_path": folder.path().join(id) } }));
    let mut parent = Guest::boot(&config);
    // The balloon gets fragments between live pages, so its discards come in spans.
    parent.shell("pattern fill /tmp/kept 64 && pattern thin /tmp/kept 64");
    assert_refused(&parent, "PUT /fork", json!({ "api_socks": [folder.path().join("a.sock")] }), "vsock_override");
    let lost = with(own("lost"), json!({ "vsock_override": { "uds_path": "/absent/vsock" } }));
    assert_refused(&parent, "PUT /fork", json!({ "api_socks": [own("child"), lost] }), "/absent/vsock");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0, "a fork that failed has left something");

    let churn = "while [ ! -e /tmp/stop ]; do pattern fill /tmp/hot 4 && pattern check /tmp/hot 4 || exit 1; done";
    parent.shell(&format!("({churn}) & true"));
    parent.ask_balloon(88);
    eventually("the balloon is on its way", || parent.api.figure("ballooned_bytes") > 0);
    let ballooned = parent.api.figure("ballooned_bytes");
    fork(&parent.api, vec![own("child")]);
    assert!(ballooned < 88 * MIB, "the inflate was over before the fork");
    let finish = "touch /tmp/stop; wait $! && pattern check-thin /tmp/kept 64";
    let mut child = Clone::find(&folder, "child");
    assert_eq!(child.api.get("/memory")["paging"], "shared-image");
    fork(&child.api, vec![own("grandchild")]);
    parent.shell(finish);
    parent.settle();
    assert!(parent.api.figure("span_refaults") > 0);
    drop(parent);

    child.console.shell(finish);

    drop(child);
    let mut grandchild = Clone::find(&folder, "grandchild");
    grandchild.console.shell(finish);
    eventually("the balloon is full", || grandchild.api.figure("ballooned_bytes") == 88 * MIB);
    grandchild.console.shell("pattern check-thin /tmp/kept 64 && dmesg | grep 'reseeded due to virtual machine fork'");
}

/// The image is charged to the cgroup of the parent that wrote it, and stays so when that has gone.
fn ten_clones_share_what_their_parent_wrote() {
    let (folder, cgroup) = (scratch(), Cgroup::new("clones"));
    let mut parent = Guest::boot_with(&config(1, 256), |command| cgroup.holding(command));
    let data = sized(24, 128);
    parent.shell(&format!("pattern fill /tmp/data {data}"));
    let ids = Vec::from_iter((0..10).map(|number| format!("clone{number}")));
    let image = fork(&parent.api, ids.iter().map(|id| entry(&folder, id)).collect())["image_bytes"].as_u64().unwrap();
    drop(parent);
    let mut clones = Vec::from_iter(ids.iter().map(|id| Clone::find(&folder, id)));
    clones.iter_mut().for_each(|clone| _ = clone.console.shell(&format!("pattern check /tmp/data {data}")));
    let charged = cgroup.figure("memory.current");
    println!("emulated: ten clones cost {} MiB, of which the image is {}", charged / MIB, image / MIB);
    assert!(image > data * MIB && (image..=sized(image + 5 * data * MIB, 512 * MIB)).contains(&charged));
}

fn i1_a_clone_and_a_restored_guest_share_their_unchanged_copies_again_once_they_idle() {
    let (folder, mut parent) = (scratch(), Guest::boot(&config(1, 128)));
    let rewrite = "dd if=/tmp/data of=/tmp/data bs=64k conv=notrunc 2>/dev/null";
    parent.shell(&format!("pattern fill /tmp/data 16; (until [ -e /tmp/stop ]; do {rewrite}; done) & true"));
    // It seems idle at first, while it waits for its parent's pages.
    assert_eq!(fork(&parent.api, vec![entry(&folder, "clone")])["clones"][0]["identity"], "taken");
    let saved = Saved::at(&folder, "saved");
    parent.set_state("Paused");
    saved.write(&parent, "Full");
    drop(parent);

    let settles = |api: &Api, console: &mut Process| {
        let own = || api.figure("private_bytes");
        eventually("it has copied all of the data", || own() > 16 * MIB);
        console.shell("touch /tmp/stop; wait");
        eventually(std::fmt::from_fn(|out| write!(out, "it has less than {}", own())), || own() < 8 * MIB);
        console.shell("pattern check /tmp/data 16");
    };
    let mut clone = Clone::find(&folder, "clone");
    settles(&clone.api, &mut clone.console);
    drop(clone);
    let mut restored = saved.restore("auto", json!({ "resume_vm": false }));
    restored.set_state("Resumed");
    settles(&restored.api, &mut restored.console);
}

/// The host name, the machine id, both MAC addresses, random numbers, VMClock's generation, and the time.
const WHO: &str = "echo $(hostname) id=$(cat /etc/machine-id) $(cat /sys/class/net/renamed/address /sys/class/net/eth1/address) \
    $(head -c 16 /dev/urandom | md5sum | head -c 32) $(($(devmem 0xdd068 32))) $(date +%s)";

fn a_clone_is_its_own_machine_before_its_next_command() {
    let (folder, mut config, now) = (scratch(), config(1, 192), || UNIX_EPOCH.elapsed().unwrap().as_secs());
    let taps =
        |id: &str| [0, 1].map(|n| json!({ "iface_id": format!("eth{n}"), "host_dev_name": format!("own-{id}{n}") }));
    let own = |id: &str| with(entry(&folder, id), json!({ "network_overrides": taps(id) }));
    config["network-interfaces"] = json!(taps("parent"));
    config["network-interfaces"][0]["guest_mac"] = "06:00:0a:00:00:02".into();
    let mut parent = Guest::boot(&config);
    parent.shell("ip link set eth0 down && ip link set eth0 name renamed up && date -s 2001-01-01");
    parent.shell("printf '127.0.0.1 localhost bellows' >/etc/hosts");
    parent.shell("test -e /sys/bus/acpi/devices/AMZNC10C:00/physical_node && test $(devmem 0xdd000 32) = 0x4B4C4356");
    let words = |line: String| <[String; 7]>::try_from(Vec::from_iter(line.split(' ').map(String::from))).unwrap();
    let (before, start) = (words(parent.shell(WHO)), now());

    let reply = fork(&parent.api, vec![own("child"), with(own("twin"), json!({ "keep_identity": true }))]);
    assert_eq!([0, 1].map(|clone| &reply["clones"][clone]["identity"]), ["taken"; 2]);
    let (mut child, mut twin) = (Clone::find(&folder, "child"), Clone::find(&folder, "twin"));
    let [of_child, of_twin] = [&mut child, &mut twin].map(|clone| words(clone.console.shell(WHO)));
    // This one's command is typed before it has run at all.
    let body = json!({ "api_socks": [own("grandchild")], "resume_vm": false });
    assert_eq!(child.api.call("PUT /fork", &body.to_string()).1["clones"][0]["identity"], "pending");
    let mut grandchild = Clone::find(&folder, "grandchild");
    grandchild.console.send(&format!("{WHO} >/tmp/first\n"));
    grandchild.api.send("PATCH /vm", json!({ "state": "Resumed" }));
    let of_grandchild = words(grandchild.console.shell("cat /tmp/first"));
    grandchild
        .console
        .shell("test $(grep -c /etc/machine-id /proc/mounts) = 1 && grep -x '127.0.1.1 grandchild' /etc/hosts");

    let after = words(parent.shell(WHO));
    assert_eq!((&after[..4], &of_twin[..4], &after[5][..]), (&before[..4], &before[..4], "0"));
    assert_eq!(twin.api.get("/vm/config")["network-interfaces"][0]["guest_mac"], before[2]);
    for (clone, found) in [(&child, &of_child), (&grandchild, &of_grandchild)] {
        let interfaces = &clone.api.get("/vm/config")["network-interfaces"];
        assert_eq!((&found[0], found[1].len()), (&clone.id, "id=".len() + 32));
        assert_eq!([&interfaces[0]["guest_mac"], &interfaces[1]["guest_mac"]], [&found[2], &found[3]]);
    }
    let own_words = [&after, &of_child, &of_grandchild].into_iter().flat_map(|found| &found[..5]).chain([&of_twin[4]]);
    assert_eq!(HashSet::<_>::from_iter(own_words).len(), 16);
    for (found, generation) in [(of_child, "1"), (of_twin, "1"), (of_grandchild, "2")] {
        assert!(found[5] == generation && (start..=now()).contains(&found[6].parse().unwrap()), "{found:?}");
    }
}

fn i13_a_clone_that_never_answers_or_dies_meanwhile_is_named_and_fails_no_fork() {
    let folder = scratch();
    let mut parent = Process::spawn(run(&folder, "--boot-args i8042.nokbd -- sh"));
    parent.shell("true");
    let forking = bellows(&folder, "fork --count 2").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // Its API answers only once it runs.
    let doomed = folder.path().join("vm2.sock");
    eventually("the first clone listens", || doomed.exists());
    assert_eq!(Api::connect(&doomed).get("/")["state"], "Running");
    assert!(bellows(&folder, "stop --id vm2").status().unwrap().success());
    let done = forking.wait_with_output().unwrap();
    assert_eq!((done.status.code(), &done.stdout[..]), (Some(0), &b"vm2\nvm3\n"[..]), "{done:?}");
    assert_eq!(String::from_utf8(done.stderr).unwrap().matches("has not answered").count(), 2);
    assert_eq!(Clone::find(&folder, "vm3").console.shell("hostname"), "bellows");
}

fn people_fork_a_command_with_its_disk() {
    let folder = scratch();
    fs::write(folder.path().join("disk"), vec![0; MIB as usize]).unwrap();
    let mut parent = Process::spawn(run(&folder, "--disk disk --no-root --tap parent0 -- sh"));
    parent.shell("x=kept");
    let done = bellows(&folder, "fork --count 2 --tap clone2 --tap clone3").output().unwrap();
    assert!(done.status.success(), "{done:?}");
    assert!(String::from_utf8(done.stdout).unwrap().starts_with("vm2, disk /"));
    let write = |name: &str| format!("echo $x {name} | dd of=/dev/vda conv=fsync 2>/dev/null");
    parent.shell(&write("vm1"));
    for id in ["vm2", "vm3"] {
        assert!(fs::File::open(folder.path().join("disk").with_extension(id)).unwrap().try_lock().is_err());
        let mut raw = UnixStream::connect(folder.path().join(id).with_extension("console")).unwrap();
        raw.write_all(b"echo $x\n").and_then(|()| raw.shutdown(Shutdown::Write)).unwrap();
        assert!(BufReader::new(&raw).lines().any(|line| line.unwrap() == "kept"));
        // Each client takes the console over.
        let mut clone = Clone::find(&folder, id);
        clone.console.shell(&write(id));
        let next = Process::spawn(bellows(&folder, &format!("attach --id {id}")));
        assert!(clone.console.wait().success());
        clone.console = next;
        assert!(Path::new("/sys/class/net").join(id.replace("vm", "clone")).exists());
        assert_eq!(clone.console.shell("hostname"), id);
        // A client that is killed ends no input.
        clone.console.signal(Signal::KILL);
        clone.console.wait();
        let (last_words, status) = if id == "vm2" { ("exit 42", 42) } else { ("false", 1) };
        let mut attach = bellows(&folder, &format!("attach --id {id}"));
        let mut attach = attach.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        writeln!(attach.stdin.take().unwrap(), "echo $x >/dev/stdout; echo apart >/dev/stderr; {last_words}").unwrap();
        let done = attach.wait_with_output().unwrap();
        assert_eq!((done.status.code(), &done.stdout[..]), (Some(status), &b"kept\n"[..]), "{done:?}");
        assert!(done.stderr.ends_with(b"apart\n"), "{done:?}");
    }
    assert!(fs::read(folder.path().join("disk")).unwrap().starts_with(b"kept vm1"));
    for id in ["vm2", "vm3"] {
        assert!(
            content(&folder.path().join("disk").with_extension(id)).starts_with(format!("kept {id}").as_bytes()),
            "{id}"
        );
    }
    // The socket in the runtime folder takes a save, but none that would replace the guest's disk.
    let (api, elsewhere) = (Api::connect(&folder.path().join("vm1.sock")), folder.path().join("disk"));
    let body = json!({ "snapshot_path": folder.path().join("state"), "mem_file_path": elsewhere, "pause": true });
    let (status, reply) = api.call("PUT /snapshot/create", &body.to_string());
    assert!(status == 400 && reply.to_string().contains("one of the VM's disks"), "{reply}");
}

fn a_clone_whose_etc_is_frozen_answers_and_learns_its_name_at_the_thaw() {
    let folder = scratch();
    make_ext4(&folder.path().join("disk"), 8);
    let mut parent = Process::spawn(run(&folder, "--disk disk --no-root -- sh"));
    parent.shell("mount /dev/vda /etc && touch /etc/hosts && fsfreeze --freeze /etc");
    let done = bellows(&folder, "fork").output().unwrap();
    assert!(done.status.success() && !String::from_utf8_lossy(&done.stderr).contains("not answered"), "{done:?}");
    let mut clone = Clone::find(&folder, "vm2");
    assert_eq!(clone.console.shell("hostname && fsfreeze --unfreeze /etc"), "vm2");
    eventually("its name is there", || clone.console.try_shell("grep -x '127.0.1.1 vm2' /etc/hosts").0 == 0);
}
