//! `bellows stress`.

use std::time::Duration;

use anyhow::Result;
use bellows_arch::Topology;
use bellows_confine::process::Progress;
use bellows_lab::stress::{self, ARENA_CALLS, Action, Run, Settings, VIRTIO};
use bellows_lab::{Kind, cores};
use clap::{Args, ValueEnum, value_parser};
use guest_mm::{AddressSpace, ByteSize};

use super::{FAILED, lab, placement, print, refuse_arguments, seconds, size};
use crate::Host;
use crate::config::Index;

#[derive(Args)]
pub(in crate::cli) struct Flags {
    /// Who plays the vCPUs
    #[arg(long, value_enum, default_value_t)]
    guest: Guest,
    /// The structure that maps guest-physical ranges
    #[arg(long, value_name = "NAME", default_value_t, value_parser = super::index::one())]
    index: Index,
    /// The number of vCPUs, up to 1024 [default: one per core, and at least 4]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(Topology::MAX_VCPUS)))]
    cpus: Option<u32>,
    /// How long to run [default: 10, and 60 for Linux]
    #[arg(long, value_name = "S", value_parser = seconds::parse)]
    seconds: Option<Duration>,
    /// For the random choices [default: a new one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Also save memory now and then, in full and as diffs, and check a restore of each
    #[arg(long)]
    saves: bool,
    /// Also copy it while the vCPUs run, as a fork does, and check each clone
    #[arg(long)]
    forks: bool,
    /// Keep resident memory under a limit, so that pages go through a cold store [default: 32M, and 48M for Linux]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    limit: Option<Option<ByteSize>>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
enum Guest {
    /// A bare-metal program that makes arena calls
    #[default]
    Builtin,
    /// Linux, with its balloon and virtio-mem drivers
    Linux,
    /// Host threads that do both, with no KVM
    Native,
}

pub(super) fn stress(flags: &Flags, host: Host) -> Result<u8> {
    let (&Flags { guest, index, saves, forks, .. }, most) = (flags, Topology::MAX_VCPUS as usize);
    if guest == Guest::Linux && (saves || forks) {
        refuse_arguments(
            "--saves and --forks check each page of a copy, and only Linux knows what its pages hold: \
             use --guest builtin or native",
        );
    }
    let by_default = if guest == Guest::Linux { ByteSize::from_mib(48) } else { ByteSize::from_mib(32) };
    let limit = flags.limit.map(|limit| limit.unwrap_or(by_default));
    if let Some(limit) = limit.filter(|&limit| limit < AddressSpace::MIN_LIMIT) {
        refuse_arguments(guest_mm::Error::LimitTooLow(limit));
    }
    let kind = if guest == Guest::Native { Kind::of_threads() } else { Kind::of_guests() };
    let cpus = flags.cpus.map_or_else(|| cores().clamp(4, most), |cpus| cpus as usize);
    let linux = (guest == Guest::Linux).then(|| lab::linux::config(cpus, kind, limit)).transpose()?;
    if let Some(reason) = (guest != Guest::Native).then(|| placement::reason_to_move_unprivileged(host)).flatten() {
        return placement::move_over(reason, None, []);
    }
    let duration = flags.seconds.unwrap_or(Duration::from_secs(if linux.is_some() { 60 } else { 10 }));
    // Small enough to type, and to survive as a number in JSON.
    let seed = flags.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let timeout = Duration::from_secs(if kind == Kind::Emulated { 180 } else { 30 });
    let (run, watch) = Run::new(Settings { cpus, index, duration, seed, kind, timeout, saves, forks, limit });

    let progress = Progress::new(&format!("stressing {cpus} vCPUs for {duration:?} with seed {seed}"));
    let (name, operations) = if let Some(config) = linux {
        lab::linux::start(&run, &config, host)?;
        ("linux", VIRTIO.to_vec())
    } else if guest == Guest::Builtin {
        lab::builtin::start_stress(&run, host)?;
        ("builtin", ARENA_CALLS.to_vec())
    } else {
        stress::start_native(&run)?;
        ("native", [VIRTIO, ARENA_CALLS].concat())
    };
    let requests = operations.into_iter().map(Action::Device).collect();
    let required = [vec![Action::Write, Action::Check], requests, run.settings.captures()].concat();
    let report = watch.finish(name, &required, |fraction, done| {
        progress.set(fraction);
        progress.say(format!("{done} operations"));
    });
    drop(progress);
    if flags.json {
        print(serde_json::to_string_pretty(&report)?)
    } else {
        print(&report)
    }
    Ok(if report.passed { 0 } else { FAILED })
}
