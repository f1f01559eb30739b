//! The thread that holds the host's count of resident pages against the limit, while the vCPUs run (I7).

use std::sync::Arc;
use std::time::{Duration, Instant};

use guest_mm::{AddressSpace, ByteSize};

use super::{Failure, Run};

/// The least time between counts. It is also at least four times what the last one took.
const BETWEEN_COUNTS: Duration = Duration::from_millis(10);

impl Run {
    /// Gives the run's limit, if there is one, to a space that is not above it, and watches over that until the
    /// run is over and the guest no longer `is_busy`.
    pub fn limit(
        self: &Arc<Self>,
        space: &Arc<AddressSpace>,
        is_busy: impl Fn() -> bool + Send + 'static,
    ) -> Result<(), Failure> {
        let Some(limit) = self.settings.limit else { return Ok(()) };
        if !space.has_cold_store() {
            let ends = self.ends.clone();
            let file = tempfile::tempfile_in("/var/tmp").or_else(|_| tempfile::tempfile())?;
            space
                .attach_cold_store(file, move |stall| stall.into_iter().for_each(|it| _ = ends.send(Err(it.into()))))?;
        }
        space.set_limit(Some(limit))?;
        let space = space.clone();
        self.spawn("limit".into(), move |run| watch(&space, limit, || !run.is_over() || is_busy()));
        Ok(())
    }
}

fn watch(space: &AddressSpace, limit: ByteSize, goes_on: impl Fn() -> bool) -> Result<(), Failure> {
    let gone = || space.stats().map(|stats| stats.freed.saturating_add(stats.evicted));
    let (began, mut took) = (Instant::now(), Duration::ZERO);
    while goes_on() {
        std::thread::sleep(BETWEEN_COUNTS.max(4 * took));
        // A count takes time, and may have both a page that has left and the one that took its room.
        let (start, before, counted) = (Instant::now(), gone()?, space.host_resident()?);
        let at_once = counted.saturating_sub(gone()?.saturating_sub(before));
        if at_once > limit {
            return Err(Failure::new(None, format!("the host backed at least {at_once}, under a limit of {limit}")));
        }
        took = start.elapsed();
    }
    let idle = format!("no page came back from the cold store in {:.0?}: choose a lower --limit", began.elapsed());
    if space.stats()?.refaults > 0 { Ok(()) } else { Err(Failure::new(None, idle)) }
}
