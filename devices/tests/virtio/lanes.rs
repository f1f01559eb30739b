//! Disks and interfaces with several queues.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::sync::{Arc, Barrier};

use bellows_devices::block::{self, Block, Disk, Watcher};
use bellows_devices::driver::{Link, Ring};
use bellows_devices::net::{self, Net};
use bellows_devices::virtio::Device;
use virtio_bindings::virtio_blk::VIRTIO_BLK_F_MQ;
use virtio_bindings::virtio_net::{VIRTIO_NET_F_CTRL_VQ, VIRTIO_NET_F_MQ};

use crate::driver::{Driver, SCRATCH, VERSION_1, WRITABLE};
use crate::{Guest, MIB, eventually};

/// Lets no read end before another does.
struct Meeting(Barrier);

impl Watcher for Meeting {
    fn end_read(&self, _: Range<u64>) -> io::Result<()> {
        self.0.wait();
        Ok(())
    }

    fn begin_write(&self, _: Range<u64>) -> io::Result<()> {
        Ok(())
    }

    fn end_write(&self, _: Range<u64>) {}
    fn end_zeroing(&self, _: Range<u64>) {}
    fn flush_failed(&self) {}
}

#[test]
fn a_disks_queues_are_served_side_by_side_also_after_a_restore_of_some() {
    let (guest, file) = (Guest::for_io(), Arc::new(tempfile::tempfile().unwrap()));
    file.set_len(MIB).unwrap();
    let build = |line| {
        let disk = Disk::watched(file.clone(), Arc::new(Meeting(Barrier::new(2)))).unwrap();
        let block = Block::new("d", disk, block::Options::default(), guest.memory(1), line).unwrap();
        block.with_lanes(vec![guest.memory(2); 3]).unwrap()
    };
    let read_on_both = |driver: &mut Driver| {
        let chain = |at| [(SCRATCH, 16, 0), (at, 512, WRITABLE), (at + 512, 1, WRITABLE)];
        [0, 1].into_iter().for_each(|queue| driver.submit(queue, &chain(SCRATCH + 4096 * (queue as u64 + 1))));
        assert_eq!([0, 1].map(|queue| driver.take(queue).1), [513; 2]);
    };
    let (mut driver, device) = Driver::new(&guest, build);
    assert!(driver.start(VERSION_1 | 1 << VIRTIO_BLK_F_MQ, 2) && !driver.needs_reset());
    read_on_both(&mut driver);
    device.set_paused(true);
    driver.restore(driver.save(), build).unwrap().set_paused(false);
    read_on_both(&mut driver);
}

#[test]
fn each_pair_of_an_interface_has_its_own_queue_of_the_tap() {
    let (guest, [(first, near), (second, far)]) = (Guest::for_io(), [(); 2].map(|()| UnixDatagram::pair().unwrap()));
    let taps = [first, second].map(|tap| tap.set_nonblocking(true).map(|()| OwnedFd::from(tap).into()).unwrap());
    let memories = vec![guest.memory(1), guest.memory(2)];
    let (driver, device) =
        Driver::new(&guest, |line| Net::with_lanes("n", taps.into(), net::Options::default(), memories, line).unwrap());
    let mut rings = [0, 1, 2, 3, 4].map(|queue| Ring::new(MIB + queue * Ring::BYTES, 16));
    assert!((*driver).start(VERSION_1 | 1 << VIRTIO_NET_F_CTRL_VQ | 1 << VIRTIO_NET_F_MQ, &rings));
    let mut call = |queue: usize, chain: &[Link]| {
        rings[queue].submit(&guest.access(), chain).unwrap();
        driver.notify(queue);
        eventually("the request comes back", || rings[queue].is_answered(&guest.access()).unwrap());
    };
    let mut obeys = |command: &[u8]| {
        guest.write(SCRATCH, command);
        call(4, &[(SCRATCH, command.len() as u32, 0), (SCRATCH + 8, 1, WRITABLE)]);
        guest.read(SCRATCH + 8) == [0]
    };
    let commands: [&[u8]; 5] = [&[4, 0, 2, 0], &[4, 0, 3, 0], &[4, 0, 0, 0], &[0, 0, 1, 0], &[4, 0]];
    assert_eq!(commands.map(&mut obeys), [true, false, false, false, false]);
    assert_eq!(serde_json::to_value(device.save()).unwrap()["active_pairs"], 2);

    for (pair, host) in [near, far].into_iter().enumerate() {
        host.send(&[pair as u8 + 2; 40]).unwrap();
        call(2 * pair, &[(SCRATCH, 100, WRITABLE)]);
        call(2 * pair + 1, &[(SCRATCH, 40, 0)]);
        let mut frame = [0; 64];
        assert_eq!((host.recv(&mut frame).unwrap(), frame[39]), (40, pair as u8 + 2));
    }
}
