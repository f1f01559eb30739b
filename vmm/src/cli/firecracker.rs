//! Firecracker's flags. Their comments are the help text.

use std::path::{Path, PathBuf};
use std::time::Duration;

use bellows_confine::process;
use clap::Args;

use super::confinement;
use crate::Metadata;
use crate::api::LONGEST_BODY;
use crate::config::{ConfigError, LogLevel, check_name, metadata_from_file};

#[derive(Args)]
#[group(id = "firecracker")]
pub(super) struct Flags {
    /// The socket on which to serve the API
    #[arg(long, value_name = "PATH", default_value = "/run/firecracker.socket")]
    pub(super) api_sock: PathBuf,
    /// Boot at once, from this JSON file
    #[arg(long, value_name = "PATH")]
    pub(super) config_file: Option<PathBuf>,
    /// Serve no API
    #[arg(long, requires = "config_file")]
    pub(super) no_api: bool,
    /// The VM's name in the API and the log
    #[arg(long, default_value = "anonymous-instance", value_parser = check_name)]
    pub(super) id: String,
    /// Log to this file or FIFO instead of standard output
    #[arg(long, value_name = "PATH")]
    pub(super) log_path: Option<PathBuf>,
    /// How much to log
    #[arg(long, value_enum, ignore_case = true, default_value = "info")]
    pub(super) level: LogLevel,
    /// Log only the modules whose path starts so
    #[arg(long, value_name = "PATH")]
    pub(super) module: Option<String>,
    /// Put the level into each line of the log
    #[arg(long)]
    pub(super) show_level: bool,
    /// Put the source file and line there
    #[arg(long)]
    pub(super) show_log_origin: bool,
    /// Write metrics to this file or FIFO
    #[arg(long, value_name = "PATH")]
    pub(super) metrics_path: Option<PathBuf>,
    /// Log the time until the guest says that it has booted
    #[arg(long)]
    pub(super) boot_timer: bool,
    /// Put the virtio devices on a PCI bus, where they have several queues, and can come and go
    #[arg(long)]
    pub(super) enable_pci: bool,
    /// The longest body of an API call
    #[arg(long, value_name = "BYTES", default_value_t = LONGEST_BODY)]
    pub(super) http_api_max_payload_size: usize,
    /// What the guest's metadata service starts with, as JSON
    #[arg(long, value_name = "PATH")]
    pub(super) metadata: Option<PathBuf>,
    /// The most metadata [default: the longest body of an API call]
    #[arg(long, value_name = "BYTES")]
    mmds_size_limit: Option<usize>,
    /// Print the snapshot format that this release writes
    #[arg(long)]
    pub(super) snapshot_version: bool,
    /// Print that of a state file
    #[arg(long, value_name = "PATH")]
    pub(super) describe_snapshot: Option<PathBuf>,
    #[command(flatten)]
    pub(super) confinement: confinement::Flags,

    // The jailer passes these three, for the metrics.
    #[arg(long, hide = true)]
    start_time_us: Option<u64>,
    #[arg(long, hide = true)]
    start_time_cpu_us: Option<u64>,
    #[arg(long, hide = true)]
    parent_cpu_time_us: Option<u64>,
}

impl Flags {
    /// The API's, if that is served.
    pub(super) fn socket(&self) -> Option<&Path> {
        (!self.no_api).then_some(&self.api_sock)
    }

    pub(super) fn metadata(&self) -> Result<Metadata, ConfigError> {
        let limit = self.mmds_size_limit.unwrap_or(self.http_api_max_payload_size);
        let store = Metadata::new(limit);
        self.metadata.iter().try_for_each(|path| metadata_from_file(path, limit, &store)).map(|()| store)
    }

    /// The times from the jailer's start until now, by their names in the metrics.
    pub(super) fn start_up_times(&self) -> impl Iterator<Item = (&'static str, Duration)> {
        let [start, cpu_start, parent] = [self.start_time_us, self.start_time_cpu_us, self.parent_cpu_time_us]
            .map(|us| us.map(Duration::from_micros));
        let now = process::uptime();
        let cpu = cpu_start.map(|start| process::cpu_time().saturating_sub(start) + parent.unwrap_or_default());
        let times = [
            ("process_startup_time_us", start.map(|start| now.saturating_sub(start))),
            ("process_startup_time_cpu_us", cpu),
        ];
        times.into_iter().filter_map(|(name, time)| Some((name, time?)))
    }
}
