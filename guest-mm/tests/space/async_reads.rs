//! Short reads from a disk, with and without io_uring.

use std::io::IoSliceMut;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::thread::scope;

use guest_mm::Pace;
use rustix::fs::{Advice, fadvise};
use rustix::io::{Errno, ReadWriteFlags, preadv2};

use super::cold::{check_noise, with_store, write_noise};
use super::snapshots::{Saved, file_on_disk};
use super::*;

/// Some containers have no io_uring, and some file systems cannot read without waiting.
fn host_reads_async() -> bool {
    let read = preadv2(file_on_disk(), &mut [IoSliceMut::new(&mut [0])], 0, ReadWriteFlags::NOWAIT);
    Features::probe().async_reads && read != Err(Errno::OPNOTSUPP)
}

/// Eight threads check an eighth of the first 32 MiB, so that each page takes a read. `meanwhile` repeats until they are done.
fn check_scattered(space: &AddressSpace, mut meanwhile: impl FnMut()) {
    scope(|scope| {
        let check = |part: u64| scope.spawn(move || check_noise(space, mib(part * 4, 4).iter().step_by(8), 1));
        let threads = Vec::from_iter((0..8).map(check));
        while !threads.iter().all(|thread| thread.is_finished()) {
            meanwhile();
        }
    });
    assert_eq!(space.audit().unwrap(), None);
}

fn all_cold(config: &Config) -> Checked {
    let space = with_store(config);
    write_noise(&space, mib(0, 32).iter(), 1);
    space.evict_all(drop).unwrap();
    space
}

/// 32 MiB of noise, in a file that is not in the host's cache.
fn saved_on_disk() -> Saved {
    let (space, file) = (build(&config()), file_on_disk());
    write_noise(&space, mib(0, 32).iter(), 1);
    file.set_len(768 << 20).unwrap();
    let manifest = space.capture(Pace::Paused).unwrap().write(&file, drop).unwrap().into();
    file.sync_all().unwrap();
    [Advice::DontNeed, Advice::Random].into_iter().for_each(|advice| fadvise(&file, 0, None, advice).unwrap());
    Saved { file: file.into(), manifest }
}

#[test]
fn cold_pages_and_a_memory_file_are_read_through_a_ring_where_the_host_has_one() {
    for is_allowed in [true, false] {
        let (mut plain, mut restoring) = (config(), saved_on_disk().config(Paging::Managed));
        [plain.features.async_reads, restoring.features.async_reads] = [is_allowed; 2];
        for space in [all_cold(&plain), build(&restoring)] {
            check_scattered(&space, std::thread::yield_now);
            assert_eq!(space.stats().unwrap().async_reads > 0, is_allowed && host_reads_async());
        }
    }
}

#[test]
fn i10_a_pager_that_needs_the_map_leaves_its_reads_to_others() {
    let mut config = config();
    // Every fault then waits for the map, as otherwise only a refused one does.
    config.mechanisms.lock_free_faults = false;
    let space = all_cold(&config);
    // Each of these holds the map until the fills of its range have ended.
    check_scattered(&space, || {
        space.arena(A).protect(mib(0, 32)).unwrap();
        space.arena(A).unprotect(mib(0, 32)).unwrap();
    });
}

#[test]
fn i12_no_byte_comes_from_a_memory_file_that_has_been_replaced() {
    let (saved, copy) = (saved_on_disk(), Arc::new(file_on_disk()));
    let mut bytes = vec![0; 32 << 20];
    saved.file.read_exact_at(&mut bytes, 0).unwrap();
    copy.write_all_at(&bytes, 0).unwrap();
    fadvise(&saved.file, 0, None, Advice::DontNeed).unwrap();
    let space = saved.restore(Paging::Managed);
    let mut copy = Some(copy);
    // A paused guest's faults may still be in flight.
    check_scattered(&space, || {
        if let Some(copy) = copy.take_if(|_| space.stats().unwrap().faults > 0) {
            space.replace_memory_file(copy).unwrap();
            saved.file.write_all_at(&vec![0xff; bytes.len()], 0).unwrap();
        }
    });
    check_noise(&space, mib(0, 32).iter(), 1);
}
