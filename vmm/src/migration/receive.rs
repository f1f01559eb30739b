//! A migration, from the destination's side, until that has a paused VM.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bellows_confine::broker::{Copies, DiskFolder};
use bellows_confine::files::FileId;
use bellows_confine::roles::{self, Role};
use bellows_layers::Name;
use bellows_migration::{Migration, Receiver, Security, Stream};

use super::disks_in::IncomingDisks;
use super::note::{self, Acceptance};
use super::{Arrival, Door, Place, Site};
use crate::config::{DriveConfig, VmConfig};
use crate::disk::{Image, PmemImage, RawImage};
use crate::snapshot::State;
use crate::vm::Shell;
use crate::vm::job::{JobState, Pipes, Ports};
use crate::{Options, Vm};

/// A destination that listens.
pub(crate) struct Reception {
    pub(crate) migration: Migration,
    pub(crate) link: (Door, Security),
    pub(crate) site: Site,
}

/// Points the sections of `config` at the images, and returns those with their folders.
fn take_pmem(
    (stream, migration): (&mut Stream, &Migration),
    site: &mut Site,
    config: &mut VmConfig,
    made: &mut Copies,
) -> Result<(Vec<PmemImage>, Vec<PathBuf>)> {
    let own = site.pmem.take();
    let sections = config.pmem.iter().enumerate().filter(|_| own.is_none());
    let expected = sections.map(|(number, section)| Ok((section.id.clone(), site.new_folder("pmem", number)?)));
    let mut images = IncomingDisks::new(migration, &site.bases, expected.collect::<Result<_>>()?);
    images.take_round(stream, made)?;
    if let Some(own) = own {
        return Ok((own, Vec::new()));
    }
    let open = |section: &mut crate::config::PmemConfig| {
        let replica = images.replica(&section.id)?;
        let name = replica.finish(replica.checked())?.filter(|name| matches!(name, Name::Raw(_)));
        section.path_on_host = replica.path().join(name.context("a pmem image has layers")?.to_string());
        Ok((PmemImage::open(section)?, replica.path()))
    };
    config.pmem.iter_mut().map(open).collect()
}

impl Reception {
    /// Waits for a guest. `options` are for one whose command is as the argument says, and that gets `pipes` and `on_status`.
    pub(crate) fn receive(
        self,
        options: impl FnOnce(Option<&JobState>) -> Options,
        pipes: Pipes,
        on_status: impl FnOnce(u8) + Send + 'static,
    ) -> Result<(Vm, Arrival)> {
        let (Self { migration, link, mut site }, mut made) = (self, Copies::default());
        let spawn = |door| roles::spawn(Role::Control, "migration", door).map(drop);
        let (mut receiver, offer) = Receiver::await_offer(&migration, link, spawn)?;
        let (mut config, early, mut options) = receiver.converse(|_| {
            let (extras, State { moment: early, .. }) = note::decode(&offer)?;
            let (config, mut options) = (site.admit(early.config)?, options(early.job.as_ref()));
            extras.metadata.map(|text| options.metadata.check_size(text.len())).transpose()?;
            options.backends = options.backends.adapted_to(&config, options.resources)?;
            Ok((config, early.machine, options))
        })?;
        let is_new = |place: &Place| matches!(place, Place::New(_));
        let has_drives = site.places.iter().filter(|(_, place)| !is_new(place)).map(|(id, _)| id.clone()).collect();
        receiver.accept(&serde_json::to_vec(&Acceptance { has_drives, has_pmem: site.pmem.is_some() })?)?;
        let (shell, mut scratch) = receiver.converse(|stream| {
            let (pmem, folders) = take_pmem((stream, &migration), &mut site, &mut config, &mut made)?;
            Ok((Shell::for_arrival(&config, &mut options, &early, pmem)?, folders))
        })?;

        let new =
            site.places.iter().filter(|(_, place)| is_new(place)).map(|(id, place)| (id.clone(), place.path().clone()));
        let (new, bases) = (BTreeMap::from_iter(new), std::mem::take(&mut site.bases));
        let mut disks = IncomingDisks::new(&migration, &bases, new.clone());
        site.stock.take().into_iter().for_each(|stock| receiver.draw_on(stock));
        let state = receiver.copy(shell.space(), |stream| disks.take_round(stream, &mut made))?;
        let (extras, state) = receiver.converse(|_| note::decode(&state))?;
        receiver.lay_out(shell.space(), &state.manifest)?;
        let (vm, lasting) = receiver.converse(|_| {
            let (config, update) = site.readmit(state.moment.config, &config)?;
            let digests = state.moment.disks.digests();
            let open =
                |drive: &DriveConfig| match site.places.remove(&drive.drive_id).context("two drives have one id")? {
                    Place::Inherited(_, file, outside) => Ok(Image::Raw(RawImage::inherit(drive, file, outside)?)),
                    Place::Shared(path, known) => {
                        let image = Image::open(drive)?;
                        let is_same = FileId::from(&image.file().metadata()?) == known;
                        ensure!(is_same, "the disk {path:?} has been replaced: patch its drive to the guest's own");
                        Ok(image)
                    }
                    Place::New(path) => {
                        let replica = disks.replica(&drive.drive_id)?;
                        let finished =
                            replica.finish(digests.get(&drive.drive_id).copied()).and_then(|_| replica.add_top());
                        finished.with_context(|| format!("cannot make the disk {path:?}"))?;
                        Ok(Image::open(drive)?)
                    }
                };
            let images = config.drives.iter().map(open).collect::<Result<_>>()?;
            if let Some(text) = extras.metadata {
                options.metadata.check_size(text.len())?;
                options.metadata.put(serde_json::from_str(&text).context("the source breaks the protocol")?)?;
            }
            let resume = |job| Ports::resume(job, pipes, options.on_console_error, on_status);
            options.job = state.moment.job.as_ref().map(resume).transpose()?;
            let vm = Vm::from_shell(&config, options, (shell, images), &state.moment.machine)?;
            let updated = update.map(|update| vm.update_memory(&update)).transpose();
            updated.context("cannot follow a change of the guest's memory settings")?;

            let made_for =
                config.drives.iter().filter(|drive| new.contains_key(&drive.drive_id) && site.stem.is_some());
            let (passing, lasting): (Vec<_>, Vec<_>) =
                made_for.partition(|drive| site.removes_disks || drive.is_read_only);
            passing.iter().try_for_each(|drive| vm.remove_at_the_end(drive.path_on_host.clone()))?;
            scratch.drain(..).try_for_each(|folder| DiskFolder::new(&folder).remove_at_the_end())?;
            made.hand_out()?;
            Ok((vm, lasting.into_iter().map(|drive| drive.path_on_host.clone()).collect()))
        })?;
        Ok((
            vm,
            Arrival { handover: receiver.into_handover(), migration, made, lasting, is_running: extras.is_running },
        ))
    }
}
