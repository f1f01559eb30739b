//! Makes a root from a container image, unless the cache has it.

mod archive;
mod credentials;
mod digest;
mod documents;
mod image;
mod local;
mod origin;
mod reference;
mod registry;

use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bellows_confine::process::Progress;
use oci_client::Reference;

use super::cache::{Cache, Source};
use super::stamp::{Stamp, Stamper};
use super::{Pull, Root};
use digest::Digest;
use image::{Image, Store};
use local::Local;
use origin::Origin;
pub use origin::whole_names;
use registry::Registry;

pub fn root(cache: &Cache, name: &OsStr, pull: Pull) -> Result<Root> {
    let origin = Origin::of(name)?;
    let name = origin.whole_name();
    match &origin {
        Origin::Registry(reference) => pulled(cache, reference, pull).with_context(|| format!("cannot pull {name}")),
        Origin::Local { path, tag } => {
            let root = match path.is_dir() {
                true => of_layout(cache, &name, path, tag.as_deref()),
                false => of_archive(cache, &name, path, tag.as_deref()),
            };
            root.with_context(|| format!("cannot read the image {name:?}"))
        }
    }
}

fn pulled(cache: &Cache, reference: &Reference, pull: Pull) -> Result<Root> {
    let name = reference.whole();
    let pinned = reference.digest().map(|digest| Digest::try_from(digest.to_owned())).transpose()?;
    if pull != Pull::Always {
        let known = match &pinned {
            Some(digest) => cache.records()?.into_iter().find(|record| record.source.stamp == digest.to_string()),
            None => cache.named(&name),
        };
        if let Some(record) = known {
            return Ok(cache.root(record));
        }
    }
    ensure!(pull != Pull::Never, "the cache does not have it, and `--pull never` forbids the download");
    let registry = Registry::connect(reference)?;
    let bytes = registry.top_manifest()?;
    let checked = pinned.iter().try_for_each(|digest| digest.check(&bytes));
    let manifest = checked.and_then(|()| documents::parse(&bytes)).context("its manifest")?;
    let source = Source { name, stamp: pinned.unwrap_or_else(|| Digest::of(&bytes)).to_string() };
    build(cache, source, &Image::find(&registry, manifest)?, &registry, "pulling")
}

/// Its few documents are read each time, and tell the image's ID.
fn of_layout(cache: &Cache, name: &str, path: &Path, tag: Option<&str>) -> Result<Root> {
    let layout = Local::Folder(path.into());
    let image = layout.image(tag)?;
    build(cache, Source { name: name.into(), stamp: image.id.clone() }, &image, &layout, "unpacking")
}

fn of_archive(cache: &Cache, name: &str, path: &Path, tag: Option<&str>) -> Result<Root> {
    let stamp = stamp_of(path)?;
    if let Some(known) = cache.named(name).filter(|known| known.source.stamp == stamp.text) {
        return Ok(cache.root(known));
    }
    stamp.settle();
    let archive = Local::archive(path, cache)?;
    build(cache, Source { name: name.into(), stamp: stamp.text }, &archive.image(tag)?, &archive, "unpacking")
}

fn stamp_of(file: &Path) -> Result<Stamp> {
    let mut stamper = Stamper::new();
    stamper.add_file(&file.metadata()?);
    Ok(stamper.finish())
}

fn build(cache: &Cache, source: Source, image: &Image, store: &dyn Store, verb: &str) -> Result<Root> {
    if let Some(root) = cache.share(&source, &image.id)? {
        return Ok(root);
    }
    let work = cache.begin(&source.name)?;
    if let Some(root) = cache.share(&source, &image.id)? {
        return Ok(root);
    }
    image.write(store, work.file(), &Progress::new(&format!("{verb} {}", source.name.escape_debug())))?;
    cache.publish(work, source, &image.id, image.process.clone())
}
