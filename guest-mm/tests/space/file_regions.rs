//! Files in the address space, beside its memory.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use guest_mm::FileRegion;

use super::*;

const FIRST: u64 = 16_384;

fn file_at(range: PageRange, is_writable: bool) -> FileRegion {
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(&[7; 5000], 0).unwrap();
    FileRegion { range, file: Arc::new(file), is_writable }
}

#[test]
fn a_device_reads_them_writes_only_where_it_may_and_makes_nothing_resident() {
    let mut config = config();
    config.file_window = Some(mib(FIRST, 8));
    let (space, files) = (build(&config), [file_at(mib(FIRST, 2), false), file_at(mib(FIRST + 2, 2), true)]);
    files.iter().for_each(|file| _ = space.add_file(file).unwrap());
    let (access, at) = (space.arena(A).access(), |offset: u64| Gpa::new((FIRST << 20) + offset).into());
    assert_eq!([4999, 5000, 1 << 20].map(|offset| access.read_obj::<u8>(at(offset)).unwrap()), [7, 0, 0]);
    assert!(access.write_obj(1u8, at(0)).is_err() && access.write_obj(1u16, at((4 << 20) - 1)).is_err());
    access.write_obj(1u8, at(2 << 20)).unwrap();
    let first_byte = |region: &FileRegion| {
        let mut byte = [0];
        region.file.read_exact_at(&mut byte, 0).map(|()| byte[0]).unwrap()
    };
    assert_eq!(Vec::from_iter(files.iter().map(first_byte)), [7, 1]);
    assert_eq!(space.host_resident().unwrap(), ByteSize::new(0));
    drop(access);
    assert!(space.arena(A).plug(mib(FIRST, 2)).is_err());
}

#[test]
fn one_may_not_overlap_memory() {
    let mut config = config();
    config.file_window = Some(mib(POOL + 254, 4));
    assert!(AddressSpace::new(&config, drop).is_err_and(|error| error.to_string().contains("overlap")));
}

#[test]
fn i5_one_that_has_gone_is_refused_to_devices_and_leaves_its_place_clean() {
    let mut config = config();
    config.file_window = Some(mib(FIRST, 8));
    let space = build(&config);
    let read = |offset: u64| space.arena(A).access().read_obj::<u8>(Gpa::new((FIRST << 20) + offset).into()).ok();
    assert_eq!(read(0), None);
    space.add_file(&file_at(mib(FIRST, 4), true)).unwrap();
    space.arena(A).access().write_obj(9u8, Gpa::new((FIRST + 1) << 20).into()).unwrap();
    assert!([mib(FIRST + 2, 4), mib(FIRST + 6, 4)].iter().all(|&range| space.add_file(&file_at(range, true)).is_err()));
    assert!(space.remove_file(mib(FIRST, 2)).is_err());
    space.remove_file(mib(FIRST, 4)).unwrap();
    assert_eq!(read(0), None);
    space.add_file(&file_at(mib(FIRST, 2), false)).unwrap();
    assert_eq!([0, 1 << 20, 2 << 20].map(read), [Some(7), Some(0), None]);
}
