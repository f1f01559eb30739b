//! Memory files that are wrong at a load, or change under a guest (I12).

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::process::Command;
use std::sync::mpsc;

use bellows_tests::{Api, Process};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use serde_json::{Value, json};
use tempfile::TempDir;
use vm_memory::{FileOffset, MmapRegion, VolatileMemory};

use crate::counter::{FIRST_PAGE, MEMORY_MIB};
use crate::injector::Injector;
use crate::lab::*;
use crate::saved::{OnDisk, Saved, assert_refused, pager, paging_in_memory};

crate::tests![
    i12_a_wrong_memory_file_is_refused_by_every_way_in[Userfaultfd],
    i12_a_known_file_costs_no_pass_and_any_other_costs_one,
    i12_a_file_that_changes_under_a_guest_leaves_it_as_it_was[Userfaultfd],
    i7_i12_a_guest_with_a_limit_outlives_its_file_on_a_disk_or_in_memory[Userfaultfd],
    i12_a_guest_whose_disk_waits_for_a_full_store_outlives_its_file[Userfaultfd],
    i13_a_restored_guest_needs_no_room_on_the_tmpfs_of_its_file[Userfaultfd],
    i12_a_guest_that_could_not_leave_its_file_in_time_is_stopped,
    i12_another_handler_is_checked_by_a_few_pages[Userfaultfd],
    i6_a_guest_whose_handler_has_gone_is_stopped[Userfaultfd],
    i12_no_write_beside_a_merge_or_a_check_is_taken_for_checked,
    i13_a_full_file_system_costs_no_snapshot[Userfaultfd],
    i13_a_save_that_cannot_help_is_refused_and_the_guest_stays[Userfaultfd],
];

const LOAD: &str = "PUT /snapshot/load";
const CREATE: &str = "PUT /snapshot/create";

fn save(guest: &Guest, saved: &Saved, kind: &str) {
    guest.api.send(CREATE, saved.create(json!({ "snapshot_type": kind, "pause": true })));
}

fn writable(path: &Path) -> File {
    File::options().read(true).write(true).open(path).unwrap()
}

/// It leaves the time of modification as it was.
fn flip(path: &Path, at: u64) {
    let (file, mut byte) = (writable(path), [0]);
    let modified = file.metadata().unwrap().modified().unwrap();
    file.read_exact_at(&mut byte, at).and(file.write_all_at(&[byte[0] ^ 0x10], at)).unwrap();
    file.set_modified(modified).unwrap();
}

fn copy(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("--sparse=always").args([from, to]).status().unwrap().success());
}

/// A guest at the count 1, and its snapshot.
fn saved_counter(folder: &TempDir, cache: &TempDir) -> (Guest, Saved) {
    let (guest, saved) = (Guest::counter(cached_in(cache), &[]), Saved::at(folder, "saved"));
    save(&guest, &saved, "Full");
    (guest, saved)
}

