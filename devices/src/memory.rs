//! How a device reaches the address space.

use std::sync::Arc;
use std::time::Instant;

use guest_mm::{AddressSpace, Arena, ArenaId, PageRange};

use crate::{Observer, Operation};

/// One thread's way into guest memory.
#[derive(Clone)]
pub struct Memory {
    space: Arc<AddressSpace>,
    arena: ArenaId,
    on_failure: Arc<dyn Fn(guest_mm::Error) + Send + Sync>,
    observer: Option<Arc<dyn Observer>>,
}

impl Memory {
    /// The device calls `on_failure` when the host fails it, and the owner should stop the guest.
    pub fn new(
        space: Arc<AddressSpace>,
        arena: ArenaId,
        on_failure: impl Fn(guest_mm::Error) + Send + Sync + 'static,
    ) -> Self {
        Self { space, arena, on_failure: Arc::new(on_failure), observer: None }
    }

    /// Tells `observer` of every change that a device makes through this.
    pub fn observed_by(self, observer: Option<Arc<dyn Observer>>) -> Self {
        Self { observer, ..self }
    }

    /// Does `work`, which is observed unless `changed` finds no range for its result.
    pub(crate) fn observe<T>(
        &self,
        operation: Operation,
        work: impl FnOnce(Arena<'_>) -> T,
        changed: impl FnOnce(&T) -> Vec<PageRange>,
    ) -> T {
        let Some(observer) = &self.observer else { return work(self.arena()) };
        let start = Instant::now();
        let result = work(self.arena());
        let (took, ranges) = (start.elapsed(), changed(&result));
        if !ranges.is_empty() {
            observer.served(self.arena, operation, ranges, took);
        }
        result
    }

    /// The same, for work that changes one range if it succeeds.
    pub(crate) fn change(
        &self,
        operation: Operation,
        work: impl FnOnce(Arena<'_>) -> Result<PageRange, guest_mm::Error>,
    ) -> Result<PageRange, guest_mm::Error> {
        self.observe(operation, work, |result| result.iter().copied().collect())
    }

    pub(crate) fn arena_id(&self) -> ArenaId {
        self.arena
    }

    pub(crate) fn space(&self) -> &AddressSpace {
        &self.space
    }

    pub(crate) fn arena(&self) -> Arena<'_> {
        self.space.arena(self.arena)
    }

    pub(crate) fn fail(&self, error: guest_mm::Error) {
        (self.on_failure)(error);
    }
}
