//! What a load, a save and a fork demand of a guest's disks.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::sync::mpsc;

use bellows_tests::{Api, GREETING, Process, eventually, tiny_kernel};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::conditions::has_userfaultfd;
use crate::injector::{Injector, Matters};
use crate::lab::*;
use crate::layered::{content, expect};
use crate::saved::{Saved, assert_refused};

crate::tests![
    i12_i13_a_load_takes_only_the_disks_of_the_save_and_no_failed_flush_is_forgotten,
    i12_people_pause_resume_and_restore_with_copied_and_swapped_disks,
    i13_a_fork_whose_copy_fails_or_whose_client_is_killed_leaves_nothing,
];

const LOAD: &str = "PUT /snapshot/load";
const CHANGED: &str = "has changed since the snapshot";
const DEVICE: &str = "/dev/loop1";

/// One writable drive for each engine, and a read-only one. The first is a block device that can run out of room.
fn i12_i13_a_load_takes_only_the_disks_of_the_save_and_no_failed_flush_is_forgotten() {
    let (folder, small) = (scratch(), Tmpfs::new("1m"));
    let at = |name: &str| folder.path().join(name);
    File::create(small.path().join("image")).unwrap().set_len(4 * MIB).unwrap();
    busybox(&format!("losetup {DEVICE} {}/image", small.path().display()));
    File::create(at("async")).unwrap().set_len(4 * MIB).unwrap();
    fs::write(at("fixed"), noise(MIB)).unwrap();
    let mut config = config(1, 128);
    config["drives"] = json!([
        { "drive_id": "device", "path_on_host": DEVICE, "is_root_device": false, "cache_type": "Writeback" },
        { "drive_id": "async", "path_on_host": "/dev/null", "is_root_device": false, "io_engine": "Async" },
        { "drive_id": "fixed", "path_on_host": at("fixed"), "is_root_device": false, "is_read_only": true },
    ]);
    let (mut guest, saved) = (Guest::boot(&config), Saved::at(&folder, "saved"));
    guest.api.send("PATCH /drives/async", json!({ "drive_id": "async", "path_on_host": at("async") }));
    eventually("the guest sees the size", || guest.console.try_shell("grep -x 8192 /sys/block/vdb/size").0 == 0);

    // The host's cache takes this, and the device behind it does not.
    guest.shell("dd if=/dev/zero of=/dev/vda bs=1M count=2 oflag=direct");
    let save = saved.create(json!({ "live": true }));
    assert_refused(&guest, "PUT /snapshot/create", save.clone(), "cannot flush the disk");
    small.resize("8m");
    assert_refused(&guest, "PUT /snapshot/create", save.clone(), "the guest has not yet been told");
    assert_eq!([(); 2].map(|()| guest.console.try_shell("dd of=/dev/vda count=0 conv=fsync").0), [1, 0]);

    let write = |word: &str| format!("for d in a b; do echo {word} | dd of=/dev/vd$d seek=999 conv=fsync; done");
    guest.shell(&write("saved"));
    guest.api.send("PUT /snapshot/create", save);
    let images = [("device", Path::new(DEVICE)), ("async", &at("async")), ("fixed", &at("fixed"))];
    let copy = |id: &str| at(id).with_extension("copy");
    images.iter().for_each(|(id, image)| fs::write(copy(id), fs::read(image).unwrap()).unwrap());
    let copies_but = |except: &str| {
        let others = images.iter().filter(|(id, _)| *id != except);
        Value::from_iter(others.map(|(id, _)| json!({ "drive_id": id, "path_on_host": copy(id) })))
    };
    let load_with = |overrides: Value| saved.load(json!({ "drive_overrides": overrides }));
    let mut next = Guest::unstarted(|command| command);
    assert_refused(&next, LOAD, load_with(copies_but("async")), "is in use");

    guest.shell(&write("later"));
    let clone = json!({ "api_sock": at("clone"), "drive_overrides": copies_but("fixed") });
    assert_refused(&guest, "PUT /fork", json!({ "api_socks": [clone] }), CHANGED);
    guest.end_with("poweroff -f", "has powered off");
    fs::write(at("other"), vec![1; MIB as usize]).and_then(|()| fs::rename(at("other"), at("fixed"))).unwrap();
    for (id, image) in images {
        assert_refused(&next, LOAD, load_with(copies_but(id)), &format!("{image:?}: it {CHANGED}"));
    }

    // The block device is a faithful copy again, and the read-only disk is swapped on purpose.
    fs::write(DEVICE, fs::read(copy("device")).unwrap()).unwrap();
    let swapped = json!({ "drive_id": "fixed", "path_on_host": at("fixed"), "swapped": true });
    next.api.send("PUT /memory", json!({ "paging": best_paging() }));
    next.api.send(LOAD, load_with(json!([{ "drive_id": "async", "path_on_host": copy("async") }, swapped])));
    next.shell("for d in a b; do dd if=/dev/vd$d skip=999 count=1 iflag=direct | grep -q saved || exit; done");

    // A fork's own copies are of its moment, although the guest writes all the while.
    next.shell("(while :; do dd if=/dev/urandom of=/dev/vdb bs=4k count=4 oflag=direct 2>/dev/null; done) & true");
    let own = ["device", "async"].map(|id| json!({ "drive_id": id, "path_on_host": at(id).with_extension("clone") }));
    let fork = json!({ "api_socks": [{ "api_sock": at("clone"), "drive_overrides": own }], "copy_disks": true });
    let (status, reply) = next.api.call("PUT /fork", &fork.to_string());
    assert!(status == 200 && reply["live"] == has_userfaultfd(), "{reply}");
    assert!(bellows(&folder, "stop --api-sock clone").status().unwrap().success());
    assert!(content(&at("device.clone")) == fs::read(DEVICE).unwrap());
    assert_refused(&next, "PUT /fork", fork, "File exists");
    drop(next);
    busybox(&format!("losetup -d {DEVICE}"));
}

