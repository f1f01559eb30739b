use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use bellows_devices::block::{Block, Disk, Options};
use bellows_devices::virtio::Device;
use guest_mm::{ArenaId, Gpa, Source};
use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_CONFIG, VIRTIO_MMIO_DEVICE_FEATURES, VIRTIO_MMIO_INTERRUPT_STATUS};

use crate::driver::{Driver, SCRATCH, VERSION_1, WRITABLE};
use crate::{FREE, Guest, HOTPLUG, MIB, count, eventually, noise, only, range};

const SECTORS: u64 = 256;
const STATUS: u64 = SCRATCH + 0x800;
const DATA: u64 = SCRATCH + 0x1000;
const OK: u8 = VIRTIO_BLK_S_OK as u8;
const FAILED: u8 = VIRTIO_BLK_S_IOERR as u8;
const UNSUPPORTED: u8 = VIRTIO_BLK_S_UNSUPP as u8;
const READ: u32 = VIRTIO_BLK_T_IN;
const WRITE: u32 = VIRTIO_BLK_T_OUT;
const DISCARD: u32 = VIRTIO_BLK_T_DISCARD;
const ZEROES: u32 = VIRTIO_BLK_T_WRITE_ZEROES;
const UNMAP: u32 = VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP;

fn image(sectors: u64) -> File {
    let file = File::from(memfd_create("disk", MemfdFlags::ALLOW_SEALING).unwrap());
    file.set_len(sectors * 512).map(|()| file).unwrap()
}

fn header(kind: u32, sector: u64) -> [u8; 16] {
    (u128::from(sector) << 64 | u128::from(kind)).to_le_bytes()
}

struct Rig {
    driver: Driver,
    device: Arc<Block>,
    file: File,
}

impl Rig {
    fn new(guest: &Guest, arena: usize, options: Options) -> Self {
        Self::on(image(SECTORS), guest, arena, options)
    }

    fn on(file: File, guest: &Guest, arena: usize, options: Options) -> Self {
        let disk = Disk::new(file.try_clone().unwrap()).unwrap();
        let (mut driver, device) =
            Driver::new(guest, |line| Block::new("d", disk, options, guest.memory(arena), line).unwrap());
        driver.move_rings(arena as u64 * 0x10000);
        assert!(driver.start(VERSION_1, 1));
        Self { driver, device, file }
    }

    fn on_both_engines(adjust: impl Fn(&mut Options)) -> [Self; 2] {
        [false, true].map(|asynchronous| {
            let mut options = Options::default();
            options.asynchronous = asynchronous;
            adjust(&mut options);
            Self::new(&Guest::for_io(), 1, options)
        })
    }

    /// Returns the status.
    fn ask(&mut self, kind: u32, sector: u64, data: &[(u64, u32)]) -> u8 {
        self.driver.guest.write(SCRATCH, &header(kind, sector));
        self.driver.guest.write(STATUS, &[0xff]);
        let data = data
            .iter()
            .map(|&(at, len)| (at, len, if [WRITE, DISCARD, ZEROES].contains(&kind) { 0 } else { WRITABLE }));
        self.driver.call(0, &Vec::from_iter([(SCRATCH, 16, 0)].into_iter().chain(data).chain([(STATUS, 1, WRITABLE)])));
        self.driver.guest.read::<1>(STATUS)[0]
    }

    /// Each range is a first sector, a count and flags.
    fn zero(&mut self, kind: u32, ranges: &[(u64, u32, u32)]) -> u8 {
        let bytes = |&(sector, count, flags): &(u64, u32, u32)| {
            (u128::from(flags) << 96 | u128::from(count) << 64 | u128::from(sector)).to_le_bytes()
        };
        self.driver.guest.write(DATA, &Vec::from_iter(ranges.iter().flat_map(bytes)));
        self.ask(kind, 0, &[(DATA, 16 * ranges.len() as u32)])
    }

    fn content(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.file.metadata().unwrap().len() as usize];
        self.file.read_exact_at(&mut bytes, 0).map(|()| bytes).unwrap()
    }
}

