//! Writing a snapshot's files, so that a failure at any point leaves the earlier ones whole.

use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use guest_mm::{ByteSize, Manifest, Pace};

use super::{SnapshotError, Stamp, State, copy_sparse, file_call, memory_file, unusable};
use crate::broker::{self, Draft, Request};
use crate::config::{SnapshotCreate, SnapshotType};
use crate::vm::{Base, Frozen, Purpose};
use crate::{Error, Vm};

/// Where the memory goes.
enum Target {
    /// A new file, which takes the place of whatever has its name.
    New(Draft),
    /// The file of the last save.
    Merged(File),
}

fn output_failed(path: &Path) -> impl Fn(guest_mm::Error) -> Error {
    move |error| match error {
        guest_mm::Error::Output(cause) => file_call("write", path)(cause).into(),
        other => other.into(),
    }
}

impl Target {
    /// For a diff on the snapshot that has the stamp `base`, if there is one.
    fn open(path: &Path, size: ByteSize, base: Option<Stamp>) -> Result<Self, SnapshotError> {
        let failed = file_call("write", path);
        let earlier = match base.map(|_| broker::open::<File>(Request::Disk { path: path.into(), writable: true })) {
            Some(Err(error)) if error.kind() == io::ErrorKind::NotFound => None,
            other => other.transpose().map_err(failed)?,
        };
        let has_data = |file: &File| file.metadata().is_ok_and(|it| it.len() > 0 && it.blocks() > 0);
        let Some(earlier) = earlier.filter(has_data) else {
            let draft = Draft::new(path).map_err(failed)?;
            return draft.file.set_len(size.bytes()).map(|()| Self::New(draft)).map_err(failed);
        };
        if earlier.metadata().map_err(failed)?.len() != size.bytes() || Stamp::of(&earlier).ok() != base {
            let flaw = "a diff would be merged into it, and it is not what the last save or the restore left: \
                        name that file or a new one, or make a full snapshot";
            return Err(unusable("memory file", path, flaw));
        }
        if !matches!(earlier.try_lock(), Err(TryLockError::WouldBlock)) {
            return Ok(Self::Merged(earlier));
        }
        // A guest runs from it, and keeps it as it is.
        let draft = Draft::new(path).map_err(failed)?;
        copy_sparse(&earlier, &draft.file).map(|()| Self::New(draft)).map_err(failed)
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
        let mut history = self.history()?;
        let base = history.base.clone().filter(|_| request.snapshot_type == SnapshotType::Diff);
        let state = Draft::new(state_path).map_err(file_call("write", state_path))?;
        let target = Target::open(memory_path, self.memory_file_size(), base.as_ref().map(|base| base.stamp))?;

        let pace = if request.live { Pace::Live } else { Pace::Paused };
        let Frozen { moment, capture, hold } = self.freeze(&mut history, pace, Purpose::Save)?;
        let write = |file: &File| {
            let (progress, nothing) = (self.report_progress(capture.size()), Manifest::default());
            let (manifest, dirty) =
                base.as_ref().map_or((&nothing, None), |base| (&base.manifest, history.dirty.as_ref()));
            let manifest = capture.write_diff(file, manifest, dirty, progress).map_err(output_failed(memory_path))?;
            drop(hold);
            self.flush_disks();
            let bytes =
                State::encode(&moment, base.as_ref().map_or(SnapshotType::Full, |_| SnapshotType::Diff), &manifest);
            (&state.file)
                .write_all(&bytes)
                .and_then(|()| state.file.sync_all())
                .map_err(file_call("write", state_path))?;
            Ok::<_, Error>(manifest)
        };
        let failed = |cause| Error::from(file_call("write", memory_path)(cause));
        let (manifest, memory) = match target {
            Target::New(draft) => (write(&draft.file)?, draft.file.sync_all().map(|()| Some(draft)).map_err(failed)?),
            Target::Merged(file) => {
                (memory_file::while_marked(&file, self.memory_file_size(), failed, || write(&file))?, None)
            }
        };
        // The state goes last. If this is cut short, a load finds it beside the old one.
        Draft::commit(memory.into_iter().chain([state]).collect()).map_err(file_call("finish", state_path))?;
        history.begin_at(Base { stamp: moment.stamp, manifest: manifest.into() });
        Ok(())
    }

    /// Ends the recording that the restore began, writes the working set, and returns its size.
    pub fn save_working_set(&self, path: &Path) -> Result<ByteSize, Error> {
        let refusal = || SnapshotError::Refused("no working set is recorded: restore with record_working_set".into());
        let (stamp, failed) = (self.recorded_from.ok_or_else(refusal)?, file_call("write", path));
        let draft = Draft::new(path).map_err(failed)?;
        let size = self.space().finish_recording(&draft.file, stamp.tag()).map_err(output_failed(path))?;
        draft.file.sync_all().and_then(|()| Draft::commit(vec![draft])).map_err(failed)?;
        Ok(size)
    }
}
