//! Creates the VM and its vCPUs in KVM.

use std::io;
use std::sync::Arc;

use bellows_arch::template::{Template, Unfit};
use bellows_arch::{Entry, Topology, VcpuId, cpuid, layout, registers};
use bellows_devices::io_apic;
use guest_mm::{ByteSize, PageRange};
use kvm_bindings::*;
use kvm_ioctls::{Kvm, VcpuFd, VmFd};

use super::side_by_side::for_each_vcpu;
use super::{host_cpu, pic};
use crate::Error;
use crate::config::VmConfig;
use crate::error::host_call;

/// What one vCPU answers to `cpuid`.
pub(super) type Leaves = Vec<kvm_cpuid_entry2>;

/// Which vCPUs begin at the kernel's entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Starters {
    /// The others wait for it to start them, as on a PC.
    First,
    All,
}

pub(super) struct Machine {
    pub(super) fd: Arc<VmFd>,
    /// Where the addresses end that a guest can reach.
    pub(super) limit: ByteSize,
    supported: CpuId,
    topology: Topology,
}

pub(super) fn unfit(cause: Unfit) -> Error {
    Error::Template(cause.to_string())
}

/// Gives a new vCPU the values that a template has for its MSRs.
pub(super) fn apply_msrs(vcpu: &VcpuFd, template: &Template) -> Result<(), Error> {
    for &(index, bitmap) in &template.msrs {
        let refusal = || Error::Template(format!("KVM refuses its change to MSR {index:#x}"));
        let mut msrs = Msrs::from_entries(&[kvm_msr_entry { index, ..Default::default() }]).expect("one entry fits");
        (vcpu.get_msrs(&mut msrs) == Ok(1)).then_some(()).ok_or_else(refusal)?;
        msrs.as_mut_slice().iter_mut().for_each(|msr| msr.data = bitmap.applied_to(msr.data));
        (vcpu.set_msrs(&msrs) == Ok(1)).then_some(()).ok_or_else(refusal)?;
    }
    Ok(())
}

