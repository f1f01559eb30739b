//! The virtio devices under a fake driver, on a real address space.

mod balloon;
mod block;
mod driver;
mod entropy;
mod lanes;
mod mem;
mod net;
mod pci;
mod pmem;
mod saved;
mod transport;
mod vsock;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bellows_devices::limiter::{Limits, Rate};
use bellows_devices::virtio::{Device, Memory};
use guest_mm::{
    Access, AddressSpace, ArenaId, ByteSize, Config, FaultScope, Gpa, Pace, PageRange, Paging, Region, RegionKind,
    Restore,
};
use vm_memory::Bytes;

const MIB: u64 = 1 << 20;
/// RAM above this is the tests' to play with. The driver lives below.
const FREE: u64 = 16 * MIB;
const HOTPLUG: u64 = 4096 * MIB;

fn range(at: u64, bytes: u64) -> PageRange {
    PageRange::new(Gpa::new(at), ByteSize::new(bytes)).unwrap()
}

/// 64 MiB of RAM and 256 MiB of hotplug memory, with no drain until one is asked for.
#[derive(Clone)]
struct Guest(Arc<AddressSpace>);

impl Guest {
    fn new() -> Self {
        Self::with(|_| {})
    }

    /// The same from a memory file that has ones in the page at `FREE`.
    fn restored() -> Self {
        let (first, file) = (Self::new(), tempfile::tempfile().unwrap());
        first.write(FREE, &[1; 4096]);
        let capture = first.0.capture(Pace::Paused).unwrap();
        file.set_len(capture.file_size().bytes()).unwrap();
        let restore = Restore::new(capture.write(&file, drop).unwrap().into(), Some(file.into()));
        Self::with(|config| (config.paging, config.restore) = (Some(Paging::File), Some(restore)))
    }

    fn with(adjust: impl FnOnce(&mut Config)) -> Self {
        let hotplug = RegionKind::Hotplug { slot: ByteSize::from_mib(128) };
        let regions = [(range(0, 64 * MIB), RegionKind::Ram), (range(HOTPLUG, 256 * MIB), hotplug)];
        let regions = regions.map(|(range, kind)| Region { range, kind });
        let mut config = Config::new(regions.into(), NonZeroUsize::new(3).unwrap());
        (config.paging, config.fault_scope) = (Some(Paging::Managed), FaultScope::User);
        (config.drain_age, config.drain_budget) = (Duration::from_secs(3600), ByteSize::from_mib(1024));
        adjust(&mut config);
        Self(Arc::new(AddressSpace::new(&config, |error| panic!("{error}")).unwrap()))
    }

    fn memory(&self, arena: usize) -> Memory {
        Memory::new(self.0.clone(), ArenaId(arena), |error| panic!("{error}"))
    }

    fn access(&self) -> Access<'_> {
        self.0.arena(ArenaId(0)).access()
    }

    fn write(&self, at: u64, bytes: &[u8]) {
        self.access().write_slice(bytes, Gpa::new(at).into()).unwrap();
    }

    fn read<const N: usize>(&self, at: u64) -> [u8; N] {
        let mut bytes = [0; N];
        self.access().read_slice(&mut bytes, Gpa::new(at).into()).unwrap();
        bytes
    }

    fn bytes(&self, at: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.access().read_slice(&mut bytes, Gpa::new(at).into()).unwrap();
        bytes
    }

    /// With the MiB for payloads resident: without privilege, the pagers serve no system call's fault.
    fn for_io() -> Self {
        let guest = Self::new();
        guest.write(driver::SCRATCH, &[0; MIB as usize]);
        guest
    }

    fn stats(&self) -> guest_mm::Stats {
        self.0.stats().unwrap()
    }
}

fn noise(len: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(len as u64);
    std::iter::repeat_with(|| random.u8(..)).take(len).collect()
}

fn count(device: &dyn Device, name: &str) -> u64 {
    device.counts().into_iter().find(|count| count.0 == name).unwrap().1
}

/// So many operations, and then none for the rest of any test.
fn only(operations: u64) -> Limits {
    Limits { bytes: None, operations: Some(Rate { size: operations, refill: Duration::from_secs(1 << 20), burst: 0 }) }
}

#[track_caller]
fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(30), "never happened: {what}");
        std::thread::sleep(Duration::from_micros(200));
    }
}
