//! The digest of a layered disk, at the cost of what has changed since one that is known.
//!
//! Sealed layers do not change, so nothing is read while the guest writes, or in a pause.

use std::io;

use bellows_confine::broker::checked::Version;
use bellows_layers::{Name, View};
use parking_lot::Mutex;

use super::digest::{self, Digest};

/// Its number changes with the digest, or with the way that it is stored.
const TOPIC: &str = "disk layers 1";

/// For each layer, from the lowest on, as far as their times prove anything.
fn versions(view: &View) -> Vec<Version> {
    view.layers().iter().map_while(|layer| Version::of_layer(layer.file())).collect()
}

/// A record lies with the highest of its layers, and holds only for as long as all of them stay as they are.
fn heading(versions: &[Version]) -> Vec<u8> {
    format!("{versions:?}").into_bytes()
}

/// The most of a view's layers for which an earlier process has left the sum, and that.
fn recall(view: &View) -> Option<(usize, u64)> {
    let versions = versions(view);
    (1..=versions.len()).rev().find_map(|count| {
        let record = versions[count - 1].recall(TOPIC)?;
        Some((count, u64::from_be_bytes(record.strip_prefix(&*heading(&versions[..count]))?.try_into().ok()?)))
    })
}

/// Spares whoever opens these layers a pass.
pub(super) fn remember(view: &View, digest: Digest) {
    let versions = versions(view);
    if let Some(highest) =
        versions.last().filter(|_| versions.len() == view.layers().len() && view.check_unchanged().is_ok())
    {
        highest.remember(TOPIC, &[heading(&versions), digest.sum.into()].concat());
    }
}

/// From the `sum` of the lowest `count` layers.
fn carry_up(view: &View, (count, mut sum): (usize, u64), go_on: &dyn Fn() -> io::Result<()>) -> io::Result<Digest> {
    if count < view.layers().len() {
        view.compare_with_lowest(count, |offset, old, new| {
            sum =
                sum.wrapping_sub(old.map_or(0, |old| digest::sum(offset, old))).wrapping_add(digest::sum(offset, new));
            go_on()
        })?;
    }
    view.check_unchanged()?;
    let digest = Digest { bytes: view.bytes(), sum: sum.to_be_bytes() };
    if count < view.layers().len() {
        remember(view, digest);
    }
    Ok(digest)
}

/// Reads all of it, whatever is known.
pub(crate) fn read_all(view: &View) -> io::Result<Digest> {
    carry_up(view, (0, 0), &|| Ok(()))
}

/// What one process knows, which may have no cache: the sum of the disk as it was when a layer was sealed.
#[derive(Default)]
pub(super) struct LayerSums(Mutex<Option<(Name, u64)>>);

impl LayerSums {
    fn known(&self, view: &View) -> Option<(usize, u64)> {
        let own = *self.0.lock();
        let place = |(name, sum)| Some((view.layers().iter().position(|layer| layer.name() == name)? + 1, sum));
        own.and_then(place).max(recall(view))
    }

    pub(super) fn note(&self, view: &View, digest: Digest) {
        remember(view, digest);
        self.keep(view, digest);
    }

    fn keep(&self, view: &View, digest: Digest) {
        *self.0.lock() = view.highest().map(|name| (name, u64::from_be_bytes(digest.sum)));
    }

    pub(super) fn of(&self, view: &View) -> io::Result<Digest> {
        carry_up(view, self.known(view).unwrap_or_default(), &|| Ok(())).inspect(|&digest| self.keep(view, digest))
    }

    /// `None` if that would take a pass over all of the disk.
    pub(super) fn if_cheap(&self, view: &View, go_on: &dyn Fn() -> io::Result<()>) -> io::Result<Option<Digest>> {
        self.known(view)
            .map(|known| carry_up(view, known, go_on).inspect(|&digest| self.keep(view, digest)))
            .transpose()
    }
}
