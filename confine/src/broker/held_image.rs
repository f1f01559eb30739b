//! Gives a snapshot the image of a read-only pmem device, from the descriptor that the monitor has of it.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, OFlags, fcntl_getfl, linkat};

use super::{commit, drafts};
use crate::files;

/// How the name of such a file starts.
pub const PREFIX: &str = "pmem.";

/// It replaces what has the name `path`, which is made from the image's digest. An image that nobody may write to is shared.
pub(super) fn hold(mut image: &File, path: &Path) -> io::Result<()> {
    let about = image.metadata()?;
    let is_named_so = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(PREFIX.as_bytes()));
    if !is_named_so || !about.is_file() || fcntl_getfl(image)?.intersects(OFlags::WRONLY | OFlags::RDWR) {
        return Err(io::Error::other("it is no read-only image"));
    }
    if drafts::has_name(image, path) {
        return Ok(());
    }
    let (mut draft, own_name) = (tempfile::Builder::new(), format!("/proc/self/fd/{}", image.as_raw_fd()));
    let (draft, folder) = (draft.prefix(PREFIX).suffix(".partial"), files::folder(path));
    let link = |name: &Path| Ok(linkat(CWD, &own_name, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
    let draft = match about.permissions().readonly().then(|| draft.make_in(folder, link)) {
        Some(Ok(linked)) => linked.into_temp_path(),
        // It lies on another file system, or has no name any more.
        _ => {
            let mut copy = draft.permissions(PermissionsExt::from_mode(0o444)).tempfile_in(folder)?;
            image.rewind().and_then(|()| io::copy(&mut image, copy.as_file_mut()))?;
            copy.as_file().sync_all().map(|()| copy.into_temp_path())?
        }
    };
    image.sync_data().and_then(|()| Ok(draft.persist(path)?)).and_then(|()| commit::flush_folder(path))
}