impl Machine {
    /// `highest` is the last range of its address space.
    pub(super) fn new(kvm: &Kvm, topology: Topology, highest: PageRange) -> Result<Self, Error> {
        if topology.count().get() > kvm.get_max_vcpus() {
            return Err(Error::TooManyVcpus(kvm.get_max_vcpus()));
        }
        host_cpu::request_amx();
        let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).map_err(host_call("read KVM's CPUID"))?;
        let limit = ByteSize::new(1 << cpuid::physical_address_bits(supported.as_slice()));
        let end = ByteSize::new(highest.end().get());
        if end > limit {
            return Err(Error::Unaddressable { end, limit });
        }
        let fd = loop {
            match kvm.create_vm() {
                Err(error) if error.errno() == libc::EINTR => {}
                result => break result.map_err(host_call("create a VM"))?,
            }
        };
        Ok(Self { fd: Arc::new(fd), limit, supported, topology })
    }

    /// Whether KVM has all interrupt controllers and the timer. A machine with wide APIC ids has an I/O APIC of ours, and neither PIC nor PIT.
    pub(super) fn has_kvms_chipset(&self) -> bool {
        !self.topology.has_wide_ids()
    }

    /// As far as it is inside KVM.
    pub(super) fn add_chipset(&self) -> Result<(), Error> {
        let enable = |cap, argument: u64| {
            self.fd.enable_cap(&kvm_enable_cap { cap, args: [argument, 0, 0, 0], ..Default::default() })
        };
        self.fd.set_tss_address(layout::KVM_TSS.0 as usize).map_err(host_call("place KVM's task state"))?;
        if self.has_kvms_chipset() {
            self.fd.create_irq_chip().map_err(host_call("create the interrupt controllers"))?;
            pic::mask_at_reset(&self.fd).map_err(host_call("mask the PIC"))?;
            let timer = kvm_pit_config { flags: KVM_PIT_SPEAKER_DUMMY, ..Default::default() };
            self.fd.create_pit2(timer).map_err(host_call("create the timer"))?;
        } else {
            enable(KVM_CAP_SPLIT_IRQCHIP, io_apic::LINES as u64).map_err(host_call("create the local APICs"))?;
        }
        if self.topology.needs_x2apic() {
            let flags = KVM_X2APIC_API_USE_32BIT_IDS | KVM_X2APIC_API_DISABLE_BROADCAST_QUIRK;
            enable(KVM_CAP_X2APIC_API, flags.into()).map_err(host_call("address more than 255 vCPUs"))?;
        }
        Ok(())
    }

    /// It is empty if the guest has none.
    pub(super) fn template(&self, config: &VmConfig) -> Result<Template, Error> {
        let Some(custom) = &config.cpu else {
            let named = config.machine.named_template()?.map(|named| named.template(self.supported.as_slice()));
            return Ok(named.transpose().map_err(unfit)?.unwrap_or_default());
        };
        match custom.required_capabilities().find(|&number| self.fd.check_extension_raw(number.into()) <= 0) {
            Some(number) => Err(Error::Template(format!("it needs KVM's capability {number}, which this host lacks"))),
            None => Ok(custom.template()),
        }
    }

    /// What this host shows each vCPU of a new guest.
    pub(super) fn leaves(&self, template: &Template) -> Result<Vec<Leaves>, Error> {
        let mut leaves = cpuid::offered(self.supported.as_slice(), &host_cpu::brand());
        let left_off = template.apply(&mut leaves, self.supported.as_slice()).map_err(unfit)?;
        if !left_off.is_empty() {
            tracing::warn!("the CPU template cannot turn on what this host does not offer: {}", left_off.join(", "));
        }
        Ok(self.leaves_of_each(&leaves))
    }

    /// The most that it can show each.
    pub(super) fn possible_leaves(&self) -> Vec<Leaves> {
        self.leaves_of_each(self.supported.as_slice())
    }

    fn leaves_of_each(&self, leaves: &[kvm_cpuid_entry2]) -> Vec<Leaves> {
        self.topology.vcpus().map(|id| cpuid::for_vcpu(leaves, self.topology, id)).collect()
    }

    /// A vCPU as it comes out of reset.
    pub(super) fn bare_vcpu(&self, number: u32, leaves: &Leaves) -> io::Result<VcpuFd> {
        let vcpu = self.fd.create_vcpu(number.into())?;
        vcpu.set_cpuid2(&CpuId::from_entries(leaves).map_err(io::Error::other)?)?;
        Ok(vcpu)
    }

    pub(super) fn add_vcpus(&self, leaves: &[Leaves], entry: Entry, starters: Starters) -> Result<Vec<VcpuFd>, Error> {
        let entry = |number| (number == VcpuId::BOOT.get() || starters == Starters::All).then_some(entry);
        for_each_vcpu(leaves, |number, leaves| self.add_vcpu(number, leaves, entry(number)))
            .map_err(host_call("create a vCPU"))
    }

    fn add_vcpu(&self, number: u32, leaves: &Leaves, entry: Option<Entry>) -> io::Result<VcpuFd> {
        let vcpu = self.bare_vcpu(number, leaves)?;
        let msrs = registers::boot_msrs();
        if let Some(refused) = msrs.get(vcpu.set_msrs(&Msrs::from_entries(&msrs).map_err(io::Error::other)?)?) {
            return Err(io::Error::other(format!("KVM refuses MSR {:#x}", refused.index)));
        }
        let mut special = vcpu.get_sregs()?;
        if self.topology.needs_x2apic() {
            registers::enable_x2apic(&mut special);
        }
        if let Some(entry) = entry {
            vcpu.set_regs(&registers::enter(entry, &mut special))?;
            vcpu.set_mp_state(kvm_mp_state { mp_state: KVM_MP_STATE_RUNNABLE })?;
        }
        vcpu.set_sregs(&special)?;
        Ok(vcpu)
    }
}
