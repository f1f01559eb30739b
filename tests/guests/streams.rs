//! The network, vsock and entropy.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::{UnixListener, UnixStream};

use bellows_tests::{TIMEOUT, eventually};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::lab::*;
use crate::saved::assert_refused;

crate::tests![data_crosses_whole_also_while_memory_cycles, i9_a_stalled_peer_and_a_vanished_tap_harm_nothing_else];

const TAP: &str = "test0";
const HOST: &str = "10.0.0.1";
const GUEST: &str = "10.0.0.2";

fn connected_guest() -> Guest {
    let mut config = elastic(config(1, 256));
    config["network-interfaces"] =
        json!([{ "iface_id": "eth0", "host_dev_name": TAP, "guest_mac": "06:00:0A:00:00:02", "mtu": 1400 }]);
    // The Go SDK sends this address where its caller sets none.
    (config["vsock"], config["entropy"]) = (json!({ "guest_cid": 0, "uds_path": "vsock" }), json!({}));
    let mut guest = Guest::boot(&config);
    busybox(&format!("ip address add {HOST}/24 dev {TAP}"));
    busybox(&format!("ip link set {TAP} up"));
    guest.shell(&format!("ip address add {GUEST}/24 dev eth0"));
    guest
}

fn call_vsock(guest: &Guest, port: u32) -> Option<UnixStream> {
    let (mut stream, mut answer, mut byte) = (UnixStream::connect(guest.path("vsock")).unwrap(), Vec::new(), [0]);
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.write_all(format!("CONNECT {port}\n").as_bytes()).unwrap();
    while !answer.ends_with(b"\n") && stream.read(&mut byte).unwrap() == 1 {
        answer.extend(byte);
    }
    answer.starts_with(b"OK ").then_some(stream)
}

fn read_all(mut stream: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).map(|_| bytes).unwrap()
}

/// The host calls the guest and sends `data`, and then the guest calls the host and returns it.
fn round_trip<S: Read + Write>(
    guest: &mut Guest,
    [listen, connect]: [&str; 2],
    data: &[u8],
    call: impl Fn(&Guest) -> S,
    accept: impl Fn() -> S,
) {
    guest.console.send(&format!(
        "wire {listen} receive /tmp/data && wire {connect} send /tmp/data && rm /tmp/data && echo do''ne\n"
    ));
    guest.console.expect("listening");
    call(guest).write_all(data).unwrap();
    assert!(read_all(accept()) == data, "`wire {listen}` got or returned other bytes");
    guest.console.expect("done\n");
}

fn data_crosses_whole_also_while_memory_cycles() {
    let (mut guest, data) = (connected_guest(), noise(sized(2, 8) * MIB));
    assert_eq!(guest.shell("cat /sys/class/net/eth0/address /sys/class/net/eth0/mtu"), "06:00:0a:00:00:02\n1400");
    assert_eq!(
        guest.shell("cat /sys/class/misc/hw_random/rng_current; head -c 9999 /dev/hwrng | wc -c"),
        "virtio_rng.0\n9999"
    );
    assert!(call_vsock(&guest, 9).is_none() && guest.console.try_shell("wire vsock connect 9 echo").0 == 1);

    let (tcp, vsock, socket) =
        (TcpListener::bind((HOST, 0)).unwrap(), UnixListener::bind(guest.path("vsock_52")).unwrap(), guest.path("api"));
    let connect = format!("tcp connect {HOST} {}", tcp.local_addr().unwrap().port());
    let over_tcp = |guest: &mut Guest| {
        round_trip(
            guest,
            ["tcp listen 5000", &connect],
            &data,
            |_| TcpStream::connect((GUEST, 5000)).unwrap(),
            || tcp.accept().unwrap().0,
        );
    };
    let over_vsock = |guest: &mut Guest| {
        round_trip(
            guest,
            ["vsock listen 5000", "vsock connect 52"],
            &data,
            |guest| call_vsock(guest, 5000).unwrap(),
            || vsock.accept().unwrap().0,
        );
    };
    over_tcp(&mut guest);
    over_vsock(&mut guest);
    // With offloads, frames are far larger than the MTU in both directions.
    let sizes = guest.shell(
        "cd /sys/class/net/eth0/statistics; for d in rx tx; do echo $(($(cat ${d}_bytes) / $(cat ${d}_packets))); done",
    );
    assert!(sizes.lines().all(|size| size.parse::<u32>().unwrap() > 2000), "{sizes}");
    while_memory_cycles(&socket, || {
        over_tcp(&mut guest);
        over_vsock(&mut guest);
    });
}

