//! A destination's paused VM, until it is known to be the destination's and needs the source no more.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use bellows_confine::broker::Copies;
use bellows_migration::{Handover, Migration};

use super::watched;
use crate::{Error, Vm};

pub(crate) struct Arrival {
    pub(super) handover: Handover,
    pub(crate) migration: Migration,
    /// Its new disks, which go unless it runs here.
    pub(super) made: Copies,
    /// Those of them that are to outlast it.
    pub(crate) lasting: Vec<PathBuf>,
    /// Otherwise it was paused at the source, and stays so.
    pub(crate) is_running: bool,
}

impl Arrival {
    /// Fails unless the guest is to run here.
    pub(crate) fn await_verdict(&mut self, vm: &Vm) -> Result<()> {
        vm.has_ended().then(|| self.migration.end());
        self.handover.await_verdict()?;
        // They have been handed out, so they stay even with a broker that is gone.
        let _ = std::mem::take(&mut self.made).keep();
        Ok(())
    }

    /// Does all the rest on a thread with the caller's rights, which must be the API's. That calls `on_running` once the guest is this
    /// side's. A failure ends the VM.
    pub(crate) fn conclude(
        mut self,
        vm: Arc<Vm>,
        on_running: impl FnOnce(&[PathBuf]) + Send + 'static,
    ) -> std::io::Result<()> {
        let body = move || {
            let (migration, no_copy) = (self.migration.clone(), vm.history());
            let mut remaining = None;
            let look = || {
                // The source of a guest that has run to its end is let go as any other, so that nobody runs that again. The end of this
                // process waits for that as long as memory comes.
                (vm.has_ended() && !vm.has_ended_itself()).then(|| migration.end());
                let now = Some(migration.status().remaining_bytes);
                (std::mem::replace(&mut remaining, now) != now).then(|| vm.note_step_of_a_copy());
            };
            let concluded = watched(look, || {
                self.await_verdict(&vm)?;
                self.is_running.then(|| vm.resume());
                vm.announce_addresses();
                on_running(&self.lasting);
                self.handover.finish(vm.space())
            });
            drop(self.made);
            concluded.unwrap_or_else(|error| vm.fail(Error::Migration(format!("{error:#}"))));
            drop(no_copy);
            drop(vm);
            self.handover.linger();
        };
        std::thread::Builder::new().name("migration".into()).spawn(body).map(drop)
    }
}