#[test]
fn data_goes_to_its_sectors_and_comes_back_however_it_is_cut() {
    for mut rig in Rig::on_both_engines(|options| options.flushes = true) {
        let data = noise(8192);
        rig.driver.guest.write(DATA, &data);
        assert_eq!(rig.ask(WRITE, SECTORS - 16, &[(DATA, 100), (DATA + 100, 0), (DATA + 100, 8092)]), OK);
        assert_eq!(rig.content(), [vec![0; (SECTORS as usize - 16) * 512], data.clone()].concat());
        assert_eq!(rig.ask(READ, SECTORS - 16, &[(DATA + 0x8000, 4096), (DATA + 0x4000, 4096)]), OK);
        assert_eq!([0x8000, 0x4000].map(|at| rig.driver.guest.bytes(DATA + at, 4096)).concat(), data);
        assert_eq!(rig.ask(VIRTIO_BLK_T_FLUSH, 0, &[]), OK);
        assert_eq!([(); 3].map(|()| rig.driver.take(0).1), [1, 8193, 1]);
        assert_eq!(["write_bytes", "read_bytes", "flush_count"].map(|name| count(&*rig.device, name)), [8192, 8192, 1]);
        assert_eq!(rig.ask(VIRTIO_BLK_T_GET_ID, 0, &[(DATA, 20)]), OK);
        assert!(rig.driver.guest.read::<2>(DATA).iter().all(u8::is_ascii_digit));
    }
}

#[test]
fn i5_a_wrong_request_fails_and_changes_nothing() {
    for mut rig in Rig::on_both_engines(|_| {}) {
        rig.driver.guest.write(DATA, &noise(4096));
        let wrong =
            [(SECTORS - 1, DATA, 1024), (u64::MAX, DATA, 512), (0, DATA, 511), (0, HOTPLUG, 512), (0, u64::MAX, 512)];
        for (kind, (sector, at, len)) in [READ, WRITE].into_iter().flat_map(|kind| wrong.map(|case| (kind, case))) {
            assert_eq!(rig.ask(kind, sector, &[(DATA, 512), (at, len)]), FAILED, "{kind} {sector} {at:#x} {len}");
        }
        assert_eq!(rig.ask(VIRTIO_BLK_T_SECURE_ERASE, 0, &[]), UNSUPPORTED);
        // A write whose status could not be told is not begun.
        rig.driver.guest.write(SCRATCH, &header(WRITE, 0));
        rig.driver.call(0, &[(SCRATCH, 16, 0), (DATA, 512, 0)]);
        rig.driver.call(0, &[(SCRATCH, 16, 0), (DATA, 512, 0), (HOTPLUG, 1, WRITABLE)]);
        assert_eq!((rig.content(), rig.driver.guest.bytes(DATA, 4096)), (vec![0; SECTORS as usize * 512], noise(4096)));
        assert_eq!(rig.ask(WRITE, 0, &[(DATA, 512)]), OK);
    }
}

/// A file in memory cannot zero a range and keep its space, so there the device writes the zeros.
#[test]
fn zeroing_changes_just_its_sectors_and_frees_whole_pages_where_it_may() {
    let on_disk = || tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    for (kind, flags, freed) in [(DISCARD, 0, 600), (ZEROES, UNMAP, 600), (ZEROES, 0, 0)] {
        for (file, is_on_disk) in [(image(0), false), (on_disk(), true)] {
            let (mut data, mut options) = (noise(1024 * 512), Options::default());
            (options.asynchronous, options.flushes) = (is_on_disk, true);
            file.write_all_at(&data, 0).and_then(|()| file.sync_all()).unwrap();
            let (before, mut rig) = (file.metadata().unwrap().blocks(), Rig::on(file, &Guest::for_io(), 1, options));
            assert_eq!([607, 0].map(|count| rig.zero(kind, &[(5, count, flags)])), [OK; 2]);
            data[5 * 512..612 * 512].fill(0);
            assert!(rig.content() == data, "{kind} {flags}");
            // A disk's file system may take or free one block of 8 sectors for its list of extents.
            let miss = (rig.file.metadata().unwrap().blocks() + freed).abs_diff(before);
            assert!(miss <= if is_on_disk { 8 } else { 0 }, "{kind} {flags}: {miss}");
            let counted = if kind == DISCARD { "discard_bytes" } else { "write_bytes" };
            assert_eq!((count(&*rig.device, counted), rig.driver.take(0).1), (607 * 512, 1));
        }
    }
}

