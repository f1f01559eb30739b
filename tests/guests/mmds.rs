//! The metadata service, as a Linux guest reads it from its own monitor. The taps lead nowhere.

use std::fs;

use serde_json::{Value, json};

use crate::lab::*;
use crate::saved::Saved;

crate::tests![a_guest_reads_its_metadata_and_a_restored_one_only_what_it_is_given];

const ADDRESS: &str = "169.254.170.2";
const TOKEN: &str = r"PUT /latest/api/token HTTP/1.0\r\nX-metadata-token-ttl-seconds: 3600";

/// The status and the body.
#[track_caller]
fn ask(guest: &mut Guest, request: &str) -> (u16, String) {
    let response =
        guest.shell(&format!(r"printf '{request}\r\n\r\n' | nc {ADDRESS} 80 | tr -d '\r'")).replace('\r', "");
    let (head, body) = response.split_once("\n\n").unwrap_or((&response, ""));
    (head[9..12].parse().unwrap(), body.into())
}

#[track_caller]
fn read(guest: &mut Guest, path: &str, token: &str) -> (u16, String) {
    ask(guest, &format!(r"GET {path} HTTP/1.0\r\nX-metadata-token: {token}"))
}

fn frames_on(tap: &str) -> u64 {
    let figure = |name| fs::read_to_string(format!("/sys/class/net/{tap}/statistics/{name}")).unwrap();
    ["rx_packets", "rx_dropped"].map(|name| figure(name).trim().parse::<u64>().unwrap()).into_iter().sum()
}

fn a_guest_reads_its_metadata_and_a_restored_one_only_what_it_is_given() {
    let (folder, mut config) = (scratch(), config(1, 128));
    let (file, metrics, large) =
        (folder.path().join("metadata"), folder.path().join("metrics"), "0123456789".repeat(20_000));
    fs::write(&file, format!("\u{feff}{:#}\r\n", json!({ "name": "first", "large": large }))).unwrap();
    config["network-interfaces"] =
        json!([{ "iface_id": "served", "host_dev_name": "mmds0" }, { "iface_id": "other", "host_dev_name": "mmds1" }]);
    config["mmds-config"] = json!({ "network_interfaces": ["served"], "version": "V2", "ipv4_address": ADDRESS });
    config["metrics"] = json!({ "metrics_path": metrics });
    let mut guest = Guest::boot_with(&config, |mut command| {
        command.arg("--metadata").arg(&file).args(["--mmds-size-limit", "210000"]);
        command
    });
    ["mmds0", "mmds1"].into_iter().for_each(|tap| busybox(&format!("ip link set {tap} up")));
    guest.shell("echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6; ip link set eth0 up && ip link set eth1 up");
    guest.shell(&format!("ip address add 10.9.0.2/24 dev eth0 && ip route add {ADDRESS} dev eth0"));

    let (before, (status, token)) = (frames_on("mmds0"), ask(&mut guest, TOKEN));
    assert_eq!([status, ask(&mut guest, "GET /name HTTP/1.0").0], [200, 401]);
    assert_eq!(read(&mut guest, "/", &token), (200, "large\nname".into()));
    let fetch = format!("wget -qO- --header 'X-metadata-token: {token}' http://{ADDRESS}");
    guest.shell(&format!(
        "yes 0123456789 | head -n 20000 | tr -d '\\n' >/tmp/large && {fetch}/large | cmp - /tmp/large"
    ));
    // More than it serves at once.
    let many = format!("(for i in $(seq 40); do {fetch}/name >/tmp/got$i & done; wait); cat /tmp/got*");
    assert_eq!(guest.shell(&many), "first".repeat(40));
    assert_eq!(frames_on("mmds0"), before, "a frame for the service has reached the tap");
    let before = frames_on("mmds1");
    assert!(
        guest.console.try_shell(&format!("arping -c 1 -w 1 -I eth1 {ADDRESS}")).0 == 1 && frames_on("mmds1") > before
    );

    guest.api.send("PATCH /mmds", json!({ "name": "second" }));
    assert_eq!(guest.api.call("PATCH /mmds", &json!({ "more": large[..20_000] }).to_string()).0, 413);
    assert_eq!(guest.api.get("/mmds"), json!({ "name": "second", "large": large }));
    assert_eq!(read(&mut guest, "/name", &token), (200, "second".into()));
    guest.api.send("PUT /actions", json!({ "action_type": "FlushMetrics" }));
    let line: Value = serde_json::from_str(fs::read_to_string(metrics).unwrap().lines().last().unwrap()).unwrap();
    assert!(line["mmds"]["rx_invalid_token"] == 0 && line["mmds"]["tx_frames"].as_u64() > Some(0), "{line}");

    let saved = Saved::at(&folder, "saved");
    guest.api.send("PUT /snapshot/create", saved.create(json!({ "pause": true })));
    assert!(!String::from_utf8_lossy(&fs::read(&saved.state).unwrap()).contains(&large[..40]));
    let section = guest.api.get("/vm/config")["mmds-config"].take();
    drop(guest);
    let mut next = saved.restore("auto", json!({}));
    assert_eq!((&next.api.get("/vm/config")["mmds-config"], next.api.get("/mmds")), (&section, json!({})));
    let (stale, (_, token)) = (read(&mut next, "/name", &token).0, ask(&mut next, TOKEN));
    assert_eq!([stale, read(&mut next, "/name", &token).0], [401, 404]);
    next.api.send("PUT /mmds", json!({ "name": "third" }));
    assert_eq!(read(&mut next, "/name", &token), (200, "third".into()));
}
