//! Host threads as vCPUs, on the real address space.

#[path = "direct.rs"]
mod direct;

use anyhow::Result;
pub(crate) use direct::{Direct, apply, config, machine, page, range, space};
use guest_mm as mm;

use super::{Setup, UnboundVcpu, VcpuSet};

pub(crate) fn vcpu_set(vcpus: usize, setup: Setup) -> Result<VcpuSet> {
    let space = space(&machine(vcpus, setup))?;
    let unbound = (0..vcpus).map(|number| vcpu_to_bind(Direct { space: space.clone(), number })).collect();
    Ok(VcpuSet { unbound, space: Some(space), kvm_counts: None })
}

/// The same vCPUs with a space each, so that they share nothing at all.
pub(crate) fn apart(vcpus: usize, setup: Setup) -> Result<VcpuSet> {
    let unbound = (0..vcpus).map(|number| Ok(vcpu_to_bind(Direct { space: space(&machine(vcpus, setup))?, number })));
    Ok(VcpuSet { unbound: unbound.collect::<Result<_>>()?, space: None, kvm_counts: None })
}

pub(crate) fn vcpu_to_bind(cpu: impl crate::program::Cpu + Send + 'static) -> UnboundVcpu {
    Box::new(|| Box::new(cpu))
}
