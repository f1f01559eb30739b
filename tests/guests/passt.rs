//! `--net` and `--publish`, against servers that the test starts in a network namespace of its own.

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::process::Command;

use bellows_tests::{TIMEOUT, eventually};

use crate::lab::{MIB, busybox, noise, shelved};
use crate::sandbox::Sandbox;

crate::tests![each_guest_reaches_other_machines_and_nothing_that_is_the_hosts_alone];

/// Stands for another machine.
const REMOTE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 7);
const LINK_LOCAL: Ipv4Addr = Ipv4Addr::new(169, 254, 7, 7);

/// From here on, this thread and what it starts have a network and a resolver of their own.
#[allow(unsafe_code)]
fn isolate(sandbox: &Sandbox) {
    // SAFETY: it takes no pointer, and descriptors stay shared.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET | libc::CLONE_NEWNS) }, 0);
    busybox("mount --make-rprivate /");
    sandbox.write("resolv.conf", "nameserver 127.0.0.53\n");
    busybox(&format!("mount --bind {} /etc/resolv.conf", sandbox.at("resolv.conf").display()));
    busybox("ip link set lo up");
    [REMOTE, LINK_LOCAL].into_iter().for_each(|address| busybox(&format!("ip address add {address}/32 dev lo")));
}

/// Gives every name the address `REMOTE`.
fn resolve_at(address: Ipv4Addr) -> UdpSocket {
    let socket = UdpSocket::bind((address, 53)).unwrap();
    let (served, mut query) = (socket.try_clone().unwrap(), [0; 512]);
    std::thread::spawn(move || {
        while let Ok((count @ 12.., peer)) = served.recv_from(&mut query) {
            let (counts, record) = ([0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0], [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 9, 0, 4]);
            served
                .send_to(&[&query[..2], &counts, &query[12..count], &record, &REMOTE.octets()].concat(), peer)
                .unwrap();
        }
    });
    socket
}

fn each_guest_reaches_other_machines_and_nothing_that_is_the_hosts_alone() {
    fs::copy(bellows_tests::passt(), shelved("passt")).unwrap();
    let sandbox = Sandbox::new();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            isolate(&sandbox);
            try_networks(&sandbox);
        });
    });
}

fn try_networks(sandbox: &Sandbox) {
    let _resolvers = [Ipv4Addr::new(127, 0, 0, 53), REMOTE].map(resolve_at);
    let (server, data) = (TcpListener::bind((Ipv4Addr::UNSPECIFIED, 7000)).unwrap(), noise(2 * MIB));
    let datagrams = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 7000)).unwrap();
    let receive = || {
        let mut bytes = Vec::new();
        server.accept().unwrap().0.read_to_end(&mut bytes).map(|_| bytes).unwrap()
    };
    // The command's first act needs the network.
    sandbox.say(&format!(
        "run --publish 8080:80 --detach $ wire tcp connect {REMOTE} 7000 send /etc/resolv.conf; sleep 9999"
    ));
    assert!(receive().starts_with(b"nameserver "));

    let has_a_network = |id: &str| {
        for server in [String::new(), REMOTE.to_string()] {
            let found = sandbox.say(&format!("exec --id {id} $ nslookup -type=a far.example {server}"));
            assert!(found.contains(&format!("far.example\nAddress: {REMOTE}")), "{found}");
        }
        std::thread::scope(|scope| {
            scope.spawn(|| sandbox.say(&format!("exec --id {id} wire tcp connect {REMOTE} 7000 send /tmp/data")));
            assert!(receive() == data);
        });
    };
    let is_published = |id: &str, port: u16, path: &str| {
        let mut listener = bellows_tests::Process::spawn(
            sandbox.command(&format!("exec --id {id} $ wire tcp listen 80 receive {path} 2>&1")),
        );
        listener.expect("listening");
        TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap().write_all(&data).unwrap();
        assert!(listener.wait().success() && TcpStream::connect((REMOTE, port)).is_err());
    };
    is_published("vm1", 8080, "/tmp/data");
    has_a_network("vm1");
    sandbox.assert_fails("run --publish 8080:80 -- true", 152, "port 8080 cannot be published");

    sandbox.say("snapshot saved");
    busybox("killall -KILL passt");
    sandbox.say("fork");
    sandbox.say("restore saved --detach --id again --publish 8081:80");
    sandbox.say("restore saved --into vm1");
    ["vm1", "vm2", "again"].into_iter().for_each(has_a_network);
    is_published("again", 8081, "/dev/null");
    is_published("vm1", 8080, "/dev/null");
    sandbox.say("restore saved --into vm1");
    is_published("vm1", 8080, "/dev/null");

    // The guest sends even what its own kernel would keep.
    let gateway = bellows_agent::protocol::passt::GATEWAY;
    let reroute = "echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet; ip address flush dev lo; ip link set lo down";
    sandbox.say(&format!("exec --id vm2 $ {reroute}"));
    let sent = || sandbox.say("exec --id vm2 cat /sys/class/net/eth0/statistics/tx_packets").parse::<u32>().unwrap();
    for address in [Ipv4Addr::LOCALHOST, LINK_LOCAL, gateway, bellows_agent::protocol::passt::RESOLVER] {
        let (before, both) =
            (sent(), format!("nslookup x {address}:7000 & wire tcp connect {address} 7000 send /dev/null"));
        assert_ne!(sandbox.attempt(&format!("exec --id vm2 --timeout 3 $ {both}")).status, 0, "{address}");
        assert!(sent() >= before + 2, "nothing for {address} has left the guest");
    }
    server.set_nonblocking(true).and(datagrams.set_nonblocking(true)).unwrap();
    assert!(server.accept().is_err() && datagrams.recv(&mut [0; 512]).is_err());
    // The same call arrives where it may.
    datagrams.set_nonblocking(false).and(datagrams.set_read_timeout(Some(TIMEOUT))).unwrap();
    sandbox.attempt(&format!("exec --id vm2 --timeout 3 nslookup x {REMOTE}:7000"));
    datagrams.recv(&mut [0; 512]).unwrap();

    sandbox.say("stop --all");
    let is_left =
        || Command::new("/proc/1/root/bin/busybox").args(["pidof", "passt"]).output().unwrap().status.success();
    eventually("each passt ends with its guest", || !is_left());
}