fn i12_a_wrong_memory_file_is_refused_by_every_way_in() {
    let (folder, cache) = (scratch(), scratch());
    let (mut guest, base) = saved_counter(&folder, &cache);
    let diffs = ["1", "2", "3"].map(|name| Saved::at(&folder, name));
    for (diff, counts) in diffs.iter().zip([1, 1, 0]) {
        (0..counts).for_each(|_| _ = guest.count_up());
        save(&guest, diff, "Diff");
    }
    let [file, managed] = ["auto", "managed"].map(|paging| {
        let monitor = Guest::unstarted(cached_in(&cache));
        monitor.api.send("PUT /memory", json!({ "paging": paging }));
        monitor
    });
    let refused = |saved: &Saved, cause: &str| {
        [&file, &managed].into_iter().for_each(|monitor| assert_refused(monitor, LOAD, saved.load(json!({})), cause));
        let _pager = pager(&folder, saved, "");
        assert_refused(&file, LOAD, saved.through_handler(&folder, json!({})), cause);
        let words = format!("restore {} --mem-file {}", saved.state.display(), saved.memory.display());
        let mut restore = Process::spawn(cached_in(&cache)(bellows(&folder, &words)));
        restore.expect_message(cause);
        assert_eq!(restore.wait().code(), Some(1));
    };
    // The file is known, since Bellows has written it.
    for (at, cause) in [(FIRST_PAGE + 77, "wrong checksum"), (MEMORY_MIB * MIB - 1, "where the guest had zeros")] {
        flip(&base.memory, at);
        refused(&base, cause);
        flip(&base.memory, at);
    }
    let merged = Saved::at(&folder, "merged");
    let merge = |diffs: &[&Saved]| {
        copy(&base.memory, &merged.memory);
        diffs.iter().for_each(|diff| diff.lay_over(&merged, usize::MAX));
        Saved { state: diffs.last().unwrap().state.clone(), ..merged.clone() }
    };
    refused(&merge(&[&diffs[0], &diffs[2]]), "diff is missing");
    refused(&Saved { state: base.state.clone(), ..merged.clone() }, "belongs to another snapshot");
    let sparse = Saved { state: diffs[0].state.clone(), ..Saved::at(&folder, "sparse") };
    copy(&diffs[0].memory, &sparse.memory);
    refused(&merge(&[&sparse]), "diff is missing");
    writable(&merged.memory).set_len(8 * MIB).unwrap();
    refused(&Saved { state: base.state.clone(), ..merged.clone() }, "truncated");

    // Both monitors can still load, and Firecracker's way of merging gives a whole file.
    let whole = merge(&diffs.each_ref());
    let _pager = pager(&folder, &whole, "");
    for (mut monitor, load) in [(file, whole.through_handler(&folder, json!({}))), (managed, whole.load(json!({})))] {
        monitor.api.send(LOAD, load);
        assert_eq!(monitor.count(), 3);
    }
    // A diff never goes into a damaged file.
    flip(&base.memory, FIRST_PAGE + 77);
    save(&guest, &diffs[0], "Full");
    flip(&diffs[0].memory, FIRST_PAGE + MIB + 77);
    guest.count_up();
    save(&guest, &diffs[0], "Diff");
    assert_eq!(diffs[0].restore("auto", json!({})).count(), 4);
}

fn i12_a_known_file_costs_no_pass_and_any_other_costs_one() {
    let (folder, cache) = (scratch(), scratch());
    let (mut guest, saved) = saved_counter(&folder, &cache);
    let bytes_read = |saved: &Saved| {
        let monitor = Guest::unstarted(cached_in(&cache));
        let so_far = || {
            let counts = fs::read_to_string(format!("/proc/{}/io", monitor.console.id())).unwrap();
            counts.lines().find_map(|line| line.strip_prefix("rchar: ")).unwrap().parse::<u64>().unwrap()
        };
        monitor.api.get("/");
        let before = so_far();
        monitor.api.send(LOAD, saved.load(json!({ "resume_vm": false })));
        so_far() - before - saved.state.metadata().unwrap().len()
    };
    // A record, and the names of KVM's counters, which take about a page and grow with the host's kernel.
    let no_pass = 2 * 4096;
    assert!(saved.on_disk() > 4 * no_pass);
    assert!(bytes_read(&saved) < no_pass);
    guest.count_up();
    let inode = saved.memory.metadata().unwrap().ino();
    save(&guest, &saved, "Diff");
    assert!(bytes_read(&saved) < no_pass && saved.memory.metadata().unwrap().ino() == inode);

    let other = Saved { state: saved.state.clone(), ..Saved::at(&folder, "other") };
    copy(&saved.memory, &other.memory);
    assert!(bytes_read(&other) > other.on_disk());
    assert!(bytes_read(&other) < no_pass);
}

