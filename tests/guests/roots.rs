//! Folders as roots, and the pmem devices that carry them.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;

use bellows_tests::{Process, eventually};
use serde_json::json;

use crate::lab::{Guest, MIB, config, noise};
use crate::sandbox::Sandbox;
use crate::saved::{Saved, assert_refused};

crate::tests![
    a_root_is_never_changed_and_outlasts_saves_forks_and_limits[Userfaultfd],
    a_root_may_hold_one_static_program,
    i12_pmem_is_read_and_written_in_place_and_checked_at_a_load,
];

fn copy_busybox(sandbox: &Sandbox, name: &str) {
    sandbox.write(name, "");
    fs::copy("/proc/1/root/bin/busybox", sandbox.at(name)).unwrap();
}

fn a_root_is_never_changed_and_outlasts_saves_forks_and_limits() {
    let (sandbox, data) = (Sandbox::new(), noise(24 * MIB));
    copy_busybox(&sandbox, "root/bin/sh");
    sandbox.write("root/data", &data);
    sandbox.write("root/note", "first\n");
    sandbox.write("root/doomed", "");
    sandbox.say("run --root root --limit 128M --detach $ sleep 9999");
    let state = |id: &str| sandbox.say(&format!("exec --id {id} $ cat /note; ls /doomed 2>&- || md5sum </data"));

    // Neither the guest's cache nor its memory on the host holds what it reads.
    let resident = || sandbox.api("vm1").figure("resident_bytes");
    sandbox.say("exec $ echo second >>/note; rm /doomed; md5sum /note");
    let (before, changed) = (resident(), state("vm1"));
    assert!(resident() < before + 8 * MIB, "from {before} to {}", resident());
    assert!(changed.starts_with("first\nsecond\n") && sandbox.attempt("exec $ cat /data").bytes == data);
    assert!(fs::read(sandbox.at("root/note")).unwrap() == b"first\n" && sandbox.at("root/doomed").exists());

    sandbox.say("hibernate");
    sandbox.say("snapshot saved");
    sandbox.say("fork --limit none");
    // All that is left of it is what the guests have open, and the snapshot.
    ["root", "cache"].into_iter().for_each(|name| fs::remove_dir_all(sandbox.at(name)).unwrap());
    fs::rename(sandbox.at("saved"), sandbox.at("moved")).unwrap();
    sandbox.say("restore moved --detach --id again");
    sandbox.say("exec --id vm2 $ echo third >>/note");
    sandbox.say("restore moved --into vm2");
    assert_eq!(["vm1", "vm2", "again"].map(state), [&*changed; 3]);

    let mut files = fs::read_dir(sandbox.at("moved")).unwrap().map(|entry| entry.unwrap().path());
    let image = files.find(|path| path.file_stem().unwrap() == "pmem").unwrap();
    File::options().write(true).open(image).unwrap().write_all_at(b"damage", MIB).unwrap();
    for line in ["restore moved", "inspect moved"] {
        sandbox.assert_fails(line, 1, "has changed since the snapshot");
    }
    sandbox.assert_fails("snapshot --id again later", 1, "has changed it under the guest");
}

fn a_root_may_hold_one_static_program() {
    let sandbox = Sandbox::new();
    copy_busybox(&sandbox, "root/cat");
    sandbox.write("given/file", "copied\n");
    let said = sandbox.say("run --root root --copy given:/a/b --workdir /a/b -- /cat file /proc/sys/kernel/hostname");
    assert_eq!(said, "copied\nbellows");

    // Without its copies, the command must neither run nor wait.
    let mut run = Process::spawn(sandbox.command("run --root root --copy given:/a -- /cat /a/file"));
    let kill =
        || Command::new("/proc/1/root/bin/busybox").args(["killall", "-q", "-KILL", "exe"]).status().unwrap().success();
    eventually("the process that copies is killed", kill);
    assert!(run.wait().code() == Some(125) && run.rest().is_empty());
}

fn i12_pmem_is_read_and_written_in_place_and_checked_at_a_load() {
    let (sandbox, mut config) = (Sandbox::new(), config(1, 160));
    ["fixed", "open"].into_iter().for_each(|name| sandbox.write(name, format!("{name:5000}")));
    config["pmem"] = json!([
        { "id": "fixed", "path_on_host": sandbox.at("fixed"), "read_only": true },
        { "id": "open", "path_on_host": sandbox.at("open") },
    ]);
    let mut guest = Guest::boot(&config);
    let head = |guest: &mut Guest| {
        guest.shell("for n in 0 1; do dd if=/dev/pmem$n count=1 iflag=direct 2>&- | head -c 5; done")
    };
    assert_eq!(
        (head(&mut guest), guest.shell("blockdev --getsize64 /dev/pmem0")),
        ("fixedopen".into(), "2097152".into())
    );
    guest.shell("for n in 0 1; do printf wrote | dd of=/dev/pmem$n conv=fsync 2>&-; done");
    assert_eq!(head(&mut guest), "fixedwrote");
    assert_eq!(
        ["fixed", "open"].map(|name| fs::read_to_string(sandbox.at(name)).unwrap()),
        ["fixed", "wrote"].map(|it| format!("{it:5000}"))
    );
    let limit = json!({ "id": "open", "rate_limiter": { "ops": { "size": 9, "refill_time": 100 } } });
    guest.api.send("PATCH /pmem/open", limit);
    assert_eq!(guest.api.get("/vm/config")["pmem"][1]["rate_limiter"]["ops"]["size"], 9);
    assert_refused(&guest, "PUT /fork", json!({ "api_socks": [guest.path("clone")] }), "pmem");

    let saved = Saved::at(&sandbox.0, "saved");
    guest.set_state("Paused");
    saved.write(&guest, "Full");
    drop(guest);
    let mut restored = saved.restore("auto", json!({}));
    assert_eq!(head(&mut restored), "fixedwrote");
    restored.shell("printf later | dd of=/dev/pmem1 conv=fsync 2>&-");
    drop(restored);
    let late = Guest::unstarted(|command| command);
    assert_refused(&late, "PUT /snapshot/load", saved.load(json!({})), "has changed since the snapshot");
}
