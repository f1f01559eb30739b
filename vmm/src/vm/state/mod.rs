//! The state of a machine, apart from its memory. The names of the fields are part of the snapshot format.

mod chipset;
mod devices;
mod msrs;
mod processors;
mod raw;
mod vcpu;
mod xsave;

use bellows_arch::features;
use kvm_ioctls::VcpuFd;
use serde::{Deserialize, Serialize};

pub(super) use processors::Processors;

use super::Vm;
use super::devices::Devices;
use super::identity::AgentState;
use super::machine::Machine;
use super::side_by_side::for_each_vcpu;
use super::virtio::Section;
use crate::Error;
use crate::config::VmConfig;
use chipset::ChipsetState;
use devices::DevicesState;
use vcpu::VcpuState;

/// The vCPUs, the interrupt controllers, the clocks and the devices of a paused VM.
#[derive(Serialize, Deserialize)]
pub(crate) struct MachineState {
    vcpus: Vec<VcpuState>,
    chipset: ChipsetState,
    devices: DevicesState,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) has_read_generation_id: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) agent: Option<AgentState>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) restores: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) agent_serves: Option<bool>,
}

impl Vm {
    /// For a caller that holds `run_state`. The VM must be paused, and can run on afterwards.
    pub(crate) fn machine_state(&self) -> Result<MachineState, Error> {
        let processors = self.processors.clone();
        let vcpus = self.control.ask(self.vcpus.len(), move |number, fd| VcpuState::save(number, fd, &processors))?;
        let &(_, tsc_read) = vcpus.first().ok_or(Error::NotPaused)?;
        Ok(MachineState {
            chipset: ChipsetState::save(&self.machine, self.devices.io_apic.is_none(), tsc_read)?,
            devices: DevicesState::save(&self.devices),
            has_read_generation_id: self.generation.has_been_read(),
            agent: self.identity.save(),
            restores: self.restores,
            agent_serves: *self.service.is_up.lock(),
            vcpus: vcpus.into_iter().map(|(vcpu, _)| vcpu).collect(),
        })
    }
}

impl MachineState {
    /// A few facts for people, each with its label.
    pub(crate) fn summary(&self) -> Vec<(&'static str, String)> {
        let mut rows = Vec::new();
        if let Some(vcpu) = self.vcpus.first() {
            let (vendor, [family, model, stepping]) = (features::vendor(&vcpu.cpuid), features::model(&vcpu.cpuid));
            rows.push(("processor", format!("{vendor}, family {family}, model {model}, stepping {stepping}")));
            rows.push(("TSC rate", format!("{:.3} MHz", f64::from(vcpu.tsc_khz) / 1e3)));
        }
        rows.push(("guest clock", format!("{:.1} s", self.chipset.clock().as_secs_f64())));
        rows.push(("virtio devices", self.devices.names()));
        rows
    }

    /// The size in sectors and the serial number of the drive `id`.
    pub(crate) fn disk(&self, id: &str) -> Option<(u64, [u8; 20])> {
        self.devices.find(Section::Block, id)?.disk()
    }

    /// Where the pmem device `id` has its file.
    pub(super) fn pmem_address(&self, id: &str) -> Option<u64> {
        self.devices.find(Section::Pmem, id)?.pmem_address()
    }

    pub(super) fn pci_slots(&self) -> Vec<u8> {
        self.devices.pci_slots()
    }

    pub(crate) fn check_fit(&self, config: &VmConfig) -> Result<(), Error> {
        let check = |what, saved, configured| {
            let flaw = || format!("it has the state of {saved} {what}, and its configuration has {configured}");
            if saved == configured { Ok(()) } else { Err(Error::Unrestorable(flaw())) }
        };
        check("vCPUs", self.vcpus.len(), config.topology()?.count().get())?;
        check("virtio devices", self.devices.count(), config.virtio_count())
    }

    /// KVM keeps the TSCs in step only if they are written close together, so all vCPUs are made before any is restored.
    pub(super) fn create_vcpus(&self, machine: &Machine) -> Result<Vec<VcpuFd>, Error> {
        for_each_vcpu(&self.vcpus, |number, vcpu| vcpu.create(number, machine))
    }

    /// Restores the first vCPU on a machine that never runs, to see whether this host takes its registers.
    pub(super) fn rehearse(&self, machine: &Machine, processors: &Processors) -> Result<(), Error> {
        let first = &self.vcpus[0];
        first.restore(0, &first.create(0, machine)?, first, processors).map(drop)
    }

    /// Each part comes after those that it sends its pending interrupts to.
    pub(super) fn restore(
        &self,
        (machine, fds): (&Machine, &[VcpuFd]),
        processors: &Processors,
        devices: &Devices,
        clock_realtime: bool,
    ) -> Result<(), Error> {
        let restore = |number, fd: &VcpuFd| self.vcpus[number as usize].restore(number, fd, &self.vcpus[0], processors);
        self.chipset.restore(machine, for_each_vcpu(fds, restore)?[0], clock_realtime)?;
        self.devices.restore(devices)
    }
}