/// `bellows run` on the tiny guest, with two disks in `disks`.
fn run_tiny(folder: &TempDir, disks: &Path) -> Process {
    fs::write(folder.path().join("kernel"), tiny_kernel(false)).unwrap();
    ["a", "b"].into_iter().for_each(|name| fs::write(disks.join(name), noise(4096)).unwrap());
    let words = format!("run --kernel kernel --initrd kernel --memory 16M --disk {0}/a --disk {0}/b", disks.display());
    let mut vm = Process::spawn(bellows(folder, &words));
    vm.expect(GREETING);
    vm
}

fn i12_people_pause_resume_and_restore_with_copied_and_swapped_disks() {
    let folder = scratch();
    let at = |name: &str| folder.path().join(name);
    let state = || Api::connect(&at("vm1.sock")).get("/")["state"].take();
    let mut vm = run_tiny(&folder, folder.path());
    for (words, after) in [("pause", "Paused"), ("snapshot --no-disks saved", "Paused"), ("resume", "Running")] {
        expect(&folder, words, true, "");
        assert_eq!(state(), after, "after {words}");
    }
    fs::copy(at("a"), at("copy")).unwrap();
    expect(&folder, "stop", true, "");
    vm.wait();
    expect(&folder, "pause", false, "no VM is running");

    File::options().write(true).open(at("a")).unwrap().write_all_at(b"late", 99).unwrap();
    fs::write(at("unrelated"), noise(512)).unwrap();
    expect(&folder, "restore saved --disk a", false, CHANGED);
    expect(&folder, "restore saved --disk unrelated", false, "it has 512 bytes, and the disk at the save had 4096");
    expect(&folder, "restore saved --swapped disk1", false, "--swapped disk0");
    let mut vm = Process::spawn(bellows(&folder, "restore saved --disk copy --disk unrelated --swapped disk1"));
    assert_eq!(state(), "Running");
    expect(&folder, "stop", true, "");
    assert!(vm.wait().success());
}

