//! Memory files in frames.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use guest_mm::{Damage, Manifest, Pace, Restore};

use super::snapshots::empty_file;
use super::*;

fn sparse() -> impl Iterator<Item = Gfn> {
    mib(0, 8).iter().chain(mib(16, 8).iter().step_by(7))
}

/// Its last MiB does not compress.
fn saved() -> (Arc<File>, Manifest, Vec<u8>) {
    let (space, file, mut noise) = (build(&config()), empty_file(), vec![0; 1 << 20]);
    fastrand::Rng::with_seed(1).fill(&mut noise);
    write(&space, sparse(), 1);
    space.host_memory().write_slice(&noise, mib(31, 1).start().into()).unwrap();
    let manifest = space.capture(Pace::Live).unwrap().write_compressed(&file, drop).unwrap();
    (file.into(), manifest, noise)
}

#[test]
fn i12_a_restore_expands_only_what_is_touched_and_goes_on_from_a_raw_copy() {
    let ((file, manifest, noise), mut config) = (saved(), config());
    assert!(file.metadata().unwrap().len() < (2 << 20) + (256 << 10));
    manifest.verify(&file, &config.regions, drop).unwrap();
    config.restore = Some(Restore::new(manifest.clone().into(), Some(file.clone())));
    let space = build(&config);
    check(&space, mib(16, 8).iter().skip(70).take(1), 1);
    assert!(space.stats().unwrap().resident <= ByteSize::from_pages(16));
    check(&space, mib(0, 4).iter(), 1);
    let resaved = space.capture(Pace::Paused).unwrap().write(&empty_file(), drop).unwrap();
    assert_eq!((&resaved.data, &resaved.checksums), (&manifest.data, &manifest.checksums));

    let copy = empty_file();
    manifest
        .copy(&file, &copy, &config.regions)
        .and_then(|()| manifest.of_copy().verify(&copy, &config.regions, drop))
        .unwrap();
    let mut found = vec![0; 1 << 19];
    space.host_memory().read_slice(&mut found, mib(31, 1).start().into()).unwrap();
    assert!(found == noise[..1 << 19] && manifest.fingerprint() != manifest.of_copy().fingerprint());
    space.replace_memory_file(copy.into()).and_then(|()| file.set_len(0).map_err(guest_mm::Error::Output)).unwrap();
    check(&space, sparse(), 1);
    assert_eq!(read(&space, mib(16, 8).iter().nth(1).unwrap()), 0);
}

#[test]
fn i12_a_wrong_byte_in_a_frame_or_its_table_is_refused() {
    let ((file, manifest, _), regions) = (saved(), config().regions);
    let frames = manifest.frames.clone().unwrap();
    // The first bytes of a compressed frame are its first token and the literals of a stamp.
    for offset in frames.iter().step_by(17).chain(frames.last()).flat_map(|frame| [frame.offset, frame.offset + 1]) {
        let mut byte = [0];
        file.read_exact_at(&mut byte, offset).and_then(|()| file.write_all_at(&[byte[0] ^ 0x40], offset)).unwrap();
        assert!(matches!(manifest.verify(&file, &regions, drop), Err(Damage::Contents(_))), "at {offset}");
        file.write_all_at(&byte, offset).unwrap();
    }
    let changed = |change: fn(&mut Vec<guest_mm::Frame>)| {
        let mut manifest = manifest.clone();
        change(manifest.frames.as_mut().unwrap());
        manifest.check(&regions).is_err()
    };
    assert!(
        changed(|all| all.truncate(9))
            && changed(|all| all[0].length = u32::MAX)
            && changed(|all| all[0].offset = u64::MAX)
    );
    file.set_len(file.metadata().unwrap().len() - 1).unwrap();
    assert!(matches!(manifest.verify(&file, &regions, drop), Err(Damage::Size { .. })));
}
