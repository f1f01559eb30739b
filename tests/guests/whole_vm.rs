//! Snapshots that hold their disks, rollbacks, and generations of clones.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bellows_tests::{Api, Process, eventually, state_file};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::conditions::has_userfaultfd;
use crate::injector::Injector;
use crate::lab::*;
use crate::layered::*;
use crate::saved::Saved;

crate::tests![
    i12_a_snapshot_restores_side_by_side_after_its_image_has_gone_and_it_has_moved,
    i13_a_rollback_keeps_the_name_the_console_and_the_sockets_and_one_that_fails_keeps_the_guest,
    i13_a_rollback_replaces_no_disk_but_the_guests_own,
    i12_random_saves_forks_and_rollbacks_under_writes_leave_ext4_clean,
    i12_generations_of_clones_stay_bounded,
    a_second_fork_copies_the_change_and_the_layers_go_with_the_last_clone,
    i13_a_clone_runs_during_the_copy_and_ends_if_its_parent_is_killed_before_that_is_done[Userfaultfd],
];

const MOUNT: &str = "mkdir /data && mount -o noinit_itable /dev/vda /data";
const FORGET: &str = "sync && echo 3 >/proc/sys/vm/drop_caches";

/// A shell on pipes, with the ext4 image `data` at `/data`.
fn start(folder: &TempDir, flags: &str) -> Process {
    make_ext4(&folder.path().join("data"), 24);
    let mut vm = Process::spawn(run(folder, &format!("--disk data --no-root {flags}-- sh")));
    vm.shell(MOUNT);
    vm
}

fn api(folder: &TempDir, id: &str) -> Api {
    Api::connect(&folder.path().join(id).with_extension("sock"))
}

fn disk_of(folder: &TempDir, id: &str) -> PathBuf {
    api(folder, id).get("/vm/config")["drives"][0]["path_on_host"].as_str().unwrap().into()
}

fn attach(folder: &TempDir, id: &str) -> Process {
    Process::spawn(bellows(folder, &format!("attach --id {id}")))
}

/// Each file below `folder`, with its time and its length.
fn inventory(folder: &Path) -> Vec<(PathBuf, std::time::SystemTime, u64)> {
    let describe = |path: PathBuf| match path.metadata().unwrap() {
        about if about.is_dir() => inventory(&path),
        about => vec![(path, about.modified().unwrap(), about.len())],
    };
    entries(folder, "").into_iter().flat_map(describe).collect()
}

