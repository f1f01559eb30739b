//! The limit on resident memory, and the cold store that it needs.

use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;

use crate::evict::Evictor;
use crate::{AddressSpace, ByteSize, Error, Recall, Stall, budget};

impl AddressSpace {
    /// The lowest limit. A quarter of it is kept free for eviction to work in.
    pub const MIN_LIMIT: ByteSize = budget::MIN_LIMIT;

    /// Why this space cannot evict, and so have no limit, if it cannot.
    pub fn why_no_eviction(&self) -> Option<&'static str> {
        self.backings.why_no_eviction()
    }

    /// The lowest limit under which `size` stays resident.
    pub fn limit_for(size: ByteSize) -> ByteSize {
        budget::limit_for(size)
    }

    /// Whether a cold store needs [`Self::trap_all_faults`] first. It waits for a recall that is under way.
    pub fn has_untrapped_faults(&self) -> bool {
        self.await_recall() || self.backings.awaits_pagers()
    }

    /// As [`Self::recall_loans`], and turns [`Paging::File`](crate::Paging::File) into managed paging with small pages. The guest then keeps
    /// the pages that it has written, and gets a copy of any other when it touches that again.
    pub fn trap_all_faults(&self) -> Result<Recall<'_>, Error> {
        if self.backings.awaits_pagers() {
            self.backings.check_takeover()?;
            self.reclaim.drain_all()?;
            self.start_pagers(&mut self.threads.lock(), self.backings.shards())?;
        }
        Ok(self.faults.recall_loans(&self.reclaim, true, &self.on_failure))
    }

    /// Gives the space a file for evicted pages, and starts the evictor. The file must be open for reading
    /// and writing, and is emptied. Pages go there encrypted, under a key that ends with the space. From here
    /// on, whoever lets the host pin guest memory for a transfer must heed
    /// [`Access::has_met_eviction`](crate::Access::has_met_eviction).
    ///
    /// The evictor calls `on_stall` when the store holds the guest up, and with `None` when that is over.
    /// The faults concerned wait meanwhile. It must not wait for anything that touches guest memory.
    ///
    /// # Errors
    /// [`Self::why_no_eviction`], that there is a store already, [`Self::has_untrapped_faults`], or that the file cannot be written.
    pub fn attach_cold_store(
        &self,
        file: File,
        on_stall: impl Fn(Option<Stall>) + Send + Sync + 'static,
    ) -> Result<(), Error> {
        self.why_no_eviction().map_or(Ok(()), |reason| Err(Error::Unsupported(reason)))?;
        self.faults.loans.require_none()?;
        if self.backings.awaits_pagers() {
            return Err(Error::Unsupported("the memory is a mapping of its memory file: trap its faults first"));
        }
        let mut threads = self.threads.lock();
        if self.has_cold_store() {
            return Err(Error::Unsupported("there is a cold store already"));
        }
        let (prepare, on_failure) = (threads.on_evictor_start, self.on_failure.clone());
        self.add_evictor(file, |evictor| {
            if self.features().async_reads && evictor.store.allow_async() {
                self.faults.open_rings();
            }
            threads.spawn("evictor".into(), prepare, move || evictor.run(on_stall, &*on_failure))
        })
    }

    /// Whether [`Self::attach_cold_store`] has succeeded.
    pub fn has_cold_store(&self) -> bool {
        self.evictor.get().is_some()
    }

    fn require_evictor(&self) -> Result<&Evictor, Error> {
        let refusal = || Error::Unsupported(self.why_no_eviction().unwrap_or("eviction needs a cold store"));
        self.evictor.get().map(|evictor| &**evictor).ok_or_else(refusal)
    }

    /// Bounds the resident memory that is not shared with other clones, the pagers' huge frames and what is staged for the cold store together, or lifts the bound. It returns at once.
    /// Where more is in use, that falls to the limit while the guest runs.
    ///
    /// # Errors
    /// That there is no cold store, or [`Error::LimitTooLow`].
    pub fn set_limit(&self, limit: Option<ByteSize>) -> Result<(), Error> {
        if let Some(limit) = limit {
            self.require_evictor()?;
            if limit < Self::MIN_LIMIT {
                return Err(Error::LimitTooLow(limit));
            }
        }
        self.budget.set_limit(limit, self.reclaim.log.threads);
        // Credit that was given under a higher limit could be spent beyond this one.
        if limit.is_some() && self.delegation.recall_all(self.arenas.reclaimer())? {
            self.budget.lower_ceiling(0);
        }
        Ok(())
    }

    /// Writes every resident page to the cold store, and returns how much that was. The guest may run, and
    /// keeps what it touches again meanwhile. A [`Self::wake`] ends it early. `progress` hears how much is done.
    ///
    /// # Errors
    /// After [`Error::ColdStore`] the guest is unharmed, and part of its memory is still resident.
    pub fn evict_all(&self, progress: impl FnMut(ByteSize)) -> Result<ByteSize, Error> {
        let evictor = self.require_evictor()?;
        let result = evictor.store.while_emptying(|| evictor.evict_all(progress));
        self.budget.wake_evictor();
        result
    }

    /// Whether [`Self::evict_all`] has come after the last [`Self::wake`].
    pub fn is_hibernating(&self) -> bool {
        self.evictor.get().is_some_and(|evictor| evictor.sleep.is_asleep())
    }

    /// Tells of input for the guest, and returns at once. After [`Self::evict_all`], the evictor then brings back the pages that the guest used
    /// last, as far as the limit has room. Otherwise it writes nothing, but once after [`Self::take_input`].
    #[inline]
    pub fn wake(&self) {
        if !self.had_input.load(Relaxed) {
            self.had_input.store(true, Relaxed);
        }
        if self.evictor.get().is_some_and(|evictor| evictor.sleep.end()) {
            self.budget.wake_evictor();
        }
    }

    /// Whether [`Self::wake`] has been called since the last time.
    pub fn take_input(&self) -> bool {
        self.had_input.swap(false, Relaxed)
    }

    /// Has the oldest pages go to the cold store while there is still room, for as long as the guest spends little time waiting for them.
    ///
    /// # Errors
    /// That there is no cold store.
    pub fn evict_ahead(&self, on: bool) -> Result<(), Error> {
        on.then(|| self.require_evictor()).transpose().map(|_| self.budget.set_evicts_ahead(on))
    }

    /// Has the evictor call `tell` whenever the limit is too low for what the guest uses, or is about to. It must return at once. Only the
    /// first call counts.
    pub fn on_shortage(&self, tell: impl Fn() + Send + Sync + 'static) {
        self.on_shortage.get_or_init(|| Box::new(tell));
    }

    /// Sets what [`Self::watch_for_a_fill`] leads to. It must return at once, and not call into this space. Only the first call counts.
    pub fn on_fill(&self, tell: impl Fn() + Send + Sync + 'static) {
        self.budget.on_fill.get_or_init(|| Box::new(tell));
    }

    /// Has that called once, when memory next comes to count towards the limit. So nobody need poll an idle guest's figures.
    pub fn watch_for_a_fill(&self) {
        self.budget.watch_for_a_fill();
    }

    /// Why the cold store holds the guest up, if it does.
    pub fn stall(&self) -> Option<Stall> {
        self.budget.stall()
    }
}
