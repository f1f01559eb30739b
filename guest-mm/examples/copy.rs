//! Backs memory from a source of its own, writes to it, and streams it to a sink of its own.
//!
//! Run it with `cargo run -p guest-mm --example copy`. It needs userfaultfd, and neither KVM nor root.

use std::io;
use std::num::NonZeroUsize;

use guest_mm::{
    AddressSpace, ArenaId, BlockPages, ByteSize, Config, FaultScope, Gpa, Pace, PageRange, Region, RegionKind, Sink,
    Source,
};
use vm_memory::Bytes;

/// Every byte is a seven. A real source would read an image, or ask another host.
struct Sevens;

impl Source for Sevens {
    fn read(&self, _at: Gpa, into: &mut [u8]) -> io::Result<()> {
        into.fill(7);
        Ok(())
    }
}

/// Adds all bytes up. A real sink would write them to a file or a socket.
#[derive(Default)]
struct Sum(u64);

impl Sink for Sum {
    fn take(&mut self, pages: BlockPages, bytes: &mut [u8]) -> io::Result<()> {
        for range in pages.ranges() {
            let start = (range.start().get() - pages.block().start().get()) as usize;
            self.0 += bytes[start..][..range.size().bytes() as usize].iter().map(|&byte| u64::from(byte)).sum::<u64>();
        }
        Ok(())
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let whole = PageRange::new(Gpa::new(0), ByteSize::from_mib(128))?;
    let region = Region { range: whole, kind: RegionKind::Hotplug { slot: whole.size() } };
    let mut config = Config::new(vec![region], NonZeroUsize::MIN);
    config.fault_scope = FaultScope::User; // A monitor keeps the default, which KVM needs.
    let space = AddressSpace::new(&config, |error| eprintln!("stop the guest: {error}"))?;
    let arena = space.arena(ArenaId(0));

    let plugged = PageRange::new(Gpa::new(0), ByteSize::from_mib(8))?;
    arena.plug_from(plugged, &arena.add_source(Sevens))?;
    arena.access().write_obj(10u8, plugged.start().into())?;

    // The capture reads the untouched pages from the source, and so faults none of them in.
    let mut sum = Sum::default();
    space.capture(Pace::Paused)?.stream(&mut sum, drop)?;
    println!("the bytes add up to {}, and {} is resident", sum.0, space.stats()?.resident);
    assert_eq!(sum.0, 7 * plugged.size().bytes() + 3);
    Ok(())
}
