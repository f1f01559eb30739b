//! A datagram socket stands for the tap, which takes privilege. The guests' tests have real ones.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;

use bellows_devices::net::{Net, Options};
use bellows_devices::virtio::Device;
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_CONFIG;

use crate::driver::{Driver, SCRATCH, VERSION_1, WRITABLE};
use crate::{Guest, HOTPLUG, count, eventually, noise, only};

const MERGES: u64 = 1 << 15;
const RECEIVE: usize = 0;
const SEND: usize = 1;

fn net(features: u64, adjust: impl FnOnce(&mut Options)) -> (Driver, Arc<Net>, UnixDatagram) {
    let (guest, (tap, host), mut options) = (Guest::for_io(), UnixDatagram::pair().unwrap(), Options::default());
    tap.set_nonblocking(true).unwrap();
    adjust(&mut options);
    let build = |line| Net::new("n", OwnedFd::from(tap).into(), options, guest.memory(1), line).unwrap();
    let (mut driver, device) = Driver::new(&guest, build);
    assert!(driver.start(VERSION_1 | features, 2));
    (driver, device, host)
}

/// As the guest gets it, in so many buffers.
fn numbered(mut frame: Vec<u8>, buffers: u8) -> Vec<u8> {
    frame[10..12].copy_from_slice(&[buffers, 0]);
    frame
}

#[test]
fn the_guest_learns_its_address_its_link_and_its_mtu() {
    let (driver, _device, _host) =
        net(0, |options| (options.mac, options.mtu) = (Some([1, 2, 3, 4, 5, 6]), Some(9000)));
    assert_eq!([0, 4, 8].map(|at| driver.get(VIRTIO_MMIO_CONFIG + at)), [0x0403_0201, 0x0001_0605, 9000 << 16 | 1]);
}

#[test]
fn a_frame_from_the_guest_arrives_whole_and_a_wrong_one_not_at_all() {
    let ((mut driver, device, host), frame, mut arrived) = (net(0, |_| {}), noise(60_000), vec![0; 70_000]);
    driver.guest.write(SCRATCH, &frame);
    for wrong in [(SCRATCH, 12, 0), (SCRATCH, 70_000, 0), (HOTPLUG, 100, 0), (SCRATCH, 100, WRITABLE)] {
        driver.call(SEND, &[wrong]);
    }
    driver.call(SEND, &[(SCRATCH, 5, 0), (SCRATCH + 5, 59_995, 0)]);
    let len = host.recv(&mut arrived).unwrap();
    assert_eq!((&arrived[..len], count(&*device, "tx_malformed_frames")), (&frame[..], 4));
}

#[test]
fn a_large_frame_waits_until_there_are_buffers_for_all_of_it() {
    let ((mut driver, device, host), frame) = (net(MERGES, |_| {}), noise(5000));
    host.send(&frame).unwrap();
    (0..2).for_each(|index| driver.submit(RECEIVE, &[(SCRATCH + index * 2048, 2048, WRITABLE)]));
    eventually("it waits", || count(&*device, "no_rx_avail_buffer") > 0);
    assert_eq!(driver.used(RECEIVE), 0);
    (2..4).for_each(|index| driver.submit(RECEIVE, &[(SCRATCH + index * 2048, 2048, WRITABLE)]));
    assert_eq!([(); 3].map(|()| driver.take(RECEIVE).1), [2048, 2048, 904]);
    assert_eq!((driver.guest.bytes(SCRATCH, 5000), driver.used(RECEIVE)), (numbered(frame, 3), 3));
}

#[test]
fn i5_a_frame_without_a_usable_buffer_is_lost_alone() {
    let (mut driver, device, host) = net(0, |_| {});
    for (at, room, len) in [(SCRATCH, 100, 200), (HOTPLUG, 2048, 201), (SCRATCH, 2048, 202)] {
        driver.submit(RECEIVE, &[(at, room, WRITABLE)]);
        host.send(&noise(len)).unwrap();
    }
    assert_eq!([(); 3].map(|()| driver.take(RECEIVE).1), [0, 0, 202]);
    assert_eq!((driver.guest.bytes(SCRATCH, 202), count(&*device, "rx_fails")), (numbered(noise(202), 1), 2));
}

#[test]
fn limits_delay_frames_in_both_directions_and_lose_none() {
    let (mut driver, device, host) =
        net(0, |options| (options.receive_limits, options.send_limits) = (only(1), only(2)));
    for len in 100..104 {
        driver.submit(RECEIVE, &[(SCRATCH, 2048, WRITABLE)]);
        driver.submit(SEND, &[(SCRATCH + 4096, len, 0)]);
        host.send(&noise(len as usize)).unwrap();
    }
    let throttled = ["rx_rate_limiter_throttled", "tx_rate_limiter_throttled"];
    eventually("both are held back", || throttled.iter().all(|name| count(&*device, name) > 0));
    eventually("the rest has passed", || [RECEIVE, SEND].map(|queue| driver.used(queue)) == [1, 2]);
    device.limit(only(0), only(0));
    for len in 100..104 {
        assert_eq!((driver.take(RECEIVE).1, host.recv(&mut [0; 2048]).unwrap()), (len, len));
    }
}

#[test]
fn frames_after_a_large_one_take_only_the_buffers_that_they_fill() {
    let (mut driver, _device, host) = net(MERGES, |_| {});
    (0..60).for_each(|index| driver.submit(RECEIVE, &[(SCRATCH + index * 4096, 4096, WRITABLE)]));
    let mut at = SCRATCH;
    // The last large one finds too few buffers to be read in place.
    for len in [40_000, 65_000, 32_768, 60, 50_000, 20_000, 70] {
        host.send(&noise(len)).unwrap();
        let buffers = len.div_ceil(4096);
        let written: usize = (0..buffers).map(|_| driver.take(RECEIVE).1).sum();
        assert!(written == len && driver.guest.bytes(at, len) == numbered(noise(len), buffers as u8), "{len}");
        at += buffers as u64 * 4096;
    }
}

#[test]
fn a_restored_interface_goes_on_with_its_buffers_on_another_tap() {
    let (mut driver, saved, host) = net(MERGES, |_| {});
    (0..2).for_each(|index| driver.submit(RECEIVE, &[(SCRATCH + index * 2048, 2048, WRITABLE)]));
    host.send(&noise(100)).unwrap();
    assert_eq!(driver.take(RECEIVE), (SCRATCH, 100));
    saved.set_paused(true);
    driver.submit(SEND, &[(SCRATCH, 100, 0)]);

    let (memory, (tap, host)) = (driver.guest.memory(2), UnixDatagram::pair().unwrap());
    tap.set_nonblocking(true).unwrap();
    host.send(&noise(200)).unwrap();
    let build = |line| Net::new("n", OwnedFd::from(tap).into(), Options::default(), memory, line).unwrap();
    let device = driver.restore(driver.save(), build).unwrap();
    device.set_paused(false);
    assert_eq!((driver.take(RECEIVE), host.recv(&mut [0; 512]).unwrap()), ((SCRATCH + 2048, 200), 100));
}
