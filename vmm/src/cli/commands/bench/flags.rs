//! The flags of `bellows bench`, and what they select.

use std::path::PathBuf;
use std::time::Duration;

use bellows_lab::bench::{Benchmark, CATALOGUE, MAX_VCPUS, Method, Settings, Variant};
use bellows_lab::{Kind, cores};
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use clap::{Args, ValueEnum};

use crate::cli::commands::{index, seconds};
use crate::config::Index;

const GROUPS: [(&str, &str); 4] = [
    ("targets", "Every row that has a target"),
    ("sweeps", "Every workload that goes through the vCPU counts"),
    ("designs", "Every index alone, timed and traced, and the range lock, Refcache and LDU"),
    ("linux", "Every row that boots Linux"),
];

#[derive(Args)]
pub(in crate::cli) struct Flags {
    /// What to measure; --help lists the rows [default: targets, sweeps and designs, and linux with --peer]
    #[arg(value_name = "ROW", value_parser = row(), value_delimiter = ',', hide_possible_values = true)]
    pub(super) rows: Vec<&'static str>,
    /// The indexes to measure [default: skiplist, and all for designs]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = index::one_or_all())]
    index: Vec<Option<Index>>,
    /// The vCPU counts of the sweeps and designs [default: 1, 2, 4 and so on, up to the cores]
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = count(MAX_VCPUS))]
    pub(super) vcpus: Vec<usize>,
    /// The runs of which each figure is the median
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = count(1000))]
    repeat: usize,
    /// The least length of a run, unless its work is fixed
    #[arg(long, value_name = "S", default_value = "0.2", value_parser = seconds::parse)]
    seconds: Duration,
    /// Bind each vCPU's thread to a processor, socket by socket
    #[arg(long)]
    pin: bool,
    /// Bind them to all sockets in turn instead
    #[arg(long)]
    across_sockets: bool,
    /// What to leave out in further runs of each sweep [default: each in turn, and none with several indexes]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = variant())]
    variants: Option<Vec<Option<Variant>>>,
    /// Who plays the vCPUs of the sweeps [default: native, and builtin too on hardware KVM]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_enum)]
    pub(super) guest: Vec<Guest>,
    /// Run the rows of snapshots and the cold store at a fraction of their sizes, and without their targets
    #[arg(long)]
    quick: bool,
    /// A folder on a disk, for the unnamed files of those rows
    #[arg(long, value_name = "FOLDER", default_value = "/var/tmp")]
    scratch: PathBuf,
    /// Print JSON instead of a table
    #[arg(long)]
    pub(super) json: bool,
    /// Also write a page with the curves
    #[arg(long, value_name = "FILE")]
    pub(super) html: Option<PathBuf>,
    /// A Firecracker-compatible binary that runs the Linux rows in turn with Bellows
    #[arg(long, value_name = "BINARY")]
    pub(super) peer: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum Guest {
    /// Host threads
    Native,
    /// The built-in guest
    Builtin,
}

fn count(most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most as u64)
}

fn variant() -> impl TypedValueParser<Value = Option<Variant>> {
    let names = Variant::ALL.map(Variant::name).into_iter().chain(["none"]);
    PossibleValuesParser::new(names).map(|name| Variant::ALL.into_iter().find(|variant| variant.name() == name))
}

fn entries() -> impl Iterator<Item = (&'static str, &'static str)> {
    GROUPS.into_iter().chain(CATALOGUE.iter().map(|entry| (entry.name, entry.work)))
}

fn row() -> impl TypedValueParser<Value = &'static str> {
    let names = || entries().map(|entry| entry.0);
    PossibleValuesParser::new(names()).map(move |text| names().find(|&name| name == text).expect("it is one of them"))
}

/// For the long help.
pub(in crate::cli) fn catalogue() -> String {
    entries().fold("Rows:".into(), |text, (name, work)| format!("{text}\n  {name:<23}{work}"))
}

pub(super) fn boots_linux(entry: &Benchmark) -> bool {
    matches!(
        entry.method,
        Method::IdleLinux | Method::BusyLinux | Method::LinuxWithIo | Method::RestoredLinux | Method::RootedLinux
    )
}

impl Flags {
    /// In the catalogue's order, each once.
    pub(super) fn selection(&self) -> Vec<&'static Benchmark> {
        let mut wanted = if self.rows.is_empty() { vec!["targets", "sweeps", "designs"] } else { self.rows.clone() };
        let select = |wanted: &[&str]| {
            let belongs = |entry: &Benchmark, name: &str| match (name, entry.method) {
                ("sweeps", method) => matches!(method, Method::Sweep(_)) || entry.is_traced_curve(),
                ("designs", method) => matches!(method, Method::Rivals(_)),
                (
                    "targets",
                    Method::Sweep(_)
                    | Method::Rivals(_)
                    | Method::BusyLinux
                    | Method::LinuxWithIo
                    | Method::RestoredLinux
                    | Method::RootedLinux,
                ) => false,
                ("targets", _) => !entry.is_traced_curve(),
                ("linux", _) => boots_linux(entry),
                _ => entry.name == name,
            };
            CATALOGUE.iter().filter(|entry| wanted.iter().any(|name| belongs(entry, name))).collect::<Vec<_>>()
        };
        // A peer always has something to do.
        if self.peer.is_some() && (self.rows.is_empty() || !select(&wanted).into_iter().any(boots_linux)) {
            wanted.push("linux");
        }
        select(&wanted)
    }

    pub(super) fn settings(&self) -> Settings {
        let most = cores().min(MAX_VCPUS);
        let doubling = (0..).map(|power| 1 << power).take_while(|&count| count < most).chain([most]);
        let mut vcpus = if self.vcpus.is_empty() { doubling.collect() } else { self.vcpus.clone() };
        vcpus.sort_unstable();
        vcpus.dedup();
        let is_named = |&index: &Index| self.index.iter().any(|named| named.is_none_or(|named| named == index));
        let indexes = Vec::from_iter(Index::ALL.iter().copied().filter(is_named));
        let chosen = |&variant: &Variant| {
            self.variants.as_ref().map_or(indexes.len() < 2, |named| named.contains(&Some(variant)))
        };
        let variants = Variant::ALL.into_iter().filter(chosen).collect();
        Settings {
            vcpus,
            repeat: self.repeat,
            seconds: self.seconds.as_secs_f64(),
            pin: self.pin || self.across_sockets,
            across_sockets: self.across_sockets,
            variants,
            indexes,
            quick: self.quick,
            scratch: self.scratch.clone(),
            host_kind: Kind::of_threads(),
        }
    }
}
