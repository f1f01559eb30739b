//! Writing a snapshot's files, so that a failure at any point leaves the earlier ones whole.

use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use guest_mm::{ByteSize, Pace};

use super::{SnapshotError, Stamp, State, file_call, memory_file, unusable};
use crate::broker::{self, Draft, FileId, Request};
use crate::config::{SnapshotCreate, SnapshotType};
use crate::vm::{Base, Frozen, Purpose};
use crate::{Error, Vm, emulate};

/// Where the memory goes.
enum Target {
    /// All of it, to a new file that takes the place of whatever has its name.
    Full(Draft),
    /// A diff, in the same way.
    Alone(Draft),
    /// A diff, into the file of the last save.
    Merged(File),
}

fn output_failed(path: &Path) -> impl Fn(guest_mm::Error) -> Error {
    move |error| match error {
        guest_mm::Error::Output(cause) => file_call("write", path)(cause).into(),
        other => other.into(),
    }
}

impl Target {
    /// For a diff on `base`, if there is one.
    fn open(path: &Path, size: ByteSize, base: Option<&Base>, spare: &[FileId]) -> Result<Self, SnapshotError> {
        let failed = file_call("write", path);
        let draft = || {
            Draft::new(path, spare).and_then(|draft| draft.file.set_len(size.bytes()).map(|()| draft)).map_err(failed)
        };
        let Some(base) = base else { return draft().map(Self::Full) };
        let (earlier, about) = match broker::open::<File>(Request::Disk { path: path.into(), writable: true }) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return draft().map(Self::Alone),
            opened => opened.and_then(|file| file.metadata().map(|about| (file, about))).map_err(failed)?,
        };
        if about.len() == 0 || about.blocks() == 0 {
            return draft().map(Self::Alone);
        }
        if about.len() != size.bytes() || Stamp::of(&earlier).ok() != Some(base.stamp) {
            let flaw = "a diff would be merged into it, and it is not what the last save or the restore left: \
                        name that file or a new one, or make a full snapshot";
            return Err(unusable("memory file", path, flaw));
        }
        // A guest that runs from it must keep it as it is, and all of the memory is what a merge would give.
        let may_be_in_use =
            matches!(earlier.try_lock(), Err(TryLockError::WouldBlock)) || emulate::hides_locks(&earlier);
        if may_be_in_use && base.alone != Some(FileId::from(&about)) {
            draft().map(Self::Full)
        } else {
            Ok(Self::Merged(earlier))
        }
    }

    fn file(&self) -> &File {
        match self {
            Self::Full(Draft { file, .. }) | Self::Alone(Draft { file, .. }) | Self::Merged(file) => file,
        }
    }
}

impl Vm {
    /// Writes a snapshot. The VM is afterwards as it was before, also after an error.
    pub fn save(&self, request: &SnapshotCreate) -> Result<(), Error> {
        let (state_path, memory_path) = (&request.snapshot_path, &request.mem_file_path);
        if state_path == memory_path {
            return Err(
                SnapshotError::Refused("snapshot_path and mem_file_path are the same: name two files".into()).into()
            );
        }
        if !request.live && !request.pause && !self.is_paused() {
            return Err(Error::NotPaused);
        }
        let (mut history, mut spare) = (self.history()?, Vec::from_iter(self.disk_files().into_values()));
        let failed = |cause| Error::from(file_call("write", memory_path)(cause));
        let base = history.base.clone().filter(|_| request.snapshot_type == SnapshotType::Diff);
        let target = Target::open(memory_path, self.memory_file_size(), base.as_ref(), &spare)?;
        let (id, base) = (
            FileId::from(&target.file().metadata().map_err(failed)?),
            base.filter(|_| !matches!(target, Target::Full(_))),
        );
        spare.push(id);
        let state = Draft::new(state_path, &spare).map_err(file_call("write", state_path))?;

        let pace = if request.live { Pace::Live } else { Pace::Paused };
        let Frozen { moment, capture, hold } = self.freeze(&mut history, pace, Purpose::Save)?;
        let write = |file: &File| {
            let progress = self.report_progress(capture.size());
            let (kind, written) = match &base {
                Some(base) => {
                    (SnapshotType::Diff, capture.write_diff(file, &base.manifest, history.dirty.as_ref(), progress))
                }
                None => (SnapshotType::Full, capture.write(file, progress)),
            };
            drop(hold);
            let manifest = written.map_err(output_failed(memory_path))?;
            self.flush_disks()?;
            let written = (&state.file).write_all(&State::encode(&moment, kind, &manifest));
            written.and_then(|()| state.file.sync_all()).map_err(file_call("write", state_path))?;
            Ok::<_, Error>(manifest)
        };
        let is_alone = matches!(target, Target::Alone(_)) || base.as_ref().is_some_and(|base| base.alone == Some(id));
        let (manifest, memory) = match target {
            Target::Full(draft) | Target::Alone(draft) => {
                (write(&draft.file)?, draft.file.sync_all().map(|()| Some(draft)).map_err(failed)?)
            }
            Target::Merged(file) => {
                (memory_file::while_marked(&file, self.memory_file_size(), failed, || write(&file))?, None)
            }
        };
        // The state goes last. If this is cut short, a load finds it beside the old one.
        Draft::commit(memory.into_iter().chain([state]).collect()).map_err(file_call("finish", state_path))?;
        history.begin_at(Base { stamp: moment.stamp, manifest: manifest.into(), alone: is_alone.then_some(id) });
        Ok(())
    }

    /// Ends the recording that the restore began, writes the working set, and returns its size.
    pub fn save_working_set(&self, path: &Path) -> Result<ByteSize, Error> {
        let refusal = || SnapshotError::Refused("no working set is recorded: restore with record_working_set".into());
        let (stamp, failed) = (self.recorded_from.ok_or_else(refusal)?, file_call("write", path));
        let draft = Draft::new(path, &Vec::from_iter(self.disk_files().into_values())).map_err(failed)?;
        let size = self.space().finish_recording(&draft.file, stamp.tag()).map_err(output_failed(path))?;
        draft.file.sync_all().and_then(|()| Draft::commit(vec![draft])).map_err(failed)?;
        Ok(size)
    }
}
