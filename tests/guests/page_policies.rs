//! The pages that memory gets under each of the host's policies for transparent huge pages.

use std::fs;
use std::num::NonZeroUsize;
use std::os::unix::process::CommandExt;
use std::process::Command;

use bellows_tests::{GREETING, eventually, tiny_kernel};
use guest_mm::{AddressSpace, ArenaId, ByteSize, Config, Gpa, Pace, PageRange, PageSize, Paging, Region, RegionKind};
use rustix::thread::disable_transparent_huge_pages;
use serde_json::json;
use vm_memory::Bytes;

use crate::lab::*;
use crate::saved::Saved;

crate::tests![
    i5_a_host_that_makes_all_memory_huge_does_so_without_page_moves_and_refills_no_hole[Userfaultfd],
    a_host_that_has_no_huge_page_at_the_start_gives_them_later[Userfaultfd, Linux(6, 8)],
    i4_a_live_copy_protects_a_block_of_several_mappings[Userfaultfd],
    a_transparent_snapshot_loads_without_userfaultfd[Userfaultfd],
];

/// One of the host's switches, which is put back after the test.
struct Switch(String, String);

impl Switch {
    fn path(name: &str) -> String {
        format!("/sys/kernel/mm/transparent_hugepage/{name}")
    }

    fn set(name: &str, value: &str) -> Self {
        let (path, text) = (Self::path(name), fs::read_to_string(Self::path(name)).unwrap());
        fs::write(&path, value).unwrap();
        Self(path, text.split(['[', ']']).nth(1).unwrap_or(&text).into())
    }
}

impl Drop for Switch {
    fn drop(&mut self) {
        fs::write(&self.0, &self.1).unwrap();
    }
}

fn mib(start: u64, size: u64) -> PageRange {
    PageRange::new(Gpa::new(start * MIB), ByteSize::from_mib(size)).unwrap()
}

fn space(paging: Paging, adjust: impl FnOnce(&mut Config)) -> AddressSpace {
    let regions = vec![
        Region { range: mib(0, 16), kind: RegionKind::Ram },
        Region { range: mib(32, 4), kind: RegionKind::Hotplug { slot: ByteSize::BLOCK } },
        Region { range: mib(64, 16), kind: RegionKind::Pool },
    ];
    let mut config = Config::new(regions, NonZeroUsize::MIN);
    config.paging = Some(paging);
    adjust(&mut config);
    AddressSpace::new(&config, |error| panic!("{error}")).unwrap()
}

fn touch(space: &AddressSpace, pages: PageRange) {
    space.host_memory().write_obj(1u8, pages.start().into()).unwrap();
}

/// By the host's account.
fn huge_mib(space: &AddressSpace) -> u64 {
    let (mut is_ours, mut kib) = (false, 0);
    for line in fs::read_to_string("/proc/self/smaps").unwrap().lines() {
        if let Some(start) = line.split_once('-').and_then(|(start, _)| usize::from_str_radix(start, 16).ok()) {
            is_ours = space.guest_address(start).is_some();
        } else if let Some(size) = line.strip_prefix("AnonHugePages:").filter(|_| is_ours) {
            kib += size.trim_end_matches("kB").trim().parse::<u64>().unwrap();
        }
    }
    kib >> 10
}

fn await_khugepaged() {
    let _eager = Switch::set("khugepaged/scan_sleep_millisecs", "1");
    let scans = || fs::read_to_string(Switch::path("khugepaged/full_scans")).unwrap().trim().parse::<u64>().unwrap();
    let before = scans();
    eventually("khugepaged has been through all memory", || scans() >= before + 2);
}