fn listings(folder: &TempDir, words: &str) -> Vec<Value> {
    expect(folder, words, true, "").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn i12_a_snapshot_restores_side_by_side_after_its_image_has_gone_and_it_has_moved() {
    let (folder, elsewhere) = (scratch(), tempfile::tempdir().unwrap());
    let at = |name: &str| folder.path().join(name);
    fs::write(at("fixed"), noise(MIB)).unwrap();
    let mut vm = start(&folder, "--disk fixed:ro ");
    vm.shell("pattern fill /data/first 6 && sync");
    expect(&folder, "snapshot one", true, "and 2 disks");
    // Part of this one is only in the guest's cache.
    vm.shell("pattern fill /data/second 1 && sync && pattern fill /data/third 1 && x=kept");
    expect(&folder, "snapshot --live --compress two", true, "");
    vm.send("rm /data/first; umount /data; exit\n");
    assert!(vm.wait().success());

    let [one, two] = &listings(&folder, "snapshots --json")[..] else { panic!("there are two") };
    assert_eq!((&one["folder"], &two["needs"], &two["disks"][0]["layers"]), (&json!("one"), &json!([]), &json!(2)));
    let bytes = |listing: &Value, name: &str| listing[name].as_u64().unwrap();
    assert!(
        bytes(two, "shared_bytes") > 7 * MIB && bytes(two, "own_bytes") < bytes(one, "own_bytes") * 2 / 3,
        "{one} {two}"
    );
    expect(&folder, "snapshots two", true, "needs  nothing else");
    ["data", "fixed"].into_iter().for_each(|name| fs::remove_file(at(name)).unwrap());
    fs::remove_dir_all(at("one")).unwrap();
    assert_eq!(bytes(&listings(&folder, "snapshots --json")[0], "shared_bytes"), 0);

    // The copy lies on another file system, and knows no holes.
    let moved = elsewhere.path().join("moved");
    busybox(&format!("cp -r {} {}", at("two").display(), moved.display()));
    let before = [inventory(&at("two")), inventory(&moved)];
    let restore = |words: &str| Process::spawn(bellows(&folder, &format!("restore {words}")));
    let mut guests = [restore("two --id a"), restore(&format!("{} --id b --rm --disks-in .", moved.display()))];
    let check = format!(
        "{FORGET} && pattern check /data/first 6 && pattern check /data/second 1 && pattern check /data/third 1"
    );
    for (guest, id) in guests.iter_mut().zip(["a", "b"]) {
        guest.shell(&format!("echo {id} >/data/name && {check} && test $(wc -c </dev/vdb) = {MIB}"));
    }
    assert_eq!(api(&folder, "a").get("/memory")["paging"], if has_userfaultfd() { "managed" } else { "file" });
    assert_eq!(
        guests.each_mut().map(|guest| guest.shell(&format!("{FORGET}; echo $x $(cat /data/name)"))),
        ["kept a", "kept b"]
    );
    let kept = disk_of(&folder, "a");
    guests[0].expect_message(&format!("writes go to the disk {kept:?}"));
    // A flush holds through a kill, and only the disk that was to stay does.
    guests.iter().for_each(|guest| guest.signal(Signal::KILL));
    eventually("the other disks have gone", || {
        [entries(folder.path(), "two."), entries(folder.path(), "moved")].concat() == [kept.clone()]
    });
    assert_eq!([inventory(&at("two")), inventory(&moved)], before);
    assert_clean_ext4(&kept);

    // Each kind of damage is named, and costs no other disk.
    let held = entries(&moved, "disk0").remove(0);
    let layer = entries(&held, "").into_iter().find(|it| it.extension().unwrap() == "raw").unwrap();
    File::options().write(true).open(&layer).unwrap().write_all_at(b"wrong", 24 * MIB - 9).unwrap();
    let refused = |cause: &str| {
        ["restore", "inspect"].map(|verb| expect(&folder, &format!("{verb} {}", moved.display()), false, cause))
    };
    refused("it is damaged");
    fs::remove_file(&layer).unwrap();
    refused("is missing");
    let state = fs::read(moved.join("state")).unwrap();
    fs::write(moved.join("state"), state_file::changed(&state, |body| body["disk_folders"]["disk0"] = "../two".into()))
        .unwrap();
    refused("none of its own");
    assert_eq!(entries(elsewhere.path(), ""), [moved]);
    expect(&folder, "pager --socket uffd --mem-file two/memory", false, "it is compressed");
    fs::remove_dir_all(at("two")).unwrap();
    let mut again = Process::spawn(run(&folder, &format!("--disk {} --no-root -- sh", kept.display())));
    assert_eq!(again.shell(&format!("{MOUNT} && {check} && cat /data/name")), "a");
}

fn i13_a_rollback_keeps_the_name_the_console_and_the_sockets_and_one_that_fails_keeps_the_guest() {
    let (folder, cgroup) = (scratch(), Cgroup::new("rollback"));
    let at = |name: &str| folder.path().join(name);
    make_ext4(&at("data"), 24);
    let command = run(&folder, "--disk data --no-root --tap back0 --vsock vsock -- sh");
    let mut vm = Process::spawn(cgroup.holding(command));
    let set = |word: &str| format!("x={word}; echo {word} >/data/word");
    let get = |vm: &mut Process| vm.shell(&format!("{FORGET}; echo $x $(cat /data/word)"));
    vm.shell(&format!("{MOUNT} && pattern fill /tmp/kept 16 && {}", set("first")));
    expect(&folder, "snapshot first", true, "");
    expect(&folder, "snapshot --no-disks bare", true, "does not hold the disk");
    vm.shell(&format!("{} && sync", set("second")));

    expect(&folder, "restore --into vm1 bare", false, "does not hold the disk");
    expect(&folder, "restore --into vm1 absent", false, "No such file");
    expect(&folder, "restore --into vm9 first", false, "no VM is named vm9");
    assert_eq!((get(&mut vm), entries(folder.path(), "data")), ("second second".into(), vec![at("data")]));

    expect(&folder, "restore --into vm1 first", true, "stays as it is");
    let image = fs::read(at("data")).unwrap();
    assert_eq!((get(&mut vm), disk_of(&folder, "vm1")), ("first first".into(), at("data.vm1")));
    vm.shell(&set("third"));
    expect(&folder, "snapshot --live third", true, "");
    for word in ["first", "third", "first"] {
        expect(&folder, &format!("restore --into vm1 {word}"), true, "rolled vm1 back");
        assert_eq!(get(&mut vm), format!("{word} {word}"));
    }
    vm.shell("pattern check /tmp/kept 16 && ip link set eth0 up && { arping -c 1 -w 1 -I eth0 10.0.0.1; true; }");
    assert!(UnixStream::connect(at("vsock")).is_ok() && Path::new("/sys/class/net/back0").exists());
    assert!(fs::read(at("data")).unwrap() == image && entries(folder.path(), "data") == [at("data"), at("data.vm1")]);
    // The first process has no guest any more, and each of the two has its broker.
    eventually("the earlier monitors have ended", || cgroup.processes() == 4);
    let status = fs::read_to_string(format!("/proc/{}/status", vm.id())).unwrap();
    let held = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:")?.trim_end_matches("kB").trim().parse::<u64>().ok());
    assert!(held.unwrap() << 10 < 4 * MIB, "{status}");

    // A clone keeps its console too.
    expect(&folder, "fork --tap back1 --rm", true, "");
    let mut clone = attach(&folder, "vm2");
    clone.shell(&set("own"));
    let names = |clone: &mut Process| clone.shell("echo $(hostname) $(cat /sys/class/net/eth0/address)");
    let own = names(&mut clone);
    expect(&folder, "restore --into vm2 third", true, "");
    assert_eq!((get(&mut clone), names(&mut clone)), ("third third".into(), own.clone()));
    assert!(own.starts_with("vm2 02:"), "{own}");
    expect(&folder, "stop --id vm2", true, "");
    assert!(clone.wait().success());
    vm.send("echo last words; umount /data; exit 7\n");
    assert_eq!((vm.rest().trim(), vm.wait().code()), ("last words", Some(7)));
    eventually("all processes have ended", || cgroup.is_empty());
    assert_eq!(entries(folder.path(), "data"), [at("data"), at("data.vm1")]);
    assert!(entries(folder.path(), "v").is_empty(), "a socket is left");
    assert_clean_ext4(&at("data.vm1"));

    // The guest ends with the process that its user knows.
    let mut vm = Process::spawn(cgroup.holding(bellows(&folder, "restore first --rm")));
    assert_eq!(get(&mut vm), "first first");
    expect(&folder, "restore --into vm1 third", true, "");
    vm.signal(Signal::KILL);
    eventually("all processes have ended", || cgroup.is_empty());
    assert!(entries(folder.path(), "first.").is_empty());
}

fn i13_a_rollback_replaces_no_disk_but_the_guests_own() {
    let folder = scratch();
    let at = |name: &str| folder.path().join(name);
    fs::create_dir(at("fixed")).and_then(|()| fs::write(at("fixed/image"), noise(MIB))).unwrap();
    make_ext4(&at("image"), 24);
    let (device, fixed) = ("/dev/loop2", at("fixed").display().to_string());
    [
        format!("losetup {device} {}", at("image").display()),
        format!("mount --bind {fixed} {fixed}"),
        format!("mount -o remount,bind,ro {fixed}"),
    ]
    .iter()
    .for_each(|words| busybox(words));
    let mut vm =
        Process::spawn(run(&folder, &format!("--disk {device} --disk fixed/image:ro --no-root --api-sock api -- sh")));
    vm.shell(&format!("{MOUNT} && echo saved >/data/word"));
    expect(&folder, "snapshot good", true, "");
    expect(&folder, "fork", false, "would lie in /dev");
    let held = entries(&at("good"), "disk0").remove(0);
    expect(&folder, &format!("restore good --disk {}", held.display()), false, "as in a snapshot");
    let roll_back = |vm: &mut Process| {
        expect(&folder, "restore --into vm1 good", true, "");
        assert_eq!(vm.shell(&format!("{FORGET}; cat /data/word")), "saved");
        vm.shell("echo later >/data/word && sync");
        disk_of(&folder, "vm1")
    };
    // Neither image has a folder that could take a disk.
    let own = roll_back(&mut vm);
    assert_eq!(entries(folder.path(), "good."), [own.clone(), at("good.disk1.vm1")]);
    [format!("losetup -d {device}"), format!("umount {fixed}")].iter().for_each(|words| busybox(words));

    // Another disk has taken its name.
    fs::rename(&own, at("moved")).unwrap();
    busybox(&format!("cp -a {} {}", at("moved").display(), own.display()));
    let before = inventory(&own);
    let second = roll_back(&mut vm);
    assert!(second != own && inventory(&own) == before);
    // The drive has been patched, and to a link.
    std::os::unix::fs::symlink(&own, at("link")).unwrap();
    vm.shell("umount /data");
    let kept = [content(&second), content(&own)];
    api(&folder, "vm1").send("PATCH /drives/disk0", json!({ "drive_id": "disk0", "path_on_host": at("link") }));
    assert_eq!(roll_back(&mut vm), at("link.vm1"));
    assert!([content(&second), content(&own)] == kept && at("link").is_symlink());

    expect(&folder, "snapshot last", true, "");
    expect(&folder, "stop", true, "");
    assert_eq!(vm.wait().code(), Some(125), "the command has not ended");

    // A flush needs no broker, also the first one after a seal.
    let mut vm = Process::spawn(bellows(&folder, "restore last --rm"));
    vm.shell("echo sealed >/data/word && sync");
    expect(&folder, "snapshot last", true, "");
    let broker = only_child(&vm);
    kill_process(Pid::from_raw(broker.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    eventually("the broker has ended", || descriptors(&broker).is_empty());
    vm.shell("echo flushed | dd of=/data/word conv=fsync && umount /data");
}

/// Each file has its own content, and is read back from the disk two files later.
const WRITER: &str = "(i=2; while [ ! -e /tmp/stop ]; do pattern fill /data/f$i 1 && sync && echo 1 >/proc/sys/vm/drop_caches \
    && pattern check /data/f$((i - 2)) 1 && rm /data/f$((i - 2)) || exit 1; i=$((i + 1)); echo $i >/tmp/count; done) & true";
/// Lets that go on for two more files.
const PROGRESS: &str =
    "c=$(cat /tmp/count); while [ $(cat /tmp/count)0 -lt $((c + 2))0 ] && kill -0 $!; do sleep 0.1; done; kill -0 $!";

fn i12_random_saves_forks_and_rollbacks_under_writes_leave_ext4_clean() {
    let (folder, mut dice) = (scratch(), fastrand::Rng::with_seed(17));
    let mut vm = start(&folder, "");
    vm.shell(&format!("pattern fill /data/f0 1 && pattern fill /data/f1 1 && echo 2 >/tmp/count && {WRITER}"));
    let finish = |guest: &mut Process, mark: usize| {
        guest.shell(&format!("{PROGRESS} && touch /tmp/stop && wait $! && {FORGET} && test $mark = $(cat /data/mark)"));
        guest.shell(&format!(
            "test $mark = {mark} && for f in /data/f*; do pattern check $f 1 || exit; done; umount /data"
        ));
    };
    let mut steps = ["save", "fork", "roll back"].repeat(6);
    dice.shuffle(&mut steps);
    let (mut saved, mut mark) = (Vec::new(), 0);
    for (round, step) in (1..=sized(7, 20)).zip(["save", "fork", "roll back", "fork"].into_iter().chain(steps)) {
        vm.shell(&format!("mark={round}; echo $mark >/data/mark"));
        mark = round;
        match step {
            "save" => {
                // Three names take turns, so snapshots are also replaced.
                let kinds = [" --incremental", " --live --incremental", " --live --compress", " --live", ""];
                let (place, flags) = (saved.len() % 3, kinds[saved.len() % kinds.len()]);
                expect(&folder, &format!("snapshot --id vm1 s{place}{flags}"), true, "");
                saved.push((place, round));
                let [disk] = &entries(&folder.path().join(format!("s{place}")), "disk")[..] else {
                    panic!("it has one")
                };
                assert_clean_ext4(disk);
            }
            "fork" => {
                expect(&folder, "fork --id vm1", true, "vm2");
                let (mut clone, disk) = (attach(&folder, "vm2"), disk_of(&folder, "vm2"));
                finish(&mut clone, mark);
                expect(&folder, "stop --id vm2", true, "");
                assert_clean_ext4(&disk);
                fs::remove_dir_all(disk).unwrap();
            }
            _ => {
                let (place, then) = saved[dice.usize(saved.len().saturating_sub(3)..saved.len())];
                expect(&folder, &format!("restore --into vm1 s{place}"), true, "");
                mark = then;
                assert_eq!(vm.shell("echo $mark $(cat /data/mark)"), format!("{mark} {mark}"));
            }
        }
        println!("round {round}: {step}");
        vm.shell(PROGRESS);
    }
    let disk = disk_of(&folder, "vm1");
    finish(&mut vm, mark);
    expect(&folder, "stop", true, "");
    assert_clean_ext4(&disk);
}

fn figure(pid: &Value, file: &str, name: &str) -> u64 {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).unwrap()
}

fn descriptors(pid: impl std::fmt::Display) -> Vec<String> {
    let all = entries(format!("/proc/{pid}/fd").as_ref(), "");
    all.iter().filter_map(|it| Some(fs::read_link(it).ok()?.display().to_string())).collect()
}

/// Each clone adds a file to its memory and to its disk, forks, and is killed.
fn i12_generations_of_clones_stay_bounded() {
    let folder = scratch();
    let mut guest = start(&folder, "");
    guest.shell("pattern fill /data/base 4 && pattern fill /tmp/base 8 && sync");
    let (mut id, mut pid, mut seen) = (String::from("vm1"), json!(guest.id()), Vec::new());
    let (generations, mut disk) = (sized(20, 50), folder.path().join("data"));
    for generation in 1..=generations {
        guest.shell(&format!("yes {generation} | head -c 65536 | tee /tmp/g{generation} >/data/g{generation} && sync"));
        let (next, at) = (format!("g{generation}"), |kind| folder.path().join(format!("g{generation}.{kind}")));
        let copy = bellows_confine::files::derived_name(&disk, &next);
        let drive = json!({ "drive_id": "disk0", "path_on_host": copy });
        let clone =
            json!({ "id": next, "api_sock": at("sock"), "console_sock": at("console"), "drive_overrides": [drive] });
        let body = json!({ "api_socks": [clone], "copy_disks": true }).to_string();
        let (status, mut reply) = api(&folder, &id).call("PUT /fork", &body);
        assert_eq!(status, 200, "{reply}");
        kill_process(Pid::from_raw(pid.as_i64().unwrap() as i32).unwrap(), Signal::KILL).unwrap();
        guest.wait();
        fs::remove_file(&disk).or_else(|_| fs::remove_dir_all(&disk)).unwrap();
        (guest, id, pid, disk) = (attach(&folder, &next), next, reply["clones"][0]["pid"].take(), copy);

        let (calls, start) = (figure(&pid, "io", "syscr:"), Instant::now());
        guest.shell("dd if=/data/base of=/dev/null bs=64k iflag=direct");
        let (calls, took) = (figure(&pid, "io", "syscr:") - calls, start.elapsed());
        let mappings = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().lines().count();
        let counts = [descriptors(&pid).len(), mappings, entries(&disk, "").len()];
        println!(
            "emulated: generation {generation} has {counts:?} descriptors, mappings and files; 4 MiB took {took:.0?} and {calls} reads"
        );
        seen.push(counts);
    }
    // A descriptor for each layer of the disk and of the memory, and those of a merge.
    let [descriptors, mappings, _] = seen[0];
    assert!(
        seen.iter().all(|it| it[0] <= descriptors + 16 + 8 + 4 && it[1] <= mappings + 24 && it[2] <= 16 + 2),
        "{seen:?}"
    );
    let each = format!(
        "for g in $(seq {generations}); do yes $g | head -c 65536 | cmp - /tmp/g$g && cmp /tmp/g$g /data/g$g || exit; done"
    );
    guest
        .shell(&format!("{FORGET} && pattern check /data/base 4 && pattern check /tmp/base 8 && {each}; umount /data"));
    expect(&folder, &format!("stop --id {id}"), true, "");
    assert_clean_ext4(&disk);
}

fn a_second_fork_copies_the_change_and_the_layers_go_with_the_last_clone() {
    let folder = scratch();
    let mut parent = start(&folder, "");
    parent.shell("pattern fill /tmp/old 48 && pattern fill /data/old 8 && sync");
    let fork = |from: &str, id: &str| {
        let at = |kind| folder.path().join(id).with_extension(kind);
        let drive = json!({ "drive_id": "disk0", "path_on_host": disk_of(&folder, from).with_added_extension(id) });
        let clone =
            json!({ "id": id, "api_sock": at("sock"), "console_sock": at("console"), "drive_overrides": [drive] });
        let (status, reply) =
            api(&folder, from).call("PUT /fork", &json!({ "api_socks": [clone], "copy_disks": true }).to_string());
        assert_eq!(status, 200, "{reply}");
        let layers = entries(&disk_of(&folder, id), "").into_iter().map(|it| it.metadata().unwrap());
        let own: u64 = layers.filter(|it| it.nlink() == 1).map(|it| it.blocks() * 512).sum();
        (reply["copied_bytes"].as_u64().unwrap(), own)
    };
    let first = fork("vm1", "a");
    // What the guest only reads counts for nothing.
    parent.shell("pattern check /tmp/old 48 && pattern fill /tmp/new 2 && pattern fill /data/new 1 && sync");
    let second = fork("vm1", "b");
    let mut clone = attach(&folder, "b");
    clone.shell("pattern fill /tmp/newer 2 && rm /tmp/new");
    let third = fork("b", "c");
    println!("emulated: three forks have copied {:?} bytes of memory and of disk", [first, second, third]);
    assert!(first.0 > 48 * MIB && first.1 > 8 * MIB, "{first:?}");
    assert!(
        [second, third].iter().all(|it| it.0 > MIB && it.0 < first.0 / 6 && it.1 < 2 * MIB),
        "{second:?} {third:?}"
    );

    let layers = || descriptors(parent.id()).iter().filter(|it| it.contains("bellows image")).count();
    for (id, left) in [("b", 2), ("a", 0)] {
        expect(&folder, &format!("stop --id {id}"), true, "");
        eventually("the parent has only the layers that a clone of its own needs", || layers() == left);
    }
    let check =
        format!("{FORGET} && pattern check /tmp/old 48 && pattern check /data/old 8 && pattern check /data/new 1");
    attach(&folder, "c").shell(&format!("{check} && pattern check /tmp/newer 2"));
    // The next fork starts anew.
    parent.shell("pattern fill /tmp/last 2");
    assert!(fork("vm1", "d").0 > 48 * MIB);
    attach(&folder, "d").shell(&format!("{check} && pattern check /tmp/new 2 && pattern check /tmp/last 2"));
    ["c", "d"].into_iter().for_each(|id| drop(expect(&folder, &format!("stop --id {id}"), true, "")));
}

/// A brake slows each block of the copy down, so that it takes far longer than the clone's start.
fn i13_a_clone_runs_during_the_copy_and_ends_if_its_parent_is_killed_before_that_is_done() {
    let (folder, cgroup) = (scratch(), Cgroup::new("orphans"));
    let command = cgroup.holding(run(&folder, "--api-sock api -- sh"));
    let (brake, mut parent) = Injector::around(|| Process::spawn(command));
    brake.narrow(|call, file, bytes| call == libc::SYS_pwrite64 && file.contains("bellows image") && bytes >= MIB);
    parent.shell("pattern fill /tmp/kept 80");
    let is_copying = || {
        let progress = api(&folder, "vm1").get("/snapshot/progress");
        progress["done_bytes"] != progress["total_bytes"]
    };
    // It stays paused, and so needs few blocks.
    let fork = |id: &str| {
        brake.arm(0, true, || {
            std::thread::sleep(Duration::from_millis(500));
            None
        });
        let at = |kind| folder.path().join(id).with_extension(kind);
        let clone = json!({ "id": id, "api_sock": at("sock"), "console_sock": at("console") });
        let body = json!({ "api_socks": [clone], "wait": false, "resume_vm": false }).to_string();
        assert_eq!(api(&folder, "vm1").call("PUT /fork", &body).0, 200);
        api(&folder, id).send("PATCH /vm", json!({ "state": "Resumed" }));
        eventually("the clone runs on blocks that it has asked for", || api(&folder, id).figure("faults") > 3);
        assert!(is_copying());
        attach(&folder, id)
    };
    let mut first = fork("first");
    // A save waits for it, since its client could not.
    let (saver, request) = (api(&folder, "vm1"), Saved::at(&folder, "later").create(json!({ "live": true })));
    let save = std::thread::spawn(move || saver.send("PUT /snapshot/create", request));
    let done = || api(&folder, "vm1").get("/snapshot/progress")["done_bytes"].as_u64().unwrap();
    let before = done();
    eventually("the copy has gone on by four blocks", || done() >= before + 8 * MIB);
    assert!(is_copying() && !save.is_finished());
    brake.disarm();
    first.shell("pattern check /tmp/kept 80");
    save.join().unwrap();

    parent.shell("rm /tmp/kept && pattern fill /tmp/other 80");
    let mut second = fork("second");
    parent.signal(Signal::KILL);
    brake.disarm();
    assert!(!second.wait().success());
    first.shell("pattern check /tmp/kept 80");
    expect(&folder, "stop --id first", true, "");
    eventually("all processes have ended", || cgroup.is_empty());
    assert!(entries(folder.path(), "second").is_empty());
}
