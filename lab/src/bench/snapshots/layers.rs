//! `fork-ready` and `fork-again`: what a fork's layers of memory spare its clones and its parent.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use guest_mm::index::Design;
use guest_mm::{AddressSpace, ArenaId, Config, Layers, NewLayer, Pace, PageSet, Paging, Restore};
use vm_memory::{Bytes, GuestAddress};

use super::{Memory, config, demand, milliseconds, size, sized};
use crate::bench::{Better, Row, Sample, Settings, contest};
use crate::program::Span;
use crate::vcpus::mapped::memory_file;
use crate::vcpus::native;

struct Parent {
    ram: Span,
    config: Config,
    space: Arc<AddressSpace>,
}

impl Parent {
    fn new(ram: Span, index: Design) -> Result<Self> {
        let config = config(ram, index);
        let space = native::space(&config)?;
        if let Some(reason) = space.why_not_live() {
            bail!("there is no live copy here: {reason}");
        }
        space.fill(ram);
        Ok(Self { ram, config, space })
    }

    fn clone_from(&self, restore: Restore) -> Result<Arc<AddressSpace>> {
        let mut config = self.config.clone();
        (config.paging, config.restore) = (Some(Paging::SharedImage), Some(restore));
        native::space(&config)
    }

    /// What a clone's process would get for `layer`.
    fn restore_on(&self, layer: &mut NewLayer<'_>) -> Result<Restore> {
        let files = layer
            .share(bellows_confine::broker::reopen)?
            .iter()
            .map(|file| file.try_clone())
            .collect::<Result<_, _>>()?;
        let link = layer.add_clone()?;
        Ok(Restore::on_layers(layer.manifest().clone().into(), Layers::open(files, Some(link), &self.config.regions)?))
    }

    /// All of its memory is checked once the time is taken.
    fn time_reads(&self, clone: &AddressSpace, reads: &[Span], start: Instant) -> Result<Sample> {
        reads.iter().try_for_each(|&span| clone.check(span))?;
        let ready = milliseconds(start);
        clone.check(self.ram).map(|()| ready)
    }

    fn fork_and_read(&self, reads: &[Span]) -> Result<Sample> {
        let start = Instant::now();
        let mut layer = self.space.capture_layer(Pace::Live, &Layers::default(), &PageSet::default())?;
        let restore = self.restore_on(&mut layer)?;
        std::thread::scope(|scope| {
            let clone = scope.spawn(|| self.time_reads(&*self.clone_from(restore)?, reads, start));
            layer.write(|_| Ok(()), drop)?;
            let copied = milliseconds(start).value;
            Ok(clone.join().expect("no benchmark panics")?.with("copy_ms", copied))
        })
    }

    fn copy_and_read(&self, reads: &[Span]) -> Result<Sample> {
        let (start, image) = (Instant::now(), memory_file(size(self.ram))?);
        let manifest = self.space.capture(Pace::Live)?.write(&image, drop)?;
        self.time_reads(&*self.clone_from(Restore::new(manifest.into(), Some(image.into())))?, reads, start)
    }

    /// Until the layer is whole, and the parent's writes are free again.
    fn fork(&self, below: &Layers) -> Result<(Sample, Layers, Restore)> {
        let start = Instant::now();
        let dirty = self.space.take_dirty().unwrap_or_default();
        let mut layer = self.space.capture_layer(Pace::Live, below, &dirty)?;
        let restore = self.restore_on(&mut layer)?;
        let layers = layer.write(|_| Ok(()), drop)?;
        let copied = layers.size().saturating_sub(below.size()).mib() as f64;
        Ok((milliseconds(start).with("copied_mib", copied), layers, restore))
    }

    /// The first fork's sample, and the second's.
    fn fork_twice(&self) -> Result<[Sample; 2]> {
        self.space.track_dirty(true);
        let (first, layers, _) = self.fork(&Layers::default())?;
        let changed = scattered(self.ram, 1, self.ram.pages / 100);
        changed.iter().try_for_each(|page| flip(&self.space, page))?;
        let (second, layers, restore) = self.fork(&layers)?;
        ensure!(layers.depth() == 2, "the second fork has not built on the first");
        let clone = self.clone_from(restore)?;
        changed.iter().try_for_each(|page| flip(&clone, page).and_then(|()| flip(&self.space, page)))?;
        clone.check(self.ram).map(|()| [first, second])
    }
}

/// Inverts the first word of `page`. It writes as a device does, whose writes are logged without KVM.
pub(in crate::bench) fn flip(space: &AddressSpace, page: &Span) -> Result<()> {
    let word = space.words(page.start)[0].load(Relaxed);
    Ok(space.arena(ArenaId(0)).access().write_obj(!word, GuestAddress(page.start))?)
}

/// So many random pieces of `ram`, of so many `pages` each.
pub(in crate::bench) fn scattered(ram: Span, pages: u64, count: u64) -> Vec<Span> {
    let mut pieces = Vec::from_iter((0..ram.pages / pages).map(|piece| ram.part(piece * pages, pages)));
    fastrand::Rng::with_seed(0).shuffle(&mut pieces);
    pieces.truncate(count as usize);
    pieces
}

fn row(settings: &Settings, name: &str, ours: &[Sample]) -> Row {
    Row::new(name, settings.host_kind, 1, ("ms", Better::Lower), ours)
}

pub(in crate::bench) fn ready(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let parent = Parent::new(sized(settings, 2048), index)?;
    let row = |name: &str, piece: u64| {
        let reads = scattered(parent.ram, piece, sized(settings, 16).pages.div_ceil(piece));
        let (ours, plain) = (|| parent.fork_and_read(&reads), || parent.copy_and_read(&reads));
        let samples = contest(settings.repeat, vec![Box::new(ours), Box::new(plain)])?;
        anyhow::Ok(row(settings, name, &samples[0]).against([("copy, and then start", &samples[1])]))
    };
    Ok(vec![demand(settings, row(name, 256)?, 10.0), row(&format!("{name}/scattered"), 1)?])
}

pub(in crate::bench) fn again(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let parent = Parent::new(sized(settings, 2048), index)?;
    let pairs = (0..settings.repeat).map(|_| parent.fork_twice()).collect::<Result<Vec<_>>>()?;
    let (first, second): (Vec<_>, Vec<_>) = pairs.into_iter().map(|[first, second]| (first, second)).unzip();
    Ok(vec![demand(settings, row(settings, name, &second).against([("the first fork", &first)]), 10.0)])
}
