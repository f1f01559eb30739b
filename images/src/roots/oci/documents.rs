//! The parts of an image's JSON that matter here, in OCI's form and in Docker's.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::digest::Digest;
use crate::roots::{Process, limits};

pub fn check_size(bytes: u64) -> Result<()> {
    ensure!(bytes <= limits::JSON, "it is larger than the limit of {} MiB", limits::JSON >> 20);
    Ok(())
}

pub fn read(document: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    document.take(limits::JSON + 1).read_to_end(&mut bytes)?;
    check_size(bytes.len() as u64).map(|()| bytes)
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    check_size(bytes.len() as u64)?;
    serde_json::from_slice(bytes).context("its JSON is wrong")
}

#[derive(Deserialize)]
pub struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

impl Descriptor {
    pub fn names(&self) -> Vec<String> {
        let keys = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];
        keys.into_iter().filter_map(|key| self.annotations.as_ref()?.get(key).cloned()).collect()
    }
}

#[derive(Deserialize)]
pub struct Platform {
    os: Option<String>,
    architecture: Option<String>,
    variant: Option<String>,
}

impl Platform {
    fn fits(&self) -> bool {
        let is = |field: &Option<String>, wanted| field.as_deref().is_none_or(|it| it.is_empty() || it == wanted);
        is(&self.os, "linux") && is(&self.architecture, "amd64")
    }

    fn name(&self) -> String {
        [&self.os, &self.architecture].map(|part| part.as_deref().unwrap_or("unknown")).join("/")
    }
}

/// Of the variants of amd64, it prefers the one that every CPU runs.
pub fn for_this_platform(mut choices: Vec<Descriptor>) -> Result<Descriptor> {
    let rank = |choice: &Descriptor| match &choice.platform {
        Some(platform) => platform.fits().then(|| (false, platform.variant.clone())),
        None => Some((true, None)),
    };
    match choices.iter().enumerate().filter_map(|(at, choice)| Some((rank(choice)?, at))).min() {
        Some((_, at)) => Ok(choices.swap_remove(at)),
        None if choices.is_empty() => bail!("its index is empty"),
        None => {
            let others = choices.iter().filter_map(|choice| Some(choice.platform.as_ref()?.name()));
            let others = Vec::from_iter(others.filter(|name| name != "unknown/unknown").take(16));
            bail!("it has no image for linux/amd64, only for {}", others.join(", "))
        }
    }
}

/// An index has `manifests`, and an image has the rest.
#[derive(Deserialize)]
pub struct Manifest {
    pub manifests: Option<Vec<Descriptor>>,
    pub config: Option<Descriptor>,
    pub layers: Option<Vec<Descriptor>>,
}

/// One image in the `manifest.json` of `docker save`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Saved {
    pub config: String,
    pub repo_tags: Option<Vec<String>>,
    pub layers: Option<Vec<String>>,
}

#[derive(Deserialize)]
pub struct Configuration {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Settings>,
    rootfs: Option<FileSystem>,
}

#[derive(Deserialize)]
struct FileSystem {
    diff_ids: Option<Vec<Digest>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Settings {
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
}

impl Configuration {
    /// With the digest of each layer's plain archive.
    pub fn into_parts(self) -> Result<(Process, Vec<Digest>)> {
        ensure!(self.platform.fits(), "it is for {}, not for linux/amd64", self.platform.name());
        let layers = self.rootfs.context("it is not that of a container image")?.diff_ids.unwrap_or_default();
        let settings = self.config.unwrap_or_default();
        let process = Process {
            entrypoint: settings.entrypoint.unwrap_or_default(),
            command: settings.cmd.unwrap_or_default(),
            environment: settings.env.into_iter().flatten().filter(|variable| variable.contains('=')).collect(),
            user: settings.user.filter(|user| !user.is_empty()),
            folder: settings.working_dir.filter(|folder| !folder.is_empty()),
        };
        Ok((process, layers))
    }
}