fn i12_a_file_that_changes_under_a_guest_leaves_it_as_it_was() {
    let (folder, cache, shared) = (scratch(), scratch(), tempfile::tempdir().unwrap());
    let (_guest, backup) = saved_counter(&folder, &cache);
    // The second lies on the machine outside, and the third has a writer already. Neither can be leased.
    for (place, has_writer) in [(&folder, false), (&shared, false), (&folder, true)] {
        let saved = Saved { state: backup.state.clone(), ..Saved::at(place, "used") };
        copy(&backup.memory, &saved.memory);
        let _writer = has_writer.then(|| writable(&saved.memory));
        let _pager = pager(&folder, &saved, "");
        let handled = Guest::unstarted(|command| command);
        handled.api.send(LOAD, saved.through_handler(&folder, json!({})));
        let mut guests = [
            saved.restore("auto", json!({})),
            saved.restore("kernel", json!({})),
            saved.restore("managed", json!({})),
            handled,
        ];
        // These have yet to read their pages.
        let mut sleepers =
            ["auto", "kernel", "managed"].map(|paging| saved.restore(paging, json!({ "resume_vm": false })));
        guests.iter_mut().for_each(|guest| assert_eq!(guest.count_up(), 2));
        let maps = fs::read_to_string(format!("/proc/{}/maps", guests[0].console.id())).unwrap();
        assert_eq!(maps.contains(saved.memory.to_str().unwrap()), place.path() == folder.path() && !has_writer);

        // It fails to open the file, and sets its times all the same.
        assert!(Command::new("touch").arg(&saved.memory).status().unwrap().success());
        copy(&backup.memory, &saved.memory);
        guests.iter_mut().for_each(|guest| assert_eq!(guest.count_up(), 3));
        File::create(&saved.memory).unwrap();
        for sleeper in &mut sleepers {
            assert_eq!(sleeper.api.get("/")["state"], "Paused");
            sleeper.set_state("Resumed");
            assert_eq!(sleeper.count(), 1);
        }
        let next = Saved::at(&folder, "next");
        for guest in &guests {
            save(guest, &next, "Full");
            assert_eq!(next.restore("auto", json!({})).count(), 3);
        }
    }
}

fn i7_i12_a_guest_with_a_limit_outlives_its_file_on_a_disk_or_in_memory() {
    let (folder, cache, disk) = (scratch(), scratch(), OnDisk::new());
    let (_guest, backup) = saved_counter(&folder, &cache);
    let used = |place, name| Saved { state: backup.state.clone(), ..Saved::at(place, name) };
    let in_memory = if paging_in_memory() == "file" { "managed" } else { "shared-image" };
    // The copy of the third cannot lie beside its link.
    std::os::unix::fs::symlink(used(&folder, "linked").memory, used(&disk.folder, "link").memory).unwrap();
    File::create(used(&folder, "linked").memory).unwrap();
    let places = [(&folder, "used", in_memory), (&disk.folder, "used", "managed"), (&disk.folder, "link", in_memory)];
    for (saved, paging) in places.map(|(place, name, paging)| (used(place, name), paging)) {
        copy(&backup.memory, &saved.memory);
        let (early, late, limit) =
            (Guest::unstarted(|it| it), saved.restore("auto", json!({})), json!({ "limit_mib": 4 }));
        early.api.send("PUT /memory", limit.clone());
        early.api.send(LOAD, saved.load(json!({})));
        late.api.send("PATCH /memory", limit);
        let mut guests = [early, late];
        for guest in &mut guests {
            assert_eq!((guest.count_up(), &guest.api.get("/memory")["paging"]), (2, &json!(paging)));
            assert_eq!(guest.api.figure("shared_bytes") > 0, paging == "shared-image");
        }
        assert_eq!(guests[0].api.call("PUT /memory/hibernate", "").0, 200);
        File::create(&saved.memory).unwrap();
        guests.iter_mut().for_each(|guest| assert_eq!((guest.count_up(), guest.count()), (3, 3)));
    }
}

