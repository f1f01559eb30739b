//! The flags and subcommands. Their comments are the help text.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueHint};
use guest_mm::ByteSize;

use super::{
    BAD_ARGUMENTS, bench, clone, firecracker, fork, inspect, limit, lodging, pager, resize, restore, size, snapshot,
    stress, top,
};
use crate::api::FIRECRACKER_VERSION;
use crate::config::{Index, Paging, check_name};
use crate::{Host, process};

/// A KVM microVM monitor whose guest memory grows and shrinks live.
///
/// With a command it is a tool for people. With flags alone it behaves as Firecracker does.
#[derive(Parser)]
#[command(name = "bellows", version)]
pub(super) struct Arguments {
    #[command(subcommand)]
    pub(super) command: Option<Command>,
    #[command(flatten, next_help_heading = "Firecracker's flags")]
    pub(super) serve: firecracker::Flags,
    /// Where guests run
    #[arg(long, global = true, value_enum, default_value_t, help_heading = "Options")]
    pub(super) host: Host,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Boot a guest, and give a shell in it or run a command
    Run(Box<Run>),
    /// Grow or shrink a running guest, or change its limit
    Resize(resize::Flags),
    /// Move all of an idle guest's memory to disk, from where it comes back on demand
    Hibernate {
        #[command(flatten)]
        vm: Selector,
    },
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
    /// Save a running guest
    Snapshot(snapshot::Flags),
    /// Go on with a saved guest
    Restore(restore::Flags),
    /// Show what a snapshot holds, and check it
    Inspect(inspect::Flags),
    /// Clone a running guest into new processes that share its memory
    Fork(fork::Flags),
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
    Doctor,
    /// Prepare the default guest, and print the paths of its kernel and initrd
    Guest {
        /// Write a new 1 GiB ext4 disk with a minimal Debian instead
        #[arg(long, value_name = "PATH")]
        disk: Option<PathBuf>,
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
    EmulatedRelay { port: PathBuf },
    #[command(hide = true)]
    Clone(clone::Flags),
    #[command(hide = true)]
    MetadataFootprint {
        #[arg(value_parser = super::index::one())]
        index: Index,
    },
}

#[derive(Args)]
pub(super) struct Run {
    /// An ELF kernel or a bzImage [default: Debian's cloud kernel]
    #[arg(long, value_name = "PATH")]
    pub(super) kernel: Option<PathBuf>,
    /// Without a COMMAND, its own init runs [default: busybox]
    #[arg(long, value_name = "PATH")]
    pub(super) initrd: Option<PathBuf>,
    /// Added to the kernel's command line
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(super) boot_args: Option<String>,
    /// The number of vCPUs, up to 256
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub(super) cpus: u32,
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
    pub(super) lodging: lodging::Flags,
    /// Run this instead of a shell, and exit with its status
    #[arg(last = true, value_name = "COMMAND")]
    pub(super) command: Vec<OsString>,
}

/// Which running VM is meant.
#[derive(Args)]
#[group(multiple = false)]
pub(super) struct Selector {
    /// The guest's name, if several are running
    #[arg(long, value_parser = check_name)]
    pub(super) id: Option<String>,
    /// The API socket of any Bellows process
    #[arg(long, value_name = "PATH")]
    pub(super) api_sock: Option<PathBuf>,
}

#[derive(Args)]
pub(super) struct Emulate {
    /// The emulated host's CPUs. With more than one, QEMU can lose a guest
    #[arg(long, value_name = "N", default_value = "1")]
    pub(super) cpus: NonZeroUsize,
    /// The emulated host's memory [default: 8G, or three quarters of this machine's]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    pub(super) memory: Option<ByteSize>,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub(super) command: Vec<OsString>,
}

impl Arguments {
    /// Ends the process with help, or with one line about a mistake.
    pub(super) fn of_process() -> Self {
        let words: Vec<_> = std::env::args_os().collect();
        // Firecracker needs no flag at all, but a person who types the bare name wants help.
        let name = words.first().and_then(|path| Path::new(path).file_name());
        let stands_in = name.is_some_and(|name| name.to_string_lossy().starts_with("firecracker"));
        let words = if words.len() < 2 && !stands_in { vec!["bellows".into(), "-h".into()] } else { words };
        let runs = words.iter().any(|word| word == "run");
        Self::parse_words(words).unwrap_or_else(|error| {
            if stands_in && error.kind() == ErrorKind::DisplayVersion {
                // Clients take the second word for the version of the API.
                super::print(format_args!("Firecracker v{FIRECRACKER_VERSION}\n"));
            }
            if !error.use_stderr() {
                error.exit();
            }
            let text = error.to_string();
            let parts = text.split("\n\n").filter(|part| !part.starts_with("Usage:") && !part.starts_with("For more"));
            let parts: Vec<_> = parts.map(|part| part.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
            let culprit = error.get(ContextKind::InvalidArg);
            let stray_word = matches!(culprit, Some(ContextValue::String(word)) if !word.starts_with('-'));
            let is_command = runs && stray_word && error.kind() == ErrorKind::UnknownArgument;
            let fix = if is_command { "put `--` before the guest's command" } else { "see --help" };
            process::notice(format_args!("{}; {fix}", parts.join("; ").trim_start_matches("error: ")));
            process::exit(BAD_ARGUMENTS)
        })
    }

    /// The command line without what is hidden, which clap's generators would offer too.
    pub(super) fn offered() -> clap::Command {
        let all = Self::command();
        clap::Command::new("bellows")
            .version(env!("CARGO_PKG_VERSION"))
            .about(all.get_about().cloned().unwrap_or_default())
            .long_about(all.get_long_about().cloned().unwrap_or_default())
            .args(all.get_arguments().filter(|flag| !flag.is_hide_set()))
            .subcommands(all.get_subcommands().filter(|command| !command.is_hide_set()))
    }

    fn parse_words(words: Vec<OsString>) -> Result<Self, clap::Error> {
        let mut command = Self::command();
        let matches = command.try_get_matches_from_mut(words)?;
        let given = |id: &str| matches.value_source(id) == Some(clap::parser::ValueSource::CommandLine);
        let stray = command.get_arguments().find(|flag| !flag.is_global_set() && given(flag.get_id().as_str()));
        if let Some((flag, name)) = stray.and_then(clap::Arg::get_long).zip(matches.subcommand_name()) {
            return Err(clap::Error::raw(ErrorKind::ArgumentConflict, format!("--{flag} cannot come before `{name}`")));
        }
        Self::from_arg_matches(&matches)
    }
}
