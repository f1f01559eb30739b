//! Host threads as vCPUs, on the real address space.

#[path = "direct.rs"]
mod direct;

use anyhow::Result;
pub(crate) use direct::{Direct, config, machine, page, range, space};
use guest_mm::{self as mm, Mechanisms};

use super::{Crew, Seat};

pub(crate) fn crew(vcpus: usize, mechanisms: Mechanisms) -> Result<Crew> {
    let mut config = machine(vcpus);
    config.mechanisms = mechanisms;
    let space = space(&config)?;
    let seats = (0..vcpus).map(|number| seat(Direct { space: space.clone(), number })).collect();
    Ok(Crew { seats, space: Some(space), kvm_counts: None })
}

/// The same vCPUs with a space each, so that they share nothing at all.
pub(crate) fn apart(vcpus: usize) -> Result<Crew> {
    let seats = (0..vcpus).map(|number| Ok(seat(Direct { space: space(&machine(vcpus))?, number })));
    Ok(Crew { seats: seats.collect::<Result<_>>()?, space: None, kvm_counts: None })
}

pub(crate) fn seat(cpu: impl crate::program::Cpu + Send + 'static) -> Seat {
    Box::new(|| Box::new(cpu))
}