/// The guest leaves its buffer untouched, so the faults are the device's.
fn i12_a_guest_whose_disk_waits_for_a_full_store_outlives_its_file() {
    let (folder, small) = (scratch(), Tmpfs::new("6m"));
    let (disk, saved) = (folder.path().join("disk"), Saved::at(&folder, "saved"));
    fs::write(&disk, noise(48 * MIB)).unwrap();
    let mut config = config(1, 192);
    config["boot-source"] = boot_source("init_on_alloc=0");
    config["drives"] =
        json!([{ "drive_id": "d", "path_on_host": disk, "is_root_device": false, "is_read_only": true }]);
    let mut guest = Guest::boot(&config);
    guest.shell("pattern fill /tmp/data 4");
    guest.api.send("PUT /snapshot/create", saved.create(json!({ "pause": true })));
    drop(guest);

    let mut guest = Guest::unstarted(|it| it);
    guest.api.send("PUT /memory", json!({ "limit_mib": 24, "cold_path": small.path() }));
    guest.api.send(LOAD, saved.load(json!({})));
    guest.console.send("dd if=/dev/vda bs=48M count=1 iflag=direct | cmp - /dev/vda; echo \"<same>$?\"\n");
    guest.console.expect_message("the cold store is full");
    File::create(&saved.memory).unwrap();
    guest.console.expect_message("now runs from a private copy");
    guest.api.send("PATCH /memory", json!({ "limit_mib": 256 }));
    guest.console.expect("<same>");
    assert_eq!(guest.console.expect("\n"), "0");
    guest.shell("pattern check /tmp/data 4");
}

/// Its first count writes to pages that were zeros, and so are holes.
fn i13_a_restored_guest_needs_no_room_on_the_tmpfs_of_its_file() {
    let (small, cache) = (Tmpfs::new("4m"), scratch());
    let (_guest, saved) = saved_counter(&small, &cache);
    let size = saved.on_disk();
    fs::write(small.path().join("rest"), vec![1; 4 * MIB as usize]).unwrap_err();
    let paging = if paging_in_memory() == "file" { "managed" } else { "auto" };
    assert_eq!((saved.restore(paging, json!({})).count_up(), saved.on_disk()), (2, size));
}

fn i12_a_guest_that_could_not_leave_its_file_in_time_is_stopped() {
    const BREAK_TIME: &str = "/proc/sys/fs/lease-break-time";
    let (folder, cache, usual) = (scratch(), scratch(), fs::read(BREAK_TIME).unwrap());
    let (_guest, saved) = saved_counter(&folder, &cache);
    let mut guest = saved.restore("auto", json!({}));
    // It writes none of its pages, so it would see the file's.
    assert_eq!(guest.count(), 1);
    guest.console.signal(Signal::STOP);
    fs::write(BREAK_TIME, "1").unwrap();
    flip(&saved.memory, FIRST_PAGE);
    fs::write(BREAK_TIME, usual).unwrap();
    guest.console.send("?");
    guest.console.signal(Signal::CONT);
    guest.console.expect_message("another process has changed it");
    assert_eq!(guest.console.rest(), "", "the guest has run");
    assert_eq!(guest.console.wait().code(), Some(1));
}

/// Serves one monitor as a handler would that Bellows knows nothing of. It closes the connection at once.
fn another_handler(folder: &TempDir, saved: &Saved) -> std::io::PipeWriter {
    use std::os::fd::AsFd;

    use guest_mm::ByteSize;
    use guest_mm::handler::{Handler, MappedRegion, MemoryFile};
    use vmm_sys_util::sock_ctrl_msg::ScmSocket;

    let _ = fs::remove_file(folder.path().join("uffd"));
    let listener = std::os::unix::net::UnixListener::bind(folder.path().join("uffd")).unwrap();
    let (file, (stop, running)) =
        (MemoryFile::new(File::open(&saved.memory).unwrap()).unwrap(), std::io::pipe().unwrap());
    std::thread::spawn(move || {
        let mut text = [0; 1024];
        let (length, uffd) = listener.accept().unwrap().0.recv_with_fd(&mut text).unwrap();
        let region = &serde_json::from_slice::<Value>(&text[..length]).unwrap()[0];
        let address = region["base_host_virt_addr"].as_u64().unwrap();
        let region = MappedRegion { address, size: file.size(), offset: 0, page_size: ByteSize::PAGE };
        Handler::new(&file, uffd.unwrap().into(), &[region]).unwrap().serve(stop.as_fd()).unwrap();
    });
    running
}

