//! `fork-disk`: from a disk in use to a clone's own, which is open.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use anyhow::Result;
use rustix::fs::sendfile;

use super::{Scratch, Versions};
use crate::bench::contents::{demand, sized};
use crate::bench::snapshots::milliseconds;
use crate::bench::{Better, Row, Sample, Settings, contest, disk};

/// The image has no holes to skip. Unlike `copy_file_range`, this call never shares blocks.
fn copy(settings: &Settings, image: &File, versions: &Versions) -> Result<Sample> {
    let (start, copy, mut done) = (Instant::now(), disk::file(settings)?, 0);
    while sendfile(&copy, image, Some(&mut done), 1 << 30)? > 0 {}
    let took = milliseconds(start);
    versions.check(|bytes, into| copy.read_exact_at(into, bytes.start)).map(|()| took)
}

pub(in crate::bench) fn rows(settings: &Settings, name: &str) -> Result<Vec<Row>> {
    let (scratch, versions) = (Scratch::new(settings)?, Versions(vec![0; sized(settings, 2048).pages as usize]));
    let ((base, view), mut dice) = (scratch.base(&versions)?, fastrand::Rng::with_seed(0));
    let fork = || {
        let ((folder, parent), mut versions) = (scratch.copy("parent", &base, &view)?, versions.clone());
        versions.scribble(&parent, &mut dice)?;
        let start = Instant::now();
        let sealed = parent.prepare_seal()?.seal()?;
        let (folder, clone) = scratch.copy("clone", &folder, &sealed)?;
        let took = milliseconds(start);
        versions.check_stack(&clone)?;
        Ok(folder.remove().map(|()| took)?)
    };
    let plain = || copy(settings, view.layers()[0].file(), &versions);
    let samples = contest(settings.repeat, vec![Box::new(fork), Box::new(plain)])?;
    let row = Row::new(name, settings.host_kind, 1, ("ms", Better::Lower), &samples[0]);
    Ok(vec![demand(settings, row.against([("a sparse copy", &samples[1])]), 50.0)])
}
