//! The whole address space on one arena, with the host's real paging.

use std::num::NonZeroUsize;

use criterion::{BatchSize, Criterion, Throughput};
use guest_mm::{AddressSpace, ArenaId, ByteSize, Config, FaultScope, Gfn, Gpa, PageRange, Paging, Region, RegionKind};
use vm_memory::Bytes;

const ARENA: ArenaId = ArenaId(0);

fn ram() -> PageRange {
    PageRange::new(Gpa::new(0), ByteSize::from_mib(256)).unwrap()
}

fn space(paging: Paging) -> AddressSpace {
    let pool = PageRange::new(ram().end(), ram().size()).unwrap();
    let regions = vec![Region { range: ram(), kind: RegionKind::Ram }, Region { range: pool, kind: RegionKind::Pool }];
    let mut config = Config::new(regions, NonZeroUsize::MIN);
    (config.paging, config.fault_scope) = (Some(paging), FaultScope::User);
    AddressSpace::new(&config, |error| panic!("{error}")).unwrap()
}

fn touch(space: &AddressSpace, pages: impl IntoIterator<Item = Gfn>) {
    pages.into_iter().for_each(|page| space.host_memory().write_obj(1u8, page.gpa().into()).unwrap());
}

fn main() {
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    let scraps: Vec<_> = ram().iter().step_by(2).collect();
    for paging in [Paging::Managed, Paging::Kernel] {
        let (mut group, resident) = (criterion.benchmark_group(format!("{paging:?} paging")), || {
            let space = space(paging);
            touch(&space, ram().iter());
            space
        });
        group.bench_function("alloc and free", |bencher| {
            let space = space(paging);
            bencher.iter(|| {
                space.arena(ARENA).alloc(ByteSize::PAGE).and_then(|range| space.arena(ARENA).unplug(range)).unwrap()
            });
        });
        group.bench_function("inflate and deflate 256 scattered pages", |bencher| {
            let (space, request) = (resident(), Vec::from_iter(scraps.iter().copied().step_by(scraps.len() / 256)));
            bencher.iter(|| {
                assert_eq!(space.arena(ARENA).inflate(&request), 0);
                space.arena(ARENA).deflate(&request);
            });
        });
        group.throughput(Throughput::Bytes(ram().size().bytes())).bench_function("first touch", |bencher| {
            bencher.iter_batched_ref(|| space(paging), |space| touch(space, ram().iter()), BatchSize::PerIteration);
        });
        group.throughput(Throughput::Bytes(ram().size().bytes() / 2)).bench_function(
            "reclaim every other page",
            |bencher| {
                let reclaim = |space: &mut AddressSpace| {
                    scraps.chunks(256).for_each(|request| assert_eq!(space.arena(ARENA).inflate(request), 0));
                    space.reclaim().unwrap();
                };
                bencher.iter_batched_ref(resident, reclaim, BatchSize::PerIteration);
            },
        );
    }
    criterion.final_summary();
}
