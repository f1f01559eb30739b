//! The log, the metrics, the serial port's file and the boot timer.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Command;

use bellows_tests::{Api, Process, eventually};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::conditions::has_userfaultfd;
use crate::lab::*;

crate::tests![the_log_the_metrics_and_the_console_go_where_they_are_sent, the_log_says_why_the_process_has_ended];

fn the_log_says_why_the_process_has_ended() {
    let folder = scratch();
    let last_words = || fs::read_to_string(folder.path().join("log")).unwrap().lines().last().unwrap().to_owned();
    let status = bellows(&folder, "--no-api --log-path log --config-file absent").output().unwrap().status;
    assert!(status.code() == Some(152) && last_words().contains("config file \"absent\""), "{}", last_words());

    // As under the jailer's --new-pid-ns.
    for (signal, name, status) in [(Signal::TERM, "SIGTERM", 143), (Signal::SYS, "SIGSYS", 148)] {
        let mut command = Command::new("/usr/bin/unshare");
        command.current_dir(&folder).arg("-pf").arg(shelved("bellows")).args([
            "--api-sock",
            "api",
            "--log-path",
            "log",
        ]);
        let mut parent = Process::spawn(command);
        Api::connect(&folder.path().join("api")).get("/");
        kill_process(Pid::from_raw(only_child(&parent).parse().unwrap()).unwrap(), signal).unwrap();
        assert_eq!(parent.wait().code(), Some(status));
        assert!(last_words().ends_with(&format!("stopped by {name}")), "{}", last_words());
    }
}

fn the_log_the_metrics_and_the_console_go_where_they_are_sent() {
    let folder = scratch();
    let at = |name: &str| folder.path().join(name);
    rustix::fs::mkfifoat(rustix::fs::CWD, at("metrics"), rustix::fs::Mode::RWXU).unwrap();
    let mut lines = BufReader::new(fs::File::options().read(true).write(true).open(at("metrics")).unwrap()).lines();
    let mut metrics = || serde_json::from_str::<Value>(&lines.next().unwrap().unwrap()).unwrap();
    let flags = "--api-sock api --id told --boot-timer --http-api-max-payload-size 1000 --start-time-us 1";
    let (mut process, api) = (Process::spawn(bellows(&folder, flags)), Api::connect(&at("api")));
    assert!(Api::connect(&at("api")).call("PUT /entropy", &" ".repeat(1001)).1.to_string().contains("than 1000 bytes"));
    // Until it is sent elsewhere, the log is on standard output.
    process.expect("refused PUT /entropy");

    api.send("PUT /logger", json!({ "log_path": "log", "level": "info", "show_level": true }));
    api.send("PUT /logger", json!({ "show_log_origin": true, "module": "bellows_vmm::vm" }));
    api.send("PUT /metrics", json!({ "metrics_path": "metrics", "emit_id": true, "properties": { "tenant": "7" } }));
    assert_eq!(api.call("PUT /metrics", r#"{"metrics_path": "again"}"#).0, 400);
    api.send(
        "PUT /serial",
        json!({ "serial_out_path": "console", "rate_limiter": { "size": 3000, "refill_time": 1_000_000_000 } }),
    );
    api.send("PUT /boot-source", boot_source(""));
    api.send("PUT /machine-config", json!({ "vcpu_count": 1, "mem_size_mib": 160 }));
    fs::write(at("disk"), [0; 8192]).unwrap();
    api.send("PUT /drives/data", json!({ "drive_id": "data", "path_on_host": "disk", "is_root_device": false }));

    let (mut raw, mut reply) = (UnixStream::connect(at("api")).unwrap(), String::new());
    let body = json!({ "guest_cid": 3, "uds_path": "vsock", "vsock_id": "old" }).to_string();
    write!(raw, "PUT /vsock HTTP/1.1\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
    raw.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 204") && reply.contains("Deprecation: true"), "{reply}");

    api.send("PUT /actions", json!({ "action_type": "InstanceStart" }));
    let first = metrics();
    assert_eq!((&first["id"], &first["properties"]), (&json!("told"), &json!({ "tenant": "7" })));
    let calls = ["metrics_count", "metrics_fails", "drive_count", "network_count"]
        .map(|name| first["put_api_requests"][name].as_u64());
    assert_eq!((calls, &first["deprecated_api"]["deprecated_http_api_calls"]), ([2, 1, 1, 0].map(Some), &json!(1)));
    assert!(first["api_server"]["process_startup_time_us"].as_u64() > Some(0));

    process.send("dd if=/dev/zero of=/dev/vda bs=4k count=1 oflag=direct; seq 2000; devmem 0xc0000000 8 123\n");
    let read = |name| fs::read_to_string(at(name)).unwrap();
    eventually("the guest has booted", || read("log").ends_with("CPU ms\n"));
    // Without userfaultfd there is a warning of that too.
    let log = read("log");
    assert!(
        log.lines().count() == 1 + usize::from(!has_userfaultfd())
            && log.contains(" [told:fc_vcpu 0:INFO:vmm/src/vm/boot_timer.rs:")
            && log.contains("] Guest-boot-time = "),
        "{log}"
    );
    let [second, third] = [(); 2].map(|()| {
        api.send("PUT /actions", json!({ "action_type": "FlushMetrics" }));
        metrics()
    });
    let written =
        [&second["block_data"], &second["block"], &third["block"]].map(|section| section["write_bytes"].as_u64());
    assert_eq!(written, [4096, 4096, 0].map(Some));

    api.send("PUT /actions", json!({ "action_type": "SendCtrlAltDel" }));
    assert!(process.wait().success() && metrics()["i8042"]["reset_count"] == 1);
    assert!(read("console").len() == 3000 && read("console").contains("1+0 records out"));
    // Firecracker's clients remove that socket themselves, and some fail if it is gone.
    assert!(at("vsock").exists() && !at("api").exists());
}
