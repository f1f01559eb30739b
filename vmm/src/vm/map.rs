//! The figures of `GET /memory/map` and `GET /memory/arenas`.

use guest_mm::{ByteSize, Gpa, PageRange, Worker};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vm_memory::GuestMemoryBackend;

use super::Vm;
use crate::Error;

/// About the most cells of a map.
const CELLS: u64 = 1024;

/// Guest-physical memory in equal cells.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub(crate) struct MemoryMap {
    pub(crate) cell_bytes: u64,
    pub(crate) states: Vec<String>,
    pub(crate) regions: Vec<MappedRegion>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub(crate) struct MappedRegion {
    pub(crate) address: u64,
    pub(crate) bytes: u64,
    /// Each one's bytes in each of the `states`. The last may be short.
    pub(crate) cells: Vec<Cell>,
}

pub(crate) type Cell = [u64; MemoryMap::STATES.len()];

impl MemoryMap {
    pub(crate) const STATES: [&str; 6] = ["resident", "pending", "cold", "ballooned", "untouched", "unplugged"];

    pub(crate) fn sum<'c>(cells: impl IntoIterator<Item = &'c Cell>) -> Cell {
        cells.into_iter().fold(Cell::default(), |sum, cell| std::array::from_fn(|state| sum[state] + cell[state]))
    }

    pub(crate) fn totals(&self) -> Cell {
        Self::sum(self.regions.iter().flat_map(|region| &region.cells))
    }
}

/// Totals since the start.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(rename = "Arena")]
pub(crate) struct ArenaReport {
    /// The name of its thread.
    pub(crate) name: String,
    pub(crate) faults: u64,
    pub(crate) shootdowns_asked: u64,
    pub(crate) shootdowns_issued: u64,
}

impl Vm {
    pub(crate) fn memory_map(&self) -> Result<MemoryMap, Error> {
        let cell_bytes =
            self.memory_file_size().bytes().div_ceil(CELLS).next_power_of_two().max(ByteSize::from_mib(1).bytes());
        let cell = |region: PageRange, at: u64| {
            let size = ByteSize::new(cell_bytes.min(region.end().get() - at));
            let found = self.space.occupancy(PageRange::new(Gpa::new(at), size).expect("it is a part of a region"))?;
            let known = [found.resident, found.pending, found.cold, found.ballooned, found.untouched];
            let rest = size.saturating_sub(known.into_iter().sum());
            Ok(std::array::from_fn(|state| known.get(state).unwrap_or(&rest).bytes()))
        };
        let region = |range: PageRange| {
            let starts = (range.start().get()..range.end().get()).step_by(cell_bytes as usize);
            let cells = starts.map(|at| cell(range, at)).collect::<Result<_, Error>>()?;
            Ok(MappedRegion { address: range.start().get(), bytes: range.size().bytes(), cells })
        };
        let regions = self.space.host_memory().iter().map(|it| region(it.range())).collect::<Result<_, Error>>()?;
        Ok(MemoryMap { cell_bytes, states: MemoryMap::STATES.map(Into::into).into(), regions })
    }

    pub(crate) fn arenas(&self) -> Vec<ArenaReport> {
        let report = |stats: guest_mm::ArenaStats| ArenaReport {
            name: match stats.worker {
                Worker::Caller(arena) => self.arena_names[arena.0].clone(),
                Worker::Pager(shard) => format!("pager {shard}"),
                _ => "reclaimer".into(),
            },
            faults: stats.faults,
            shootdowns_asked: stats.shootdowns_asked,
            shootdowns_issued: stats.shootdowns_issued,
        };
        self.space.arena_stats().into_iter().map(report).collect()
    }
}
