//! The log of the guest's writes, which is on for as long as it has a reader: forks, incremental saves, a migration, or a run of free page hints.

use bellows_devices::balloon::HintRun;
use guest_mm::PageSet;

use super::{Vm, slots};
use crate::Error;
use crate::error::host_call;

#[derive(Default)]
pub(super) struct WriteLog {
    serves_forks: bool,
    /// That never ends.
    serves_saves: bool,
    /// With what has been written since it began.
    hints: Option<(HintRun, PageSet)>,
    /// What a migration has yet to learn.
    migration: Option<PageSet>,
    /// What either has taken out of the log, and the next save or fork has yet to learn.
    unclaimed: PageSet,
}

impl WriteLog {
    pub(super) fn new(serves_forks: bool) -> Self {
        Self { serves_forks, ..Self::default() }
    }

    /// As of the log's last reading.
    pub(super) fn take_for_migration(&mut self) -> PageSet {
        self.migration.as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub(super) fn is_on(&self) -> bool {
        self.serves_forks || self.serves_saves || self.hints.is_some() || self.migration.is_some()
    }
}

impl Vm {
    /// Does nothing while the log has a reader.
    fn switch_log(&self, log: &WriteLog, on: bool) -> Result<(), Error> {
        if self.config.lock().machine.track_dirty_pages || log.is_on() {
            return Ok(());
        }
        slots::map_all(&self.machine, &self.space, on).map_err(host_call("have KVM log the guest's writes"))?;
        self.space.track_dirty(on);
        Ok(())
    }

    fn end_unread_log(&self, log: &WriteLog) {
        // A log that stays on only costs time.
        let _ = self.switch_log(log, false);
    }

    /// Before a fork's pause, since KVM then splits the EPT's huge pages. The log counts only from that pause on.
    pub(super) fn log_for_forks(&self, log: &mut WriteLog) -> Result<(), Error> {
        self.switch_log(log, true).map(|()| log.serves_forks = true)
    }

    pub(super) fn end_log_for_forks(&self, log: &mut WriteLog) {
        log.serves_forks = false;
        self.end_unread_log(log);
    }

    /// The same before an incremental save.
    pub(crate) fn log_for_saves(&self) -> Result<(), Error> {
        let log = &mut self.lineage().log;
        self.switch_log(log, true).map(|()| log.serves_saves = true)
    }

    /// The same for the run that `start` begins, which it calls in a pause.
    pub(super) fn log_for_hints(&self, log: &mut WriteLog, start: impl FnOnce() -> HintRun) -> Result<HintRun, Error> {
        self.switch_log(log, true)?;
        let begun = self.at_rest(|_| self.peek_at_log(log).map(|()| start())).flatten();
        match begun {
            Ok(run) => log.hints = Some((run, PageSet::default())),
            Err(_) => self.end_unread_log(log),
        }
        begun
    }

    pub(super) fn end_log_for_hints(&self, log: &mut WriteLog, run: HintRun) {
        if log.hints.take_if(|(logged, _)| *logged == run).is_some() {
            self.end_unread_log(log);
        }
    }

    /// The same before a migration's first pause.
    pub(super) fn log_for_migration(&self, log: &mut WriteLog) -> Result<(), Error> {
        self.switch_log(log, true).map(|()| log.migration = Some(PageSet::default()))
    }

    pub(super) fn end_log_for_migration(&self, log: &mut WriteLog) {
        if log.migration.take().is_some() {
            self.end_unread_log(log);
        }
    }

    /// What has been written since the last call, if a migration has asked for the log. The VM is at rest.
    pub(super) fn take_for_migration(&self, log: &mut WriteLog) -> Result<PageSet, Error> {
        log.migration.is_some().then(|| self.peek_at_log(log)).transpose()?;
        Ok(log.take_for_migration())
    }

    /// All that has been written since `run` began, unless that is not the latest. The VM is at rest.
    pub(super) fn written_during<'l>(&self, log: &'l mut WriteLog, run: HintRun) -> Result<Option<&'l PageSet>, Error> {
        if log.hints.as_ref().is_none_or(|(logged, _)| *logged != run) {
            return Ok(None);
        }
        self.peek_at_log(log)?;
        Ok(log.hints.as_ref().map(|(_, written)| written))
    }

    fn peek_at_log(&self, log: &mut WriteLog) -> Result<(), Error> {
        self.take_log(log).map(|written| log.unclaimed = written)
    }

    /// What has been written since the last call. The VM is at rest, and its writes are logged.
    pub(super) fn take_log(&self, log: &mut WriteLog) -> Result<PageSet, Error> {
        let read = slots::take_dirty_log(&self.machine, &self.space, |range| self.space.mark_dirty(range));
        read.map_err(host_call("read KVM's log of written pages"))?;
        let mut dirty = self.space.take_dirty().expect("it is tracked");
        log.hints
            .iter_mut()
            .map(|(_, written)| written)
            .chain(&mut log.migration)
            .for_each(|written| written.unite(&dirty));
        dirty.unite(&std::mem::take(&mut log.unclaimed));
        Ok(dirty)
    }
}
