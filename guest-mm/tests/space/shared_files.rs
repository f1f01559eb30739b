//! A memory file in memory, which pagers map.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::scope;

use guest_mm::{Error, Pace, PageSet, WorkingSet};
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, memfd_create};

use super::cold::{attach_store, check_noise, noise, write_noise};
use super::sharing::{own_pages, parent};
use super::snapshots::{empty_file, file_on_disk, write_out};
use super::*;

#[test]
fn a_shared_file_keeps_its_holes_and_a_file_on_a_disk_is_refused() {
    let saved = parent();
    let stored = || PageSet::stored_in(&saved.file).unwrap().size().mib();
    let space = saved.restore(Paging::SharedImage);
    write_noise(&space, mib(60, 16).iter(), 2);
    assert!(mib(80, 16).iter().all(|page| read(&space, page) == 0));
    assert_eq!(stored(), 64);
    let refusal = AddressSpace::new(&saved.copied_to(file_on_disk()).config(Paging::SharedImage), drop).err().unwrap();
    assert!(refusal.to_string().contains("tmpfs"), "{refusal}");
}

/// A merged diff has pages of zeros among its data, and a sparse copy makes holes of them.
#[test]
fn i12_data_that_lies_in_holes_of_a_shared_file_reads_as_zeros() {
    let (saved, zeros) = (parent(), mib(5, 2));
    let (start, len) = (zeros.start().get(), zeros.size().bytes());
    fallocate(&saved.file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, start, len).unwrap();
    let space = saved.restore(Paging::SharedImage);
    check_noise(&space, mib(0, 5).iter().chain(mib(7, 57).iter()), 1);
    assert!(zeros.iter().all(|page| read(&space, page) == 0));
    assert_eq!((space.stats().unwrap().shared.mib(), space.audit().unwrap()), (62, None));
}

#[test]
fn a_working_set_of_a_shared_file_is_mapped_and_not_copied() {
    let (saved, file) = (parent(), file_on_disk());
    let mut recording = saved.config(Paging::Managed);
    recording.restore.as_mut().unwrap().record = true;
    let (recorder, used) = (build(&recording), || mib(8, 8).iter().step_by(4));
    check_noise(&recorder, used(), 1);
    recorder.finish_recording(&file, 1).unwrap();

    let space = saved.restore(Paging::SharedImage);
    let brought = space.prefetch_by_lending(&WorkingSet::open(file, 1).unwrap()).unwrap();
    assert_eq!(Vec::from_iter(brought.ranges()), Vec::from_iter(PageSet::from_iter(used().map(page)).ranges()));
    let faults = space.stats().unwrap().faults;
    check_noise(&space, used(), 1);
    assert_eq!((space.stats().unwrap().faults, own_pages(&space)), (faults, 0));
}

#[test]
fn i7_i11_i12_pages_of_every_state_move_to_a_copy_of_a_shared_file() {
    let (saved, limit) = (parent(), ByteSize::from_mib(16));
    let space = saved.restore(Paging::SharedImage);
    let arena = space.arena(A);
    attach_store(&space);
    write_noise(&space, mib(0, 8).iter().step_by(2), 2);
    check_noise(&space, mib(8, 8).iter(), 1);
    // What has been written is then cold, and the rest is write-protected.
    space.evict_all(drop).unwrap();
    write_noise(&space, mib(4, 6).iter().step_by(2), 3);
    check_noise(&space, mib(16, 8).iter(), 1);
    arena.protect(mib(9, 2)).and_then(|()| arena.protect(mib(17, 1))).unwrap();
    arena.inflate(&Vec::from_iter(mib(20, 1).iter()));
    space.reclaim().unwrap();
    let figures = || space.stats().map(|it| (it.resident, it.shared, it.cold, own_pages(&space))).unwrap();
    let before = figures();

    let sparse = saved.copied_to(empty_file());
    fallocate(&sparse.file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, 4096).unwrap();
    for unfit in [sparse, saved.copied_to(file_on_disk())] {
        assert!(matches!(space.replace_memory_file(unfit.file), Err(Error::Unsupported(_))));
    }
    space.replace_memory_file(saved.copied_to(empty_file()).file).unwrap();
    saved.file.set_len(0).unwrap();
    assert_eq!((figures(), space.audit().unwrap()), (before, None));

    check_noise(&space, mib(0, 4).iter().step_by(2), 2);
    check_noise(&space, mib(4, 6).iter().step_by(2), 3);
    check_noise(&space, mib(0, 10).iter().skip(1).step_by(2).chain(mib(10, 10).iter()).chain(mib(21, 43).iter()), 1);
    // A write that met no protection would not be counted.
    write_noise(&space, mib(12, 4).iter(), 4);
    assert_eq!(space.audit().unwrap(), None);
    space.set_limit(Some(limit)).unwrap();
    write_noise(&space, mib(24, 40).iter(), 5);
    assert!(own_pages(&space) <= limit.pages());
    check_noise(&space, mib(12, 4).iter(), 4);
}

