//! A migration, from the source's side.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bellows_migration::{Dial, Guest, MOST_STREAMS, Migration, Mode, Outcome, Plan, Security, Sender};

use super::disks_out::{OutgoingDisks, send_pmem};
use super::note::{self, Acceptance, Extras};
use super::watched;
use crate::Vm;
use crate::vm::{Departure, host_cores};

pub(crate) fn plan(mode: Mode, downtime_ms: Option<u32>, streams: Option<u32>) -> Result<Plan> {
    let usual = Plan::new(mode, host_cores().get());
    let streams = streams.map_or(usual.streams, |count| count as usize);
    ensure!(
        (1..=MOST_STREAMS).contains(&streams),
        "a migration cannot have {streams} streams: choose 1 to {MOST_STREAMS}"
    );
    ensure!(downtime_ms != Some(0), "no migration has a downtime of 0: choose 1 ms or more");
    Ok(Plan { downtime: downtime_ms.map_or(usual.downtime, |ms| Duration::from_millis(ms.into())), streams, ..usual })
}

/// Returns once the guest runs at the destination, and needs this VM no more. That is paused then, for the caller to
/// [leave](Departure::leave). After an error the guest goes on here. It can be cancelled for as long as it `is_awaited`.
pub(crate) fn send<'v>(
    (vm, mut departure): (&'v Vm, Departure<'v>),
    migration: &Migration,
    (link, plan): ((Dial<'_>, Security), Plan),
    is_awaited: &(dyn Fn() -> bool + Sync),
) -> Result<Departure<'v>> {
    let look = || {
        let _ = vm.check_job_goes_on().map_err(|ended| migration.cancel(&ended.to_string()));
        vm.has_ended().then(|| migration.end());
        (!is_awaited()).then(|| migration.cancel("the client has gone"));
    };
    let work = || {
        let metadata = || vm.metadata().get().map(|document| document.to_string());
        let offer = note::encode(
            &Extras { is_running: false, metadata: metadata() },
            &departure.glimpse()?,
            &Default::default(),
        );
        let (mut sender, answer) = Sender::offer(migration, link, plan, &offer)?;
        let mut disks = sender.converse(|stream| {
            let Acceptance { has_drives, has_pmem } =
                serde_json::from_slice(&answer).context("the destination breaks the protocol")?;
            let (sections, files) = (vm.config().pmem, vm.pmem_files());
            let pmem =
                sections.iter().zip(&files).filter(|_| !has_pmem).map(|(section, file)| (&*section.id, &file.image));
            send_pmem(stream, migration, pmem)?;
            departure.staying = has_drives;
            OutgoingDisks::new(migration, departure.travelling())
        })?;
        sender.copy(vm.space(), &mut departure, &mut disks)?;
        let state = departure.moment().map(|(moment, is_running)| {
            note::encode(&Extras { is_running, metadata: metadata() }, moment, &vm.space().outline())
        });
        let state = state.map_err(|error| {
            departure.resume();
            sender.give_up(&error.into())
        })?;
        match sender.hand_over(vm.space(), &mut departure, &state) {
            Outcome::Moved => Ok(()),
            Outcome::Stayed(cause) | Outcome::Abandoned(cause) => Err(cause),
        }
    };
    watched(look, work).inspect_err(|error| _ = migration.cancel(&format!("{error:#}"))).map(|()| departure)
}
