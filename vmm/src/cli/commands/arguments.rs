//! The commands and their flags. Their comments are the help text.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, Subcommand, ValueHint};
use guest_mm::ByteSize;

use super::{
    bench, cp, exec, fork, images, inspect, launch, limit, logs, migrate, pager, pool, publish, receive, resize,
    restore, size, snapshot, snapshots, stress, top, way,
};
use crate::config::{Index, Paging, PublishedPort, check_name};

// Building every command's flags would leave each monitor's heap in pieces.
#[derive(Subcommand)]
#[command(defer = true)]
pub(in crate::cli) enum Command {
    /// Boot a guest, and give a shell in it or run a command
    Run(Box<Run>),
    /// Run a further command in a running guest, and exit with its status
    Exec(exec::Flags),
    /// Copy a file or a folder into a running guest, or out of one
    Cp(cp::Flags),
    /// Show the output of a guest that was started with --detach
    Logs(logs::Flags),
    /// List, get or remove the images in the cache
    Images(images::Flags),
    /// Grow or shrink a running guest, or change its limit or its vCPUs
    Resize(resize::Flags),
    /// Move all of an idle guest's memory to disk, from where it comes back on demand
    Hibernate {
        #[command(flatten)]
        vm: Selector,
    },
    /// Keep many guests within one memory budget, or show the pool that does
    Pool(pool::Flags),
    /// Watch the memory of running guests
    Top(top::Flags),
    /// Show the memory of running guests
    Status {
        #[command(flatten)]
        vm: Selector,
        /// Print one JSON object for each guest
        #[arg(long)]
        json: bool,
    },
    /// Save a running guest, with its disks
    Snapshot(snapshot::Flags),
    /// List what snapshots hold, need and cost
    Snapshots(snapshots::Flags),
    /// Go on with a saved guest, or roll a running one back
    Restore(Box<restore::Flags>),
    /// Show what a snapshot holds, and check it
    Inspect(inspect::Flags),
    /// Clone a running guest into new processes that share its memory
    Fork(fork::Flags),
    /// Move a running guest to another monitor, on this host or another
    Migrate(Box<migrate::Flags>),
    /// Wait for such a guest, and go on with it
    Receive(Box<receive::Flags>),
    /// Make the certificates with which hosts trust each other in a migration
    Credentials(way::Issue),
    /// Hand a running guest to a new Bellows, with its sockets, disks and network
    Upgrade(migrate::UpgradeFlags),
    /// Halt a guest's vCPUs and devices, until `resume`
    Pause {
        #[command(flatten)]
        vm: Selector,
    },
    /// Let a paused guest go on
    Resume {
        #[command(flatten)]
        vm: Selector,
    },
    /// End a guest at once, as a cut of its power would
    Stop {
        /// Every guest of `run`, `restore` and `fork`
        #[arg(long, conflicts_with_all = ["id", "api_sock"])]
        all: bool,
        #[command(flatten)]
        vm: Selector,
    },
    /// Join a clone's console or pipes, and exit with its command's status
    Attach {
        /// The clone's name, if several are running
        #[arg(long, value_parser = check_name)]
        id: Option<String>,
    },
    /// Serve a snapshot's memory to Firecracker or Bellows, as their userfaultfd handler
    Pager(pager::Flags),
    /// Boot Linux, and grow and shrink it while it checks its data
    Demo,
    /// Race faults, balloon, hotplug and arena calls at random, and check every page
    Stress(stress::Flags),
    /// Measure how guest memory scales with the vCPU count
    #[command(after_long_help = bench::catalogue())]
    Bench(bench::Flags),
    /// Say what this machine offers, and how to get what is missing
    Doctor {
        /// Print a JSON object
        #[arg(long)]
        json: bool,
    },
    /// Prepare the default guest, and print the paths of its kernel and initrd
    Guest {
        /// Write a new 1 GiB ext4 disk with a minimal Debian instead
        #[arg(long, value_name = "PATH")]
        disk: Option<PathBuf>,
        /// Print a JSON object with --disk too
        #[arg(long)]
        json: bool,
    },
    /// Run any command on an emulated host that has KVM
    Emulate(Emulate),
    /// Print a script that completes these commands in a shell
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
    /// Print the man page
    Man,
    /// Print the OpenAPI description of the API
    Openapi,
    #[command(hide = true)]
    Furnish { id: String, copies: Vec<OsString> },
    #[command(hide = true)]
    Record {
        #[arg(long)]
        open_input: bool,
        id: String,
        words: Vec<OsString>,
    },
    #[command(hide = true)]
    EmulatedRelay { port: PathBuf },
    #[command(hide = true)]
    MetadataFootprint {
        #[arg(value_parser = super::index::one())]
        index: Index,
    },
}

