use std::sync::Arc;
use std::time::Duration;

use bellows_devices::balloon::{Balloon, Options};
use bellows_devices::virtio::Device;
use guest_mm::ByteSize;
use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_CONFIG, VIRTIO_MMIO_INTERRUPT_STATUS, VIRTIO_MMIO_STATUS};

use crate::driver::{Driver, NEXT, SCRATCH, VERSION_1, WRITABLE};
use crate::{FREE, Guest, HOTPLUG, MIB, eventually};

const TELL_HOST: u64 = 1;
const STATISTICS: u64 = 2;
const ON_OOM: u64 = 4;
const HINTING: u64 = 8;
const POISON: u64 = 16;
const REPORTING: u64 = 32;
const INFLATE: usize = 0;
const DEFLATE: usize = 1;
const TARGET: u32 = VIRTIO_MMIO_CONFIG;
const ACTUAL: u32 = VIRTIO_MMIO_CONFIG + 4;
const HINT_COMMAND: u32 = VIRTIO_MMIO_CONFIG + 8;

/// A balloon that offers everything, driven with `features`, and one page of data at `FREE`.
pub fn balloon(features: u64) -> (Driver, Arc<Balloon>) {
    balloon_in(Guest::new(), features)
}

fn balloon_in(guest: Guest, features: u64) -> (Driver, Arc<Balloon>) {
    let mut options = Options::default();
    (options.deflate_on_oom, options.reporting) = (true, Some(guest.memory(2)));
    options.statistics_interval = Some(Duration::from_secs(3600));
    let (mut driver, device) = Driver::new(&guest, |line| Balloon::new(options, guest.memory(1), line).unwrap());
    assert!(driver.start(features | VERSION_1, 2 + (features & (STATISTICS | REPORTING)).count_ones() as usize));
    guest.write(FREE, b"data");
    (driver, device)
}

fn list(driver: &Driver, addresses: &[u64]) -> [(u64, u32, u16); 1] {
    let numbers: Vec<_> = addresses.iter().flat_map(|at| ((at >> 12) as u32).to_le_bytes()).collect();
    driver.guest.write(SCRATCH, &numbers);
    [(SCRATCH, numbers.len() as u32, 0)]
}

fn send(driver: &mut Driver, queue: usize, addresses: &[u64]) {
    driver.call(queue, &list(driver, addresses));
}

#[test]
fn an_inflate_is_acknowledged_first_and_freed_when_the_target_is_reached() {
    let (mut driver, device) = balloon(TELL_HOST);
    device.set_target(ByteSize::PAGE);
    assert_eq!((driver.get(VIRTIO_MMIO_INTERRUPT_STATUS), driver.line.read().unwrap(), driver.get(TARGET)), (2, 1, 1));
    send(&mut driver, INFLATE, &[FREE]);
    assert_eq!((driver.guest.stats().pending, driver.guest.stats().freed), (ByteSize::PAGE, ByteSize::ZERO));
    driver.set(ACTUAL, 1);
    eventually("the page is freed", || driver.guest.stats().freed == ByteSize::PAGE);
    assert_eq!(device.actual(), ByteSize::PAGE);
}

#[test]
fn a_vcpu_serves_its_own_inflate_and_deflate_once_the_thread_is_idle() {
    let (mut driver, _device) = balloon(TELL_HOST | STATISTICS);
    let page = list(&driver, &[FREE]);
    for (queue, ballooned) in [(INFLATE, ByteSize::PAGE), (DEFLATE, ByteSize::ZERO)] {
        eventually("the vCPU serves it", || driver.call_as_vcpu(queue, &page));
        assert_eq!(driver.guest.stats().ballooned, ballooned);
    }
}

#[test]
fn a_vcpu_leaves_to_the_thread_what_waits_for_a_discard() {
    let (mut driver, _device) = balloon(REPORTING);
    let page = list(&driver, &[FREE]);
    for _ in 0..100 {
        assert!(!driver.call_as_vcpu(INFLATE, &page) && !driver.call_as_vcpu(2, &[(FREE, 4096, WRITABLE)]));
    }
    assert_eq!(driver.guest.stats().freed, ByteSize::PAGE);
}

