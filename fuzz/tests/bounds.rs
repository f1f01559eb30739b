//! What a guest can cost its monitor by sheer volume (I9). `docs/security.md` states these bounds.
//!
//! The figures are the whole process's, so this is one test in a program of its own.

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};

use bellows_devices::balloon::{Balloon, Options};
use bellows_devices::block::{Block, Disk};
use bellows_devices::driver::{Link, NEXT, Ring, Transport, VERSION_1, WRITABLE};
use bellows_devices::virtio::{Device, Interrupt, Memory};
use bellows_devices::{Output, Overflow, Registers, Serial};
use guest_mm::{AddressSpace, ArenaId, ByteSize, Config, FaultScope, Gpa, PageRange, Paging, Region, RegionKind};
use vm_memory::{Bytes, GuestAddress};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

const PAGE: u64 = 4096;
const MIB: u64 = 1 << 20;
/// The driver lives below, with its payloads in the last MiB.
const FREE: u64 = 2 * MIB;
const PAYLOAD: u64 = MIB;

/// Relaxed: it is read after the threads that add to it have been waited for.
static LOGGED: AtomicU64 = AtomicU64::new(0);

struct Log;

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        LOGGED.fetch_add(line.len() as u64, Relaxed);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Takes nothing until its sender is gone.
struct Stuck(mpsc::Receiver<()>);

impl Write for Stuck {
    fn write(&mut self, _: &[u8]) -> io::Result<usize> {
        Err(io::Error::other(self.0.recv().unwrap_err()))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Clone, Copy, Debug)]
struct Cost {
    memory: u64,
    mappings: u64,
    log: u64,
}

impl Cost {
    /// Of this process, without the guest's own pages.
    fn now(guest: Option<&AddressSpace>) -> Self {
        let guests = guest.map(|space| space.mapped_regions()[0]).map(|it| it.address..it.address + it.size.bytes());
        let (mut cost, mut is_guests) = (Self { memory: 0, mappings: 0, log: LOGGED.load(Relaxed) }, false);
        for line in std::fs::read_to_string("/proc/self/smaps").unwrap().lines() {
            if let Some(start) = line.split_once('-').and_then(|(start, _)| u64::from_str_radix(start, 16).ok()) {
                is_guests = guests.as_ref().is_some_and(|guests| guests.contains(&start));
                cost.mappings += 1;
            } else if let Some(kib) = line.strip_prefix("Anonymous:").filter(|_| !is_guests) {
                cost.memory += kib.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10;
            }
        }
        cost
    }
}

/// Returns the bytes that `abuse` has had logged.
fn within(what: &str, guest: Option<&AddressSpace>, most: Cost, abuse: impl FnOnce()) -> u64 {
    let before = Cost::now(guest);
    abuse();
    let after = Cost::now(guest);
    let cost = Cost {
        memory: after.memory.saturating_sub(before.memory),
        mappings: after.mappings.saturating_sub(before.mappings),
        log: after.log - before.log,
    };
    println!("{what}: {cost:?}");
    let is_within = cost.memory <= most.memory && cost.mappings <= most.mappings && cost.log <= most.log;
    assert!(is_within, "{what} costs {cost:?}, and may cost {most:?}");
    cost.log
}

struct Driver {
    space: Arc<AddressSpace>,
    transport: Transport,
    rings: Vec<Ring>,
}

impl Driver {
    fn new<D: Device + 'static>(
        size: u64,
        paging: Paging,
        queues: u64,
        build: impl FnOnce(Memory, Arc<Interrupt>) -> io::Result<D>,
    ) -> Self {
        let range = PageRange::new(Gpa::new(0), ByteSize::new(size)).unwrap();
        let mut config = Config::new(vec![Region { range, kind: RegionKind::Ram }], NonZeroUsize::new(2).unwrap());
        (config.paging, config.fault_scope) = (Some(paging), FaultScope::User);
        let space = Arc::new(AddressSpace::new(&config, |error| panic!("{error}")).unwrap());
        let memory = Memory::new(space.clone(), ArenaId(1), |error| panic!("{error}"));
        let (transport, _) = Transport::new(EventFd::new(EFD_NONBLOCK).unwrap(), |line| build(memory, line)).unwrap();
        let rings = Vec::from_iter((0..queues).map(|queue| Ring::new(PAGE + queue * Ring::BYTES, 256)));
        let driver = Self { space, transport, rings };
        driver.write(0, &vec![0; FREE as usize]);
        // The lowest feature is the balloon's promise to ask before it takes a page back.
        assert!(driver.transport.start(VERSION_1 | (queues - 1), &driver.rings));
        driver
    }

    fn write(&self, at: u64, bytes: &[u8]) {
        self.space.host_memory().write_slice(bytes, GuestAddress(at)).unwrap();
    }

    /// Makes requests, and waits until all have come back.
    fn call<'c>(&mut self, queue: usize, chains: impl IntoIterator<Item = &'c [Link]>) {
        for chain in chains {
            self.rings[queue].submit(self.space.host_memory(), chain).unwrap();
        }
        self.transport.notify(queue);
        self.transport.catch_up();
        assert!(self.rings[queue].is_answered(self.space.host_memory()).unwrap());
    }
}

