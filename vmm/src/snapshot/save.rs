//! Writing a snapshot's files, so that a failure at any point leaves the earlier ones whole (I13).

use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bellows_confine::broker::{self, Draft, MemoryDraft, Request};
use bellows_confine::content::ContentId;
use bellows_confine::files::FileId;
use bellows_layers::DEEP;
use guest_mm::{ByteSize, Increment, Manifest, Pace, PageSet};

use super::base_layer::{Captured, HeldBase, Incremental, Written};
use super::disk_copies::DiskCopies;
use super::state::DiskFolders;
use super::target::Target;
use super::{State, memory_file};
use crate::config::{DriveCopy, SnapshotCreate, SnapshotType};
use crate::error::{file_call, unusable};
use crate::vm::{self, Base, Footing, Frozen, History};
use crate::{Error, Exit, SnapshotError, Vm};

fn output_failed(path: &Path) -> impl Fn(guest_mm::Error) -> Error {
    move |error| match error {
        guest_mm::Error::Output(cause) => file_call("write", path)(cause).into(),
        other => other.into(),
    }
}

/// The file at `path` after the commit of `draft`, which is another if that was written in place.
fn committed(draft: &File, path: &Path) -> Option<FileId> {
    let named = || broker::open::<File>(Request::Memory(path.into())).and_then(|file| file.metadata()).ok();
    draft.metadata().ok().filter(|about| about.nlink() > 0).or_else(named).as_ref().map(FileId::from)
}

impl SnapshotCreate {
    fn check(&self) -> Result<(), SnapshotError> {
        let flaw = if self.snapshot_path == self.mem_file_path {
            "snapshot_path and mem_file_path are the same: name two files"
        } else if self.live && self.stop {
            "a guest that is to stop cannot run during its save: leave live or stop out"
        } else if self.compress && self.snapshot_type == SnapshotType::Diff {
            "a diff cannot be compressed, since nothing could be merged with it: leave compress out"
        } else if self.mem_base_path.is_some() && (self.compress || self.snapshot_type == SnapshotType::Diff) {
            "an incremental save can be neither compressed nor a diff: leave mem_base_path out, or the other"
        } else {
            return Ok(());
        };
        Err(SnapshotError::Refused(flaw.into()))
    }

    fn name_of_folder(&self, path: &Path) -> Result<String, SnapshotError> {
        let name = path.file_name().and_then(OsStr::to_str).filter(|_| path.parent() == self.snapshot_path.parent());
        let flaw = "a snapshot's folders lie beside its state file, so that they can be moved together";
        name.map(String::from).ok_or_else(|| unusable("path", path, flaw))
    }

    fn disk_folders(&self) -> Result<DiskFolders, SnapshotError> {
        let mut folders = DiskFolders::new();
        for DriveCopy { drive_id, path_on_host: path } in &self.drive_copies {
            if folders.insert(drive_id.clone(), self.name_of_folder(path)?).is_some() {
                return Err(unusable("path", path, "its drive has another copy already"));
            }
        }
        Ok(folders)
    }
}

/// The memory of a save, once the guest need no longer wait for it.
enum Memory<'i> {
    Flat(Manifest),
    Layered(&'i Incremental, Written<'i>),
}

impl Vm {
    /// Writes a snapshot. Unless it is to stop, the VM is afterwards as it was before, also after an error.
    pub fn save(&self, request: &SnapshotCreate) -> Result<(), Error> {
        self.save_for(request, || true)
    }