#[test]
fn i1_i12_a_move_to_a_copy_bears_evictions_wakes_departures_and_live_copies_beside_it() {
    let (mut saved, done) = (parent(), AtomicBool::new(false));
    let (space, written) = (saved.restore(Paging::SharedImage), || mib(0, 16).iter().step_by(3));
    attach_store(&space);
    scope(|scope| {
        scope.spawn(|| {
            while !done.load(SeqCst) {
                space.evict_all(drop).unwrap();
                space.wake();
                std::thread::sleep(Duration::from_millis(5));
            }
        });
        scope.spawn(|| {
            let (mut packer, occupied) = (space.packer(), space.occupied().unwrap());
            while !done.load(SeqCst) {
                occupied.by_block().take(8).for_each(|pages| _ = packer.pack(pages).unwrap());
            }
        });
        let mover = scope.spawn(|| {
            for stamp in 2..12 {
                write_noise(&space, written(), stamp);
                let (copy, capture) = (saved.copied_to(empty_file()), space.capture(Pace::Live).unwrap());
                let captured = std::thread::scope(|scope| {
                    scope.spawn(|| space.replace_memory_file(copy.file.clone()).unwrap());
                    write_out(capture)
                });
                std::mem::replace(&mut saved, copy).file.set_len(0).unwrap();
                for space in [&space, &captured.restore(Paging::File)] {
                    check_noise(space, written(), stamp);
                    check_noise(space, mib(0, 64).iter().skip(1).step_by(3), 1);
                }
            }
        });
        let result = mover.join();
        done.store(true, SeqCst);
        result.unwrap();
    });
    space.evict_all(drop).unwrap();
    assert_eq!(space.audit().unwrap(), None);
}

#[test]
fn i6_i12_a_move_to_a_copy_waits_for_no_device_that_a_full_store_holds_up() {
    let (saved, (tell, told)) = (parent(), std::sync::mpsc::channel());
    let (space, transfer) = (saved.restore(Paging::SharedImage), mib(32, 48));
    let store = std::fs::File::from(memfd_create("cold", MemfdFlags::ALLOW_SEALING).unwrap());
    space.attach_cold_store(store.try_clone().unwrap(), move |stall| tell.send(stall).unwrap()).unwrap();
    space.set_limit(Some(ByteSize::from_mib(16))).unwrap();
    write_noise(&space, mib(0, 20).iter(), 2);
    fcntl_add_seals(&store, SealFlags::GROW).unwrap();
    let bytes = Vec::from_iter(transfer.iter().flat_map(|page| noise(page, 3)));
    scope(|scope| {
        let device = scope.spawn(|| space.arena(A).access().write_slice(&bytes, transfer.start().into()).unwrap());
        assert!(told.recv().unwrap().is_some());
        // The first stalls may end by themselves, as the store's last segment fills.
        while told.recv_timeout(Duration::from_secs(2)).is_ok() {}
        let moved = space.replace_memory_file(saved.copied_to(empty_file()).file);
        moved.is_ok().then(|| saved.file.set_len(0).unwrap());
        let was_held_up = !device.is_finished() && own_pages(&space) <= ByteSize::from_mib(16).pages();
        space.set_limit(None).unwrap();
        assert!(moved.is_ok() && was_held_up, "{moved:?}");
    });
    check_noise(&space, mib(0, 20).iter(), 2);
    check_noise(&space, mib(20, 12).iter(), 1);
    check_noise(&space, transfer.iter(), 3);
    assert_eq!(space.audit().unwrap(), None);
}

#[test]
fn a_move_to_a_copy_keeps_no_state_for_memory_that_was_never_plugged() {
    let (saved, later) = (parent(), mib(HOTPLUG, 2));
    let space = saved.restore(Paging::SharedImage);
    check_noise(&space, mib(0, 1).iter().chain(mib(63, 1).iter()), 1);
    assert_eq!(read(&space, mib(255, 1).first()), 0);
    let before = space.page_table_size();
    space.replace_memory_file(saved.copied_to(empty_file()).file).unwrap();
    assert_eq!(space.page_table_size(), before);
    saved.file.set_len(0).unwrap();
    space.arena(A).plug(later).unwrap();
    write_noise(&space, later.iter(), 2);
    check_noise(&space, later.iter(), 2);
    assert_eq!(space.audit().unwrap(), None);
}