/// With no userfaultfd of any kind, and with one as Linux 6.1 has it.
fn i5_a_host_that_makes_all_memory_huge_does_so_without_page_moves_and_refills_no_hole() {
    let spaces = || {
        let kernel = space(Paging::Kernel, |config| config.features.write_protect = false);
        [kernel, space(Paging::Managed, |config| config.features.move_pages = false)]
    };
    for space in spaces() {
        touch(&space, mib(3, 1));
        assert_eq!(space.host_resident().unwrap(), ByteSize::PAGE);
    }
    let _always = Switch::set("enabled", "always");
    for space in spaces() {
        let arena = space.arena(ArenaId(0));
        [3, 5, 7].into_iter().for_each(|start| touch(&space, mib(start, 1)));
        eventually("each touch has brought a huge page", || huge_mib(&space) == 6);

        arena.inflate(&Vec::from_iter(mib(4, 1).iter()));
        assert_eq!(space.reclaim().unwrap().mib(), 1);
        arena.plug(mib(32, 1)).unwrap();
        touch(&space, mib(32, 1));
        touch(&space, arena.alloc(ByteSize::PAGE).unwrap());
        await_khugepaged();
        assert_eq!(
            (huge_mib(&space), space.host_resident().unwrap().pages()),
            (4, 5 * 256 + 2),
            "{:?}",
            space.paging()
        );
        assert_eq!(space.audit().unwrap(), None);

        arena.deflate(&Vec::from_iter(mib(4, 1).iter()));
        mib(4, 2).iter().for_each(|page| touch(&space, PageRange::new(page.gpa(), ByteSize::PAGE).unwrap()));
        await_khugepaged();
        assert_eq!(huge_mib(&space), 6, "{:?}", space.paging());
    }
}

/// For a while every try for a huge page fails, as on a host whose memory is fragmented.
fn a_host_that_has_no_huge_page_at_the_start_gives_them_later() {
    // The process then keeps the policy that it has found, and only the tries notice the switch below.
    guest_mm::prepare_for_confinement();
    disable_transparent_huge_pages(true).unwrap();
    let (adaptive, transparent) =
        (space(Paging::Managed, |_| ()), space(Paging::Managed, |config| config.page_size = PageSize::Transparent));
    disable_transparent_huge_pages(false).unwrap();
    adaptive.arena(ArenaId(0)).populate(mib(0, 8)).unwrap();
    touch(&transparent, mib(1, 1));
    assert_eq!([&adaptive, &transparent].map(huge_mib), [8, 2]);
    assert_eq!(adaptive.why_not_live(), None);
}

/// A host without poison bars a page with `mprotect`. One before Linux 6.4 then protects each mapping by itself.
fn i4_a_live_copy_protects_a_block_of_several_mappings() {
    let space = space(Paging::Managed, |config| config.features.poison = false);
    space.arena(ArenaId(0)).plug(mib(32, 1)).unwrap();
    touch(&space, mib(32, 1));
    let mut zeros = fs::File::open("/dev/zero").unwrap();
    assert!(space.host_memory().read_exact_volatile_from(mib(33, 1).start().into(), &mut zeros, 8).is_err());
    assert_eq!(space.last_refused(), Some(mib(33, 1).start()));
    let capture = space.capture(Pace::Live).unwrap();
    assert_eq!((capture.is_live(), capture.size()), (true, ByteSize::PAGE));
    drop(capture);
    touch(&space, mib(32, 1));
}

fn without_userfaultfd(mut command: Command) -> Command {
    // This is the emulated host's device.
    busybox(&format!("chmod 777 /dev/kvm {}", command.get_current_dir().unwrap().display()));
    command.uid(65534).gid(65534).args(["--log-path", "log"]);
    command
}

fn a_transparent_snapshot_loads_without_userfaultfd() {
    let (folder, mut guest) = (scratch(), Guest::unstarted(without_userfaultfd));
    let (kernel, saved) = (folder.path().join("kernel"), Saved::at(&folder, "saved"));
    busybox(&format!("chmod 777 {}", folder.path().display()));
    fs::write(&kernel, tiny_kernel(false)).unwrap();
    guest.api.send("PUT /boot-source", json!({ "kernel_image_path": kernel }));
    guest.api.send("PUT /machine-config", json!({ "vcpu_count": 1, "mem_size_mib": 64, "huge_pages": "Transparent" }));
    guest.api.send("PUT /actions", json!({ "action_type": "InstanceStart" }));
    guest.console.expect(GREETING);
    assert_eq!(guest.api.get("/memory")["paging"], "kernel");
    guest.api.send("PUT /snapshot/create", saved.create(json!({ "pause": true })));

    let restored = Guest::unstarted(without_userfaultfd);
    restored.api.send("PUT /snapshot/load", saved.load(json!({})));
    assert_eq!(
        (&restored.api.get("/")["state"], &restored.api.get("/memory")["paging"]),
        (&json!("Running"), &json!("file"))
    );
    assert_eq!(saved.restore("auto", json!({})).api.get("/memory")["paging"], "managed");
}
