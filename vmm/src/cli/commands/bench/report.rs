//! The document as it grows, and its ways out. A row that fails keeps no other from running, and an
//! interruption loses no row that is done.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use bellows_confine::process::{self, Progress, Replacement, one_line};
use bellows_lab::bench::{Document, Row, TABLE_HEAD, html, table_notes};
use parking_lot::Mutex;

use crate::cli::{FAILED, print};
use crate::config::Index;

pub(super) struct Report {
    /// Taken by whoever finishes, so that nothing is written after that.
    document: Mutex<Option<Document>>,
    as_json: bool,
    page: Option<PathBuf>,
}

impl Report {
    pub(super) fn begin(document: Document, as_json: bool, page: Option<PathBuf>) -> Arc<Self> {
        if !as_json {
            print(format_args!("{}\n\n{TABLE_HEAD}", document.host));
        }
        let report = Arc::new(Self { document: Mutex::new(Some(document)), as_json, page });
        let kept = report.clone();
        process::intercept_signals(move |signal| {
            if signal != libc::SIGWINCH {
                kept.add_errors(vec!["interrupted".into()]);
                kept.finish().map(drop).unwrap_or_else(|error| process::notice(one_line(&*error)));
            }
            false
        });
        report
    }

    pub(super) fn add_errors(&self, errors: Vec<String>) {
        if let Some(document) = &mut *self.document.lock() {
            document.errors.extend(errors);
        }
    }

    pub(super) fn add(&self, what: &str, rows: Result<Vec<Row>>) {
        match rows {
            Ok(rows) => {
                if let Some(document) = &mut *self.document.lock() {
                    document.rows.extend(rows.iter().cloned());
                    // The last attempt reports a failure.
                    let _ = self.write_page(document);
                }
                rows.iter().filter(|_| !self.as_json).for_each(print);
            }
            Err(error) => {
                let error = format!("{what}: {}", one_line(&*error));
                process::notice(&error);
                self.add_errors(vec![error]);
            }
        }
    }

    pub(super) fn measure(&self, what: &str, work: impl FnOnce() -> Result<Vec<Row>>) {
        let progress = Progress::endless(what);
        let rows = work();
        drop(progress);
        self.add(what, rows);
    }

    /// For work that all runs on one index.
    pub(super) fn measure_on(&self, index: Index, what: &str, work: impl FnOnce() -> Result<Vec<Row>>) {
        self.measure(&format!("{what} on {index}"), || Ok(work()?.into_iter().map(|row| row.of(index)).collect()));
    }

    fn write_page(&self, document: &Document) -> Result<()> {
        let Some(path) = self.page.as_ref().filter(|_| !document.rows.is_empty()) else { return Ok(()) };
        replace(path, &html(document)?).with_context(|| format!("cannot write {path:?}"))
    }

    /// Returns the exit status.
    pub(super) fn finish(&self) -> Result<u8> {
        let Some(document) = &self.document.lock().take() else { return Ok(FAILED) };
        let written = self.write_page(document);
        if self.as_json {
            print(serde_json::to_string_pretty(document)?);
        } else if !document.rows.is_empty() {
            print(format_args!("\n{}", table_notes(&document.rows).join("\n")));
        }
        written.map(|()| if document.errors.is_empty() { 0 } else { FAILED })
    }
}

/// A write that fails leaves the earlier page whole. What a new file cannot stand in for is written in place:
/// a link, a device, another user's file, a mount, and a file in a closed folder.
fn replace(path: &Path, page: &str) -> io::Result<()> {
    let (old, in_place) = (path.symlink_metadata().ok(), || std::fs::write(path, page));
    let new = match Replacement::new(path, 0o666) {
        Err(error) if error.kind() != ErrorKind::StorageFull => return in_place(),
        other => other?,
    };
    if let Some(old) = old {
        let ours = new.file.metadata()?;
        if !old.is_file() || old.nlink() > 1 || (old.uid(), old.gid()) != (ours.uid(), ours.gid()) {
            return in_place();
        }
        new.file.set_permissions(old.permissions())?;
    }
    (&new.file).write_all(page.as_bytes())?;
    new.commit().or_else(|_| in_place())
}

/// Finds a mistake before the run and not after it, and leaves an earlier report as it is.
pub(super) fn check_writable(path: &Path) -> Result<()> {
    let tried = match File::create_new(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => File::options().append(true).open(path).map(drop),
        created => created.and_then(|_| std::fs::remove_file(path)),
    };
    tried.with_context(|| format!("cannot write {path:?}"))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_page_keeps_its_mode_and_its_other_names() {
        let folder = tempfile::tempdir().unwrap();
        let [page, link] = [&*"n".repeat(255), "link"].map(|name| folder.path().join(name));
        replace(&page, "first").and_then(|()| fs::set_permissions(&page, fs::Permissions::from_mode(0o666))).unwrap();
        replace(&page, "second").and_then(|()| fs::hard_link(&page, &link)).unwrap();
        replace(&page, "third").unwrap();
        assert_eq!((&*fs::read_to_string(link).unwrap(), page.metadata().unwrap().mode() & 0o777), ("third", 0o666));
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    }
}