    /// The same. A VM stops only for a caller that `is_waiting` still, and so can learn of it.
    pub(crate) fn save_for(&self, request: &SnapshotCreate, is_waiting: impl Fn() -> bool + Sync) -> Result<(), Error> {
        self.check_copyable()?;
        let disk_folders = request.check().and_then(|()| request.disk_folders())?;
        let base_folder = request.mem_base_path.as_deref().map(|path| request.name_of_folder(path)).transpose()?;
        if !request.live && !request.pause && !request.stop && !self.is_paused() {
            return Err(Error::NotPaused);
        }
        if request.stop {
            self.check_disks_have_names(&request.drive_copies)?;
        }
        let (state_path, memory_path) = (&request.snapshot_path, &request.mem_file_path);
        let mut history = self.history()?;
        memory_file::settle(state_path, memory_path)?;
        let regions = vm::regions(&self.config());
        let base = history.base.clone().filter(|_| request.snapshot_type == SnapshotType::Diff);
        let target = base.as_ref().map_or(Ok(Target::Full), |base| Target::of_diff(memory_path, base, &regions))?;
        let base = base.filter(|_| target != Target::Full);
        let (memory, state) = self.drafts(request, target)?;

        let pace = if request.live { Pace::Live } else { Pace::Paused };
        let mut disks = DiskCopies::begin(self, &request.drive_copies, &|| true)?;
        let begin = |path| Incremental::begin(self, &history, &mut disks.made, path);
        let incremental = request.mem_base_path.as_deref().map(begin).transpose()?;
        let capture = |history: &History| match &incremental {
            Some(incremental) => incremental.capture(self.space(), pace, history),
            None => self.space().capture(pace).map(Captured::All),
        };
        let is_raw = incremental.is_none() && !request.compress;
        let keep_apart = |history: &mut History| (!is_raw).then(|| history.forget_stamp());
        keep_apart(&mut history);
        let mut pmem = self.save_read_only_pmem(request.hold_pmem.then_some(state_path))?;
        let in_the_pause =
            || Ok(disks.finish().and_then(|()| self.fix_writable_pmem()).map(|more| pmem.extend(more))?);
        let frozen = self.freeze_for_save(&mut history, pace, in_the_pause, capture);
        keep_apart(&mut history);
        let Frozen { mut moment, sealed, capture, hold } = frozen?;
        moment.pmem = pmem;
        let diff = base.as_ref().map(|base| (&*base.manifest, history.dirty.as_ref()));
        let written = self.write_memory(request, capture, incremental.as_ref(), diff, &memory.file);
        self.check_memory_file()?;
        let hold = request.stop.then_some(hold);
        let (manifest, held) = match written? {
            Memory::Flat(manifest) => (manifest.into(), None),
            Memory::Layered(incremental, written) => {
                let (Increment { manifest, zeros }, layer) = incremental.finish(written, moment.stamp, &memory.file)?;
                (manifest, base_folder.map(|folder| HeldBase { folder, layer, zeros }))
            }
        };
        if request.compress {
            memory_file::mark_compressed(&memory.file, moment.stamp).map_err(file_call("write", memory_path))?;
        }
        // That comes first, so that the guest learns of a failure to flush a layer that it shares with the snapshot.
        self.flush_disks()?;
        self.digest_sealed(&sealed, &mut moment.disks)?;
        disks.publish(&sealed, true)?;

        let finish_memory = || match base.as_ref().filter(|_| target.merges_into().is_some()) {
            // The commit flushes it as a journal.
            Some(base) => {
                let pages = manifest.written_since(&base.manifest, history.dirty.as_ref(), &regions);
                broker::list_pages(&memory.file, &pages).and_then(|()| memory.file.try_clone())
            }
            None => memory.file.sync_all().and_then(|()| memory.file.try_clone()),
        };
        let draft = finish_memory().map_err(file_call("write", memory_path))?;
        let kind = if base.is_some() { SnapshotType::Diff } else { SnapshotType::Full };
        let written = (&state.file).write_all(&State::encode(&moment, kind, (&manifest, held.as_ref()), disk_folders));
        written.and_then(|()| state.file.sync_all()).map_err(file_call("write", state_path))?;
        if request.stop && !is_waiting() {
            return Err(SnapshotError::Refused(
                "the client has gone, so the guest is neither saved nor stopped".into(),
            )
            .into());
        }
        let content = target.is_whole().then(|| ContentId::new(moment.stamp, &manifest));
        Draft::commit_as(vec![memory, state], content).map_err(file_call("finish", state_path))?;

        let alone = Some(draft).filter(|_| !target.is_whole()).and_then(|draft| committed(&draft, memory_path));
        if let Some((HeldBase { layer, zeros, .. }, folder)) = held.zip(request.mem_base_path.clone()) {
            let footing = Footing::after(history.footing.take(), layer, folder, Increment { manifest, zeros }.pages());
            history.stand_on(footing);
        } else {
            history.begin_at(Base { stamp: moment.stamp, manifest, alone });
        }
        if let Some(hold) = hold.filter(|_| is_waiting()) {
            hold.end_vm(Exit::Stopped);
        } else {
            self.merge_disks_deeper_than(DEEP);
        }
        Ok(())
    }

    /// `diff` has what that builds on, and the pages that are dirty since.
    fn write_memory<'i>(
        &self,
        request: &SnapshotCreate,
        capture: Captured<'_, 'i>,
        incremental: Option<&'i Incremental>,
        diff: Option<(&Manifest, Option<&PageSet>)>,
        file: &File,
    ) -> Result<Memory<'i>, Error> {
        let progress = self.report_progress(capture.size());
        let written = match (incremental, capture, diff) {
            (Some(it), capture, _) => {
                it.write(capture, self.memory_file_size(), progress).map(|written| Memory::Layered(it, written))
            }
            (None, Captured::All(all), Some((base, dirty))) => {
                all.write_diff(file, base, dirty, progress).map(Memory::Flat)
            }
            (None, Captured::All(all), None) if request.compress => {
                all.write_compressed(file, progress).map(Memory::Flat)
            }
            (None, Captured::All(all), None) => all.write(file, progress).map(Memory::Flat),
            (None, Captured::Changes(..), _) => unreachable!("only an incremental save has a base"),
        };
        written.map_err(output_failed(request.mem_base_path.as_ref().unwrap_or(&request.mem_file_path)))
    }

    /// Of the memory file and the state file.
    fn drafts(&self, request: &SnapshotCreate, target: Target) -> Result<(Draft, Draft), SnapshotError> {
        let (state_path, memory_path) = (&request.snapshot_path, &request.mem_file_path);
        let mut spare = Vec::from_iter(self.image_files());
        let memory = Draft::of_memory(
            memory_path,
            &spare,
            MemoryDraft { state: state_path.into(), merges_into: target.merges_into() },
        )
        .and_then(|draft| draft.file.set_len(self.memory_file_size().bytes()).map(|()| draft))
        .map_err(file_call("write", memory_path))?;
        if let Target::Merged { into, .. } = target {
            spare.push(into);
        }
        Ok((memory, Draft::new(state_path, &spare).map_err(file_call("write", state_path))?))
    }

    /// Ends the recording that the restore began, writes the working set, and returns its size.
    pub fn save_working_set(&self, path: &Path) -> Result<ByteSize, Error> {
        let refusal = || SnapshotError::Refused("no working set is recorded: restore with record_working_set".into());
        let (content, failed) = (self.recorded_from.ok_or_else(refusal)?, file_call("write", path));
        let draft = Draft::new(path, &Vec::from_iter(self.image_files())).map_err(failed)?;
        let size = self.space().finish_recording(&draft.file, content.0).map_err(output_failed(path))?;
        self.check_memory_file()?;
        draft.file.sync_all().and_then(|()| Draft::commit(vec![draft])).map_err(failed)?;
        Ok(size)
    }
}
