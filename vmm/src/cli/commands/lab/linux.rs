//! Starts the Linux guest of a stress run.

use std::io;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bellows_confine::process::output_failed;
use bellows_lab::Kind;
use bellows_lab::linux::stress::{self, HOTPLUG_MIB, Machine};
use bellows_lab::stress::{Failure, Run};
use guest_mm::{AddressSpace, ByteSize};

use crate::cli::commands::job::{Job, Streams, default_boot_source};
use crate::cli::vm_process::Ending;
use crate::config::{BalloonConfig, HotplugConfig, Paging, VmConfig};
use crate::{Host, Vm};

const POLL: Duration = Duration::from_millis(20);

pub(crate) fn config(cpus: usize, kind: Kind, limit: Option<ByteSize>) -> Result<VmConfig> {
    let mut config = VmConfig { boot_source: default_boot_source()?, ..VmConfig::default() };
    // Room for each vCPU's 16 MiB with a full balloon and nothing plugged.
    (config.machine.vcpu_count, config.machine.mem_size_mib) = (cpus.try_into()?, 224 + 24 * cpus as u64);
    config.balloon = Some(BalloonConfig { free_page_reporting: true, ..BalloonConfig::default() });
    // For each block that it unplugs, Linux waits for every vCPU, which is slow on one emulated CPU.
    let block_size_mib = if kind == Kind::Emulated { 16 } else { 2 };
    config.hotplug = Some(HotplugConfig { block_size_mib, ..HotplugConfig::new(HOTPLUG_MIB) });
    (config.memory.paging, config.memory.hotplug_devices) = (Paging::Managed, NonZeroUsize::new(3));
    config.memory.limit_mib = limit.map(ByteSize::mib);
    Ok(config)
}

/// Returns once the guest has booted and the run has its threads.
pub(crate) fn start(run: &Arc<Run>, config: &VmConfig, host: Host) -> Result<()> {
    let (reader, writer) = io::pipe()?;
    let mut job =
        Job::new(vec!["sh".into()], Streams::Pipes { stdout: Box::new(writer), stderr: Box::new(io::stderr()) });
    job.instruments = super::stress_instruments(run);
    let (session, ending) = job.start(config, host, io::stderr(), output_failed)?;
    let since = Instant::now();
    while !session.vm.memory()?.drivers_ready {
        if let Ok(ending) = ending.recv_timeout(POLL) {
            session.flush();
            bail!("Linux did not boot: {}", failure(&ending).cause);
        } else if since.elapsed() > 3 * run.settings.timeout {
            bail!("Linux did not boot within {:.0?}: try fewer --cpus", since.elapsed());
        }
    }
    let watched = run.clone();
    std::thread::Builder::new().spawn(move || ending.recv().map(|ending| watched.fail(failure(&ending))))?;
    let block = config.hotplug.expect("it has hotplug memory").block_size_mib;
    stress::start(run, Arc::new(Linux(session.vm)), reader, ByteSize::from_mib(block));
    Ok(())
}

fn failure(ending: &Ending) -> Failure {
    match ending {
        Ending::Guest { exit, .. } => super::untimely(exit),
        Ending::Status(status) => Failure::new(None, format!("the guest's shell has ended with status {status}")),
    }
}

struct Linux(Arc<Vm>);

impl Machine for Linux {
    fn space(&self) -> &Arc<AddressSpace> {
        self.0.space()
    }

    fn send(&self, line: &str) {
        self.0.send_to_job(format!("{line}\n").as_bytes());
    }

    fn pause(&self) -> Result<()> {
        Ok(self.0.pause()?)
    }

    fn resume(&self) {
        self.0.resume();
    }

    fn boot_size(&self) -> ByteSize {
        self.0.config().boot_size()
    }

    fn ballooned(&self) -> Result<ByteSize> {
        Ok(self.0.balloon()?.actual())
    }

    fn set_balloon(&self, target: ByteSize) -> Result<()> {
        Ok(self.0.set_balloon(target)?)
    }

    fn plugged(&self) -> Result<ByteSize> {
        Ok(self.0.hotplug()?.plugged())
    }

    fn set_hotplug(&self, target: ByteSize) -> Result<()> {
        Ok(self.0.set_hotplug(target)?)
    }
}
