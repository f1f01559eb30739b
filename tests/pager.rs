//! `bellows pager` with no guest. Its monitors are copies of this program, since it may kill them.

use std::fs::{self, File};
use std::io::Write;
use std::num::NonZeroUsize;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Duration;

use bellows_tests::Process;
use guest_mm::{
    AddressSpace, ByteSize, Config, Extent, FaultScope, Gpa, Manifest, PageRange, Paging, Region, RegionKind, Restore,
};
use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;
use vm_memory::{Bytes, GuestAddress};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

const SIZE: &str = "PAGER_TEST_MONITOR_MIB";
const SERVE: &str = "--socket socket --mem-file memory";

/// Holds 4 MiB, in which each byte of a MiB is its number plus one.
fn folder() -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("original"), [1, 2, 3, 4].map(|byte| vec![byte; 1 << 20]).concat()).unwrap();
    // Another test's child may hold a descriptor of this process for a moment, and a writer prevents the lease.
    assert!(Command::new("cp").args(["original", "memory"]).current_dir(&folder).status().unwrap().success());
    folder
}

fn spawn(folder: &TempDir, flags: &str) -> Process {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bellows-under-test"));
    command.current_dir(folder).arg("pager").args(flags.split_whitespace());
    Process::spawn(command)
}

fn pager(folder: &TempDir, flags: &str) -> Process {
    let mut pager = spawn(folder, &format!("{SERVE} {flags}"));
    pager.expect_message("serving \"memory\"");
    pager
}

fn monitor(folder: &TempDir, mib: u64) -> Process {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.current_dir(folder).env(SIZE, mib.to_string()).args([
        "--exact",
        "as_a_monitor",
        "--ignored",
        "--nocapture",
    ]);
    Process::spawn(command)
}

#[track_caller]
fn check(monitor: &mut Process, mib: u8) {
    monitor.send(&format!("{mib}\n"));
    monitor.expect(&format!("<{}>", mib + 1));
}

/// Shakes hands in two writes, and then reads a byte of each MiB that its input names.
#[test]
#[ignore = "the other tests start it"]
fn as_a_monitor() {
    let Ok(mib) = std::env::var(SIZE) else { return };
    let range = PageRange::new(Gpa::new(0), ByteSize::from_mib(mib.parse().unwrap())).unwrap();
    let mut config = Config::new(vec![Region { range, kind: RegionKind::Ram }], NonZeroUsize::MIN);
    let mut manifest = Manifest::default();
    manifest.extents.push((range, Extent::Ram));
    (config.paging, config.fault_scope) = (Some(Paging::External), FaultScope::User);
    config.restore = Some(Restore::new(manifest.into(), None));
    let space = AddressSpace::new(&config, |error| panic!("{error:?}")).unwrap();
    let (address, size) = (space.mapped_regions()[0].address, range.size().bytes());
    let text = json!([{ "base_host_virt_addr": address, "size": size, "offset": 0, "page_size_kib": 4096 }]);
    let (text, mut socket) = (text.to_string().into_bytes(), UnixStream::connect("socket").unwrap());
    socket.send_with_fd(&text[..20], space.handlers_userfaultfd().unwrap().as_raw_fd()).unwrap();
    std::thread::sleep(Duration::from_millis(20));
    socket.write_all(&text[20..]).unwrap();
    drop(socket);
    for line in std::io::stdin().lines() {
        let at = GuestAddress(line.unwrap().parse::<u64>().unwrap() << 20);
        println!("<{}>", space.host_memory().read_obj::<u8>(at).unwrap());
    }
}

#[test]
fn monitors_are_served_side_by_side_and_forgotten() {
    let folder = folder();
    let mut pager = pager(&folder, "");
    let descriptors = |pager: &Process| fs::read_dir(format!("/proc/{}/fd", pager.id())).unwrap().count();
    let idle = descriptors(&pager);
    for _ in 0..2 {
        let mut monitors = [(); 2].map(|()| monitor(&folder, 4));
        (0..4).for_each(|mib| check(&mut monitors[usize::from(mib % 2)], mib));
        drop(monitors);
        (0..2).for_each(|_| pager.expect_message("has gone: 2 faults"));
    }
    bellows_tests::eventually("their descriptors are closed", || descriptors(&pager) == idle);
    assert!(File::open(folder.path().join("memory")).unwrap().try_lock().is_err());
    pager.signal(Signal::TERM);
    assert!(pager.wait().signal() == Some(Signal::TERM.as_raw()) && !folder.path().join("socket").exists());
}

