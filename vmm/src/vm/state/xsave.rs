//! A vCPU's floating-point and vector registers.

#![allow(unsafe_code)] // KVM copies as many bytes as the vCPU has, whatever the buffer's size.

use std::io;

use kvm_bindings::{Xsave, kvm_xsave};
use kvm_ioctls::{Cap, VcpuFd};
use zerocopy::IntoBytes;

use crate::vm::machine::Machine;

/// The room that the registers of one machine's vCPUs need.
#[derive(Clone, Copy)]
pub(super) struct Area {
    /// Beyond those of a `kvm_xsave`.
    extra_words: usize,
}

impl Area {
    /// It covers every component in the CPUID that the machine has read, and no vCPU gets another.
    pub(super) fn of(machine: &Machine) -> Self {
        let bytes = usize::try_from(machine.fd.check_extension_int(Cap::Xsave2)).unwrap_or(0);
        Self { extra_words: bytes.saturating_sub(size_of::<kvm_xsave>()).div_ceil(4) }
    }

    pub(super) fn save(self, vcpu: &VcpuFd) -> io::Result<Vec<u8>> {
        if self.extra_words == 0 {
            return Ok(vcpu.get_xsave()?.region.as_bytes().into());
        }
        let mut buffer = Xsave::new(self.extra_words).map_err(io::Error::other)?;
        // SAFETY: the buffer has the size that KVM gave for all components that the vCPU can have.
        unsafe { vcpu.get_xsave2(&mut buffer) }?;
        Ok([buffer.as_fam_struct_ref().xsave.region.as_bytes(), buffer.as_slice().as_bytes()].concat())
    }

    /// The saving host's area may be longer or shorter. KVM refuses a component that the vCPU lacks.
    pub(super) fn restore(self, vcpu: &VcpuFd, saved: &[u8]) -> io::Result<()> {
        let (first, rest) = saved.split_at_checked(size_of::<kvm_xsave>()).ok_or(io::ErrorKind::UnexpectedEof)?;
        let mut buffer = Xsave::new(self.extra_words).map_err(io::Error::other)?;
        // SAFETY: the length field stays as it is.
        unsafe { buffer.as_mut_fam_struct() }.xsave.region.as_mut_bytes().copy_from_slice(first);
        buffer.as_mut_slice().as_mut_bytes().iter_mut().zip(rest).for_each(|(byte, saved)| *byte = *saved);
        // SAFETY: the buffer has the size that KVM gave for all components that the vCPU can have.
        Ok(unsafe { vcpu.set_xsave2(&buffer) }?)
    }
}