#[test]
fn i4_a_vcpu_serves_nothing_for_a_paused_device() {
    let (mut driver, device) = balloon(TELL_HOST);
    device.set_paused(true);
    for _ in 0..32 {
        driver.catch_up();
        driver.submit_as_vcpu(INFLATE, &list(&driver, &[FREE]));
    }
    assert_eq!((driver.used(INFLATE), driver.guest.stats().ballooned), (0, ByteSize::ZERO));
    device.set_paused(false);
    eventually("the thread serves them", || driver.is_answered(INFLATE));
    assert_eq!(driver.guest.stats().ballooned, ByteSize::PAGE);
}

/// Inflates a page, lets `take_back` return it to the guest, and checks that no discard follows.
fn survives(features: u64, take_back: impl FnOnce(&mut Driver)) {
    let (mut driver, _device) = balloon(features);
    send(&mut driver, INFLATE, &[FREE]);
    take_back(&mut driver);
    driver.guest.write(FREE, b"mine");
    driver.guest.0.reclaim().unwrap();
    assert_eq!((&driver.guest.read(FREE), driver.guest.stats().ballooned), (b"mine", ByteSize::ZERO));
}

#[test]
fn i2_a_deflate_cancels_the_discard() {
    survives(TELL_HOST, |driver| send(driver, DEFLATE, &[FREE]));
}

#[test]
fn i2_a_reset_makes_every_ballooned_page_ram_again() {
    survives(TELL_HOST, |driver| driver.set(VIRTIO_MMIO_STATUS, 0));
}

#[test]
fn i2_without_must_tell_host_the_discard_comes_before_the_acknowledgement() {
    survives(0, |driver| assert_eq!(driver.guest.stats().freed, ByteSize::PAGE));
}

#[test]
fn i1_a_deflate_that_cannot_be_read_still_protects_its_pages() {
    survives(TELL_HOST, |driver| driver.call(DEFLATE, &[(SCRATCH, u32::MAX, 0)]));
    survives(TELL_HOST, |driver| driver.call(DEFLATE, &[(HOTPLUG, 4, 0)]));
}

#[test]
fn bad_descriptors_come_back_and_the_queue_goes_on() {
    let (mut driver, _device) = balloon(TELL_HOST);
    list(&driver, &[FREE]);
    for bad in [(SCRATCH, MIB as u32, 0), (HOTPLUG, 4, 0), (u64::MAX - 1, 4, 0), (SCRATCH, 4, NEXT), (SCRATCH, 3, 0)] {
        driver.call(INFLATE, &[bad]);
    }
    send(&mut driver, INFLATE, &[64 * MIB, HOTPLUG, u64::MAX]);
    assert_eq!(driver.guest.stats().ballooned, ByteSize::ZERO);
    send(&mut driver, INFLATE, &[HOTPLUG, FREE, FREE]);
    assert_eq!((driver.guest.stats().ballooned, driver.needs_reset()), (ByteSize::PAGE, false));
}

#[test]
fn i2_a_report_is_discarded_before_it_comes_back_wherever_its_queue_is() {
    for (features, queue) in [(REPORTING, 2), (REPORTING | STATISTICS | POISON, 3)] {
        let (mut driver, _device) = balloon(features);
        driver.guest.write(FREE + 2 * MIB, b"kept");
        driver.call(queue, &[(FREE, 2 * MIB as u32, WRITABLE), (FREE + 2 * MIB, 100, WRITABLE)]);
        assert_eq!((driver.guest.read(FREE), &driver.guest.read(FREE + 2 * MIB)), ([0; 4], b"kept"));
    }
}

#[test]
fn statistics_come_with_the_size_of_a_report_beside_them() {
    let (mut driver, device) = balloon(REPORTING | STATISTICS);
    device.set_statistics_interval(Duration::from_millis(1));
    let mut answer_after = |report: &[(u64, u32, u16)]| {
        if !report.is_empty() {
            driver.call(3, report);
        }
        device.heed_statistics();
        driver.call(2, &[(SCRATCH, 10, 0)]);
        device.largest_report()
    };
    let report = [(FREE, MIB as u32, WRITABLE), (FREE + MIB, MIB as u32, WRITABLE)];
    eventually("the two meet", || answer_after(&report) == ByteSize::from_mib(2));
    eventually("later ones stand alone", || answer_after(&[]) == ByteSize::ZERO);
}

