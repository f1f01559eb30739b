//! The API before and after boot.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::time::Duration;

use bellows_tests::{Api, Process, eventually};
use serde_json::{Value, json};

use crate::lab::{DEV_CHECK, DEV_RESULT, Guest, bellows, boot_source, config, scratch};

crate::tests![
    a_guest_is_configured_and_started_through_the_api[Userfaultfd],
    a_paused_guest_stands_still_and_goes_on,
    i9_an_unread_console_holds_up_neither_the_guest_nor_the_api,
];

/// Each call must get a 400 that says so much, and change nothing.
#[track_caller]
fn refuses(api: &Api, calls: &[(&str, &str, &str)]) {
    let state = || (api.get("/"), api.get("/vm/config"), api.figure("target_bytes"));
    let before = state();
    for (route, body, cause) in calls {
        let (status, reply) = api.call(route, body);
        let says_so = reply["fault_message"].as_str().is_some_and(|message| message.contains(cause));
        assert!(status == 400 && says_so, "{route} {body}: {status} {reply}");
        assert_eq!(state(), before, "{route} {body}");
    }
}

const START: &str = r#"{"action_type": "InstanceStart"}"#;

fn a_guest_is_configured_and_started_through_the_api() {
    let folder = scratch();
    let (socket, log) = (folder.path().join("api"), folder.path().join("log"));
    // A socket that nobody listens on is no obstacle.
    drop(std::os::unix::net::UnixListener::bind(&socket).unwrap());
    let mut console = Process::spawn(bellows(&folder, "--api-sock api --id first --log-path log --level Debug"));
    let api = Api::connect(&socket);
    let mut stalled = UnixStream::connect(&socket).unwrap();
    stalled.write_all(b"PUT /actions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{").unwrap();
    assert_eq!(bellows(&folder, "--api-sock api").output().unwrap().status.code(), Some(1));

    let about = json!({ "app_name": "Bellows", "id": "first", "state": "Not started", "vmm_version": "1.17.0" });
    assert_eq!((api.get("/"), &api.get("/version")["firecracker_version"]), (about, &json!("1.17.0")));
    let machine =
        json!({ "vcpu_count": 1, "mem_size_mib": 128, "smt": false, "track_dirty_pages": false, "huge_pages": "None" });
    assert_eq!(api.get("/machine-config"), machine);
    refuses(&api, BEFORE_BOOT);
    for path in ["first", "second"] {
        api.send("PUT /vsock", json!({ "guest_cid": 3, "uds_path": path }));
    }
    eventually("the replaced socket is gone", || !folder.path().join("first").exists());
    assert_eq!(Api::connect(&socket).call("PUT /boot-source", &" ".repeat(51_201)).0, 400);

    api.send("PUT /boot-source", boot_source(""));
    api.send("PUT /machine-config", json!({ "vcpu_count": 2, "mem_size_mib": 20 }));
    refuses(&api, &[("PUT /actions", START, "give it more memory")]);
    api.send("PATCH /machine-config", json!({ "mem_size_mib": 192 }));
    api.send("PUT /balloon", json!({ "amount_mib": 16, "deflate_on_oom": true }));
    refuses(&api, &[("PATCH /machine-config", r#"{"mem_size_mib": 8}"#, "larger than the guest's memory")]);
    api.send("PUT /hotplug/memory", json!({ "total_size_mib": 256, "block_size_mib": 4 }));
    api.send("PUT /memory", json!({ "index": "page-table", "pager_threads": 3, "hotplug_devices": 2 }));
    api.send("PUT /actions", json!({ "action_type": "InstanceStart" }));
    refuses(&api, &[("PATCH /hotplug/memory", r#"{"requested_size_mib": 4}"#, "virtio_mem driver")]);

    console.quieten_shell();
    let mut guest = Guest { console, api, folder };
    assert_eq!(guest.shell("nproc"), "2");
    assert_eq!(guest.shell(DEV_CHECK), DEV_RESULT);
    refuses(&guest.api, AFTER_BOOT);
    guest.ask_hotplug(132);
    guest.settle();
    let sizes = [("total", 256), ("block", 4), ("slot", 128), ("plugged", 132), ("requested", 132)];
    let sizes: Value = sizes.into_iter().map(|(name, mib)| (format!("{name}_size_mib"), mib)).collect();
    assert_eq!(guest.api.get("/hotplug/memory"), sizes);
    let memory = guest.api.get("/memory");
    let shown = ["index", "paging", "pager_threads", "guest_bytes"].map(|name| memory[name].clone());
    assert_eq!(shown, [json!("page-table"), json!("managed"), json!(3), json!((192 + 132 - 16) << 20)]);
    assert_eq!(guest.api.call("PUT /memory/reclaim", ""), (200, json!({ "freed_bytes": 0 })));
    eventually("the log has it", || std::fs::read_to_string(&log).unwrap().contains("[first:api] PUT /actions: 204"));
    guest.api.send("PUT /actions", json!({ "action_type": "Stop" }));
    assert!(guest.console.wait().success() && guest.path("second").exists());
}

const BEFORE_BOOT: &[(&str, &str, &str)] = &[
    ("GET /nothing", "", "GET /nothing"),
    ("PUT /memory", r#"{"index": "btree"}"#, "`btree`, expected one of `skiplist`, `radix`"),
    ("DELETE /machine-config", "", "DELETE /machine-config"),
    ("PUT /drives/root", "{}", "missing field `drive_id`"),
    ("PUT /drives", "{}", "must end in an id"),
    ("PUT /drives/a", r#"{"drive_id": "b", "is_root_device": false, "path_on_host": "log"}"#, "make them the same"),
    ("PUT /drives/a", r#"{"drive_id": "a", "is_root_device": false, "path_on_host": "absent"}"#, "No such file"),
    ("PUT /drives/a", r#"{"drive_id": "a", "is_root_device": false, "path_on_host": "."}"#, "nor a block device"),
    ("PUT /drives/a", r#"{"drive_id": "a", "is_root_device": false, "socket": "s"}"#, "vhost-user back end at"),
    ("PUT /drives/a", r#"{"drive_id": "a", "is_root_device": false, "path": "log"}"#, "unknown field `path`"),
    ("PATCH /drives/a", r#"{"drive_id": "a"}"#, "before the VM starts"),
    ("PUT /network-interfaces/a", r#"{"iface_id": "a", "host_dev_name": "lo"}"#, "the tap \"lo\""),
    ("PUT /vsock", r#"{"guest_cid": 3, "uds_path": "log"}"#, "a file of that name exists"),
    ("PUT /vsock", r#"{"guest_cid": 3, "uds_path": "api"}"#, "another process listens"),
    ("PUT /entropy", r#"{"rate": 1}"#, "unknown field `rate`"),
    ("PUT /serial", r#"{"serial_out_path": "absent/console"}"#, "No such file"),
    ("PUT /logger", r#"{"log_path": "absent/log", "level": "Off"}"#, "No such file"),
    ("PUT /metrics", r#"{"metrics_path": "absent/metrics"}"#, "No such file"),
    ("PUT /actions", r#"{"action_type": "SendCtrlAltDel"}"#, "before the VM starts"),
    ("PUT /actions", r#"{"action_type": "FlushMetrics"}"#, "before the VM starts"),
    ("PUT /mmds/config", r#"{"network_interfaces": ["a"]}"#, "no network interface \"a\""),
    ("PATCH /mmds", "{}", "put some first"),
    ("PUT /mmds", "{", "ends too early"),
    ("PATCH /pmem/a", r#"{"id": "b"}"#, "make them the same"),
    ("PUT /cpu-config", r#"{"kvm_capabilities": ["kvm"]}"#, "no capability"),
    ("PATCH /machine-config", r#"{"cpu_template": "V1N1"}"#, "choose C3, T2"),
    ("PATCH /balloon/hinting/start", "", "before the VM starts"),
    ("DELETE /drives/a", "", "before the VM starts"),
    ("PUT /actions", START, "no kernel"),
    ("PUT /actions", r#"{"action_type": "Explode"}"#, "Explode"),
    ("PUT /boot-source", r#"{"kernel_image_path": "/absent"}"#, "/absent"),
    ("PUT /boot-source", r#"{"kernel_image_path": "/etc/passwd"}"#, "not a kernel"),
    ("PUT /machine-config", "", "JSON object"),
    ("PUT /machine-config", "[2, 256]", "JSON object"),
    ("PUT /machine-config", r#"{"vcpu_count": 2}"#, "mem_size_mib"),
    ("PUT /machine-config", r#"{"vcpu_count": 2, "mem_size_mib": 256} x"#, "trailing"),
    ("PUT /machine-config", r#"{"vcpu_count": 1025, "mem_size_mib": 256}"#, "1 to 1024"),
    ("PATCH /machine-config", r#"{"vcpu_count": 2, "mem_size_mib": -1}"#, "mem_size_mib"),
    ("PATCH /machine-config", r#"{"vcpu_count": 2, "colour": "red"}"#, "colour"),
    ("PATCH /machine-config", r#"{"huge_pages": "1G"}"#, "huge_pages"),
    ("PATCH /machine-config", "{}", "nothing to change"),
    ("GET /balloon", "", "no balloon"),
    ("PUT /balloon", r#"{"amount_mib": 129, "deflate_on_oom": true}"#, "larger"),
    ("PUT /hotplug/memory", r#"{"total_size_mib": 100}"#, "slot size"),
    ("PUT /memory", r#"{"paging": "magic"}"#, "magic"),
    ("PATCH /balloon", r#"{"amount_mib": 1}"#, "before the VM starts"),
    ("PATCH /vm", r#"{"state": "Paused"}"#, "before the VM starts"),
    ("PUT /memory/reclaim", "", "before the VM starts"),
];

const AFTER_BOOT: &[(&str, &str, &str)] = &[
    ("PUT /actions", START, "already"),
    ("PUT /machine-config", r#"{"vcpu_count": 1, "mem_size_mib": 256}"#, "after the VM has started"),
    ("PUT /memory", "{}", "after the VM has started"),
    ("PUT /logger", "{}", "after the VM has started"),
    ("PUT /mmds", "{}", "started without MMDS"),
    ("PUT /drives/a", r#"{"drive_id": "a", "is_root_device": false, "path_on_host": "log"}"#, "--enable-pci"),
    ("PATCH /drives/a", r#"{"drive_id": "a"}"#, "no drive a"),
    ("PATCH /network-interfaces/a", r#"{"iface_id": "a"}"#, "no network interface a"),
    ("PATCH /balloon", r#"{"amount_mib": 449}"#, "larger"),
    ("PATCH /balloon", r#"{"amount_mib": 1, "deflate_on_oom": false}"#, "deflate_on_oom"),
    ("GET /balloon/statistics", "", "stats_polling_interval_s"),
    ("PATCH /balloon/statistics", r#"{"stats_polling_interval_s": 1}"#, "on or off"),
    ("PATCH /hotplug/memory", r#"{"requested_size_mib": 2}"#, "multiple of 4"),
    ("PATCH /hotplug/memory", r#"{"requested_size_mib": 260}"#, "up to 256"),
    ("PATCH /vm", r#"{"state": "Asleep"}"#, "Asleep"),
];

fn a_paused_guest_stands_still_and_goes_on() {
    let mut guest = Guest::boot(&crate::lab::with_balloon(config(2, 192)));
    guest.shell("pattern fill /tmp/data 16; { while :; do :; done & }");
    let set_state = |guest: &Guest, state: &str| guest.api.send("PATCH /vm", json!({ "state": state }));
    for state in ["Resumed", "Paused"].repeat(20).into_iter().chain(["Paused"]) {
        set_state(&guest, state);
    }
    guest.ask_balloon(32);
    guest.console.send("pattern fill /tmp/more 16\n");
    let stands = || {
        (
            guest.api.get("/")["state"].clone(),
            // Flushes prove nothing: the host's khugepaged causes them in a paused guest too.
            guest.api.get("/memory")["kvm"]["ept_faults"].as_u64().unwrap(),
            guest.api.figure("ballooned_bytes"),
        )
    };
    let before = stands();
    std::thread::sleep(Duration::from_secs(2));
    assert_eq!((stands(), before.0.as_str(), before.2), (before.clone(), Some("Paused"), 0));
    set_state(&guest, "Resumed");
    guest.settle();
    guest.shell("pattern check /tmp/data 16 && pattern check /tmp/more 16");
}

fn i9_an_unread_console_holds_up_neither_the_guest_nor_the_api() {
    let (folder, (_unread, full)) = (scratch(), std::io::pipe().unwrap());
    let filler = full.try_clone().unwrap();
    std::thread::spawn(move || std::io::copy(&mut std::io::repeat(0), &mut &filler));
    std::fs::write(folder.path().join("config"), config(1, 160).to_string()).unwrap();
    let mut command = bellows(&folder, "--api-sock api --config-file config");
    let mut child = command.stdin(Stdio::piped()).stdout(full).spawn().unwrap();
    let api = Api::connect(&folder.path().join("api"));
    // Each refusal is logged, and together they are more than the log keeps.
    (0..100).for_each(|_| assert_eq!(api.call(&format!("GET /{}", "x".repeat(1000)), "").0, 400));
    // That is more than the 64 KiB that the console keeps.
    child.stdin.take().unwrap().write_all(b"seq 12000; poweroff -f\n").unwrap();
    eventually("the guest ends", || child.try_wait().unwrap().is_some());
    assert!(child.wait().unwrap().success());
}
