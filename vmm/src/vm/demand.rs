//! What a pool asks of a VM. All of it is measured on the host, so a guest cannot make it up.

use std::time::Duration;

use bellows_confine::process;
use guest_mm::AddressSpace;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Vm;
use crate::Error;
use crate::config::VmConfig;

/// The longest wait for a shortage, while the guest is awake and while it hibernates.
const PATIENCE: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(10)];

/// A layer of memory that clones share.
#[derive(Deserialize, Serialize, JsonSchema)]
#[schemars(inline)]
pub(crate) struct SharedLayer {
    /// The same in every VM that has it.
    pub(crate) id: u64,
    pub(crate) bytes: u64,
}

/// How much memory the VM takes, and whether that is enough. Its counts are since the start.
#[derive(Default, Deserialize, Serialize, JsonSchema)]
pub(crate) struct Demand {
    /// As `PATCH /memory` has set it.
    pub(crate) share_mib: Option<u64>,
    /// The most that `private_bytes` can come to from here on.
    pub(crate) bound_bytes: u64,
    /// The highest share that the VM has a use for.
    pub(crate) most_bytes: u64,
    /// What a limit counts.
    pub(crate) private_bytes: u64,
    pub(crate) shared_bytes: u64,
    pub(crate) cold_bytes: u64,
    /// The most that a fork would copy just now.
    pub(crate) data_bytes: u64,
    /// What a waking guest used last, and has not got back yet.
    pub(crate) waking_bytes: u64,
    /// An allowance for the monitor, and for the host kernel's tables.
    pub(crate) overhead_bytes: u64,
    /// Those that the VM keeps. Absent while one is being written.
    pub(crate) layers: Option<Vec<SharedLayer>>,
    /// How long faults have waited for cold pages and for room.
    pub(crate) stall_us: u64,
    /// How often the limit has been too low.
    pub(crate) shortages: u64,
    /// How long its vCPUs have run, or waited for their pages.
    pub(crate) cpu_us: u64,
    /// Whether the cold store has paused the VM.
    pub(crate) stalled: bool,
}

impl Demand {
    /// Of a VM that has yet to start.
    pub(crate) fn of(config: &VmConfig) -> Self {
        let own_limit = config.memory.own_limit();
        Self {
            share_mib: config.memory.share().map(|it| it.mib()),
            most_bytes: own_limit.unwrap_or_else(|| AddressSpace::limit_for(config.max_size())).bytes(),
            overhead_bytes: config.overhead(config.boot_size()).bytes(),
            ..Self::default()
        }
    }
}

impl Vm {
    /// The rest of the process does not count, or whoever watches a guest would make it look busy.
    pub(crate) fn vcpu_time(&self) -> Duration {
        self.vcpus.iter().map(process::cpu_time_of).sum()
    }

    pub(crate) fn demand(&self) -> Result<Demand, Error> {
        // The bound is then that of this share, or of a later one.
        let (config, stats) = (self.config(), self.space.stats()?);
        let layer = |(id, size): (u64, guest_mm::ByteSize)| SharedLayer { id, bytes: size.bytes() };
        Ok(Demand {
            bound_bytes: stats.bound.unwrap_or(config.max_size()).bytes(),
            private_bytes: stats.private().bytes(),
            shared_bytes: stats.shared.bytes(),
            cold_bytes: stats.cold.bytes(),
            data_bytes: [stats.resident.saturating_sub(stats.shared), stats.cold, stats.image]
                .into_iter()
                .sum::<guest_mm::ByteSize>()
                .bytes(),
            waking_bytes: stats.waking.bytes(),
            overhead_bytes: config.overhead(stats.plugged).bytes(),
            layers: self.kept_layers().map(|layers| layers.into_iter().map(layer).collect()),
            stall_us: stats.stalled_for.as_micros() as u64,
            shortages: stats.shortages,
            cpu_us: (self.vcpu_time() + stats.stalled_for).as_micros() as u64,
            stalled: self.stall().is_some(),
            ..Demand::of(&config)
        })
    }

    /// Returns once the limit has been too low since the last call, or after a while.
    pub(crate) async fn await_shortage(&self) {
        let patience = PATIENCE[usize::from(self.space.is_hibernating())];
        let _ = tokio::time::timeout(patience, self.shortage.notified()).await;
    }
}