/// In the emulated host's memory, and in this machine's folders.
fn i13_a_fork_whose_copy_fails_or_whose_client_is_killed_leaves_nothing() {
    for disks in [scratch(), tempfile::tempdir().unwrap()] {
        let folder = scratch();
        let (injector, _vm) = Injector::around(|| run_tiny(&folder, disks.path()));
        let api = Api::connect(&folder.path().join("vm1.sock"));
        let assert_nothing_is_left = |after: &str| {
            let is_busy = || api.call("PUT /fork", r#"{"api_socks": ["x"]}"#).1.to_string().contains("already");
            eventually("the fork is over", || !is_busy());
            let files = [&disks, &folder].map(|folder| fs::read_dir(folder).unwrap().count());
            assert_eq!((files, api.get("/")["state"].take()), ([2, 2], json!("Running")), "after {after}");
        };

        // The first call makes the first copy's folder, and the eighth comes after the pause.
        for spared in [0, 7] {
            let (reached, has_reached) = mpsc::channel();
            let (go_on, may_go_on) = mpsc::channel::<()>();
            injector.arm(spared, false, move || reached.send(()).map(|()| _ = may_go_on.recv()).ok().and(None));
            let mut client = bellows(&folder, "fork").process_group(0).spawn().unwrap();
            has_reached.recv().unwrap();
            kill_process_group(Pid::from_child(&client), Signal::KILL).unwrap();
            client.wait().unwrap();
            drop(go_on);
            assert_nothing_is_left(&format!("a kill at call {spared}"));
        }

        let copy = |name: &str| disks.path().join(name).with_extension("vm2");
        let own = [("disk0", "a"), ("disk1", "b")].map(|(id, it)| json!({ "drive_id": id, "path_on_host": copy(it) }));
        let clone = json!({ "api_sock": folder.path().join("vm2.sock"), "drive_overrides": own });
        let fork = json!({ "api_socks": [clone], "copy_disks": true }).to_string();
        let stop_the_clone = || {
            expect(&folder, "stop --id vm2", true, "");
            for copy in ["a", "b"].map(copy) {
                assert!(content(&copy) == noise(4096));
                fs::remove_dir_all(copy).unwrap();
            }
        };
        // A clone that has failed still removes its files while the next fork begins, and the memory is copied beside the
        // disks. So each kind of call that is counted goes by itself, where no other can shift its steps.
        const COUNTED: [i64; 3] = [libc::SYS_mkdir, libc::SYS_fsync, libc::SYS_rename];
        let kinds: [Matters; 4] = [
            |call, _, _| call == COUNTED[0],
            |call, _, _| call == COUNTED[1],
            |call, _, _| call == COUNTED[2],
            |call, file, _| !COUNTED.contains(&call) && !file.contains("bellows image"),
        ];
        let count_failures = |kind| {
            injector.narrow(kind);
            let mut failures = 0;
            for spared in 0.. {
                injector.arm(spared, false, || Some(libc::EIO));
                let (status, reply) = api.call("PUT /fork", &fork);
                let Some(call) = injector.disarm() else {
                    assert_eq!(status, 200, "{reply}");
                    break;
                };
                if status == 200 {
                    // The fork can do without that call, such as one that spares a clone its pass.
                    stop_the_clone();
                } else {
                    // The broker makes sure of the runtime folder before it allows a clone there.
                    let is_refused = call == libc::SYS_mkdir && reply.to_string().contains("cannot start a clone");
                    assert!(is_refused || reply.to_string().contains("Input/output error"), "{reply}");
                    failures += usize::from(!is_refused);
                }
                assert_nothing_is_left(&reply.to_string());
            }
            stop_the_clone();
            assert_nothing_is_left("a whole fork");
            failures
        };
        // Each disk is made, has its name flushed, gets its base, and has its top flushed and renamed by the clone.
        let [made, flushed, renamed, others] = kinds.map(count_failures);
        assert!([made, flushed, renamed] == [2, 4, 4] && others > 30, "{made}, {flushed}, {renamed}, {others}");
    }
}
