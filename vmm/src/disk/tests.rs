use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use bellows_confine::broker::DiskFolder;
use bellows_confine::broker::checked::Version;
use bellows_confine::files::FileTimes;
use bellows_devices::block::Watcher;
use bellows_layers::{DEEP, Local, View};
use rustix::fs::{FallocateFlags, fallocate};
use tempfile::TempDir;

use super::ledger::{Chunks, Ledger};
use super::tracker::{MOST_BACKLOG, Tracker};
use super::*;
use crate::config::{DriveConfig, DriveOverride};

const MIB: u64 = 1 << 20;

fn folder() -> TempDir {
    TempDir::new_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap()
}

fn writable(path: &Path) -> File {
    File::options().read(true).write(true).create(true).truncate(false).open(path).unwrap()
}

fn open_raw(drive: &DriveConfig) -> Arc<RawImage> {
    Image::open(drive).unwrap().raw().unwrap().clone()
}

/// Mostly holes, and no whole number of pages.
fn sparse(folder: &TempDir, name: &str) -> DriveConfig {
    let path = folder.path().join(name);
    let file = writable(&path);
    file.set_len(9 * MIB + 700).unwrap();
    [5000, 3 * MIB - 10, 9 * MIB - 5300].into_iter().for_each(|at| file.write_all_at(&[7; 6000], at).unwrap());
    DriveConfig::new("d", path)
}

/// As the manual defines it.
fn by_the_book(path: &Path) -> Digest {
    let (bytes, mut sum) = (fs::read(path).unwrap(), 0u64);
    for (number, page) in (0..).zip(bytes.chunks(4096)).filter(|(_, page)| page.iter().any(|&byte| byte != 0)) {
        sum = sum.wrapping_add(twox_hash::XxHash3_64::oneshot_with_seed(number, page));
    }
    Digest { bytes: bytes.len() as u64, sum: sum.to_be_bytes() }
}

/// As the device does.
fn write(image: &RawImage, offset: u64, bytes: &[u8]) {
    image.begin_write(offset..offset + bytes.len() as u64).unwrap();
    image.file().write_all_at(bytes, offset).unwrap();
    image.end_write(offset..offset + bytes.len() as u64);
}

/// As the device does.
fn discard(tracker: &Tracker, offset: u64, bytes: u64) {
    tracker.begin_write(offset..offset + bytes).unwrap();
    fallocate(&*tracker.file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, bytes).unwrap();
    tracker.end_zeroing(offset..offset + bytes);
}

/// Random bytes, zeros or a hole, anywhere.
fn scribble(image: &RawImage, dice: &mut fastrand::Rng) {
    let (offset, bytes) = (dice.u64(..8 * MIB / 512) * 512, dice.usize(1..200) * 512);
    match dice.u8(..4) {
        0 => discard(&image.tracker, offset, bytes as u64),
        1 => write(image, offset, &vec![0; bytes]),
        _ => write(image, offset, &vec![dice.u8(..); bytes]),
    }
}

/// What this thread has read so far, by the kernel's count.
fn bytes_read() -> u64 {
    let counts = fs::read_to_string("/proc/thread-self/io").unwrap();
    counts.lines().find_map(|line| line.strip_prefix("rchar: ")).unwrap().parse().unwrap()
}

/// In whole pages, which leaves out the count's own text.
fn read_by(work: impl FnOnce()) -> u64 {
    let before = bytes_read();
    work();
    (bytes_read() - before) / 4096 * 4096
}

fn saved(disk: SavedDisk) -> SavedDisks {
    SavedDisks([("d".into(), disk)].into())
}

fn refusal(saved: &SavedDisks, drive: &DriveConfig) -> String {
    saved.open(std::slice::from_ref(drive)).err().map(|error| error.to_string()).unwrap_or_default()
}

