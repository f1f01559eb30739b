//! Moves a command that needs a guest to the emulated host, where it must.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use bellows_confine::{process, relay, socket};
use bellows_emulator::{Assets, HostSize};
use bellows_images::Images;
use guest_mm::{ByteSize, FaultScope};

use super::arguments::Emulate;
use crate::api::Listener;
use crate::cli::firecracker::Flags;
use crate::config::{DriveConfig, NetworkConfig, VmConfig};
use crate::resources::refuse_vsock;
use crate::{Host, disk};

pub(super) use crate::cli::placement::reason_to_move;

/// As [`reason_to_move`], for a command that needs managed paging, and must work without any privilege.
pub(super) fn reason_to_move_unprivileged(host: Host) -> Option<&'static str> {
    let lacking = || host.open_kvm().is_err() || guest_mm::probe_userfaultfd(FaultScope::Kernel).is_err();
    let unprivileged = || host == Host::Auto && !relay::is_inside() && lacking();
    reason_to_move(host).or_else(|| unprivileged().then_some("you may not use KVM or userfaultfd here"))
}

/// Refuses here what would fail only once the emulated host is up.
pub(super) fn check_devices(reason: &str, config: &VmConfig) -> Result<()> {
    ensure!(
        !config.network_interfaces.iter().any(NetworkConfig::is_on_passt),
        "the guest would run on the emulated host ({reason}), which has no network beyond its own: leave --net out, or run \
         Bellows with its servers in one `bellows emulate -- sh -c ...`"
    );
    if let Some(NetworkConfig { host_dev_name: tap, .. }) = config.network_interfaces.first() {
        bail!(
            "the tap {tap:?} cannot be reached from the emulated host ({reason}): create it and run Bellows in one \
             `bellows emulate -- sh -c ...`"
        );
    }
    if let Some(socket) = config.vhost_sockets().next() {
        bail!(
            "the vhost-user back end at {socket:?} cannot map the memory of the emulated host ({reason}): run it and Bellows in one \
             `bellows emulate -- sh -c ...`"
        );
    }
    config.drives.iter().try_for_each(DriveConfig::check_image)?;
    let mut sockets = config.vsock.iter().map(|vsock| &vsock.uds_path);
    Ok(sockets.try_for_each(|path| socket::check_free(path).map_err(|cause| refuse_vsock(path, cause)))?)
}

/// Runs this process's own command line again on an emulated host, with room for a guest of `size`.
/// The command uses `paths`.
pub(super) fn move_over<'a>(
    reason: &str,
    size: Option<ByteSize>,
    paths: impl IntoIterator<Item = &'a Path>,
) -> Result<u8> {
    for path in paths {
        let own = ["/dev", "/proc", "/sys"].iter().any(|folder| path.starts_with(folder));
        let same = ["/dev/shm", "/dev/null", "/dev/stdout", "/dev/stderr"].iter().any(|file| path.starts_with(file));
        ensure!(!own || same, "{path:?} cannot be reached from the emulated host ({reason}): use an ordinary file");
    }
    process::notice(format_args!("running on the emulated host, since {reason}; times here are an emulator's"));
    bellows_emulator::run_again(HostSize::for_guest(size), disk::answer_for_image)
}

/// The same for Firecracker's flags, and the `config` that they name.
pub(in crate::cli) fn serve_on_emulated_host(reason: &str, flags: &Flags, config: Option<VmConfig>) -> Result<u8> {
    let socket = flags.socket();
    socket.map(Listener::check_free).transpose()?;
    config.as_ref().map(|config| check_devices(reason, config)).transpose()?;
    let named = [&flags.config_file, &flags.log_path, &flags.metrics_path, &flags.metadata]
        .into_iter()
        .filter_map(Option::as_deref);
    let paths = socket.into_iter().chain(named).chain(config.iter().flat_map(VmConfig::paths));
    move_over(reason, config.as_ref().map(VmConfig::max_size), paths)
}

pub(super) fn emulate(Emulate { cpus, nodes, memory, suite, command }: Emulate) -> Result<u8> {
    ensure!(!relay::is_inside(), "this is the emulated host already: run the command directly");
    ensure!(memory.is_none_or(|size| size.mib() >= 512), "the emulated host needs more memory: give it at least 512M");
    ensure!(cpus.get() <= 64, "the emulated host cannot have {cpus} CPUs: choose 1 to 64");
    ensure!(nodes.get() <= 8, "the emulated host cannot have {nodes} NUMA nodes: choose 1 to 8");
    // The command may want the default guest, and has no network there.
    let assets = Assets::prepare(suite.as_ref())?;
    Images::prepare()?;
    bellows_emulator::run(
        command,
        &assets,
        HostSize { cpus, nodes, memory: memory.unwrap_or(HostSize::for_guest(None).memory) },
        disk::answer_for_image,
    )
}