fn i12_another_handler_is_checked_by_a_few_pages() {
    let (folder, cache) = (scratch(), scratch());
    let (mut guest, first) = saved_counter(&folder, &cache);
    let (diff, mut monitor) = (Saved::at(&folder, "diff"), Guest::unstarted(|command| command));
    guest.count_up();
    save(&guest, &diff, "Diff");
    let merged = Saved { state: diff.state.clone(), ..first.clone() };
    let load = merged.through_handler(&folder, json!({}));
    let _serving = another_handler(&folder, &merged);
    assert_refused(&monitor, LOAD, load.clone(), "has not been merged");

    diff.lay_over(&first, usize::MAX);
    let last_written = FIRST_PAGE + 3 * MIB;
    flip(&first.memory, last_written);
    let _serving = another_handler(&folder, &merged);
    assert_refused(&monitor, LOAD, load.clone(), "wrong checksum");
    flip(&first.memory, last_written);
    let _serving = another_handler(&folder, &merged);
    monitor.api.send(LOAD, load);
    assert_eq!(monitor.count_up(), 3);
}

fn i6_a_guest_whose_handler_has_gone_is_stopped() {
    let (folder, cache) = (scratch(), scratch());
    let (_guest, saved) = saved_counter(&folder, &cache);
    for needs_memory in ["PATCH /vm", CREATE] {
        let (mut handler, mut guest) = (pager(&folder, &saved, ""), Guest::unstarted(|command| command));
        guest.api.send(LOAD, saved.through_handler(&folder, json!({ "resume_vm": false })));
        handler.signal(Signal::KILL);
        handler.wait();
        let body = match needs_memory {
            CREATE => Saved::at(&folder, "next").create(json!({})),
            _ => json!({ "state": "Resumed" }),
        };
        let _call = Api::begin(&guest.path("api"), needs_memory, &body);
        guest.console.send("+");
        guest.console.expect_message("it has gone, and the guest needs memory from it");
        assert_eq!(guest.console.wait().code(), Some(1));
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 3, "only the snapshot and the handler's socket are there");
    }
}

fn i13_a_full_file_system_costs_no_snapshot() {
    let [of_state, of_memory] = ["1m"; 2].map(Tmpfs::new);
    let both = [&*of_state, &*of_memory];
    let saved = Saved { state: of_state.path().join("state"), memory: of_memory.path().join("memory") };
    let mut guest = Guest::counter(|command| command, &[]);
    save(&guest, &saved, "Full");
    for full in both {
        let filler = File::create(full.path().join("filler")).unwrap();
        let mut pages =
            (0..).take_while(|page| fallocate(&filler, FallocateFlags::empty(), page << 12, 4096).is_ok()).count();
        let earlier = guest.count_up() - 1;
        // Each page more of room lets the merge fail at a later step, until it succeeds.
        loop {
            let merge = saved.create(json!({ "snapshot_type": "Diff", "pause": true }));
            let (status, reply) = guest.api.call(CREATE, &merge.to_string());
            assert!(status == 204 || reply["fault_message"].as_str().unwrap().contains("No space left"), "{reply}");
            assert_eq!(both.map(|folder| fs::read_dir(folder).unwrap().count()).iter().sum::<usize>(), 3);
            if status == 204 {
                break;
            }
            // A guest that ran from this full tmpfs could not read its holes.
            assert_eq!(saved.restore("managed", json!({})).count(), earlier);
            pages -= 2;
            filler.set_len(pages as u64 * 4096).unwrap();
        }
        drop(filler);
        fs::remove_file(full.path().join("filler")).unwrap();
        assert_eq!(saved.restore("auto", json!({})).count(), earlier + 1);
    }
    // A limit on the size of files, whose signal would end the process, is no worse.
    let limit = Rlimit { current: Some(MIB), maximum: None };
    prlimit(Pid::from_raw(guest.console.id() as i32), Resource::Fsize, limit).unwrap();
    assert_refused(&guest, CREATE, saved.create(json!({ "pause": true })), "File too large");
    assert_eq!(guest.count(), saved.restore("auto", json!({})).count());
}

