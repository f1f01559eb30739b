//! `disk/layered`: a guest's requests to a private layer over eight shared ones, beside the same to a raw image.
//!
//! Each run has a new private layer, so nearly every write allocates. All files are in the host's cache, where the layers'
//! own costs show most. Writes are timed until their flush has ended.

use std::cell::RefCell;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use bellows_devices::block::{Disk, Medium};
use bellows_layers::{DEEP, PAGE};
use guest_mm::index::Design;
use guest_mm::{AddressSpace, ByteSize, RegionKind};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};
use vm_memory::{Bytes, GuestAddress};

use super::driver::{DATA, Driver};
use super::{MIB, Scratch, Versions};
use crate::bench::contents::{Memory, demand, sized};
use crate::bench::{Better, Row, Sample, Settings, contest, disk};
use crate::program::Span;
use crate::vcpus::native;

struct Work {
    name: &'static str,
    writes: bool,
    places: Vec<Range<u64>>,
}

impl Work {
    /// Each moves an eighth of a disk of so many bytes.
    fn all(bytes: u64) -> [Self; 4] {
        let mut pages = Vec::from_iter((0..bytes).step_by(PAGE as usize).map(|start| start..start + PAGE));
        fastrand::Rng::with_seed(1).shuffle(&mut pages);
        pages.truncate(pages.len() / 8);
        let pieces = Vec::from_iter((0..bytes / 8).step_by(MIB as usize).map(|start| start..start + MIB));
        [
            ("random-read", false, &pages),
            ("random-write", true, &pages),
            ("read", false, &pieces),
            ("write", true, &pieces),
        ]
        .map(|(name, writes, places)| Self { name, writes, places: places.clone() })
    }

    /// Each with where its data lies in the guest.
    fn buffers(&self) -> impl Iterator<Item = (Range<u64>, GuestAddress)> {
        let size = self.places[0].end - self.places[0].start;
        self.places.iter().cloned().zip((DATA..).step_by(size as usize).map(GuestAddress))
    }

    /// In MiB/s. `versions` are those of `disk`.
    fn run(
        &self,
        settings: &Settings,
        space: &Arc<AddressSpace>,
        disk: Disk,
        versions: &mut Versions,
    ) -> Result<Sample> {
        let (mut driver, memory) = (Driver::new(space, disk)?, space.host_memory());
        for (place, at) in self.buffers() {
            let bytes = if self.writes { versions.advance(place) } else { vec![0; (place.end - place.start) as usize] };
            memory.write_slice(&bytes, at)?;
        }
        driver.flush()?;
        if self.writes {
            disk::touch_free_pages(settings, ByteSize::new(versions.bytes() / 4))?;
        }
        let (start, mib) = (Instant::now(), (versions.bytes() / 8 / MIB) as f64);
        driver.run(if self.writes { VIRTIO_BLK_T_OUT } else { VIRTIO_BLK_T_IN }, !self.writes, &self.places)?;
        let answered = mib / start.elapsed().as_secs_f64();
        if self.writes {
            driver.flush()?;
            return Ok(Sample::from(mib / start.elapsed().as_secs_f64()).with("before_flush", answered));
        }
        for (place, at) in self.buffers() {
            let mut found = vec![0; (place.end - place.start) as usize];
            memory.read_slice(&mut found, at)?;
            ensure!(found == versions.content(place.clone()), "the guest has read wrong data at {:#x}", place.start);
        }
        Ok(answered.into())
    }
}

pub(in crate::bench) fn rows(settings: &Settings, name: &str) -> Result<Vec<Row>> {
    let (scratch, mut versions) = (Scratch::new(settings)?, Versions(vec![0; sized(settings, 2048).pages as usize]));
    let ((base, view), mut dice) = (scratch.base(&versions)?, fastrand::Rng::with_seed(0));
    let (folder, stack) = scratch.copy("shared", &base, &view)?;
    while stack.sealed().layers().len() < DEEP {
        versions.scribble(&stack, &mut dice)?;
        stack.prepare_seal()?.seal()?;
    }
    let (view, image, images_versions) = (stack.sealed(), disk::file(settings)?, RefCell::new(versions.clone()));
    versions.write_all(&image)?;
    let ram = Span::of((DATA + versions.bytes() / 8) / PAGE);
    let space = native::space(&native::config([(ram, RegionKind::Ram)], 1, Design::default().into()))?;
    space.fill(ram);

    let row = |work: Work| {
        let layered = || {
            let ((folder, stack), mut versions) = (scratch.copy("private", &folder, &view)?, versions.clone());
            let (stack, handle) = (Arc::new(stack), std::fs::File::open(&folder.0)?.into());
            let sample = work.run(settings, &space, Disk::on(Medium::Stack(stack.clone()), handle)?, &mut versions)?;
            work.writes.then(|| versions.check_stack(&stack)).transpose().map(|_| sample)
        };
        let raw = || {
            let versions = &mut *images_versions.borrow_mut();
            let sample = work.run(settings, &space, Disk::new(image.try_clone()?)?, versions)?;
            work.writes
                .then(|| versions.check(|bytes, into| image.read_exact_at(into, bytes.start)))
                .transpose()
                .map(|_| sample)
        };
        let samples = contest(settings.repeat, vec![Box::new(layered), Box::new(raw)])?;
        let row =
            Row::new(&format!("{name}-{}", work.name), settings.host_kind, 1, ("MiB/s", Better::Higher), &samples[0]);
        anyhow::Ok(row.against([("a raw image", &samples[1])]))
    };
    let each = Work::all(versions.bytes()).into_iter().map(row).collect::<Result<Vec<_>>>()?;
    let worst = each.iter().min_by(|one, other| one.ratio.partial_cmp(&other.ratio).expect("ratios are finite"));
    let worst = Row { name: name.into(), ..worst.expect("there are four").clone() };
    Ok([demand(settings, worst, 0.8)].into_iter().chain(each).collect())
}
