//! What Kata Containers 3.28 asks of its `firecracker`, from `--version` to SIGTERM, as recorded from a real run.
//!
//! Kata's own guest boots from the first drive, with `acpi=off`. The default guest can do neither.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::process::Command;

use bellows_tests::{Api, Process, TIMEOUT, eventually};
use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::lab::*;

crate::tests![the_calls_of_kata_containers_do_what_it_relies_on];

/// Stands in for a container's thin device.
const DEVICE: &str = "/dev/loop3";
const THIN_BYTES: u64 = 1024 * MIB;
const TAP: &str = "tap0_kata";

/// Nothing if the monitor hangs up, which tells Kata to try again.
fn call_agent(guest: &Guest) -> Option<BufReader<UnixStream>> {
    let (mut stream, mut answer) = (UnixStream::connect(guest.path("kata.hvsock")).unwrap(), String::new());
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.write_all(b"CONNECT 1024\n").unwrap();
    let mut stream = BufReader::new(stream);
    stream.read_line(&mut answer).unwrap();
    answer.starts_with("OK ").then_some(stream)
}

fn the_calls_of_kata_containers_do_what_it_relies_on() {
    let folder = scratch();
    let at = |name: &str| folder.path().join(name);
    symlink(shelved("bellows"), at("firecracker")).unwrap();
    let version = Command::new(at("firecracker")).arg("--version").output().unwrap();
    assert!(version.status.success() && version.stdout.starts_with(b"Firecracker v1.17.0\n"));

    let [mut log, mut metrics] = ["logs.fifo", "metrics.fifo"].map(|name| {
        mkfifoat(CWD, at(name), Mode::empty()).unwrap();
        File::options().read(true).custom_flags(libc::O_NONBLOCK).open(at(name)).unwrap()
    });
    let drive = |name: &str, content: &[u8]| {
        fs::write(at(name), content).unwrap();
        json!({ "drive_id": name, "path_on_host": at(name), "is_root_device": false, "is_read_only": name == "rootfs" })
    };
    // Without PCI no drive can be added later, so eight empty ones are there from the start.
    let mut drives = vec![drive("rootfs", &[0; 4096])];
    drives.extend((0..8).map(|index| drive(&format!("drive_{index}"), &[])));
    let config = json!({
        "boot-source": boot_source("iommu=off net.ifnames=0 random.trust_cpu=on"),
        "machine-config": { "mem_size_mib": 256, "smt": false, "vcpu_count": 1 },
        "drives": drives,
        "vsock": { "guest_cid": 3, "uds_path": at("kata.hvsock"), "vsock_id": "root" },
        "network-interfaces": [{
            "iface_id": "eth0", "host_dev_name": TAP, "guest_mac": "06:00:0a:09:00:02",
            "rx_rate_limiter": {}, "tx_rate_limiter": {},
        }],
        "logger": { "level": "Error", "log_path": at("logs.fifo") },
        "metrics": { "metrics_path": at("metrics.fifo") },
    });
    fs::write(at("config"), config.to_string()).unwrap();
    let mut command = Command::new(at("firecracker"));
    command.arg("--api-sock").arg(at("api")).arg("--config-file").arg(at("config"));
    let mut guest = Guest { console: Process::spawn(command), api: Api::connect(&at("api")), folder };

    // Once it has read this state, Kata expects the vsock socket to exist.
    eventually("the guest runs", || guest.api.get("/")["state"] == "Running");
    fs::set_permissions(guest.path("kata.hvsock"), fs::Permissions::from_mode(0o640)).unwrap();
    // It calls its agent while Linux still boots.
    assert!(call_agent(&guest).is_none());
    guest.console.quieten_shell();
    guest.console.send("wire vsock listen 1024 receive /tmp/request && echo do''ne\n");
    guest.console.expect("listening");
    call_agent(&guest).unwrap().get_mut().write_all(b"create").unwrap();
    guest.console.expect("done\n");
    assert_eq!(guest.shell("cat /tmp/request"), "create");
    assert_eq!(guest.shell("cat /sys/class/net/eth0/address /sys/block/vda/ro"), "06:00:0a:09:00:02\n1");
    // Kata finds the vCPUs' threads by this name, to put the guest under the pod's limits.
    assert!(threads(&guest.console).iter().any(|(name, _)| name == "fc_vcpu 0"), "{:?}", threads(&guest.console));

    // A container's device is mounted over a placeholder and later unmounted, so both calls name the path that the
    // drive has already.
    let (image, placeholder) = (guest.path("image"), guest.path("drive_1"));
    let patch = |guest: &mut Guest, sectors: u64| {
        guest.api.send("PATCH /drives/drive_1", json!({ "drive_id": "drive_1", "path_on_host": placeholder }));
        let has_size = format!("grep -x {sectors} /sys/block/vdc/size");
        eventually("the guest sees the new size", || guest.console.try_shell(&has_size).0 == 0);
    };
    let sectors_read = || {
        let counts = fs::read_to_string("/sys/block/loop3/stat").unwrap();
        counts.split_whitespace().nth(2).unwrap().parse::<u64>().unwrap()
    };
    for (given, written) in [("1st ", "one"), ("2nd ", "two")] {
        let before = sectors_read();
        fs::write(&image, given).unwrap();
        File::options().write(true).open(&image).unwrap().set_len(THIN_BYTES).unwrap();
        busybox(&format!("losetup {DEVICE} {}", image.display()));
        busybox(&format!("mount -o bind {DEVICE} {}", placeholder.display()));
        patch(&mut guest, THIN_BYTES / 512);
        assert_eq!(guest.shell("head -c 4 /dev/vdc"), given.trim());
        guest.shell(&format!("printf {written} | dd of=/dev/vdc conv=fsync"));
        busybox(&format!("umount -l {}", placeholder.display()));
        patch(&mut guest, 0);
        busybox(&format!("losetup -d {DEVICE}"));
        eventually("the monitor lets go of the device", || !fs::exists("/sys/block/loop3/loop").unwrap());
        assert!(BufReader::new(File::open(&image).unwrap()).fill_buf().unwrap().starts_with(written.as_bytes()));
        // Nobody has asked for its digest, so only the guest's requests and the host's readahead have read it.
        assert!((sectors_read() - before) * 512 < MIB, "{} sectors", sectors_read() - before);
    }

    guest.console.signal(Signal::TERM);
    guest.console.wait();
    let [log, metrics] = [&mut log, &mut metrics].map(|fifo| {
        let mut bytes = Vec::new();
        // The broker may still hold the other end, and then the read ends with an error.
        let _ = fifo.read_to_end(&mut bytes);
        String::from_utf8(bytes).unwrap()
    });
    assert!(log.lines().count() == 1 && log.ends_with("stopped by SIGTERM\n"), "{log}");
    let first: Value = serde_json::from_str(metrics.lines().next().unwrap()).unwrap();
    assert!(first["block"]["read_bytes"].is_u64() && first["net"]["rx_bytes_count"].is_u64(), "{first}");
}
