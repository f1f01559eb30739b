//! Starts the built-in guest.

use std::io;
use std::sync::{Arc, OnceLock, mpsc};

use anyhow::{Result, anyhow};
use bellows_confine::folders;
use bellows_lab::program::{RAM, SIGNAL_PORT, Station};
use bellows_lab::stress::{self, Run};
use bellows_lab::vcpus::{BUILT_IN_GUEST, Guest, UnboundVcpu, VcpuSet};
use guest_mm::ByteSize;

use crate::config::{Paging, VmConfig};
use crate::vm::{Instruments, Vcpu};
use crate::{Exit, Host, Options, Vm};

/// The VM lasts until the vCPU set's last part is dropped. `on_exit` hears if it ends before that.
pub(crate) fn start(
    vcpus: usize,
    pool: ByteSize,
    host: Host,
    instruments: Instruments,
    on_exit: impl FnOnce(&Exit) + Send + 'static,
) -> Result<VcpuSet> {
    let (_image, path) = folders::unnamed(BUILT_IN_GUEST)?;
    let mut config = VmConfig::default();
    config.boot_source.kernel_image_path = path.into();
    (config.machine.vcpu_count, config.machine.mem_size_mib) = (vcpus.try_into()?, ByteSize::new(RAM).mib());
    (config.memory.paging, config.memory.pool_mib) = (Paging::Managed, Some(pool.mib()));

    let cause = Arc::new(OnceLock::new());
    let noted = cause.clone();
    let mut options = Options::new(io::sink(), move |exit| {
        on_exit(&exit);
        noted.get_or_init(|| super::untimely(&exit).cause);
    });
    (options.host, options.instruments) = (host, instruments);
    let (vm, vcpus) = Vm::with_loose_vcpus(&config, options)?;
    let vm = Arc::new(vm);
    let vcpu_to_bind = |(number, vcpu): (u64, Vcpu)| -> UnboundVcpu {
        let (vm, cause) = (vm.clone(), cause.clone());
        Box::new(move || {
            let (mut vcpu, space) = (vcpu.bind(), vm.space().clone());
            let mut runs = vcpu.wait_while_paused();
            let resume = move || {
                let _alive = &vm;
                let signal = runs.then(|| vcpu.run_until(Some(SIGNAL_PORT))).flatten();
                runs = signal.is_some();
                signal.ok_or_else(|| anyhow!("{}", cause.wait()))
            };
            Box::new(Guest { space, station: Station(number), resume })
        })
    };
    let (unbound, space) = ((0..).zip(vcpus).map(vcpu_to_bind).collect(), Some(vm.space().clone()));
    let has_counts = vm.memory()?.kvm.is_some();
    let counts = move || {
        let counts = vm.memory().ok().and_then(|memory| memory.kvm).expect("they could be read before");
        [counts.remote_tlb_flush_requests, counts.ept_faults]
    };
    Ok(VcpuSet { unbound, space, kvm_counts: has_counts.then(|| Box::new(counts) as _) })
}

/// Returns once the run has its threads.
pub(crate) fn start_stress(run: &Arc<Run>, host: Host) -> Result<()> {
    let (mut instruments, (tell, regions)) = (super::stress_instruments(run), mpsc::channel());
    let (adjust, saves, watched) = (instruments.adjust.take(), run.settings.saves, run.clone());
    instruments.adjust = Some(Box::new(move |config| {
        adjust.into_iter().for_each(|adjust| adjust(config));
        config.track_dirty |= saves;
        let _ = tell.send(config.regions.clone());
    }));
    let cpus = run.settings.cpus;
    let vcpu_set =
        start(cpus, run.settings.pool_size(cpus), host, instruments, move |exit| watched.fail(super::untimely(exit)))?;
    stress::start_builtin(run, vcpu_set, regions.try_recv()?);
    Ok(())
}
