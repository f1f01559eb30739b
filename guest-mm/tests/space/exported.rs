//! Memory that another process maps too.

use std::os::unix::fs::{FileExt, MetadataExt};

use guest_mm::Pace;

use super::*;

fn shared() -> Config {
    let mut config = config();
    (config.paging, config.is_shared) = (None, true);
    config
}

#[test]
fn what_is_given_back_leaves_its_file_whoever_has_written_it() {
    let space = build(&shared());
    let (arena, files) = (space.arena(A), Vec::from_iter(space.shared_regions().map(|(_, file)| file)));
    let held = || [0, 1].map(|region| ByteSize::new(files[region].metadata().unwrap().blocks() * 512).mib());
    arena.plug(mib(HOTPLUG, 4)).unwrap();
    files[..2].iter().for_each(|file| file.write_all_at(&[7; 4 << 20], 0).unwrap());
    assert_eq!((held(), read(&space, mib(HOTPLUG, 4).first())), ([4, 4], u64::from_le_bytes([7; 8])));
    assert!(files[0].set_len(0).is_err());

    arena.inflate(&Vec::from_iter(mib(1, 1).iter()));
    arena.unplug(mib(HOTPLUG, 4)).unwrap();
    space.reclaim().unwrap();
    assert_eq!((held(), space.host_resident().unwrap().mib()), ([3, 0], 3));
}

#[test]
fn nothing_is_done_that_would_miss_the_others_writes() {
    let space = build(&shared());
    assert!(space.capture(Pace::Paused).is_err() && space.why_no_eviction().is_some());
    let mut managed = shared();
    managed.paging = Some(Paging::Managed);
    assert!(AddressSpace::new(&managed, drop).is_err());
}
