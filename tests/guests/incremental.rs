//! Snapshots that share a base layer of memory.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use bellows_tests::{Process, state_file};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::conditions::has_userfaultfd;
use crate::lab::*;
use crate::layered::{entries, expect};
use crate::saved::{Saved, assert_refused, with};

crate::tests![
    i12_each_later_save_costs_the_change_and_outlives_the_others,
    i12_a_wrong_base_is_refused_and_never_built_on,
];

fn base_of(folder: &TempDir, snapshot: &str) -> PathBuf {
    let [held] = &entries(&folder.path().join(snapshot), "memory.")[..] else { panic!("it has one base") };
    let [layer] = &entries(held, "")[..] else { panic!("that is one layer") };
    layer.clone()
}

/// Returns which file its base is, and what only this snapshot costs.
fn save(folder: &TempDir, flags: &str, name: &str) -> (u64, u64) {
    expect(folder, &format!("snapshot --incremental {flags}{name}"), true, "");
    let listing: Value = serde_json::from_str(&expect(folder, &format!("snapshots --json {name}"), true, "")).unwrap();
    assert!(listing["incremental"] == true && listing["memory_bytes"].as_u64().unwrap() > 64 * MIB, "{listing}");
    (base_of(folder, name).metadata().unwrap().ino(), listing["own_bytes"].as_u64().unwrap())
}

fn i12_each_later_save_costs_the_change_and_outlives_the_others() {
    let (folder, elsewhere) = (scratch(), tempfile::tempdir().unwrap());
    let (at, mut vm) = (|name: &str| folder.path().join(name), Process::spawn(run(&folder, "-- sh")));
    let check = |vm: &mut Process, files: &str| {
        vm.shell(&format!(
            "test \"$(cd /tmp; echo f*)\" = '{files}' && for f in /tmp/f*; do pattern check $f ${{f#*-}} || exit; done"
        ))
    };
    vm.shell("pattern fill /tmp/fa-32 32");
    let (base, whole) = save(&folder, "", "first");
    vm.shell("pattern fill /tmp/fb-2 2");
    // A fork and a flat save read the log of writes too, and the clone's end must not stop that.
    for words in ["fork --rm", "stop --id vm2", "snapshot --id vm1 flat"] {
        expect(&folder, words, true, "");
    }
    vm.shell("pattern fill /tmp/fc-1 1");
    let second = save(&folder, "--id vm1 --live ", "second");
    println!("emulated: a first save takes {whole} bytes, and a second {}", second.1);
    assert!(second.0 == base && (3 * MIB..whole / 6).contains(&second.1), "{second:?} after {whole}");

    // A guest that is rolled back builds on the snapshot's base, also over that very snapshot.
    expect(&folder, "restore --into vm1 first", true, "");
    check(&mut vm, "fa-32");
    vm.shell("pattern fill /tmp/fd-1 1");
    assert_eq!(save(&folder, "", "first").0, base);
    // Too much has changed for a restore to copy.
    vm.shell("pattern fill /tmp/fe-24 24");
    let third = save(&folder, "--live ", "third");
    assert!(third.0 != base && third.1 > whole + 16 * MIB, "{third:?}");
    // No snapshot has the base any more, and no process keeps it.
    let kept = elsewhere.path().join("kept");
    busybox(&format!("cp -r {} {}", at("third").display(), kept.display()));
    fs::remove_dir_all(at("third")).unwrap();
    let open = entries(format!("/proc/{}/fd", vm.id()).as_ref(), "");
    assert!(!open.iter().any(|it| fs::read_link(it).is_ok_and(|file| file.starts_with(at("third")))));
    vm.shell("rm /tmp/fd-1");
    assert!(save(&folder, "--stop ", "fourth").1 > whole);
    vm.wait();

    fs::remove_dir_all(at("first")).unwrap();
    let limit = if has_userfaultfd() { " --limit 64M" } else { "" };
    for (words, files) in [
        ("second".into(), "fa-32 fb-2 fc-1"),
        (format!("second{limit}"), "fa-32 fb-2 fc-1"),
        (kept.display().to_string(), "fa-32 fd-1 fe-24"),
        ("fourth".into(), "fa-32 fe-24"),
    ] {
        check(&mut Process::spawn(bellows(&folder, &format!("restore {words}"))), files);
    }

    // A writer of the base moves the guest to a copy, with the increment that it has got.
    let mut vm = Process::spawn(bellows(&folder, "restore second"));
    vm.shell("true");
    File::create(base_of(&folder, "second")).unwrap();
    check(&mut vm, "fa-32 fb-2 fc-1");
    // A flat save takes the base away with the rest.
    expect(&folder, "snapshot --stop second", true, "");
    assert_eq!(entries(&at("second"), ""), ["memory", "state"].map(|name| at("second").join(name)));
    check(&mut Process::spawn(bellows(&folder, "restore second")), "fa-32 fb-2 fc-1");
}