#[test]
fn i9_zeroing_past_the_disk_or_past_what_was_offered_changes_nothing() {
    let (file, end) = (image(1 << 20), 1 << 20);
    [0, end - 1].into_iter().for_each(|sector| file.write_all_at(&noise(512), sector * 512).unwrap());
    let mut rig = Rig::on(file, &Guest::for_io(), 1, Options::default());
    let limits = [36, 40, 48, 52].map(|offset| rig.driver.get(VIRTIO_MMIO_CONFIG + offset));
    assert_eq!(limits, [1 << 16, 1, 1 << 16, 1]);
    for kind in [DISCARD, ZEROES] {
        let wrong: [&[_]; 5] =
            [&[], &[(end - 1, 2, 0)], &[(u64::MAX, 2, 0)], &[(0, limits[0] + 1, 0)], &[(0, 1, 0), (8, 1, 0)]];
        assert_eq!(wrong.map(|ranges| rig.zero(kind, ranges)), [FAILED; 5]);
        assert_eq!([rig.zero(kind, &[(0, 1, 2)]), rig.zero(DISCARD, &[(0, 1, UNMAP)])], [UNSUPPORTED; 2]);
    }
    for sector in [0, end - 1] {
        assert_eq!((rig.ask(READ, sector, &[(DATA, 512)]), rig.driver.guest.bytes(DATA, 512)), (OK, noise(512)));
    }
    assert_eq!(rig.zero(DISCARD, &[(0, limits[0], 0)]), OK);
    fcntl_add_seals(&rig.file, SealFlags::WRITE).unwrap();
    assert_eq!((rig.zero(ZEROES, &[(end - 1, 1, UNMAP)]), count(&*rig.device, "execute_fails")), (FAILED, 1));
}

#[test]
fn a_read_only_disk_says_so_and_fails_writes() {
    for mut rig in Rig::on_both_engines(|options| options.read_only = true) {
        let features = rig.driver.get(VIRTIO_MMIO_DEVICE_FEATURES);
        assert_eq!((features >> VIRTIO_BLK_F_RO & 1, features >> VIRTIO_BLK_F_FLUSH & 1), (1, 0));
        assert_eq!(features & (1 << VIRTIO_BLK_F_DISCARD | 1 << VIRTIO_BLK_F_WRITE_ZEROES), 0);
        assert_eq!([WRITE, READ].map(|kind| rig.ask(kind, 0, &[(DATA, 512)])), [FAILED, OK]);
        assert_eq!([DISCARD, ZEROES].map(|kind| rig.zero(kind, &[(0, 8, 0)])), [FAILED; 2]);
    }
}

#[test]
fn a_host_that_takes_or_gives_only_part_fails_the_request() {
    for mut rig in Rig::on_both_engines(|_| {}) {
        rig.file.set_len(4096).unwrap();
        fcntl_add_seals(&rig.file, SealFlags::GROW).unwrap();
        assert_eq!([READ, WRITE].map(|kind| rig.ask(kind, 4, &[(DATA, 4096)])), [FAILED; 2]);
        assert_eq!((count(&*rig.device, "execute_fails"), rig.ask(READ, 0, &[(DATA, 4096)])), (2, OK));
    }
}

