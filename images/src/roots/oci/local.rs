//! An OCI layout or the output of `docker save`, as a folder or as an archive.

use std::fs::File;
use std::io::{Read, Take};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::archive::{Archive, inside};
use super::digest::Digest;
use super::documents::{self, Manifest, Saved};
use super::image::{Blob, Image, Store};
use crate::roots::cache::Cache;
use crate::roots::layers::headers::shown;
use crate::roots::limits;

const OCI_INDEX: &str = "index.json";
const DOCKER_INDEX: &str = "manifest.json";

pub enum Local {
    Folder(PathBuf),
    Archive(Archive),
}

/// Does not wait for the writer of a FIFO.
fn open_plain_file(path: &Path) -> Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    ensure!(file.metadata()?.is_file(), "it is not a regular file");
    Ok(file)
}

/// `tag` is a whole name, or the part after its colon.
fn is_called(names: &[String], tag: &str) -> bool {
    let whole = |name: &str| super::reference::parse(name).ok().map(|reference| reference.whole());
    let wanted = whole(tag);
    let has_tag = |name: &str| name.rsplit_once(':').is_some_and(|(_, last)| last == tag);
    names
        .iter()
        .any(|name| name == tag || has_tag(name) || (name.contains(':') && wanted.is_some() && whole(name) == wanted))
}

/// Keeps those that `tag` names. Several may stay if they have the same names, as one image's platforms do.
fn choose<T>(choices: &mut Vec<T>, tag: Option<&str>, names: impl Fn(&T) -> Vec<String>) -> Result<()> {
    ensure!(!choices.is_empty(), "it holds no image");
    let all = Vec::from_iter(choices.iter().flat_map(&names).take(16)).join(", ");
    let is_exact = |choice: &T| names(choice).iter().any(|name| Some(&**name) == tag);
    match tag {
        Some(_) if choices.iter().any(is_exact) => choices.retain(is_exact),
        Some(tag) => choices.retain(|choice| is_called(&names(choice), tag)),
        None => {}
    }
    let Some(first) = choices.first().map(&names) else { bail!("it has no such tag, only [{all}]") };
    ensure!(choices.iter().all(|choice| names(choice) == first), "it holds several images: add `:` and one of [{all}]");
    Ok(())
}

impl Local {
    pub fn is_layout(folder: &Path) -> bool {
        [OCI_INDEX, DOCKER_INDEX].iter().any(|name| folder.join(name).is_file())
    }

    pub fn archive(path: &Path, cache: &Cache) -> Result<Self> {
        Archive::new(open_plain_file(path)?, cache).map(Self::Archive)
    }

    fn has(&self, name: &str) -> bool {
        match self {
            Self::Folder(folder) => folder.join(name).exists(),
            Self::Archive(archive) => archive.has(name),
        }
    }

    fn file(&self, location: &str) -> Result<Take<File>> {
        let attempt = || match self {
            Self::Folder(folder) => {
                let file = open_plain_file(&folder.join(inside(location)?))?;
                let bytes = file.metadata()?.len();
                Ok(file.take(bytes))
            }
            Self::Archive(archive) => archive.open(location),
        };
        attempt().with_context(|| format!("cannot read {:?}", shown(location.as_bytes())))
    }

    fn index<T: serde::de::DeserializeOwned>(&self, name: &'static str) -> Result<T> {
        documents::read(self.file(name)?).and_then(|bytes| documents::parse(&bytes)).context(name)
    }

    pub fn image(&self, tag: Option<&str>) -> Result<Image> {
        // Docker's index may list platforms whose blobs it has not saved, so its own list comes first.
        if self.has(DOCKER_INDEX) {
            let mut images: Vec<Saved> = self.index(DOCKER_INDEX)?;
            choose(&mut images, tag, |image| image.repo_tags.clone().unwrap_or_default())?;
            ensure!(images.len() == 1, "it holds several images that no tag tells apart");
            let Saved { config, layers, .. } = images.remove(0);
            let layers =
                layers.into_iter().flatten().take(limits::LAYERS + 1).map(|location| self.saved_blob(location));
            return Image::new(self, &self.saved_blob(config)?, layers.collect::<Result<_>>()?);
        }
        ensure!(self.has(OCI_INDEX), "it has neither the {OCI_INDEX} of OCI nor the {DOCKER_INDEX} of `docker save`");
        let mut index: Manifest = self.index(OCI_INDEX)?;
        choose(index.manifests.get_or_insert_default(), tag, |image| image.names())?;
        Image::find(self, index)
    }

    /// A file that is named after its digest is held to it.
    fn saved_blob(&self, location: String) -> Result<Blob> {
        let name = location.strip_prefix("blobs/").unwrap_or(&location);
        let digest = match name.strip_suffix(".json") {
            Some(digits) => format!("sha256:{digits}"),
            None => name.replacen('/', ":", 1),
        };
        Ok(Blob { bytes: self.file(&location)?.limit(), digest: digest.try_into().ok(), location })
    }
}

impl Store for Local {
    fn manifest(&self, digest: &Digest) -> Result<Vec<u8>> {
        documents::read(self.file(&self.locate(digest))?)
    }

    fn locate(&self, digest: &Digest) -> String {
        let (algorithm, digits) = digest.parts();
        format!("blobs/{algorithm}/{digits}")
    }

    fn open(&self, location: &str) -> Result<Box<dyn Read + '_>> {
        Ok(Box::new(self.file(location)?))
    }
}