/// The device waits for the broker, as it would for a page while the cold store stalls.
fn a_pause_that_a_device_holds_up_fails_and_the_guest_runs_on(guest: &mut Guest) {
    let listener = UnixListener::bind(guest.path("vsock_3")).unwrap();
    let broker = Pid::from_raw(only_child(&guest.console).parse().unwrap()).unwrap();
    kill_process(broker, Signal::STOP).unwrap();
    guest.console.try_shell("wire vsock connect 3 send /dev/null");
    assert_refused(guest, "PATCH /vm", json!({ "state": "Paused" }), "the vsock device is stuck");
    assert_eq!(guest.api.get("/")["state"], "Running");
    guest.shell(&format!("ping -c 1 -W 60 {HOST}"));
    kill_process(broker, Signal::CONT).unwrap();
    listener.accept().unwrap();
    ["Paused", "Resumed"].into_iter().for_each(|state| guest.set_state(state));
}

fn i9_a_stalled_peer_and_a_vanished_tap_harm_nothing_else() {
    let mut guest = connected_guest();
    let overhead = |guest: &Guest| {
        guest.host_bytes().saturating_sub(guest.api.figure("resident_bytes") + guest.api.figure("stocked_bytes"))
    };
    let [stalled, moving] = ["vsock_1", "vsock_2"].map(|name| UnixListener::bind(guest.path(name)).unwrap());
    guest.shell("pattern fill /tmp/data 16; { wire vsock connect 1 send /tmp/data & }");
    let stalled = stalled.accept().unwrap().0;
    guest.console.send("wire vsock connect 2 send /tmp/data\n");
    let data = read_all(moving.accept().unwrap().0);
    // The other has had as long, and has sent no more than the buffers hold.
    let sent: u64 = guest.shell("awk '/^pos/ {print $2}' /proc/$!/fdinfo/3").parse().unwrap();
    assert!(data.len() as u64 == 16 * MIB && sent < 2 * MIB, "{sent} bytes were sent to a peer that reads nothing");
    eventually("the monitor is as small as ever", || overhead(&guest) < 8 * MIB);
    guest.finish_job(|_| assert!(read_all(stalled) == data));

    a_pause_that_a_device_holds_up_fails_and_the_guest_runs_on(&mut guest);

    let bucket = |size: u64| json!({ "size": size, "refill_time": 1_000_000_000 });
    let limit = |size| json!({ "iface_id": "eth0", "tx_rate_limiter": { "ops": bucket(size) } });
    let ping = format!("ping -c 1 -W 60 {HOST}");
    guest.shell(&ping);
    guest.api.send("PATCH /network-interfaces/eth0", limit(1));
    assert!(!guest.console.try_shell(&format!("ping -c 2 -W 1 {HOST}")).1.contains("2 packets received"));
    guest.api.send("PATCH /network-interfaces/eth0", limit(0));
    guest.shell(&ping);

    let mut stream = {
        guest.console.send("wire tcp listen 5000 send /dev/zero &\n");
        guest.console.expect("listening");
        TcpStream::connect((GUEST, 5000)).unwrap()
    };
    io::copy(&mut (&mut stream).take(MIB), &mut io::sink()).unwrap();
    busybox(&format!("ip link delete {TAP}"));
    guest.console.expect_message("its tap has been deleted");
    eventually("the guest's link is down", || guest.console.try_shell("grep 0 /sys/class/net/eth0/carrier").0 == 0);
    assert_eq!(guest.console.try_shell(&format!("ping -c 1 -W 1 {HOST}")).0, 1);
    guest.shell("pattern check /tmp/data 16");
    // More than a socket holds, and less than that and the window. It is read only after the guest's end.
    guest.shell("head -c 393216 /tmp/data >/tmp/last && wire vsock connect 2 send /tmp/last");
    guest.console.send("poweroff -f\n");
    guest.console.expect("Power down");
    assert!(read_all(moving.accept().unwrap().0) == data[..393_216]);
    assert!(guest.console.wait().success());
}
