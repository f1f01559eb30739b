//! Guests that get a new monitor in place.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use bellows_layers::{Local, View};
use bellows_tests::{Api, Process, eventually};

use crate::conditions::has_userfaultfd;
use crate::lab::*;
use crate::layered::*;

crate::tests![
    i13_an_upgrade_keeps_the_guest_its_sockets_and_its_disks_and_one_that_fails_keeps_the_old_monitor,
    i13_a_replaced_disk_or_a_command_that_ends_gives_an_upgrade_up,
];

fn i13_an_upgrade_keeps_the_guest_its_sockets_and_its_disks_and_one_that_fails_keeps_the_old_monitor() {
    let (folder, cgroup) = (scratch(), Cgroup::new("upgrade"));
    let at = |name: &str| folder.path().join(name);
    let upgrade = |binary: &str, works, says| {
        expect(&folder, &format!("upgrade --downtime 600000 --binary {binary}"), works, says)
    };
    let program = |name: &str, script: &str| {
        fs::write(at(name), format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(at(name), fs::Permissions::from_mode(0o755)).unwrap();
    };
    make_ext4(&at("data"), 24);
    let mut vm = Process::spawn(cgroup.holding(run(&folder, "--disk data --no-root --tap stays0 --vsock vsock -- sh")));
    vm.shell("mkdir /data && mount -o noinit_itable /dev/vda /data && pattern fill /tmp/kept 8 && n=0 && pattern fill /data/0 1");
    let check = |vm: &mut Process| {
        vm.shell("sync; echo 3 >/proc/sys/vm/drop_caches; pattern check /data/$n 1 && pattern check /tmp/kept 8");
        vm.shell("rm /data/$n; n=$((n + 1)); pattern fill /data/$n 1 && sync && echo $n")
    };
    // The processes that run a guest, by their programs.
    let monitors = || {
        let pids = fs::read_to_string(cgroup.0.join("cgroup.procs")).unwrap();
        let has_a_vm = |pid: &&str| {
            let links = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
            links.filter_map(|link| fs::read_link(link.path()).ok()).any(|target| target.ends_with("anon_inode:kvm-vm"))
        };
        Vec::from_iter(pids.lines().filter(has_a_vm).filter_map(|pid| fs::read_link(format!("/proc/{pid}/exe")).ok()))
    };

    fs::hard_link(shelved("bellows"), at("new")).unwrap();
    program("other", "exit 0");
    // It dies of a limit on files, in the middle of its work.
    program("weak", &format!("ulimit -n 24; exec {} \"$@\"", at("new").display()));
    upgrade("absent", false, "No such file");
    upgrade("other", false, "is no Bellows");
    upgrade("weak", false, "so the guest goes on");
    fs::write(cgroup.0.join("memory.max"), (cgroup.figure("memory.current") + 16 * MIB).to_string()).unwrap();
    upgrade("new", false, "a second copy of its memory");
    fs::write(cgroup.0.join("memory.max"), "max").unwrap();
    assert_eq!((check(&mut vm), monitors()), ("1".into(), vec![shelved("bellows")]));

    // A limit that is set meanwhile goes with the guest. A raw image stays the guest's own, and locked.
    let [begun, go, new] = ["begun", "go", "new"].map(|name| at(name).display().to_string());
    program("late", &format!(": >{begun}; until [ -e {go} ]; do sleep 0.1; done; exec {new} \"$@\""));
    std::thread::scope(|scope| {
        scope.spawn(|| upgrade("late", true, "upgraded"));
        eventually("the new binary has begun", || at("begun").exists());
        let says = if has_userfaultfd() { "" } else { "needs managed paging" };
        expect(&folder, "resize --limit 200M", has_userfaultfd(), says);
        fs::write(&go, "").unwrap();
    });
    let limit = Api::connect(&at("vm1.sock")).get("/memory")["limit_mib"].as_u64();
    assert_eq!(limit, has_userfaultfd().then_some(200));
    expect(&folder, "resize --limit 0", true, "");
    eventually("the old one has let go", || monitors() == [at("new")]);
    assert_eq!((check(&mut vm), entries(folder.path(), "data")), ("2".into(), vec![at("data")]));
    assert!(fs::File::open(at("data")).unwrap().try_lock().is_err());
    assert!(UnixStream::connect(at("vsock")).is_ok() && Path::new("/sys/class/net/stays0").exists());

    // So does a layered disk, under its name.
    expect(&folder, "snapshot saved", true, "");
    expect(&folder, "restore --into vm1 saved", true, "");
    assert_eq!(check(&mut vm), "3");
    upgrade("weak", false, "so the guest goes on");
    assert_eq!(check(&mut vm), "4");
    expect(&folder, "upgrade --downtime 600000", true, "upgraded");
    eventually("the old one has ended", || monitors() == [shelved("bellows")] && cgroup.processes() == 4);
    let disk =
        PathBuf::from(Api::connect(&at("vm1.sock")).get("/vm/config")["drives"][0]["path_on_host"].as_str().unwrap());
    assert_eq!(
        (check(&mut vm), &disk, entries(folder.path(), "data")),
        ("5".into(), &at("data.vm1"), vec![at("data"), disk.clone()])
    );
    assert_eq!(expect(&folder, "exec -- ls /data", true, "").lines().next(), Some("5"));
    vm.send("echo last words; umount /data; exit 7\n");
    assert_eq!((vm.rest().trim(), vm.wait().code()), ("last words", Some(7)));
    eventually("all processes have ended", || cgroup.is_empty());
    assert_clean_ext4(&disk);
}

fn i13_a_replaced_disk_or_a_command_that_ends_gives_an_upgrade_up() {
    let folder = scratch();
    let at = |name: &str| folder.path().join(name);
    for disk in ["fixed", "other"] {
        fs::create_dir(at(disk)).unwrap();
        View::blank(MIB).add_top(&Local(at(disk))).unwrap();
    }
    let mut vm = Process::spawn(run(&folder, "--disk fixed:ro --no-root --paging kernel -- sh"));
    let shell = vm.shell("echo $$");
    expect(&folder, "upgrade --downtime 600000", true, "upgraded");
    assert_eq!(Api::connect(&at("vm1.sock")).get("/memory")["paging"], "kernel");
    fs::rename(at("fixed"), at("own")).and_then(|()| fs::rename(at("other"), at("fixed"))).unwrap();
    expect(&folder, "upgrade --downtime 600000", false, "has been replaced");

    fs::write(at("slow"), format!("#!/bin/sh\necho $$ >{}\nsleep 600\n", at("begun").display())).unwrap();
    fs::set_permissions(at("slow"), fs::Permissions::from_mode(0o755)).unwrap();
    std::thread::scope(|scope| {
        let upgrade =
            scope.spawn(|| expect(&folder, "upgrade --downtime 600000 --binary slow", false, "command has ended"));
        eventually("the new binary has begun", || at("begun").exists());
        // The guest may end before it answers.
        bellows(&folder, &format!("exec -- kill -KILL {shell}")).output().unwrap();
        upgrade.join().unwrap();
    });
    let hung = Path::new("/proc").join(fs::read_to_string(at("begun")).unwrap().trim());
    eventually("the new binary has been ended", || fs::read_link(hung.join("exe")).is_err());
    assert_eq!(vm.wait().code(), Some(137));
}
