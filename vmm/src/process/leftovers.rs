//! Files that are removed when the process ends.

use std::fs;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use crate::broker::{self, FileId};

/// Also held for good by whichever thread ends the process, so that only one does.
static LEFTOVERS: Mutex<Vec<Leftover>> = Mutex::new(Vec::new());

struct Leftover {
    path: PathBuf,
    /// The regular file that was made there, if one was.
    file: Option<FileId>,
}

fn regular_file(path: &Path) -> Option<FileId> {
    path.symlink_metadata().ok().filter(fs::Metadata::is_file).map(|about| FileId::from(&about))
}

impl Leftover {
    /// Somebody may have moved a file of their own there since.
    fn remove(&self) {
        if self.file.zip(regular_file(&self.path)).is_none_or(|(made, found)| made == found) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Creates a file such as a socket, and has it removed when the process ends.
pub(crate) fn create_temporary<T, E>(path: PathBuf, create: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    let mut leftovers = LEFTOVERS.lock();
    create().inspect(|_| leftovers.push(Leftover { file: regular_file(&path), path }))
}

/// The same for one that another process is about to create.
pub(crate) fn expect_temporary(path: PathBuf) {
    LEFTOVERS.lock().push(Leftover { path, file: None });
}

/// Removes such a file early.
pub(crate) fn remove_temporary(path: &Path) {
    LEFTOVERS.lock().extract_if(.., |leftover| leftover.path == path).for_each(|leftover| leftover.remove());
}

/// Lets such a file stay.
pub(crate) fn keep_temporary(path: &Path) {
    LEFTOVERS.lock().retain(|leftover| leftover.path != path);
}

/// Removes all of them, and lets no further one be made.
pub(crate) fn remove_all_temporary() {
    let leftovers = LEFTOVERS.lock();
    // A broker has taken the list over.
    if !broker::finish() {
        leftovers.iter().for_each(Leftover::remove);
    }
    std::mem::forget(leftovers);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_has_taken_the_place_of_ours_stays() {
        let folder = tempfile::tempdir().unwrap();
        let [kept, replaced, theirs] = ["kept", "replaced", "theirs"].map(|name| folder.path().join(name));
        let _open = [&kept, &replaced].map(|path| create_temporary(path.clone(), || fs::File::create(path)).unwrap());
        fs::write(&theirs, "data").and_then(|()| fs::rename(&theirs, &replaced)).unwrap();
        [&kept, &replaced].into_iter().for_each(|path| remove_temporary(path));
        assert!(!kept.exists() && fs::read(&replaced).unwrap() == b"data");
    }
}