fn i12_no_write_beside_a_merge_or_a_check_is_taken_for_checked() {
    let (folder, cache) = (scratch(), scratch());
    let (injector, mut guest) = Injector::around(|| Guest::counter(cached_in(&cache), &[]));
    let (saved, unchanged) = (Saved::at(&folder, "saved"), FIRST_PAGE + 77 * 4096);
    let monitor = Guest::unstarted(cached_in(&cache));
    // The writer comes at every fourth step of a merge, and does not wait for a lease.
    for step in (0..).step_by(4) {
        save(&guest, &saved, "Full");
        guest.count_up();
        let (memory, (wrote, has_written)) = (saved.memory.clone(), mpsc::channel());
        injector.arm(step, false, move || {
            let file = File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&memory);
            wrote.send(file.and_then(|file| file.write_all_at(b"x", unchanged)).is_ok()).ok().and(None)
        });
        let (status, _) =
            guest.api.call(CREATE, &saved.create(json!({ "snapshot_type": "Diff", "pause": true })).to_string());
        injector.disarm();
        let Ok(has_written) = has_written.try_recv() else { break };
        assert_eq!(status, if has_written { 400 } else { 204 }, "step {step}");
        if has_written {
            assert_refused(&monitor, LOAD, saved.load(json!({})), "where the guest had zeros");
        }
    }

    // A mapping that is older than the check writes without moving a time.
    let mapping = MmapRegion::<()>::from_file(FileOffset::new(writable(&saved.memory), 0), 8 << 20).unwrap();
    let byte = mapping.get_ref::<u8>(unchanged as usize).unwrap();
    assert_eq!(byte.load(), 0);
    let words = format!("inspect {} --mem-file {}", saved.state.display(), saved.memory.display());
    assert!(cached_in(&cache)(bellows(&folder, &words)).output().unwrap().status.success());
    byte.store(1);
    drop(mapping);
    assert_refused(&monitor, LOAD, saved.load(json!({})), "where the guest had zeros");
}

fn i13_a_save_that_cannot_help_is_refused_and_the_guest_stays() {
    let (folder, shared) = (scratch(), tempfile::tempdir().unwrap());
    let (saved, disk, store) = (Saved::at(&folder, "saved"), folder.path().join("disk"), shared.path().join("cold"));
    fs::write(&disk, noise(MIB)).unwrap();
    let drive = json!({ "drive_id": "data", "path_on_host": disk, "is_root_device": false });
    let mut guest = Guest::counter(
        |command| command,
        &[("PUT /drives/data", drive), ("PUT /memory", json!({ "cold_path": store }))],
    );
    fs::remove_file(&disk).unwrap();
    assert_refused(&guest, CREATE, saved.create(json!({ "stop": true })), "only this guest has it");

    // The first page that the store is asked for is the stamp's.
    save(&guest, &saved, "Full");
    assert_eq!(guest.api.call("PUT /memory/hibernate", "").0, 200);
    let whole = fs::read(&store).unwrap();
    writable(&store).write_all_at(&vec![0; whole.len()], 0).unwrap();
    assert_refused(&guest, CREATE, saved.create(json!({ "pause": true })), "held up");
    writable(&store).write_all_at(&whole, 0).unwrap();
    assert_eq!(guest.count(), 1);
}
