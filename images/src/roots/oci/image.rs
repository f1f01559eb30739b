//! One image: found from a manifest, checked, and written as a root.

use std::fs::File;
use std::io::{self, Read};

use anyhow::{Context, Result, bail, ensure};
use bellows_confine::process::Progress;

use super::digest::{Checked, Digest};
use super::documents::{self, Configuration, Descriptor, Manifest};
use crate::roots::Process;
use crate::roots::erofs::Writer;
use crate::roots::layers::{Layers, decompress};
use crate::roots::limits::{self, Budget};

/// How much more of a refused layer is read, to tell whether it is merely damaged.
const POST_MORTEM: u64 = 16 << 20;

/// A registry, a layout or an archive. Nothing that it gives has been checked.
pub trait Store {
    fn manifest(&self, digest: &Digest) -> Result<Vec<u8>>;
    /// What `open` takes for this blob.
    fn locate(&self, digest: &Digest) -> String;
    fn open(&self, location: &str) -> Result<Box<dyn Read + '_>>;
}

pub struct Blob {
    pub location: String,
    /// An old `docker save` has only those of the configuration.
    pub digest: Option<Digest>,
    pub bytes: u64,
}

impl Blob {
    fn described(store: &dyn Store, descriptor: Descriptor) -> Self {
        Self { location: store.locate(&descriptor.digest), digest: Some(descriptor.digest), bytes: descriptor.size }
    }

    fn read_document(&self, store: &dyn Store) -> Result<Vec<u8>> {
        documents::check_size(self.bytes)?;
        let bytes = documents::read(store.open(&self.location)?)?;
        self.digest.iter().try_for_each(|digest| digest.check(&bytes)).map(|()| bytes)
    }
}

struct Layer {
    blob: Blob,
    unpacked: Digest,
}

pub struct Image {
    /// The digest of the configuration, as in Docker. It covers the content of all layers.
    pub id: String,
    pub process: Process,
    layers: Vec<Layer>,
}

impl Image {
    /// `manifest` may also be an index.
    pub fn find(store: &dyn Store, mut manifest: Manifest) -> Result<Self> {
        for _ in 0..=limits::NESTED_INDEXES {
            let Some(choices) = manifest.manifests else {
                let config = manifest.config.context("its manifest is not that of a container image, or too old")?;
                let layers = manifest.layers.into_iter().flatten().map(|layer| Blob::described(store, layer));
                return Self::new(store, &Blob::described(store, config), layers.collect());
            };
            let Descriptor { digest, size, .. } = documents::for_this_platform(choices)?;
            let bytes = documents::check_size(size).and_then(|()| store.manifest(&digest));
            let checked = bytes.and_then(|bytes| digest.check(&bytes).and_then(|()| documents::parse(&bytes)));
            manifest = checked.with_context(|| format!("manifest {digest}"))?;
        }
        bail!("its indexes are nested deeper than the limit of {}", limits::NESTED_INDEXES)
    }

    pub fn new(store: &dyn Store, config: &Blob, blobs: Vec<Blob>) -> Result<Self> {
        ensure!(blobs.len() <= limits::LAYERS, "it has more layers than the limit of {}", limits::LAYERS);
        let mut budget = Budget::default();
        blobs.iter().try_for_each(|blob| budget.add_bytes(blob.bytes))?;
        let bytes = config.read_document(store).context("its configuration")?;
        let parts = documents::parse(&bytes).and_then(Configuration::into_parts);
        let (process, digests) = parts.context("its configuration")?;
        let (listed, expected) = (blobs.len(), digests.len());
        ensure!(listed == expected, "its manifest has {listed} layers, and its configuration {expected}");
        let layers = blobs.into_iter().zip(digests).map(|(blob, unpacked)| Layer { blob, unpacked }).collect();
        Ok(Self { id: Digest::of(&bytes).parts().1.into(), process, layers })
    }

    pub fn write(&self, store: &dyn Store, output: &File, progress: &Progress) -> Result<()> {
        let mut layers = Layers::new(Writer::new(output)?);
        let total = self.layers.iter().map(|layer| layer.blob.bytes).sum::<u64>().max(1);
        let mut done = 0;
        for (number, layer) in (1..).zip(&self.layers) {
            let title = format!("layer {number} of {}", self.layers.len());
            progress.say(title.clone());
            let report = |bytes| {
                done += bytes;
                progress.set(done as f64 / total as f64);
            };
            layer.apply(store, &mut layers, report).context(title)?;
        }
        layers.finish()
    }
}

impl Layer {
    fn apply(&self, store: &dyn Store, layers: &mut Layers, report: impl FnMut(u64)) -> Result<()> {
        let blob = Exact { reader: store.open(&self.blob.location)?, left: self.blob.bytes, report };
        let mut packed = Checked::new(blob, self.blob.digest.as_ref());
        let applied = decompress(&mut packed).and_then(|archive| {
            let mut archive = Checked::new(archive, Some(&self.unpacked));
            layers.apply(&mut archive)?;
            archive.finish().context("unpacked")
        });
        match io::copy(&mut packed.by_ref().take(POST_MORTEM), &mut io::sink()) {
            Ok(POST_MORTEM) | Err(_) if applied.is_err() => applied,
            rest => rest.map_err(Into::into).and_then(|_| packed.finish()).and(applied),
        }
    }
}

/// Fails unless there are just as many bytes as promised.
struct Exact<R, F> {
    reader: R,
    left: u64,
    report: F,
}

impl<R: Read, F: FnMut(u64)> Read for Exact<R, F> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let length = self.reader.read(into)?;
        if length == 0 && self.left > 0 && !into.is_empty() {
            return Err(io::Error::other(format!("it ends {} bytes early", self.left)));
        }
        let left = self.left.checked_sub(length as u64);
        self.left = left.ok_or_else(|| io::Error::other("it is longer than its manifest says"))?;
        (self.report)(length as u64);
        Ok(length)
    }
}
