//! The ABI of arena calls, as `docs/arena-calls.md` states it.

use std::num::NonZeroUsize;
use std::sync::Arc;

use bellows_devices::Registers;
use bellows_devices::arena_calls::ArenaCalls;
use bellows_devices::virtio::Memory;
use guest_mm::{AddressSpace, ArenaId, ByteSize, Config, FaultScope, Gpa, PageRange, Paging, Region, RegionKind};
use vm_memory::{Bytes, GuestAddress};

const MIB: u64 = 1 << 20;
const POOL: u64 = 4096 * MIB;
const RECORD: u32 = 0x1000;
const UNANSWERED: u64 = u64::MAX;

struct Guest(Arc<AddressSpace>, [ArenaCalls; 2]);

impl Guest {
    fn new(paging: Paging) -> Self {
        let [ram, pool] =
            [(0, 2), (POOL, 16)].map(|(at, mib)| PageRange::new(Gpa::new(at), ByteSize::from_mib(mib)).unwrap());
        let regions =
            vec![Region { range: ram, kind: RegionKind::Ram }, Region { range: pool, kind: RegionKind::Pool }];
        let mut config = Config::new(regions, NonZeroUsize::new(2).unwrap());
        (config.paging, config.fault_scope) = (Some(paging), FaultScope::User);
        let space = Arc::new(AddressSpace::new(&config, |error| panic!("{error}")).unwrap());
        let memory = |arena| Memory::new(space.clone(), ArenaId(arena), |error| panic!("{error}"));
        Self(space.clone(), [0, 1].map(|arena| ArenaCalls::new(memory(arena), ram, pool)))
    }

    /// The status, the address and the size.
    fn call(&self, vcpu: usize, call: u64, address: u64, size: u64) -> [u64; 3] {
        let (memory, at) = (self.0.host_memory(), GuestAddress(RECORD.into()));
        memory.write_obj([call, UNANSWERED, address, size], at).unwrap();
        self.1[vcpu].write(0, &RECORD.to_le_bytes());
        let [_, rest @ ..]: [u64; 4] = memory.read_obj(at).unwrap();
        rest
    }
}

#[test]
fn each_vcpu_allocates_in_its_own_part_and_any_may_free() {
    let guest = Guest::new(Paging::Managed);
    let mut number = [0; 4];
    guest.1[1].read(0, &mut number);
    assert_eq!((number, guest.call(0, 0, 0, 0)), ([1, 0, 0, 0], [0, POOL, 16 * MIB]));
    assert_eq!([guest.call(0, 1, 0, 1), guest.call(1, 1, 0, 8192)], [[0, POOL, 4096], [0, POOL + 4 * MIB, 8192]]);
    assert_eq!(guest.call(1, 1, 0, 4 * MIB), [0, POOL + 8 * MIB, 4 * MIB]);
    let writable = || guest.0.arena(ArenaId(0)).access().write_obj(1u8, GuestAddress(POOL)).is_ok();
    for (call, after) in [(4, false), (5, true), (3, false), (2, true)] {
        assert_eq!((guest.call(1, call, POOL, 4096), writable()), ([0, POOL, 4096], after), "call {call}");
    }
}

#[test]
fn a_refused_call_names_its_cause_and_changes_nothing() {
    let guest = Guest::new(Paging::Kernel);
    guest.call(0, 2, POOL, 8192);
    let before = guest.0.extents();
    for (call, address, size, status) in [
        (6, POOL, 4096, 1),
        (1, 0, 0, 2),
        (3, 0, 4096, 2),
        (4, 0, 4096, 2),
        (3, POOL + 1, 4096, 2),
        (2, POOL + 15 * MIB, 2 * MIB, 2),
        (3, POOL, u64::MAX - 4095, 2),
        (1, 0, 9 * MIB, 3),
        (1, 0, u64::MAX, 3),
        (2, POOL + 4096, 8192, 4),
        (3, POOL + 4096, 8192, 5),
        (4, POOL, 4096, 6),
    ] {
        assert_eq!(guest.call(0, call, address, size), [status, address, size], "call {call}");
    }
    assert_eq!(guest.0.extents(), before);
}

#[test]
fn i9_any_doorbell_and_any_record_leave_boot_memory_and_the_books_whole() {
    let (guest, mut rng) = (Guest::new(Paging::Managed), fastrand::Rng::with_seed(3));
    for _ in 0..20_000 {
        let vcpu = rng.usize(..2);
        guest.1[vcpu].write(rng.u64(..4), &rng.u64(..).to_le_bytes()[..rng.usize(..=8)]);
        guest.1[vcpu].write(0, &(2 * MIB as u32 - rng.u32(..64)).to_le_bytes());
        let address = rng.choice([0, POOL, u64::MAX - 16 * MIB + 1]).unwrap() + (rng.u64(..4096) << 12);
        assert!(guest.call(vcpu, rng.u64(..7), address, rng.u64(..32) << 12)[0] < 6);
    }
    assert_eq!((guest.0.audit().unwrap(), guest.0.extents()[0].0.size().mib()), (None, 2));
}