#[test]
fn a_reported_page_keeps_its_poison() {
    let (mut driver, _device) = balloon(REPORTING | POISON);
    driver.set(VIRTIO_MMIO_CONFIG + 12, 0xaaaa_aaaa);
    driver.guest.write(FREE, &[0xaa; 4096]);
    driver.call(2, &[(FREE, 4096, WRITABLE)]);
    assert_eq!(driver.guest.read(FREE), [0xaa; 4096]);
}

#[test]
fn a_reported_page_shows_a_memory_file_only_to_a_guest_that_expects_no_zeros() {
    for (features, byte) in [(REPORTING, 1), (REPORTING | POISON, 0)] {
        let (mut driver, _device) = balloon_in(Guest::restored(), features);
        driver.guest.write(FREE, &[0; 4096]);
        driver.call(2, &[(FREE, 4096, WRITABLE)]);
        assert_eq!(driver.guest.read(FREE), [byte; 4096]);
    }
}

#[test]
fn statistics_are_read_and_asked_for_again() {
    let (mut driver, device) = balloon(STATISTICS);
    let entry = |tag: u16, value: u64| [&tag.to_le_bytes()[..], &value.to_le_bytes()].concat();
    driver.guest.write(SCRATCH, &[entry(4, 123), entry(999, 1), entry(10, 2)].concat());
    driver.submit(2, &[(SCRATCH, 30, 0)]);
    eventually("the figures arrive", || device.statistics().iter().eq([("free_memory", 123), ("oom_kill", 2)]));
    assert!(!driver.is_answered(2));
    device.set_statistics_interval(Duration::from_secs(3600));
    eventually("the buffer comes back at once", || driver.is_answered(2));
    device.set_statistics_interval(Duration::from_millis(1));
    for _ in 0..3 {
        driver.call(2, &[(SCRATCH, 30, 0)]);
    }
}

#[test]
fn statistics_that_nobody_heeds_stop_until_somebody_does() {
    let (mut driver, device) = balloon(STATISTICS);
    let received = |count: u64| device.counts().contains(&("stats_updates_count", count));
    driver.submit(2, &[(SCRATCH, 10, 0)]);
    eventually("the first have come", || received(1));
    device.set_statistics_interval(Duration::from_millis(1));
    for round in 1..3 {
        eventually("the buffer comes back", || driver.is_answered(2));
        (round..4).for_each(|_| driver.call(2, &[(SCRATCH, 10, 0)]));
        driver.submit(2, &[(SCRATCH, 10, 0)]);
        eventually("they have stopped", || {
            device.statistics().age() > Some(Duration::from_millis(100)) && received(round * 3 + 2)
        });
        assert!(!driver.is_answered(2) && device.heed_statistics());
    }
}

#[test]
fn the_target_follows_a_guest_that_is_out_of_memory_and_no_other() {
    let (driver, device) = balloon(TELL_HOST | ON_OOM);
    device.set_target(ByteSize::from_pages(1000));
    assert_eq!(driver.get(TARGET), 1000);
    [768, 512].into_iter().for_each(|actual| driver.set(ACTUAL, actual));
    assert_eq!((driver.get(TARGET), device.goal().pages(), device.target().pages()), (512, 512, 1000));

    // It deflates as it was told to, and has not yet seen that the target has risen again.
    device.set_target(ByteSize::ZERO);
    assert_eq!(driver.get(TARGET), 0);
    device.set_target(ByteSize::from_pages(1000));
    driver.set(ACTUAL, 256);
    assert_eq!(driver.get(TARGET), 1000);
}

#[test]
fn a_paused_device_serves_nothing_until_it_resumes() {
    let (mut driver, device) = balloon(TELL_HOST);
    device.set_paused(true);
    driver.submit(INFLATE, &list(&driver, &[FREE]));
    std::thread::sleep(Duration::from_millis(100));
    assert!(!driver.is_answered(INFLATE));
    device.set_paused(false);
    eventually("the request comes back", || driver.is_answered(INFLATE));
}

