//! Benchmarks. Every figure is the median of runs that take turns with those of its baseline.

mod balloon;
mod catalogue;
mod chart;
mod cold;
mod contents;
mod contest;
mod density;
mod disk;
mod growth;
mod host;
mod html;
mod index;
mod layered_disk;
mod memory;
mod migration;
mod path;
mod rivals;
mod rounds;
mod row;
mod serial;
mod snapshots;
pub mod structures;
mod sweep;
mod table;
mod traced;
mod trapped;

use std::path::PathBuf;
use std::time::Duration;

use guest_mm::index::Design;
use serde::{Deserialize, Serialize};

pub use catalogue::{Benchmark, CATALOGUE, Method};
pub use contest::{Contender, Sample, contest};
pub use host::Machine;
pub use html::html;
pub use memory::metadata_footprint;
pub use row::{Better, Row};
pub use sweep::Sweep;
pub use table::{TABLE_HEAD, table_notes};

use crate::Kind;
use crate::vcpus::Setup;
pub use crate::vcpus::Variant;

/// The most vCPUs of a native or traced run.
pub const MAX_VCPUS: usize = guest_mm_traced::trace::MAX_VCPUS;

/// What the user chooses.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Settings {
    /// The counts that sweeps go through, ascending.
    pub vcpus: Vec<usize>,
    /// The runs behind each figure.
    pub repeat: usize,
    /// The least length of a run whose work is not fixed.
    pub seconds: f64,
    /// Whether each thread is bound to a processor.
    pub pin: bool,
    /// Whether those take the sockets in turn, and do not fill one first.
    #[serde(default)]
    pub across_sockets: bool,
    /// What sweeps compare with the full design.
    pub variants: Vec<Variant>,
    /// The indexes that the user has named.
    pub indexes: Vec<Design>,
    /// Whether the rows that use a disk are cut down to a check that they work.
    pub quick: bool,
    /// Where they keep their files.
    #[serde(skip)]
    pub scratch: PathBuf,
    /// What runs of host threads are labelled.
    #[serde(skip, default = "native")]
    pub host_kind: Kind,
}

fn native() -> Kind {
    Kind::Native
}

impl Settings {
    /// What a row runs on: the indexes that were named, or else the default one.
    pub fn indexes(&self) -> &[Design] {
        if self.indexes.is_empty() { &Design::ALL[..1] } else { &self.indexes }
    }

    /// What a row that is there to compare indexes runs on: those that were named, or else all.
    fn rivals(&self) -> &[Design] {
        if self.indexes.is_empty() { Design::ALL } else { &self.indexes }
    }

    /// The full design on an index, and then its variants.
    fn setups(&self, index: Design) -> impl Iterator<Item = Setup> {
        [None].into_iter().chain(self.variants.iter().copied().map(Some)).map(move |variant| Setup { index, variant })
    }
    fn duration(&self) -> Duration {
        Duration::from_secs_f64(self.seconds)
    }
}

/// What `--json` prints, and what the page is made from.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[allow(missing_docs)]
pub struct Document {
    pub version: String,
    /// Whether it was built without debug assertions, as `--release` does.
    pub optimized: bool,
    pub command: String,
    pub settings: Settings,
    pub host: Machine,
    pub rows: Vec<Row>,
    /// Why rows that were asked for are missing.
    pub errors: Vec<String>,
}
