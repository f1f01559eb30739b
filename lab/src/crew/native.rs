//! Host threads as vCPUs, on the real address space.

#[path = "direct.rs"]
mod direct;

use anyhow::Result;
pub(crate) use direct::{Direct, apply, config, machine, page, range, space};
use guest_mm as mm;

use super::{Crew, Seat, Setup};

pub(crate) fn crew(vcpus: usize, setup: Setup) -> Result<Crew> {
    let space = space(&machine(vcpus, setup))?;
    let seats = (0..vcpus).map(|number| seat(Direct { space: space.clone(), number })).collect();
    Ok(Crew { seats, space: Some(space), kvm_counts: None })
}

/// The same vCPUs with a space each, so that they share nothing at all.
pub(crate) fn apart(vcpus: usize, setup: Setup) -> Result<Crew> {
    let seats = (0..vcpus).map(|number| Ok(seat(Direct { space: space(&machine(vcpus, setup))?, number })));
    Ok(Crew { seats: seats.collect::<Result<_>>()?, space: None, kvm_counts: None })
}

pub(crate) fn seat(cpu: impl crate::program::Cpu + Send + 'static) -> Seat {
    Box::new(|| Box::new(cpu))
}