#[test]
fn a_restored_balloon_has_its_sizes_its_figures_and_the_guests_buffer() {
    let (mut driver, saved) = balloon(TELL_HOST | STATISTICS | REPORTING);
    saved.set_target(ByteSize::from_pages(1000));
    driver.set(ACTUAL, 600);
    driver.guest.write(SCRATCH, &[&4u16.to_le_bytes()[..], &123u64.to_le_bytes()].concat());
    driver.submit(2, &[(SCRATCH, 10, 0)]);
    eventually("the figures arrive", || saved.statistics().age().is_some());
    driver.call(3, &[(FREE, 4096, WRITABLE)]);
    saved.set_paused(true);

    let (guest, state, mut options) = (driver.guest.clone(), driver.save(), Options::default());
    (options.reporting, options.statistics_interval) = (Some(guest.memory(2)), Some(Duration::from_millis(1)));
    let device = driver.restore(state.clone(), |line| Balloon::new(options, guest.memory(1), line).unwrap()).unwrap();
    assert_eq!((device.target().pages(), device.actual().pages(), driver.save()), (1000, 600, state));
    assert!(device.is_driven() && device.statistics().iter().eq([("free_memory", 123)]));
    device.set_paused(false);
    assert_eq!(driver.take(2), (SCRATCH, 0));
    driver.call(3, &[(FREE, 4096, WRITABLE)]);
    send(&mut driver, INFLATE, &[FREE]);
}

#[test]
fn hints_reach_their_own_run_alone_and_the_device_discards_none() {
    const HINTS: usize = 2;
    let (guest, mut options) = (Guest::new(), Options::default());
    options.hinting = true;
    let build = |line| Balloon::new(options.clone(), guest.memory(1), line).unwrap();
    let (mut driver, device) = Driver::new(&guest, build);
    assert!(driver.start(HINTING | VERSION_1, 3));
    guest.write(FREE, b"data");
    let say = |driver: &mut Driver, command: u32| {
        guest.write(SCRATCH, &command.to_le_bytes());
        driver.call(HINTS, &[(SCRATCH, 4, 0)]);
    };
    let hinting = device.hinting().unwrap();
    let take = |run| {
        let taken = hinting.take(run, ByteSize::from_pages(2), Duration::ZERO)?;
        Some(Vec::from_iter(taken.into_iter().map(|range| (range.start().get() - FREE, range.pages()))))
    };

    let first = hinting.start(true);
    say(&mut driver, 2);
    driver.call(HINTS, &[(FREE, 4096, WRITABLE)]);
    let second = hinting.start(true);
    // The guest learns of the second late.
    driver.call(HINTS, &[(FREE, 4096, WRITABLE)]);
    say(&mut driver, 0);
    assert_eq!((take(first), take(second), driver.get(HINT_COMMAND)), (None, Some(Vec::new()), 3));
    assert_eq!(hinting.commands(), (3, None), "the end of the first is not taken for that of the second");

    say(&mut driver, 3);
    driver.call(HINTS, &[(FREE, 3 * 4096, WRITABLE), (FREE + 1, 4096, WRITABLE)]);
    say(&mut driver, 0);
    assert_eq!([take(second), take(second)], [Some(vec![(0, 2)]), Some(vec![(8192, 1)])]);
    assert_eq!(hinting.commands(), (3, Some(3)), "the end shows only once the last hint has been dealt with");
    assert_eq!((take(second), hinting.commands(), driver.get(HINT_COMMAND)), (None, (1, Some(0)), 1));
    assert_eq!((guest.read(FREE), guest.stats().freed), (*b"data", ByteSize::ZERO));

    hinting.start(false);
    device.set_paused(true);
    let restored = driver.restore(driver.save(), build).unwrap();
    assert_eq!(driver.get(HINT_COMMAND), 1);
    restored.hinting().unwrap().start(true);
    assert_eq!(driver.get(HINT_COMMAND), 5);
}
