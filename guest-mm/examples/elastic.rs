//! Grows and shrinks an address space, with this thread as the vCPU.
//!
//! Run it with `cargo run -p guest-mm --example elastic`. It needs neither KVM nor root.

use std::num::NonZeroUsize;

use guest_mm::{AddressSpace, ArenaId, ByteSize, Config, FaultScope, Gpa, PageRange, Region, RegionKind};
use vm_memory::Bytes;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let ram = PageRange::new(Gpa::new(0), ByteSize::from_mib(64))?;
    let hotplug = PageRange::new(Gpa::new(1 << 32), ByteSize::from_mib(128))?;
    let regions = vec![
        Region { range: ram, kind: RegionKind::Ram },
        Region { range: hotplug, kind: RegionKind::Hotplug { slot: hotplug.size() } },
    ];
    let mut config = Config::new(regions, NonZeroUsize::MIN);
    config.fault_scope = FaultScope::User; // A monitor keeps the default, which KVM needs.
    let space = AddressSpace::new(&config, |error| eprintln!("stop the guest: {error}"))?;
    let arena = space.arena(ArenaId(0));
    println!("{:?} paging", space.paging());

    let show = |step: &str| {
        space.stats().map(|stats| {
            println!(
                "{step:<26} resident {:>9}  pending {:>9}  faults {:>4}  shootdowns {} of {} asked",
                stats.resident, stats.pending, stats.faults, stats.shootdowns_issued, stats.shootdowns_asked
            );
        })
    };

    arena.plug(hotplug)?;
    for page in ram.iter().chain(hotplug.iter()) {
        arena.access().write_obj(page.get(), page.gpa().into())?;
    }
    show("plug and touch")?;

    let (odd, even): (Vec<_>, Vec<_>) = ram.iter().partition(|page| page.get() % 2 == 1);
    arena.inflate(&odd);
    show("inflate every other page")?;

    arena.unplug(hotplug)?;
    space.reclaim()?;
    show("unplug and reclaim")?;

    for page in even {
        assert_eq!(arena.access().read_obj::<u64>(page.gpa().into())?, page.get());
    }
    assert!(arena.access().read_obj::<u64>(hotplug.start().into()).is_err());
    Ok(())
}