/// The sum in `tests/fixtures/format-2.state`, which the xxHash project's own library gives too.
#[test]
fn the_digest_of_format_2_never_changes() {
    let digest = open_raw(&sparse(&folder(), "disk")).digest().unwrap();
    assert_eq!(serde_json::to_string(&digest).unwrap(), r#"{"bytes":9437884,"sum":"3032a2fc3d562269"}"#);
}

#[test]
fn i12_the_digest_follows_writes_from_the_first_pass_on() {
    let folder = folder();
    let drive = sparse(&folder, "disk");
    let (image, mut dice) = (open_raw(&drive), fastrand::Rng::with_seed(1));
    for _ in 0..12 {
        (0..dice.u32(1..600)).for_each(|_| scribble(&image, &mut dice));
        assert_eq!(image.digest().unwrap(), by_the_book(&drive.path_on_host));
    }
}

#[test]
fn i12_a_faithful_copy_is_taken_and_any_other_image_is_refused() {
    let folder = folder();
    let drive = sparse(&folder, "disk");
    let mut saved = saved(SavedDisk::Digest(open_raw(&drive).digest().unwrap()));
    let copy = DriveConfig::new("d", folder.path().join("copy"));
    let refusal_after = |saved: &SavedDisks, change: &dyn Fn(&mut Vec<u8>)| {
        let mut bytes = fs::read(&drive.path_on_host).unwrap();
        change(&mut bytes);
        // It has no holes, and the time of the original.
        fs::write(&copy.path_on_host, bytes).unwrap();
        writable(&copy.path_on_host).set_modified(drive.path_on_host.metadata().unwrap().modified().unwrap()).unwrap();
        refusal(saved, &copy)
    };
    assert_eq!(refusal_after(&saved, &|_| {}), "");
    for at in [5000, 6 * MIB as usize, 9 * MIB as usize + 699] {
        assert!(refusal_after(&saved, &|bytes| bytes[at] ^= 1).contains("has changed since the snapshot"), "{at}");
    }
    assert!(refusal_after(&saved, &|bytes| bytes[..MIB as usize].rotate_right(4096)).contains("has changed"));
    assert!(refusal_after(&saved, &|bytes| bytes.extend([0; 512])).contains("had 9437884"));

    saved.redirect(&[DriveOverride::new("d", &copy.path_on_host)]);
    assert!(refusal(&saved, &copy).contains("--swapped d"));
    saved.redirect(&[DriveOverride { swapped: true, ..DriveOverride::new("d", &copy.path_on_host) }]);
    assert_eq!(refusal(&saved, &copy), "");
}

#[test]
fn i12_format_1_refuses_another_size_and_the_same_file_with_another_time() {
    let folder = folder();
    let [drive, copy] = ["disk", "copy"].map(|name| sparse(&folder, name));
    let disk = bellows_devices::block::Disk::new(drive.open_file().unwrap()).unwrap();
    let about = drive.path_on_host.metadata().unwrap();
    let (sectors, serial, modified) = (disk.sectors(), disk.serial(), about.modified().ok());
    let mut saved = saved(SavedDisk::Traces(Traces { sectors, serial, saved_at: SystemTime::now(), modified }));
    assert_eq!(refusal(&saved, &drive), "");
    for it in [&drive, &copy] {
        writable(&it.path_on_host).set_modified(SystemTime::UNIX_EPOCH).unwrap();
    }
    assert_eq!(refusal(&saved, &drive).contains("has changed"), about.created().is_ok());
    assert_eq!(refusal(&saved, &copy), "");
    saved.redirect(&[DriveOverride::new("d", &drive.path_on_host)]);
    assert_eq!(refusal(&saved, &drive), "");
    writable(&copy.path_on_host).set_len(MIB).unwrap();
    assert!(refusal(&saved, &copy).contains("it has 1048576 bytes"));
}

/// A sparse image whose first pass is over.
fn digested() -> (TempDir, DriveConfig, Arc<RawImage>) {
    let folder = folder();
    let drive = sparse(&folder, "disk");
    let image = open_raw(&drive);
    image.digest().unwrap();
    (folder, drive, image)
}

/// Does what another process might, in a later tick of the clock than the guest's last write.
fn interfere(drive: &DriveConfig, change: impl FnOnce(&File) -> io::Result<()>) {
    let file = writable(&drive.path_on_host);
    let before = FileTimes::of(&file);
    let modified = file.metadata().unwrap().modified().unwrap();
    change(&file).unwrap();
    // It even hides what it can.
    while file.set_modified(modified).map(|()| FileTimes::of(&file)).unwrap() == before {}
}

type Step<'a, T> = &'a dyn Fn(&T) -> io::Result<()>;

#[track_caller]
fn assert_altered<T>(result: io::Result<T>) {
    assert!(result.err().unwrap().to_string().contains("another process has changed the image"));
}

#[test]
fn i12_what_another_process_writes_reaches_neither_the_guest_nor_a_save() {
    const AT: u64 = 3 * MIB;
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    let changes: [Step<File>; 4] = [
        &|file| file.write_all_at(&[1], AT + 9000),
        &|file| Ok(fallocate(file, punch, AT, MIB)?),
        &|file| file.set_len(MIB),
        &|file| file.set_len(0).and_then(|()| file.set_len(20 * MIB)),
    ];
    let uses: [Step<RawImage>; 4] = [
        &|image| image.end_read(AT..AT + 512),
        &|image| image.begin_write(AT..AT + 512),
        &|image| image.digest().map(drop),
        &|image| image.catch_up(),
    ];
    for (change, first_use) in changes.iter().flat_map(|change| uses.map(|it| (change, it))) {
        let (_folder, drive, image) = digested();
        // The guest's own writes move the times too.
        write(&image, 0, &[9; 512]);
        image.catch_up().unwrap();
        let content = fs::read(&drive.path_on_host).unwrap();
        interfere(&drive, change);
        assert_altered(first_use(&image));
        assert_altered(image.end_read(0..512));
        uses.iter().for_each(|later_use| assert_altered(later_use(&image)));

        interfere(&drive, |file| file.set_len(content.len() as u64).and(file.write_all_at(&content, 0)));
        assert_eq!(image.digest().unwrap(), by_the_book(&drive.path_on_host));
    }
}

#[test]
fn i12_a_write_that_hides_behind_the_guests_is_found_by_its_close_or_at_the_save() {
    for stays_open in [false, true] {
        let (_folder, drive, image) = digested();
        image.begin_write(0..512).unwrap();
        let outsider = writable(&drive.path_on_host);
        outsider.write_all_at(b"foreign", 3 * MIB).unwrap();
        image.end_write(0..512);
        let outsider = stays_open.then_some(outsider);
        if outsider.is_none() {
            assert_altered(image.end_read(3 * MIB..3 * MIB + 512));
        }
        assert_altered(image.catch_up());
        image.remember();
        assert!(raw::recall(&drive.open_file().unwrap(), image.bytes()).is_none());
    }
}

#[test]
fn an_image_that_is_put_right_works_again_although_no_time_tells() {
    let (_folder, drive, image) = digested();
    interfere(&drive, |file| file.write_all_at(&[1], 6 * MIB));
    assert_altered(image.digest());
    image.file().write_all_at(&[0], 6 * MIB).unwrap();
    image.tracker.state.lock().at_rest = Some(FileTimes::of(image.file()));
    image.end_read(0..512).unwrap();
    assert_eq!(image.digest().unwrap(), by_the_book(&drive.path_on_host));
}

#[test]
fn i12_a_change_in_a_hole_is_found_and_a_patch_accepts_it() {
    let (_folder, drive, image) = digested();
    interfere(&drive, |file| file.write_all_at(&[1], 6 * MIB));
    assert_altered(image.digest());
    Image::Raw(image.clone()).successor(&drive).unwrap().raw().unwrap().end_read(6 * MIB..7 * MIB).unwrap();
    assert_eq!(image.digest().unwrap(), by_the_book(&drive.path_on_host));
}

#[test]
fn an_image_that_is_touched_or_grown_under_writes_fails_no_request() {
    let folder = folder();
    let drive = sparse(&folder, "disk");
    let (image, mut dice) = (open_raw(&drive), fastrand::Rng::with_seed(3));
    for round in 0..20 {
        interfere(&drive, |file| if round % 2 == 0 { file.set_len((10 + round) * MIB) } else { Ok(()) });
        (0..50).for_each(|_| scribble(&image, &mut dice));
        image.end_read(0..MIB).unwrap();
    }
    assert_eq!(image.digest().unwrap(), by_the_book(&drive.path_on_host));
}

#[test]
fn a_pass_skips_holes_and_a_pause_reads_only_what_was_written() {
    let folder = folder();
    let file = writable(&folder.path().join("disk"));
    file.set_len(16 << 30).and_then(|()| file.write_all_at(&[1], 7 << 30)).unwrap();
    let tracker = Tracker::new(file, |_, _| None).unwrap();
    assert_eq!(read_by(|| tracker.catch_up().unwrap()), MIB);
    for offset in [0, 512, 9 << 30] {
        tracker.begin_write(offset..offset + 512).unwrap();
        tracker.end_write(offset..offset + 512);
    }
    assert_eq!([(); 2].map(|()| read_by(|| _ = tracker.digest().unwrap())), [64 << 10, 0]);
}

#[test]
fn trimming_a_disk_reads_back_only_what_held_data() {
    let folder = folder();
    let file = writable(&folder.path().join("disk"));
    file.set_len(16 << 30).and_then(|()| file.write_all_at(&[1], 7 << 30)).unwrap();
    let tracker = Tracker::new(file, |_, _| None).unwrap();
    assert_ne!(tracker.digest().unwrap().sum, [0; 8]);
    (0..16 << 30).step_by(32 << 20).for_each(|offset| discard(&tracker, offset, 32 * MIB));
    assert_eq!(read_by(|| assert_eq!(tracker.digest().unwrap().sum, [0; 8])), 32 << 10);
}

/// The ledger takes such a chunk for zeros until the read ends.
#[test]
fn i12_a_chunk_that_is_discarded_during_its_first_reading_is_read_again() {
    let folder = folder();
    let tracker = Tracker::new(writable(&sparse(&folder, "disk").path_on_host), |_, _| None).unwrap();
    discard(&tracker, 0, 9 * MIB + 700);
    for _ in 0..50 {
        tracker.begin_write(0..MIB).unwrap();
        tracker.file.write_all_at(&vec![1; MIB as usize], 0).unwrap();
        tracker.end_write(0..MIB);
        std::thread::scope(|scope| {
            scope.spawn(|| tracker.catch_up().unwrap());
            while tracker.ledger_so_far().backlog_bytes() > 0 {
                std::thread::yield_now();
            }
            discard(&tracker, 0, MIB);
        });
        assert_eq!(tracker.digest().unwrap().sum, [0; 8]);
    }
}

#[test]
fn the_backlog_is_bounded_however_fast_the_guest_writes() {
    let folder = folder();
    let drive = sparse(&folder, "disk");
    writable(&drive.path_on_host).set_len(4 * MOST_BACKLOG).unwrap();
    let image = open_raw(&drive);
    // Marking alone is faster than any reader.
    let backlogs = (0..4 * MOST_BACKLOG).step_by(MIB as usize).map(|offset| {
        image.begin_write(offset..offset + MIB).unwrap();
        image.end_write(offset..offset + MIB);
        image.tracker.ledger_so_far().backlog_bytes()
    });
    assert!(backlogs.max().unwrap() <= MOST_BACKLOG + MIB);
    for bytes in [0, 1, 32 << 30, (32 << 30) + 1, 1 << 50] {
        let chunks = Chunks::of(bytes);
        assert!(chunks.count() <= 1 << 20 && chunks.count() as u64 * chunks.chunk_bytes >= bytes);
    }
}

#[test]
fn i12_a_disk_that_cannot_be_read_has_no_digest_and_holds_up_no_write() {
    let folder = folder();
    let path = sparse(&folder, "disk").path_on_host;
    let tracker = Tracker::new(File::options().write(true).open(path).unwrap(), |_, _| None).unwrap();
    assert!(tracker.digest().is_err());
    tracker.begin_write(0..MIB).unwrap();
    tracker.end_write(0..MIB);
    assert_eq!(tracker.ledger_so_far().backlog_bytes(), 0);
    assert!(tracker.digest().is_err());
}

#[test]
fn i12_only_an_unchanged_image_is_spared_its_pass() {
    let folder = folder();
    let drive = sparse(&folder, "disk");
    let is_known = || !Tracker::new(drive.open_file().unwrap(), raw::recall).unwrap().is_in_first_pass();
    let save_after = |work: &dyn Fn(&RawImage)| {
        let image = open_raw(&drive);
        work(&image);
        assert_eq!(image.digest().unwrap(), by_the_book(&drive.path_on_host));
        image.remember();
    };
    let is_provable = Version::of(&drive.open_file().unwrap()).is_some();
    assert!(!is_known());
    for byte in [1, 2] {
        save_after(&|image| write(image, byte * MIB, &[byte as u8; 512]));
        assert_eq!(is_known(), is_provable);
    }
    save_after(&|image| {
        write(image, 0, &[3; 512]);
        image.flush_failed();
    });
    assert!(!is_known());

    let stored = open_raw(&drive).tracker.with_ledger(Ledger::to_bytes).unwrap();
    assert!((0..stored.len()).all(|length| Ledger::from_bytes(9 * MIB + 700, &stored[..length]).is_none()));
}

#[test]
fn i12_a_writer_has_its_image_alone_and_keeps_it_through_a_patch() {
    let folder = folder();
    let drive = sparse(&folder, "disk");
    let reader = DriveConfig { is_read_only: true, ..drive.clone() };
    let is_in_use = |drive| matches!(Image::open(drive), Err(crate::Error::DiskInUse(_)));
    let readers = [&reader; 2].map(|drive| Image::open(drive).unwrap());
    assert!(is_in_use(&drive));
    drop(readers);

    let image = Image::open(&drive).unwrap();
    write(image.raw().unwrap(), 0, &[1; 512]);
    image.raw().unwrap().catch_up().unwrap();
    writable(&drive.path_on_host).set_len(20 * MIB).unwrap();
    let patched = image.successor(&drive).unwrap();
    drop(image);
    assert!(is_in_use(&drive) && is_in_use(&reader));
    assert_eq!(patched.first_digest().unwrap(), by_the_book(&drive.path_on_host));

    let null = DriveConfig::new("d", "/dev/null");
    let placeholders = [patched.successor(&null), Image::open(&null)].map(Result::unwrap);
    assert_eq!(placeholders[0].first_digest().unwrap(), Digest { bytes: 0, sum: [0; 8] });
    placeholders[1].disk(&null).unwrap().flush().unwrap();
    drop(patched);
    assert!(!is_in_use(&drive));
}

fn new_disk(folder: &TempDir, name: &str) -> (PathBuf, DiskFolder) {
    let path = folder.path().join(name);
    fs::create_dir(&path).map(|()| (path.clone(), DiskFolder::new(&path))).unwrap()
}

fn content(view: &View) -> Vec<u8> {
    let mut bytes = vec![1; view.bytes() as usize];
    view.read(0..view.bytes(), &mut &mut bytes[..]).map(|()| bytes).unwrap()
}

fn finish(mut mirror: Mirror, disk: &DiskFolder) -> Arc<View> {
    mirror.finish(&|_| Ok(())).and_then(|()| mirror.seal(disk, std::iter::empty())).unwrap()
}

#[test]
fn i12_layers_that_are_made_under_writes_equal_the_image_at_each_pause() {
    let folder = folder();
    let drive = sparse(&folder, "disk");
    let (image, mut dice, mut views) = (open_raw(&drive), fastrand::Rng::with_seed(2), Vec::new());
    for round in 0..14 {
        let ((_, disk), is_paused) = (new_disk(&folder, &round.to_string()), AtomicBool::new(false));
        let mirror = std::thread::scope(|scope| {
            scope.spawn(|| (0..40).take_while(|_| !is_paused.load(Relaxed)).for_each(|_| scribble(&image, &mut dice)));
            let approached = Mirror::approach(image.clone(), &disk, &|_| Ok(()));
            is_paused.store(true, Relaxed);
            approached.unwrap()
        });
        write(&image, 4096, &[round % 2; 8192]);
        let view = finish(mirror, &disk);
        assert!(view.layers().len() <= DEEP + 1 && read_all(&view).unwrap() == by_the_book(&drive.path_on_host));
        views.push((view, fs::read(&drive.path_on_host).unwrap()));
    }
    assert!(views.iter().all(|(view, bytes)| content(view) == *bytes));
}

#[test]
fn a_mirror_keeps_holes_and_reads_only_what_was_written_while_an_earlier_one_is_left() {
    let folder = folder();
    let drive = sparse(&folder, "disk");
    let image = open_raw(&drive);
    write(&image, 6 * MIB, &[2; MIB as usize]);
    let mirror = |name: &str| {
        let ((path, disk), mut view) = (new_disk(&folder, name), None);
        image.digest().unwrap();
        let mirror = Mirror::approach(image.clone(), &disk, &|_| Ok(())).unwrap();
        write(&image, 5 * MIB, name.as_bytes());
        image.digest().unwrap();
        assert!(read_by(|| view = Some(finish(mirror, &disk))) <= 96 << 10);
        let view = view.unwrap();
        assert!(content(&view) == fs::read(&drive.path_on_host).unwrap());
        (path, Vec::from_iter(view.layers().iter().map(|layer| layer.data_bytes())))
    };
    let (first, sizes) = mirror("first");
    assert!(sizes.len() == 1 && sizes[0] < MIB + (64 << 10), "{sizes:?}");
    let (second, more) = mirror("second");
    // With reflinks every mirror is one layer.
    let shares_blocks = rustix::fs::ioctl_ficlone(writable(&folder.path().join("probe")), image.file()).is_ok();
    assert_eq!(more, if shares_blocks { sizes.clone() } else { vec![sizes[0], 4096] });
    [first, second].into_iter().for_each(|path| Local(path).remove().unwrap());
    assert_eq!(mirror("third").1.len(), 1);
}

#[test]
fn i12_a_layered_disk_has_the_digest_of_its_raw_image_through_seals_and_merges() {
    let folder = folder();
    let (raw, (path, disk)) = (sparse(&folder, "raw"), new_disk(&folder, "layered"));
    let image = open_raw(&raw);
    finish(Mirror::approach(image.clone(), &disk, &|_| Ok(())).unwrap(), &disk).add_top(&disk).unwrap();
    let (drive, mut dice) = (DriveConfig::new("d", &path), fastrand::Rng::with_seed(4));
    let layered = Image::open(&drive).unwrap().layered().unwrap().clone();
    assert!(matches!(Image::open(&drive), Err(crate::Error::DiskInUse(_))));
    let bellows_devices::block::Medium::Stack(stack) = layered.medium() else { panic!("it is writable") };
    for round in 0..40 {
        let (offset, bytes) = (dice.u64(..9 * MIB / 512) * 512, vec![dice.u8(..3); 512]);
        write(&image, offset, &bytes);
        stack.write(offset..offset + bytes.len() as u64, &mut &bytes[..]).unwrap();
        let view = layered.prepare_seal().unwrap().unwrap().seal().unwrap();
        assert!(view.layers().len() <= bellows_layers::TOO_DEEP);
        if round % 7 == 6 {
            assert_eq!(layered.digest(&view).unwrap(), image.digest().unwrap());
        }
    }
    let depth = || layered.sealed().layers().len();
    assert!(depth() > DEEP);
    layered.merge_if_deeper_than(DEEP, &path);
    while depth() > DEEP {
        std::thread::yield_now();
    }
    assert_eq!(read_all(&layered.sealed()).unwrap(), image.digest().unwrap());
}

#[test]
fn a_replica_that_goes_back_keeps_no_layer_above() {
    let folder = folder();
    let (path, disk) = new_disk(&folder, "replica");
    let names = [(); 3].map(|()| bellows_layers::Name::Sealed(bellows_layers::LayerId::random().unwrap()));
    let mut replica = Replica::new(disk, MIB).unwrap();
    for name in names {
        replica.begin(name).and_then(|()| replica.write(0, &[7; 4096])).and_then(|()| replica.seal()).unwrap();
    }
    assert_eq!(replica.go_back_to(&names[..1], &[]).unwrap(), 1);
    let left = Vec::from_iter(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().file_name()));
    assert_eq!(left, [names[0].to_string().as_str()]);
}
