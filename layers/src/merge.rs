//! Keeps stacks shallow, by making one layer of several.

use std::io;
use std::sync::Arc;

use crate::{Folder, Name, Operation, Overlay, PAGE, View};

/// A disk with more layers is worth a merge. Its depth costs descriptors and space, and no time in a read.
pub const DEEP: usize = 8;
/// A disk with so many gets no further one before it has been merged.
pub const TOO_DEEP: usize = 16;

impl View {
    /// How many of its layers a merge leaves as they are. It takes a layer only together with at least half as much from above,
    /// so that a byte is copied a logarithmic number of times, and a large shared layer stays shared.
    fn layers_to_keep(&self) -> usize {
        let sizes = Vec::from_iter(self.layers().iter().map(|layer| layer.data_bytes + PAGE));
        let mut kept = (sizes.len() - 2).min(DEEP - 1);
        while kept > 0 && sizes[kept - 1] <= 2 * sizes[kept..].iter().sum::<u64>() {
            kept -= 1;
        }
        kept
    }

    /// The same disk, with one layer in `folder` for all but its lowest `kept`. `go_on` may end the work with an error.
    pub(crate) fn rewrite_above(
        &self,
        kept: usize,
        folder: &dyn Folder,
        (name, replaces): (Name, bool),
        go_on: &dyn Fn() -> io::Result<()>,
    ) -> io::Result<Arc<Self>> {
        let mut merged = Overlay::new(folder, self.lowest(kept)?.into())?;
        let written =
            self.compare_with_lowest(kept, |offset, old, new| go_on().and_then(|()| merged.change(offset, old, new)));
        written.and_then(|()| merged.seal_as(folder, name, replaces)).inspect_err(|_| {
            let _ = folder.apply(Operation::Remove(Name::Unfinished));
        })
    }

    /// The same disk with at most [`DEEP`] layers, of which it must have more. The new one takes the name of the highest in
    /// `folder`, and those that it replaces lose theirs. At each step the folder holds the same disk.
    pub fn merge(&self, folder: &dyn Folder, go_on: &dyn Fn() -> io::Result<()>) -> io::Result<Arc<Self>> {
        let (kept, layers) = (self.layers_to_keep(), self.layers());
        let (highest, replaced) = layers[kept..].split_last().expect("it is deep");
        let merged = self.rewrite_above(kept, folder, (highest.name, true), go_on)?;
        folder.apply(Operation::Flush)?;
        // One that stays only takes space.
        replaced.iter().for_each(|layer| _ = folder.apply(Operation::Remove(layer.name)));
        Ok(merged)
    }
}