#[test]
fn a_replaced_disk_has_its_own_size_and_data() {
    for mut rig in Rig::on_both_engines(|_| {}) {
        let larger = image(2 * SECTORS);
        larger.write_all_at(b"new", SECTORS * 512).unwrap();
        rig.device.replace(Disk::new(larger).unwrap());
        assert_eq!(
            [VIRTIO_MMIO_INTERRUPT_STATUS, VIRTIO_MMIO_CONFIG].map(|at| rig.driver.get(at)),
            [2, 2 * SECTORS as u32]
        );
        assert_eq!((rig.ask(READ, SECTORS, &[(DATA, 512)]), &rig.driver.guest.read(DATA)), (OK, b"new"));
    }
}

#[test]
fn a_limit_holds_requests_back_until_it_is_lifted() {
    for mut rig in Rig::on_both_engines(|options| options.limits = only(2)) {
        rig.driver.guest.write(SCRATCH, &header(READ, 0));
        (0..20).for_each(|_| rig.driver.submit(0, &[(SCRATCH, 16, 0), (DATA, 513, WRITABLE)]));
        eventually("it is held back", || count(&*rig.device, "rate_limiter_throttled_events") > 0);
        // A pause ends what is in flight.
        rig.device.set_paused(true);
        assert_eq!(rig.driver.used(0), 2);
        rig.device.set_paused(false);
        rig.device.limit(only(0));
        eventually("all come back", || rig.driver.is_answered(0));
        assert_eq!(count(&*rig.device, "read_count"), 20);
    }
}

#[test]
fn after_a_reset_nothing_of_the_old_queue_comes_back() {
    for mut rig in Rig::on_both_engines(|_| {}) {
        rig.driver.guest.write(SCRATCH, &header(READ, 0));
        for _ in 0..50 {
            (0..30).for_each(|_| rig.driver.submit(0, &[(SCRATCH, 16, 0), (DATA, 65537, WRITABLE)]));
            assert!(rig.driver.start(VERSION_1, 1));
            assert_eq!((rig.ask(READ, 0, &[(DATA, 512)]), rig.driver.used(0)), (OK, 1));
        }
    }
}

#[test]
fn a_driver_is_interrupted_only_where_it_has_asked() {
    let mut rig = Rig::new(&Guest::for_io(), 1, Options::default());
    assert!(rig.driver.start(VERSION_1 | 1 << 29, 1));
    rig.driver.guest.write(rig.driver.rings[0].available_at() + 4 + 2 * 64, &2u16.to_le_bytes());
    let interrupts = [(); 4].map(|()| {
        rig.ask(READ, 0, &[(DATA, 512)]);
        [true, false].into_iter().for_each(|paused| rig.device.set_paused(paused));
        rig.driver.line.read().is_ok()
    });
    assert_eq!(interrupts, [false, false, true, false]);
    let rings_for = || u16::from_le_bytes(rig.driver.guest.read(rig.driver.rings[0].used_at() + 4 + 8 * 64));
    eventually("the device asks for the next doorbell", || rings_for() == 4);
}

/// Says when it is asked, and answers once it is told to.
struct Slow(mpsc::Sender<()>, Mutex<mpsc::Receiver<()>>);

impl Source for Slow {
    fn read(&self, _: Gpa, bytes: &mut [u8]) -> io::Result<()> {
        let _ = (self.0.send(()), self.1.lock().recv());
        bytes.fill(0);
        Ok(())
    }
}

#[test]
fn a_disk_that_waits_for_a_slow_page_holds_up_neither_another_nor_its_owner() {
    let (guest, (asking, asked), (release, released)) = (Guest::for_io(), mpsc::channel(), mpsc::channel::<()>());
    let [mut stuck, mut other] = [1, 2].map(|arena| Rig::new(&guest, arena, Options::default()));
    let arena = guest.0.arena(ArenaId(0));
    let source = arena.add_source(Slow(asking, Mutex::new(released)));
    arena.plug_from(range(HOTPLUG, 2 * MIB), &source).unwrap();
    stuck.driver.submit(0, &[(HOTPLUG, 16, 0), (DATA + 0x4000, 513, WRITABLE)]);
    asked.recv().unwrap();

    assert_eq!(other.ask(WRITE, 0, &[(DATA, 512)]), OK);
    stuck.device.limit(only(0));
    stuck.device.replace(Disk::new(image(1)).unwrap());
    assert_eq!((count(&*stuck.device, "update_count"), stuck.driver.used(0)), (1, 0));
    drop(release);
    assert_eq!(stuck.driver.take(0).1, 513);
}