fn i12_a_wrong_base_is_refused_and_never_built_on() {
    let (folder, mut guest) = (scratch(), Guest::unstarted(|command| command).start_counter(&[]));
    let at = |name: &str| folder.path().join(name);
    let [one, two] =
        ["one", "two"].map(|name| Saved { state: at(name).join("state"), memory: at(name).join("memory") });
    let request =
        |saved: &Saved| saved.create(json!({ "pause": true, "mem_base_path": saved.memory.with_extension("0") }));
    ["one", "two"].into_iter().for_each(|name| fs::create_dir(at(name)).unwrap());
    for (more, cause) in [
        (json!({ "compress": true }), "neither compressed nor a diff"),
        (json!({ "snapshot_type": "Diff" }), "neither compressed nor a diff"),
        (json!({ "mem_base_path": at("far") }), "beside its state file"),
    ] {
        assert_refused(&guest, "PUT /snapshot/create", with(request(&one), more), cause);
    }
    guest.api.send("PUT /snapshot/create", request(&one));
    assert_refused(&guest, "PUT /snapshot/create", request(&one), "File exists");
    // An interrupted save is settled by its stamp, so no two files that differ may have the same.
    guest.set_state("Paused");
    let kinds = [json!({}), json!({ "compress": true }), json!({}), json!({ "mem_base_path": at("base") }), json!({})];
    let stamps = kinds.map(|kind| {
        let saved = Saved::at(&folder, "same");
        guest.api.send("PUT /snapshot/create", saved.create(kind));
        state_file::body(&fs::read(saved.state).unwrap())["stamp"].to_string()
    });
    assert!(stamps.windows(2).all(|pair| pair[0] != pair[1]), "{stamps:?}");
    guest.set_state("Resumed");
    fs::remove_dir_all(at("base")).unwrap();
    let fresh = Guest::unstarted(|command| command);
    assert_refused(&fresh, "PUT /snapshot/load", one.through_handler(&folder, json!({})), "is incremental");

    let (layer, state) = (base_of(&folder, "one"), fs::read(&one.state).unwrap());
    let refused = |cause: &str| {
        assert_refused(&fresh, "PUT /snapshot/load", one.load(json!({})), cause);
        expect(&folder, "inspect one", false, cause);
    };
    File::options().write(true).open(&layer).unwrap().write_all_at(b"wrong", 8 * MIB).unwrap();
    refused("it is damaged");
    let count = guest.count_up();
    guest.api.send("PUT /snapshot/create", request(&two));
    assert_eq!(two.restore("auto", json!({})).count(), count);

    fs::copy(base_of(&folder, "two"), &layer).unwrap();
    refused("belongs to another snapshot");
    fs::remove_file(&layer).and_then(|()| std::os::unix::fs::symlink(base_of(&folder, "two"), &layer)).unwrap();
    refused("symbolic link");
    fs::remove_dir_all(layer.parent().unwrap()).unwrap();
    refused("it is missing");
    for key in ["folder", "layer"] {
        let outside = state_file::changed(&state, |body| body["memory"]["base"][key] = "../two/memory.0".into());
        fs::write(&one.state, outside).unwrap();
        refused("none of its own");
    }
}
