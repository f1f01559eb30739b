//! Makes a new disk of a view.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use crate::layer::is_same_file;
use crate::overlay::Top;
use crate::{Folder, Layer, LayerId, Name, Operation, PAGE, View, is_zeros};

/// Says whether `folder` has the very file now. Its name in `from` may be another's since a merge, or gone.
fn link(layer: &Layer, from: &Path, folder: &dyn Folder) -> bool {
    let (from, name) = (from.into(), layer.name);
    let is_linked = |found| is_same_file(&found, &layer.file).unwrap_or(false);
    name.is_sealed()
        && folder.apply(Operation::Link { from, name }).is_ok()
        && folder.get(Operation::Open(name)).is_ok_and(is_linked)
}

impl View {
    /// Of a view that has only a raw layer.
    fn copy_raw(&self, folder: &dyn Folder, name: Name, go_on: &dyn Fn() -> io::Result<()>) -> io::Result<Arc<Layer>> {
        let file = Arc::new(folder.get(Operation::Create(Name::Unfinished))?);
        file.set_len(self.bytes())?;
        self.compare_with_lowest(0, |offset, _, bytes| go_on().and_then(|()| write_sparsely(&file, offset, bytes)))?;
        folder.apply(Operation::Rename(Name::Unfinished, name))?;
        Ok(Layer::read(folder, name, file)?.0.into())
    }

    /// Gives `folder` its layers, which lie in `from`, and returns the view that it has there. A layer is linked, or else
    /// copied: from another file system, or if it has lost its name. `go_on` may end a copy with an error. Nothing is flushed.
    pub fn share(
        self: &Arc<Self>,
        from: &Path,
        folder: &dyn Folder,
        go_on: &dyn Fn() -> io::Result<()>,
    ) -> io::Result<Arc<Self>> {
        let share = |(place, layer): (usize, &Arc<Layer>)| match layer.name {
            _ if link(layer, from, folder) => Ok(layer.clone()),
            name @ Name::Raw(_) => self.lowest(1)?.copy_raw(folder, name, go_on),
            name => {
                let name = if name.is_sealed() { name } else { Name::Sealed(LayerId::random()?) };
                Ok(self.lowest(place + 1)?.rewrite_above(place, folder, (name, false), go_on)?.layers()[place].clone())
            }
        };
        let shared = self.layers().iter().enumerate().map(share).collect::<io::Result<Vec<_>>>()?;
        self.check_unchanged()?;
        let are_linked = self.layers().iter().zip(&shared).all(|(ours, theirs)| Arc::ptr_eq(ours, theirs));
        if are_linked { Ok(self.clone()) } else { Self::of(self.bytes(), shared).map(Arc::new) }
    }

    /// Makes a disk of `folder`, which has these layers, by giving it an empty private one. Returns that.
    pub fn add_top(&self, folder: &dyn Folder) -> io::Result<Arc<File>> {
        Ok(Top::create(folder.get(Operation::Create(Name::Top))?, self.bytes(), self.highest())?.file.clone())
    }
}

/// Cuts `bytes`, which start at a page boundary, into runs of pages. Each comes with its offset in them, and whether it is zeros.
pub fn runs_of_pages(bytes: &[u8]) -> impl Iterator<Item = (u64, &[u8], bool)> {
    let (mut pages, mut start) = (bytes.chunks(PAGE as usize).map(|page| (page.len(), is_zeros(page))).peekable(), 0);
    std::iter::from_fn(move || {
        let (first, are_zeros) = pages.next()?;
        let rest: usize = std::iter::from_fn(|| pages.next_if(|page| page.1 == are_zeros)).map(|page| page.0).sum();
        let run = (start as u64, &bytes[start..][..first + rest], are_zeros);
        start += first + rest;
        Some(run)
    })
}

/// Leaves out the pages that are zeros.
pub fn write_sparsely(to: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    runs_of_pages(bytes).filter(|run| !run.2).try_for_each(|(start, run, _)| to.write_all_at(run, offset + start))
}