#[test]
fn a_bad_handshake_is_refused_with_its_cause() {
    let folder = folder();
    let mut pager = pager(&folder, "");
    for (text, cause) in [
        ("hello", "no list of regions"),
        ("[{}]", "missing field `base_host_virt_addr`"),
        ("[{", "breaks off"),
        ("[]", "has no userfaultfd"),
    ] {
        UnixStream::connect(folder.path().join("socket")).unwrap().write_all(text.as_bytes()).unwrap();
        pager.expect_message(cause);
    }
    let mut larger = monitor(&folder, 6);
    pager.expect_message("the guest has 6291456 bytes of memory and the memory file 4194304");
    assert_eq!(larger.wait().signal(), Some(Signal::KILL.as_raw()));
    check(&mut monitor(&folder, 4), 3);
}

#[test]
fn what_cannot_be_served_is_refused_at_the_start() {
    let folder = folder();
    let refused = |flags: &str, cause| {
        let mut pager = spawn(&folder, flags);
        pager.expect_message(cause);
        assert_eq!(pager.wait().code(), Some(1));
    };
    let writer = File::open(folder.path().join("memory")).unwrap();
    writer.lock().unwrap();
    refused(SERVE, "another process is writing it");
    writer.unlock().unwrap();
    refused("--socket socket --mem-file absent", "No such file");
    refused("--socket socket --mem-file .", "not a regular file");
    refused(&format!("{SERVE} --working-set memory --record 1"), "cannot record into the memory file");
    let _first = pager(&folder, "");
    refused(SERVE, "another process listens there");
    check(&mut monitor(&folder, 4), 0);
}

#[test]
fn i12_a_file_that_changes_is_served_as_it_was() {
    for has_writer in [false, true] {
        let folder = folder();
        let open = || File::options().write(true).open(folder.path().join("memory")).unwrap();
        let early = has_writer.then(open);
        let _pager = pager(&folder, "");
        let mut first = monitor(&folder, 4);
        check(&mut first, 0);
        early.unwrap_or_else(open).set_len(0).unwrap();
        (1..4).for_each(|mib| check(&mut first, mib));
        check(&mut monitor(&folder, 4), 2);
    }
}

#[test]
fn a_signal_leaves_no_monitor_without_its_pages() {
    for insists in [false, true] {
        let folder = folder();
        let (mut pager, mut monitor) = (pager(&folder, ""), monitor(&folder, 4));
        check(&mut monitor, 0);
        pager.signal(Signal::TERM);
        pager.expect_message("a second signal");
        assert!(!folder.path().join("socket").exists());
        check(&mut monitor, 1);
        if insists {
            pager.signal(Signal::TERM)
        } else {
            monitor.signal(Signal::KILL)
        }
        let ends = [monitor.wait().signal(), pager.wait().signal()];
        assert_eq!(ends, [Signal::KILL, Signal::TERM].map(|signal| Some(signal.as_raw())));
    }
}

#[test]
fn a_working_set_is_recorded_prefetched_and_never_believed_over_a_changed_file() {
    let folder = folder();
    let mut recording = pager(&folder, "--working-set set --record 300");
    check(&mut monitor(&folder, 4), 2);
    recording.expect_message("recorded a working set of 4 KiB");
    let mut second = monitor(&folder, 4);
    check(&mut second, 0);
    check(&mut second, 2);
    drop(second);
    recording.expect_message("1 faults, 8 KiB filled");
    drop(recording);
    fs::write(folder.path().join("memory"), [1, 2, 9, 4].map(|byte| vec![byte; 1 << 20]).concat()).unwrap();
    let mut stale = pager(&folder, "--working-set set");
    let mut third = monitor(&folder, 4);
    check(&mut third, 0);
    third.send("2\n");
    assert!(third.expect(">").ends_with("<9"));
    stale.expect_message("may be of another file");
}
