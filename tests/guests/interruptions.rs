//! Saves, merges and forks of which each write, flush and rename fails in turn, or meets the end of the process (I13).

use std::collections::BTreeSet;
use std::ffi::c_long;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use bellows_tests::{Api, GREETING, Process, TIMEOUT, eventually, tiny_kernel};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::injector::Injector;
use crate::lab::*;
use crate::layered::{content, entries, expect};
use crate::saved::Saved;

crate::tests![
    i13_a_save_loses_nothing_at_any_step,
    i13_a_merge_loses_nothing_at_any_step,
    i13_a_save_into_mount_points_loses_nothing_at_any_step,
    i13_a_fork_loses_nothing_at_any_step,
    i13_a_save_of_layers_loses_no_snapshot_and_no_flushed_write_at_any_step,
    i13_an_incremental_save_loses_nothing_at_any_step,
    i13_a_guest_that_is_to_stop_runs_on_if_the_command_is_killed,
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mishap {
    /// One call fails.
    Error,
    /// The monitor is killed, and its broker lives on.
    Kill,
    /// Both are killed.
    Crash,
}

/// For each pass over the steps, the mishap of one step after another. In the long run, each step meets each of them.
fn passes(mishaps: &[Mishap]) -> impl Iterator<Item = impl Iterator<Item = Mishap>> {
    (0..sized(1, mishaps.len())).map(|first| mishaps.iter().copied().cycle().skip(first))
}

/// A monitor whose calls are intercepted, and its broker.
struct Victim {
    guest: Guest,
    injector: Injector,
    broker: Pid,
}

/// A zombie has closed its files.
fn await_end(process: Pid) {
    let start = Instant::now();
    while fs::read_to_string(format!("/proc/{}/stat", process.as_raw_nonzero()))
        .is_ok_and(|stat| !stat.contains(") Z "))
    {
        assert!(start.elapsed() < TIMEOUT, "the process goes on");
        std::thread::sleep(Duration::from_millis(2));
    }
}

impl Victim {
    fn unstarted(cache: &TempDir) -> Self {
        let (injector, guest) = Injector::around(|| Guest::unstarted(cached_in(cache)));
        guest.api.get("/");
        let broker = Pid::from_raw(only_child(&guest.console).parse().unwrap()).unwrap();
        Self { guest, injector, broker }
    }

    /// Makes a call, in which the mishap comes after `spared` system calls. Returns the one that it met, and
    /// whether the call has succeeded.
    fn suffer(&self, mishap: Mishap, spared: usize, route: &str, body: Value) -> (Option<c_long>, bool) {
        let (monitor, broker) = (Pid::from_raw(self.guest.console.id() as i32).unwrap(), self.broker);
        self.injector.arm(spared, false, move || {
            let victims = match mishap {
                Mishap::Error => return Some(if spared % 4 < 2 { libc::ENOSPC } else { libc::EIO }),
                Mishap::Kill => &[monitor][..],
                Mishap::Crash => &[broker, monitor],
            };
            victims.iter().for_each(|&victim| kill_process(victim, Signal::KILL).unwrap());
            None
        });
        let mut call = Api::begin(&self.guest.path("api"), route, &body);
        let mut reply = String::new();
        // The end of the monitor may reset the connection.
        let _ = call.read_to_string(&mut reply);
        let (hit, has_succeeded) = (self.injector.disarm(), reply.starts_with("HTTP/1.1 20"));
        match hit {
            None => assert!(has_succeeded, "{reply}"),
            Some(_) if mishap == Mishap::Error => assert!(has_succeeded || reply.contains("(os error "), "{reply}"),
            Some(_) => [monitor, broker].into_iter().for_each(await_end),
        }
        (hit, has_succeeded)
    }
}

fn names(folder: &Path) -> BTreeSet<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// The steps that were spoiled must include these.
#[track_caller]
fn assert_covered(hits: &[c_long], calls: &[c_long]) {
    assert!(calls.iter().all(|call| hits.contains(call)), "only these calls were met: {hits:?}");
}

/// Each guest runs from one of two snapshots and is saved to the other, first in peace and then with a mishap.
fn sweep(folder: &TempDir, snapshots: [Saved; 2], kind: &str, calls: &[c_long]) {
    let (cache, save) =
        (scratch(), |saved: &Saved, kind| saved.create(json!({ "snapshot_type": kind, "pause": true })));
    let mut victim = Victim::unstarted(&cache);
    victim.guest = victim.guest.start_counter(&[]);
    snapshots.iter().for_each(|saved| victim.guest.api.send("PUT /snapshot/create", save(saved, "Full")));
    let (files, mut turns) = (names(folder.path()), snapshots.iter().cycle());
    for pass in passes(&[Mishap::Error, Mishap::Kill, Mishap::Crash]) {
        let mut hits = Vec::new();
        for mishap in pass {
            let saved = turns.next().unwrap();
            victim.guest.api.send("PUT /snapshot/create", save(saved, "Full"));
            let new = victim.guest.count_up();
            let (hit, has_succeeded) = victim.suffer(mishap, hits.len(), "PUT /snapshot/create", save(saved, kind));
            let step = format!("{mishap:?} at step {}, system call {hit:?}", hits.len());
            if mishap == Mishap::Error {
                assert_eq!(victim.guest.count(), new, "{step}");
            }
            if mishap != Mishap::Crash {
                assert_eq!(names(folder.path()), files, "{step}");
            }

            victim = Victim::unstarted(&cache);
            let answer = victim
                .guest
                .api
                .call("PUT /snapshot/load", &saved.load(json!({ "track_dirty_pages": true })).to_string());
            assert_eq!((answer, names(folder.path())), ((204, Value::Null), files.clone()), "{step}");
            let loaded = victim.guest.count();
            match mishap {
                _ if has_succeeded => assert_eq!(loaded, new, "{step}"),
                Mishap::Error => assert_eq!(loaded, new - 1, "{step}"),
                _ => assert!([new - 1, new].contains(&loaded), "{step}"),
            }
            let Some(hit) = hit else { break };
            hits.push(hit);
        }
        assert_covered(&hits, calls);
    }
}

const WRITES: [c_long; 4] = [libc::SYS_pwrite64, libc::SYS_write, libc::SYS_fsync, libc::SYS_rename];

fn two_in(folder: &TempDir) -> [Saved; 2] {
    ["a", "b"].map(|name| Saved::at(folder, name))
}

fn i13_a_save_loses_nothing_at_any_step() {
    let folder = scratch();
    sweep(&folder, two_in(&folder), "Full", &WRITES);
}

fn i13_a_merge_loses_nothing_at_any_step() {
    let folder = scratch();
    sweep(&folder, two_in(&folder), "Diff", &[&WRITES[..], &[libc::SYS_fallocate, libc::SYS_unlink]].concat());
}

fn i13_a_save_into_mount_points_loses_nothing_at_any_step() {
    let (folder, behind) = (scratch(), scratch());
    let paths = |folder| two_in(folder).into_iter().flat_map(|saved| [saved.state, saved.memory]);
    for (point, file) in paths(&folder).zip(paths(&behind)) {
        File::create(&point).and(File::create(&file)).unwrap();
        busybox(&format!("mount -o bind {} {}", file.display(), point.display()));
    }
    sweep(&folder, two_in(&folder), "Full", &[&WRITES[..], &[libc::SYS_fallocate, libc::SYS_unlink]].concat());
    paths(&folder).for_each(|point| busybox(&format!("umount -l {}", point.display())));
    two_in(&behind)[0].restore("auto", json!({})).count();
}

fn i13_a_fork_loses_nothing_at_any_step() {
    let (cache, folder) = (scratch(), scratch());
    let [disk, copy, socket] = ["disk", "copy", "clone"].map(|name| folder.path().join(name));
    fs::write(&disk, noise(MIB)).unwrap();
    let start = || {
        let drive = json!({ "drive_id": "data", "path_on_host": disk, "is_root_device": false });
        let mut victim = Victim::unstarted(&cache);
        victim.guest = victim.guest.start_counter(&[("PUT /drives/data", drive)]);
        victim
    };
    let clone = json!({ "api_sock": socket, "drive_overrides": [{ "drive_id": "data", "path_on_host": copy }] });
    let fork = json!({ "api_socks": [clone], "copy_disks": true });
    let files = names(folder.path());
    let mut victim = start();
    for pass in passes(&[Mishap::Error, Mishap::Kill]) {
        let mut hits = Vec::new();
        for mishap in pass {
            let count = victim.guest.count_up();
            let (hit, has_succeeded) = victim.suffer(mishap, hits.len(), "PUT /fork", fork.clone());
            let step = format!("{mishap:?} at step {}, system call {hit:?}", hits.len());
            if has_succeeded {
                assert!(content(&copy) == noise(MIB), "{step}");
                Api::connect(&socket).send("PUT /actions", json!({ "action_type": "Stop" }));
                fs::remove_dir_all(&copy).unwrap();
            }
            eventually(format!("nothing is left after {step}"), || names(folder.path()) == files);
            if mishap == Mishap::Error || hit.is_none() {
                assert_eq!(victim.guest.count(), count, "{step}");
            } else {
                victim = start();
            }
            let Some(hit) = hit else { break };
            hits.push(hit);
        }
        assert_covered(&hits, &[libc::SYS_pwrite64, libc::SYS_write, libc::SYS_mkdir, libc::SYS_rename]);
    }
}

/// The guest writes its step to its layered disk, and saves that over an earlier snapshot.
fn i13_a_save_of_layers_loses_no_snapshot_and_no_flushed_write_at_any_step() {
    let (cache, folder, disks) = (scratch(), scratch(), scratch());
    let (base, saved, at) =
        (Saved::at(&disks, "base"), Saved::at(&folder, "saved"), |name: &str| disks.path().join(name));
    let copy = |path: PathBuf| json!([{ "drive_id": "data", "path_on_host": path }]);
    fs::write(at("image"), [0; 1 << 16]).unwrap();
    let mut config = config(1, 128);
    config["drives"] = json!([{ "drive_id": "data", "path_on_host": at("image"), "is_root_device": false, "cache_type": "Writeback" }]);
    Guest::boot(&config)
        .api
        .send("PUT /snapshot/create", base.create(json!({ "pause": true, "drive_copies": copy(at("base")) })));
    let start = || {
        let (victim, _) = (Victim::unstarted(&cache), fs::remove_dir_all(at("own")));
        // That takes hundreds of writes, which the other sweeps cover.
        victim.injector.narrow(|call, file, _| call != libc::SYS_pwrite64 || !file.ends_with("memory.partial"));
        victim.guest.api.send("PUT /snapshot/load", base.load(json!({ "drive_copies": copy(at("own")) })));
        victim
    };
    let number_in = |disk: &Path| u32::from_str_radix(str::from_utf8(&content(disk)[..4]).unwrap(), 16).unwrap();
    let write = |victim: &mut Victim, number: u32| {
        victim.guest.shell(&format!("printf {number:04x} | dd of=/dev/vda conv=fsync"));
        saved.create(json!({ "pause": true, "drive_copies": copy(folder.path().join(format!("disk{number}"))) }))
    };
    let (mut victim, mut last) = (start(), 0);
    let first = write(&mut victim, last);
    victim.guest.api.send("PUT /snapshot/create", first);
    let mut numbers = 1..;
    for pass in passes(&[Mishap::Error, Mishap::Kill, Mishap::Crash]) {
        let mut hits = Vec::new();
        for (mishap, number) in pass.zip(&mut numbers) {
            let save = write(&mut victim, number);
            let (hit, has_succeeded) = victim.suffer(mishap, hits.len(), "PUT /snapshot/create", save);
            let step = format!("{mishap:?} at step {}, system call {hit:?}", hits.len());
            if mishap == Mishap::Error {
                // It is told of a flush that has failed, and reads what it wrote.
                victim.guest.console.try_shell("dd of=/dev/vda count=0 conv=fsync");
                victim.guest.shell(&format!("test $(dd if=/dev/vda count=1 iflag=direct | head -c 4) = {number:04x}"));
            }
            assert_eq!(number_in(&at("own")), number, "{step}");

            let inspected = expect(&folder, "inspect --json saved.state --mem-file saved.memory", true, "");
            let held = folder
                .path()
                .join(serde_json::from_str::<Value>(&inspected).unwrap()["disks"][0]["folder"].as_str().unwrap());
            let found = number_in(&held);
            assert!(found == number || found == last && !has_succeeded, "{step}: {found}");
            // Only a crash leaves a disk that no snapshot has named.
            let new = folder.path().join(format!("disk{number}"));
            assert!(mishap == Mishap::Crash || new.exists() == (found == number), "{step}");
            entries(folder.path(), "disk")
                .into_iter()
                .filter(|it| *it != held)
                .for_each(|it| fs::remove_dir_all(it).unwrap());
            last = found;
            let Some(hit) = hit else { break };
            if mishap != Mishap::Error {
                victim = start();
            }
            hits.push(hit);
        }
        assert_covered(&hits, &[libc::SYS_mkdir, libc::SYS_linkat, libc::SYS_fdatasync, libc::SYS_rename]);
    }
}

/// It replaces an earlier one, whose base it shares or does not.
fn i13_an_incremental_save_loses_nothing_at_any_step() {
    let (cache, folder) = (scratch(), scratch());
    let ([saved, flat], mut numbers) = (two_in(&folder), 0..);
    let mut save = || {
        let base = folder.path().join(format!("base{}", numbers.next().unwrap()));
        (saved.create(json!({ "pause": true, "mem_base_path": base })), base)
    };
    let mut victim = Victim::unstarted(&cache);
    victim.guest = victim.guest.start_counter(&[]);
    let (request, mut held) = save();
    victim.guest.api.send("PUT /snapshot/create", request);
    let load = |from: &Saved| {
        let victim = Victim::unstarted(&cache);
        victim.guest.api.send("PUT /snapshot/load", from.load(json!({})));
        victim
    };
    for (shares, call) in [(true, libc::SYS_linkat), (false, libc::SYS_pwrite64)] {
        for pass in passes(&[Mishap::Error, Mishap::Kill, Mishap::Crash]) {
            let mut hits = Vec::new();
            for mishap in pass {
                if !shares {
                    victim.guest.api.send("PUT /snapshot/create", flat.create(json!({ "pause": true })));
                    victim = load(&flat);
                }
                let (new, (request, base)) = (victim.guest.count_up(), save());
                let (hit, has_succeeded) = victim.suffer(mishap, hits.len(), "PUT /snapshot/create", request);
                let step = format!("{mishap:?} at step {}, system call {hit:?}", hits.len());
                if mishap == Mishap::Error {
                    assert_eq!(victim.guest.count(), new, "{step}");
                }
                victim = load(&saved);
                let is_new = victim.guest.count() == new;
                assert!(is_new || victim.guest.count() == new - 1 && !has_succeeded, "{step}");
                // Only a crash leaves a base that no snapshot has named.
                assert!(mishap == Mishap::Crash || base.exists() == is_new, "{step}");
                if hit.is_none() {
                    assert_eq!(entries(&base, "")[0].file_name() == entries(&held, "")[0].file_name(), shares);
                }
                held = if is_new { base } else { held };
                let spare = entries(folder.path(), "base").into_iter().filter(|it| *it != held);
                spare.for_each(|it| fs::remove_dir_all(it).unwrap());
                let Some(hit) = hit else { break };
                hits.push(hit);
            }
            assert_covered(&hits, &[libc::SYS_mkdir, call, libc::SYS_fsync, libc::SYS_rename]);
        }
    }
}

fn i13_a_guest_that_is_to_stop_runs_on_if_the_command_is_killed() {
    let folder = scratch();
    fs::write(folder.path().join("kernel"), tiny_kernel(false)).unwrap();
    let run = bellows(&folder, "run --kernel kernel --initrd kernel --memory 64M --id vm");
    let (injector, mut vm) = Injector::around(|| Process::spawn(run));
    vm.expect(GREETING);
    let (api, saved) = (Api::connect(&folder.path().join("vm.sock")), folder.path().join("saved"));
    let ((reached, has_reached), (go_on, may_go_on)) = (mpsc::channel(), mpsc::channel::<()>());
    // By then it writes the memory.
    injector.arm(4, false, move || reached.send(()).map(|()| _ = may_go_on.recv()).ok().and(None));
    let command = Process::spawn(bellows(&folder, "snapshot --stop saved"));
    has_reached.recv().unwrap();
    drop((command, go_on));
    eventually("the guest runs, and nothing is left", || {
        api.get("/")["state"] == "Running" && names(&saved).is_empty()
    });

    assert!(bellows(&folder, "snapshot --stop saved").status().unwrap().success());
    assert_eq!(names(&saved), ["memory", "state"].map(|name| saved.join(name)).into());
    vm.wait();
}
