//! State files, with no guest: those of every released format, and wrong ones.

use std::fs::{self, File};
use std::process::Command;

use bellows_tests::state_file::{self, FIRST, SECOND, THIRD};
use serde_json::{Value, json};
use tempfile::TempDir;

/// The status, and all that it says, with `state` as the file of that name.
fn bellows(folder: &TempDir, state: &[u8], words: &str) -> (i32, String) {
    fs::write(folder.path().join("state"), state).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_bellows-under-test"));
    command.current_dir(folder).env("BELLOWS_RUNTIME_DIR", folder.path()).args(["--host", "emulated"]);
    let done = command.args(words.split(' ')).output().unwrap();
    (done.status.code().unwrap(), String::from_utf8([done.stdout, done.stderr].concat()).unwrap())
}

#[test]
fn the_first_format_is_read() {
    let folder = tempfile::tempdir().unwrap();
    let (status, said) = bellows(&folder, FIRST, "inspect --json state");
    assert_eq!(status, 0, "{said}");
    let about: Value = serde_json::from_str(&said).unwrap();
    assert_eq!(["format", "plugged_bytes", "ballooned_bytes"].map(|name| &about[name]), [1, 160 << 20, 16 << 20]);
    assert_eq!(about["config"]["drives"][0]["path_on_host"], "disk");
    assert!(bellows(&folder, FIRST, "inspect state").1.contains("AuthenticAMD"));
    assert_eq!(bellows(&folder, FIRST, "--describe-snapshot state"), (0, "v1.0.0\n".into()));
}

#[test]
fn the_second_format_is_read() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(bellows(&folder, SECOND, "--describe-snapshot state"), (0, "v2.0.0\n".into()));
    assert_eq!(state_file::body(SECOND)["disks"], json!({ "disk0": { "bytes": 9437884, "sum": "3032a2fc3d562269" } }));
}

#[test]
fn the_third_format_is_read() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(bellows(&folder, THIRD, "--describe-snapshot state"), (0, "v3.0.0\n".into()));
    let body = state_file::body(THIRD);
    assert!(body["disk_folders"] == json!({ "disk0": "disk0" }) && body["memory"]["compression"].is_object());
}

#[test]
fn a_wrong_snapshot_is_refused_with_its_cause() {
    let folder = tempfile::tempdir().unwrap();
    let refused = |state: &[u8], cause: &str| {
        for command in ["restore .", "inspect ."] {
            let (status, said) = bellows(&folder, state, command);
            assert!(
                status == 1 && said.lines().last().unwrap().contains(cause),
                "`{command}` ended with {status}: {said}"
            );
        }
    };
    let with_byte = |at: usize, byte| [&FIRST[..at], &[byte], &FIRST[at + 1..]].concat();
    let with_value = |place: &str, value| state_file::changed(FIRST, |body| *body.pointer_mut(place).unwrap() = value);
    refused(&FIRST[..FIRST.len() - 1], "truncated");
    refused(&[], "truncated");
    refused(&with_byte(5000, 0), "checksum is wrong");
    refused(&with_byte(8, 4), "format 4");
    refused(b"{\"boot-source\": {}}", "no state file");
    // How one of Firecracker 1.17 begins.
    refused(b"\0\0\0\x64\x86\x84\x19\x10\x07\x0611.0.0\x06\x80\0\x03\x06kernel", "one of Firecracker's");
    refused(&with_value("/memory/extents/0/bytes", json!(1u64 << 40)), "lies in no region");
    refused(&with_value("/memory/checksums", json!([])), "checksums");
    refused(&with_value("/memory/data", json!("00")), "map of the memory");
    refused(&with_value("/config/machine-config/vcpu_count", json!(0)), "1 to 1024");

    let state = with_value("/config/drives/0/is_read_only", json!(true));
    refused(&state, "cannot read the memory file");
    let memory = File::create(folder.path().join("memory")).unwrap();
    for (pages, cause) in [(65_535, "truncated"), (65_536, "another snapshot"), (65_537, "did not finish")] {
        memory.set_len(pages << 12).unwrap();
        refused(&state, cause);
    }
}
