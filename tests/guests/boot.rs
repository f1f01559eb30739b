//! Kernel formats, large machines, and the ways in which a guest ends.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use bellows_tests::TIMEOUT;
use bellows_vmm::config::VmConfig;
use bellows_vmm::{Exit, Options, Vm};
use serde_json::json;

use crate::lab::{Guest, MIB, boot_source, config, scratch, shelved};

crate::tests![
    an_elf_kernel_boots_through_pvh_and_powers_off,
    an_elf_kernel_boots_through_its_64_bit_entry_and_reboots,
    a_bzimage_boots_and_a_triple_fault_ends_it,
    ram_above_4_gib_holds_data,
    the_last_of_256_vcpus_runs_and_takes_interrupts[Time],
    the_library_runs_a_guest_and_leaves_nothing_behind,
];

/// How Linux was entered, by the loader's id that it keeps.
fn loader(guest: &mut Guest) -> String {
    guest.shell("printf %x $(($(cat /proc/sys/kernel/bootloader_type)))")
}

fn an_elf_kernel_boots_through_pvh_and_powers_off() {
    let mut config = config(4, 192);
    config["machine-config"]["smt"] = true.into();
    let mut guest = Guest::boot(&config);
    assert_eq!(loader(&mut guest), "b0");
    assert_eq!(guest.shell("cat /sys/devices/system/cpu/cpu3/topology/thread_siblings_list"), "2-3");
    assert_eq!(guest.shell("cat /proc/sys/kernel/tainted"), "0");
    guest.end_with("poweroff", "has powered off");
}

fn an_elf_kernel_boots_through_its_64_bit_entry_and_reboots() {
    const PVH_NOTE: &[u8] = b"\x12\0\0\0Xen\0";
    let (folder, mut kernel) = (scratch(), fs::read(shelved("kernel")).unwrap());
    let note = kernel.as_chunks::<4>().0.windows(2).position(|words| words.as_flattened() == PVH_NOTE).unwrap();
    kernel[note * 4] = 0x7f;
    fs::write(folder.path().join("kernel"), kernel).unwrap();
    let mut config = config(1, 160);
    config["boot-source"]["kernel_image_path"] = json!(folder.path().join("kernel"));
    let mut guest = Guest::boot(&config);
    assert_eq!(loader(&mut guest), "ff");
    guest.end_with("reboot", "has reset its machine");
}

fn a_bzimage_boots_and_a_triple_fault_ends_it() {
    let mut config = config(1, 192);
    config["boot-source"] = boot_source("reboot=t");
    config["boot-source"]["kernel_image_path"] = json!(shelved("bzimage"));
    Guest::boot(&config).end_with("reboot -f", "has reset its machine");
}

fn ram_above_4_gib_holds_data() {
    let mut guest = Guest::boot(&config(1, 5 << 10));
    assert!(guest.shell("cat /proc/iomem").contains("100000000-17fffffff : System RAM"));
    let free_above = "awk '/zone/ {zone = $4} zone == \"Normal\" && /pages free/ {print $3}' /proc/zoneinfo";
    let before: u64 = guest.shell(free_above).parse().unwrap();
    guest.shell("pattern fill /tmp/data 64 && pattern check /tmp/data 64");
    assert!(before - guest.shell(free_above).parse::<u64>().unwrap() > 48 * MIB / 4096);
    assert!(guest.host_bytes() < 400 * MIB, "untouched memory is backed: {} MiB", guest.host_bytes() / MIB);
}

/// One emulated CPU cannot keep up with 256 timers, so Linux starts only the vCPUs that matter here.
fn the_last_of_256_vcpus_runs_and_takes_interrupts() {
    let mut config = config(256, 512);
    config["boot-source"] = boot_source("maxcpus=1");
    let mut guest = Guest::boot(&config);
    assert_eq!(guest.shell("cat /sys/devices/system/cpu/present"), "0-255");
    guest.shell("for n in 254 255; do echo 1 >/sys/devices/system/cpu/cpu$n/online; done");
    assert_eq!(guest.shell("awk '/^apicid/ {printf $3 \" \"}' /proc/cpuinfo"), "0 254 255");
    guest.shell("taskset -c 255 pattern fill /tmp/data 8 && taskset -c 254 pattern check /tmp/data 8");
    guest.shell("echo 255 >/proc/irq/$(awk -F: '/ttyS0/ {print $1 + 0}' /proc/interrupts)/smp_affinity_list");
    (0..3).for_each(|_| drop(guest.shell("echo interrupts")));
    assert_ne!(guest.shell("awk '/ttyS0/ {print $4}' /proc/interrupts"), "0");
}

/// This process's threads, and its descriptors with what they are open on. A count would not do, since
/// a listener of the previous test may end at any moment.
fn held() -> BTreeSet<(PathBuf, Option<PathBuf>)> {
    let list = |kind| Vec::from_iter(fs::read_dir(format!("/proc/self/{kind}")).unwrap().map(|it| it.unwrap().path()));
    let threads = list("task").into_iter().map(|path| (path, None));
    // The listing's own descriptor is closed by now.
    let files = list("fd").into_iter().filter_map(|path| fs::read_link(&path).ok().map(|file| (path, Some(file))));
    threads.chain(files).collect()
}

fn the_library_runs_a_guest_and_leaves_nothing_behind() {
    let mut config = VmConfig::default();
    (config.boot_source, config.machine.mem_size_mib) = (serde_json::from_value(boot_source("")).unwrap(), 160);
    config.machine.vcpu_count = 2;
    // This opens the few files that all address spaces of a process share.
    guest_mm::prepare_for_confinement();
    let before = held();
    // One is dropped while it boots, and the other runs to its end.
    drop(Vm::start(&config, Options::new(std::io::sink(), |exit| panic!("{exit:?}"))).unwrap());
    let (exited, exit) = mpsc::channel();
    let vm = Vm::start(&config, Options::new(std::io::sink(), move |exit| exited.send(exit).unwrap())).unwrap();
    vm.send_input(b"reboot -f\n");
    assert!(matches!(exit.recv_timeout(TIMEOUT), Ok(Exit::Reboot)));
    drop(vm);
    let start = Instant::now();
    while let left @ [_, ..] = &*Vec::from_iter(held().difference(&before)) {
        assert!(start.elapsed() < TIMEOUT, "it has left {left:?}");
        std::thread::sleep(Duration::from_millis(100));
    }
}