fn every_other_page_of_16_gib(paging: Paging) {
    const SIZE: u64 = 16 << 30;
    let mut driver = Driver::new(SIZE, paging, 2, |memory, line| Balloon::new(Options::default(), memory, line));
    // Two pages of each 64 MiB hold data: one to give back, and one to keep.
    let used = || (FREE..SIZE).step_by(64 * MIB as usize).flat_map(|at| [at, at + 101 * PAGE]);
    used().for_each(|at| driver.write(at, &at.to_le_bytes()));
    let (space, most) = (driver.space.clone(), Cost { memory: 16 * MIB, mappings: 16, log: 0 });
    within(&format!("every other page of 16 GiB, {paging:?}"), Some(&space), most, || {
        let mut numbers = ((FREE / PAGE) as u32..(SIZE / PAGE) as u32).step_by(2).peekable();
        while numbers.peek().is_some() {
            let list = Vec::from_iter(numbers.by_ref().take(16 << 10).flat_map(u32::to_le_bytes));
            driver.write(PAYLOAD, &list);
            driver.call(0, [&[(PAYLOAD, list.len() as u32, 0)][..]]);
        }
        space.reclaim().unwrap();
    });
    assert_eq!(space.stats().unwrap().ballooned.bytes(), (SIZE - FREE) / 2);
    let kept = |&at: &u64| space.host_memory().read_obj::<u64>(GuestAddress(at)).unwrap() == at;
    assert!(used().skip(1).step_by(2).all(|at| kept(&at)));
}

/// 256,000 requests that are wrong in some way, as fast as the device takes them.
fn flood(what: &str, mut driver: Driver) {
    let chains: [&[Link]; 4] = [
        &[(1 << 40, 16, 0), (PAYLOAD, 1, WRITABLE)],
        &[(PAYLOAD, 16, NEXT)],
        &[(PAYLOAD, 16, 0), (PAYLOAD, u32::MAX / 2, WRITABLE), (PAYLOAD + 16, 1, WRITABLE)],
        &[(PAYLOAD, 1 << 30, 0)],
    ];
    let (space, most) = (driver.space.clone(), Cost { memory: 2 * MIB, mappings: 16, log: 16 << 10 });
    let logged = within(what, Some(&space), most, || {
        (0..2000).for_each(|_| driver.call(0, chains.into_iter().cycle().take(128)));
    });
    assert!(logged > 0, "{what} went unmentioned");
}

fn console_spam() {
    let (_holder, never) = mpsc::channel();
    let output = Output::new(Stuck(never), Overflow::Drop, drop).unwrap();
    let serial = Serial::new(EventFd::new(EFD_NONBLOCK).unwrap(), output.into());
    let most = Cost { memory: MIB, mappings: 16, log: 0 };
    within("4 MiB on a console that nobody reads", None, most, || (0..4 * MIB).for_each(|_| serial.write(0, b"x")));
}

#[test]
fn i9_volume_costs_the_monitor_a_bounded_amount() {
    tracing_subscriber::fmt().with_max_level(tracing::Level::INFO).with_writer(|| Log).init();
    // The smallest first, so that none hides in memory that an earlier one has freed.
    console_spam();
    let balloon = |memory, line| Balloon::new(Options::default(), memory, line);
    flood("a flood of the balloon's queue", Driver::new(64 * MIB, Paging::Managed, 2, balloon));
    let image = tempfile::tempfile().unwrap();
    image.set_len(MIB).unwrap();
    let disk = |memory, line| Block::new("flooded", Disk::new(image)?, Default::default(), memory, line);
    flood("a flood of a disk's queue", Driver::new(64 * MIB, Paging::Managed, 1, disk));
    [Paging::Managed, Paging::Kernel].into_iter().for_each(every_other_page_of_16_gib);
}