#[derive(Args)]
pub(in crate::cli) struct Run {
    #[command(flatten)]
    pub(super) source: images::Source,
    /// Run this in the place of the image's entry point and command; it may be empty
    #[arg(long, value_name = "PROGRAM", requires = "image")]
    pub(super) entrypoint: Option<OsString>,
    /// Copy a file, or a folder's contents, into the guest before its command starts; may be repeated
    #[arg(long = "copy", value_name = "HOST:GUEST", conflicts_with = "own_init")]
    pub(super) copies: Vec<OsString>,
    #[command(flatten)]
    pub(super) surroundings: exec::Surroundings,
    /// Give the guest outbound TCP, UDP and DNS, through passt
    #[arg(long, conflicts_with = "taps")]
    pub(super) net: bool,
    /// Lead a TCP port of the host's loopback to one of the guest's, which implies --net; may be repeated
    #[arg(long = "publish", short = 'p', value_name = "HOST:GUEST", value_parser = publish::parse, conflicts_with = "taps")]
    pub(super) published: Vec<PublishedPort>,
    /// An ELF kernel or a bzImage [default: Debian's cloud kernel]
    #[arg(long, value_name = "PATH")]
    pub(super) kernel: Option<PathBuf>,
    /// Without a COMMAND, its own init runs [default: busybox]
    #[arg(long, value_name = "PATH")]
    pub(super) initrd: Option<PathBuf>,
    /// Added to the kernel's command line
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(super) boot_args: Option<String>,
    /// The number of vCPUs, up to 1024
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub(super) cpus: u32,
    /// The most vCPUs that `resize --cpus` can give it; without this their number is fixed
    #[arg(long, value_name = "N")]
    pub(super) max_cpus: Option<u32>,
    /// NUMA nodes, which share the vCPUs and the memory evenly [default: one for each of --host-nodes, or 1]
    #[arg(long, value_name = "N")]
    pub(super) nodes: Option<u32>,
    #[command(flatten)]
    pub(super) binding: super::nodes::Flags,
    /// Memory at boot
    #[arg(long, value_name = "SIZE", default_value = "512M", value_parser = size::parse)]
    pub(super) memory: ByteSize,
    /// The most that `resize` or --auto-size can give it, in steps of 128M above --memory [default: four times --memory]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    pub(super) max_memory: Option<ByteSize>,
    /// An image or a block device, with `:ro` read-only; may be repeated. A system on the first is the root
    #[arg(long = "disk", value_name = "PATH[:ro]")]
    pub(super) disks: Vec<PathBuf>,
    /// Stay in the initrd although the first disk holds a system
    #[arg(long, requires = "disks")]
    pub(super) no_root: bool,
    /// Run the first disk's own init instead of a shell
    #[arg(long, requires = "disks", conflicts_with_all = ["no_root", "command"])]
    pub(super) own_init: bool,
    /// Put the devices on a PCI bus, where disks and network have a queue for each CPU, and can come and go
    #[arg(long)]
    pub(super) enable_pci: bool,
    /// A tap for the guest's network; may be repeated
    #[arg(long = "tap", value_name = "NAME")]
    pub(super) taps: Vec<String>,
    /// The socket through which the host calls the guest's vsock ports; the guest's calls go to PATH_PORT
    #[arg(long, value_name = "PATH")]
    pub(super) vsock: Option<PathBuf>,
    /// The structure that maps guest-physical ranges
    #[arg(long, value_name = "NAME", default_value_t, value_parser = super::index::one())]
    pub(super) index: Index,
    /// Who fills a page on first touch
    #[arg(long, value_enum, default_value_t)]
    pub(super) paging: Paging,
    /// The number of pager shards [default: one per vCPU, at most one per core]
    #[arg(long, value_name = "N")]
    pub(super) pager_threads: Option<NonZeroUsize>,
    /// How many devices share the memory above --memory, up to 8 [default: 1]
    #[arg(long, value_name = "N")]
    pub(super) hotplug_devices: Option<NonZeroUsize>,
    #[command(flatten)]
    pub(super) limiting: limit::Flags,
    #[command(flatten)]
    pub(super) launch: launch::Flags,
    /// Run this instead of a shell, and exit with its status
    #[arg(last = true, value_name = "COMMAND")]
    pub(super) command: Vec<OsString>,
}

// Which running VM is meant. A doc comment would become the description of each command that has this.
#[derive(Args)]
#[group(multiple = false)]
pub(in crate::cli) struct Selector {
    /// The guest's name, if several are running
    #[arg(long, alias = "name", value_parser = check_name)]
    pub(super) id: Option<String>,
    /// The API socket of any Bellows process
    #[arg(long, value_name = "PATH")]
    pub(super) api_sock: Option<PathBuf>,
}

#[derive(Args)]
pub(in crate::cli) struct Emulate {
    /// The emulated host's CPUs. With more than one, QEMU can lose a guest
    #[arg(long, value_name = "N", default_value = "1")]
    pub(super) cpus: NonZeroUsize,
    /// The emulated host's NUMA nodes, which share its CPUs and its memory
    #[arg(long, value_name = "N", default_value = "1")]
    pub(super) nodes: NonZeroUsize,
    /// The emulated host's memory [default: 8G, or three quarters of this machine's]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    pub(super) memory: Option<ByteSize>,
    /// Boot the kernel of this Debian suite, such as bookworm or trixie-backports
    #[arg(long, value_name = "NAME")]
    pub(super) suite: Option<bellows_images::debian::Suite>,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub(super) command: Vec<OsString>,
}