#[test]
fn a_transaction_on_the_map_holds_up_no_disk() {
    for mut rig in Rig::on_both_engines(|_| {}) {
        let guest = rig.driver.guest.clone();
        let _cursor = guest.0.arena(ArenaId(2)).lock(range(32 * MIB, 2 * MIB)).unwrap();
        assert_eq!(std::thread::scope(|scope| scope.spawn(|| rig.ask(WRITE, 0, &[(DATA, 512)])).join().unwrap()), OK);
    }
}

#[test]
fn a_restored_disk_keeps_its_serial_and_announces_another_size() {
    for (sectors, reasons) in [(SECTORS, 1), (2 * SECTORS, 3)] {
        let guest = Guest::for_io();
        let Rig { mut driver, device, .. } = Rig::new(&guest, 1, Options::default());
        let ask = |at| [(SCRATCH, 16, 0), (at, 20, WRITABLE), (STATUS, 1, WRITABLE)];
        guest.write(SCRATCH, &header(VIRTIO_BLK_T_GET_ID, 0));
        driver.call(0, &ask(DATA));
        device.set_paused(true);
        driver.submit(0, &ask(DATA + 20));

        let disk = Disk::new(image(sectors)).unwrap();
        let build = |line| Block::new("d", disk, Options::default(), guest.memory(2), line).unwrap();
        let device = driver.restore(driver.save(), build).unwrap();
        assert_eq!(
            [VIRTIO_MMIO_INTERRUPT_STATUS, VIRTIO_MMIO_CONFIG].map(|at| driver.get(at)),
            [reasons, sectors as u32]
        );
        device.set_paused(false);
        eventually("the waiting request is served", || driver.is_answered(0));
        assert_eq!(guest.read::<20>(DATA), guest.read::<20>(DATA + 20));
    }
}

/// Direct I/O pins the guest's pages, and writes to them past any protection.
#[test]
fn i1_a_read_into_pinned_pages_outlasts_their_eviction() {
    const BYTES: usize = 16 << 20;
    let on_disk = || tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (file, data) = (on_disk(), noise(BYTES));
    file.write_all_at(&data, 0).and_then(|()| file.sync_all()).unwrap();
    rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::DIRECT).unwrap();
    // What is evicted first arrives last.
    let pieces = Vec::from_iter((0..BYTES as u64 / MIB).rev().map(|mib| (FREE + mib * MIB, MIB as u32)));
    for asynchronous in [false, true] {
        let (guest, mut options) = (Guest::new(), Options::default());
        options.asynchronous = asynchronous;
        guest.0.attach_cold_store(on_disk(), |stall| panic!("{stall:?}")).unwrap();
        let mut rig = Rig::on(file.try_clone().unwrap(), &guest, 1, options);
        let (mut successes, mut delay) = (0, Duration::from_micros(100));
        while successes < 8 {
            guest.write(FREE, &vec![1; BYTES]);
            let status = std::thread::scope(|scope| {
                scope.spawn(|| {
                    std::thread::sleep(delay);
                    guest.0.evict_all(drop).unwrap();
                });
                rig.ask(READ, 0, &pieces)
            });
            // Without privilege, a read that finds a page gone already fails.
            let found = pieces.iter().map(|&(at, _)| guest.bytes(at, MIB as usize));
            assert!(status == FAILED || found.eq(data.chunks(MIB as usize)), "a read has succeeded with wrong data");
            assert!(delay < Duration::from_secs(10), "no read succeeds");
            (successes, delay) = (successes + u32::from(status == OK), delay.mul_f64(1.3));
        }
    }
}
