//! Building the layers, and giving each what it uses.

use std::fs::File;
use std::sync::{Arc, OnceLock};

use super::Threads;
use crate::arena_ids::ArenaIds;
use crate::backing::Backings;
use crate::budget::Budget;
use crate::capture::Captures;
use crate::cold::{Store, StoreSlot, Table};
use crate::config::cores;
use crate::counter::Counter;
use crate::delegation::Delegation;
use crate::dirty::DirtyLog;
use crate::error::OnFailure;
use crate::events::Events;
use crate::evict::Evictor;
use crate::fault::Faults;
use crate::live_copy::LiveCopy;
use crate::map::Map;
use crate::memory_file::Recording;
use crate::reclaim::{DiscardLog, Reclaim};
use crate::sync::Mutex;
use crate::{AddressSpace, ArenaId, Config, Error, RegionKind, Source};

impl AddressSpace {
    /// A test or a model can take the threads' steps itself.
    pub(crate) fn without_threads(config: &Config, on_failure: OnFailure) -> Result<Self, Error> {
        config.validate()?;
        let backings = Arc::new(Backings::new(config)?);
        let arenas = ArenaIds { callers: config.arenas.get(), shards: backings.shards() };
        let image = backings.image_as_source().map(|image| Box::new(image.clone()) as Box<dyn Source>);
        let map = Arc::new(Map::new(config, arenas.count(), image));
        let table = Arc::new(Table::new(map.layout.extent(), arenas.count(), config));
        let budget = Arc::new(Budget::new(arenas.count(), config.mechanisms.scalable_counter));
        let events = Arc::new(Events::new(arenas.count()));
        let cold = Arc::new(StoreSlot::default());
        let copy = Arc::new(LiveCopy::new(table.clone(), backings.clone()));
        let delegation = Arc::new(Delegation::new(table.clone(), backings.clone(), budget.clone(), events.clone()));
        let reclaim = Arc::new(Reclaim {
            log: DiscardLog::new(config),
            arena: arenas.reclaimer(),
            map: map.clone(),
            table: table.clone(),
            backings: backings.clone(),
            budget: budget.clone(),
            cold: cold.clone(),
            copy: copy.clone(),
            delegation: delegation.clone(),
            events: events.clone(),
        });
        let faults = Arc::new(Faults {
            pooled: Counter::unlimited(arenas.count(), 0),
            last_refused: Mutex::default(),
            rings: OnceLock::new(),
            recording: config.restore.as_ref().filter(|restore| restore.record).map(|_| Recording::new()),
            loans: Default::default(),
            is_lock_free: config.mechanisms.lock_free_faults,
            has_spare_core: cores().get() > 1,
            map: map.clone(),
            table: table.clone(),
            backings: backings.clone(),
            budget: budget.clone(),
            cold: cold.clone(),
            copy: copy.clone(),
            delegation: delegation.clone(),
            events: events.clone(),
        });
        let captures = Captures {
            map: map.clone(),
            table: table.clone(),
            backings: backings.clone(),
            reclaim: reclaim.clone(),
            cold,
            copy,
            on_failure: on_failure.clone(),
        };
        let space = Self {
            dirty: DirtyLog::new(map.layout.extent(), config.track_dirty),
            evictor: OnceLock::new(),
            on_shortage: Arc::default(),
            had_input: false.into(),
            threads: Mutex::new(Threads {
                running: Vec::new(),
                reclaimer: None,
                stop: None,
                pagers: 0,
                on_pager_start: config.on_pager_start,
                on_evictor_start: config.on_evictor_start,
            }),
            arenas,
            map,
            table,
            backings,
            budget,
            delegation,
            events,
            faults,
            reclaim,
            captures,
            on_failure,
        };
        match &config.restore {
            Some(restore) => space.restore(&restore.manifest)?,
            None => {
                let mut ram = config.regions.iter().filter(|region| region.kind == RegionKind::Ram);
                ram.try_for_each(|region| space.arena(ArenaId(0)).plug(region.range))?
            }
        }
        Ok(space)
    }

    /// Gives the space a cold store in `file`, unless `start` fails for its evictor.
    pub(crate) fn add_evictor(
        &self,
        file: File,
        start: impl FnOnce(Arc<Evictor>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let evictor = Arc::new(Evictor {
            store: Store::new(file, self.budget.clone(), self.arenas)?.into(),
            arena: self.arenas.reclaimer(),
            threads: self.reclaim.log.threads,
            map: self.map.clone(),
            table: self.table.clone(),
            backings: self.backings.clone(),
            budget: self.budget.clone(),
            reclaim: self.reclaim.clone(),
            copy: self.captures.copy.clone(),
            delegation: self.delegation.clone(),
            events: self.events.clone(),
            faults: self.faults.clone(),
            sleep: Default::default(),
            on_shortage: self.on_shortage.clone(),
        });
        start(evictor.clone())?;
        // In this order, since a page can become cold only once the evictor can be found.
        self.captures.cold.0.get_or_init(|| evictor.store.clone());
        self.evictor.get_or_init(|| evictor);
        Ok(())
    }
}
