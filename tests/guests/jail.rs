//! The static build, in a place such as Firecracker's jailer makes.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::net::UnixListener;
use std::process::Command;

use bellows_tests::{Api, Process};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use serde_json::json;

use crate::lab::*;

crate::tests![
    the_static_build_serves_every_device_from_a_bare_chroot [StaticBuild, Userfaultfd],
];

const USER: u32 = 1234;

fn the_static_build_serves_every_device_from_a_bare_chroot() {
    let binary = std::env::var_os("BELLOWS_STATIC").unwrap();
    let folder = scratch();
    let at = |name: &str| folder.path().join(name);
    let give = |name: &str| chown(at(name), Some(USER), Some(USER)).unwrap();
    ["dev/net", "run"].into_iter().for_each(|name| fs::create_dir_all(at(name)).unwrap());
    for name in ["dev/kvm", "dev/userfaultfd", "dev/net/tun"] {
        let device = fs::metadata(format!("/{name}")).unwrap().rdev();
        mknodat(CWD, at(name), FileType::CharacterDevice, Mode::RUSR | Mode::WUSR, device).unwrap();
    }
    for (name, from) in [("firecracker", binary.into()), ("kernel", shelved("kernel")), ("initrd", shelved("initrd"))] {
        fs::copy(from, at(name)).unwrap();
    }
    fs::write(at("disk"), vec![0; MIB as usize]).unwrap();
    let listener = UnixListener::bind(at("vsock_52")).unwrap();
    ["", "run", "dev/kvm", "dev/userfaultfd", "dev/net/tun", "disk", "vsock_52"].into_iter().for_each(give);
    // busybox cannot give a tap an owner.
    let made = Command::new("ip").args(format!("tuntap add jail0 mode tap user {USER}").split(' ')).status();
    assert!(made.expect("iproute2 must be installed").success());
    busybox("ip address add 10.0.1.1/24 dev jail0");
    busybox("ip link set jail0 up");

    let mut command = Command::new("/usr/sbin/chroot");
    command.env_clear().arg(format!("--userspec={USER}:{USER}")).arg(folder.path()).arg("/firecracker");
    command.args("--id jailed --start-time-us 1 --start-time-cpu-us 2 --parent-cpu-time-us 3".split(' '));
    let (mut console, api) = (Process::spawn(command), Api::connect(&at("run/firecracker.socket")));
    let mut source = boot_source("");
    (source["kernel_image_path"], source["initrd_path"]) = ("kernel".into(), "initrd".into());
    api.send("PUT /logger", json!({ "log_path": "log" }));
    api.send("PUT /boot-source", source);
    api.send("PUT /machine-config", json!({ "vcpu_count": 2, "mem_size_mib": 192 }));
    api.send("PUT /balloon", json!({ "amount_mib": 0, "deflate_on_oom": false }));
    api.send(
        "PUT /drives/d",
        json!({ "drive_id": "d", "path_on_host": "disk", "is_root_device": false, "io_engine": "Async" }),
    );
    api.send("PUT /network-interfaces/n", json!({ "iface_id": "n", "host_dev_name": "jail0" }));
    api.send("PUT /vsock", json!({ "guest_cid": 3, "uds_path": "vsock" }));
    api.send("PUT /actions", json!({ "action_type": "InstanceStart" }));
    console.quieten_shell();

    let mut guest = Guest { console, api, folder };
    let about = fs::read_to_string(format!("/proc/{}/status", guest.console.id())).unwrap();
    assert!(about.contains(&format!("Uid:\t{USER}")) && about.contains("Seccomp_filters:\t2"), "{about}");
    guest.shell(
        "pattern fill /tmp/data 48; rm /tmp/data; ip address add 10.0.1.2/24 dev eth0; ping -c 1 -W 60 10.0.1.1",
    );
    guest.ask_balloon(64);
    guest.settle();
    assert!(guest.api.get("/memory")["paging"] == "managed" && guest.api.figure("freed_bytes") > 16 * MIB);
    guest.console.send("pattern fill /dev/vda 1; wire vsock connect 52 send /dev/vda; reboot -f\n");
    let mut sent = Vec::new();
    std::io::copy(&mut listener.accept().unwrap().0, &mut sent).unwrap();
    assert!(guest.console.wait().success() && !guest.path("run/firecracker.socket").exists());
    assert!(sent == fs::read(guest.path("disk")).unwrap() && sent.iter().any(|&byte| byte != 0));
}
