//! Gets Debian 12's packages straight from a mirror, with none of Debian's tools.
//!
//! Neither the mirror nor the connection is trusted. A built-in key signs each suite's `InRelease`, which has the
//! checksum of the suite's index, which has those of the packages.

mod deb;
mod http;
mod index;
mod keyring;

use std::fs;
use std::io;
use std::path::Path;

use anyhow::{Context, Result, bail};
use bellows_confine::process::Progress;
use lzma_rust2::XzReader;

use super::System;
use super::system::Source;
use http::{Address, Http};
use index::{Checksum, INDEX_FOLDER, INDEX_NAME, Package};
pub use keyring::Keyring;

pub const MIRROR_VARIABLE: &str = "BELLOWS_DEBIAN_MIRROR";
const DEFAULT_MIRROR: &str = "http://deb.debian.org/debian";
/// Linux 6.12 is in the second.
const SUITES: [&str; 2] = ["bookworm", "bookworm-security"];
/// Debian's are about 150 KiB.
const RELEASE_LIMIT: u64 = 8 << 20;

/// Where Debian's main archive and its security archive are.
pub struct Mirror {
    archives: [Address; 2],
    keyring: Keyring,
}

impl Mirror {
    /// The one that the environment names, if it does.
    pub(super) fn chosen() -> Result<Option<Self>> {
        let addresses = std::env::var_os(MIRROR_VARIABLE).filter(|addresses| !addresses.is_empty());
        let mirror = addresses.map(|addresses| Self::new(&addresses.to_string_lossy(), Keyring::debian()?));
        mirror.transpose().with_context(|| format!("{MIRROR_VARIABLE} is wrong"))
    }

    pub(super) fn debian() -> Result<Self> {
        Self::new(DEFAULT_MIRROR, Keyring::debian()?)
    }

    /// Takes the main archive's address, and after a space the security archive's, unless that only adds `-security`.
    pub fn new(addresses: &str, keyring: Keyring) -> Result<Self> {
        let addresses = addresses.split_whitespace().map(Address::parse).collect::<Result<Vec<_>>>()?;
        let archives = match &addresses[..] {
            [main] => [main.clone(), main.with_suffix("-security")],
            [main, security] => [main.clone(), security.clone()],
            _ => bail!("a mirror has one address or two"),
        };
        Ok(Self { archives, keyring })
    }

    /// Unpacks a kernel of a `flavour` such as `cloud-amd64`, and a static busybox. It leaves no thread running.
    pub fn unpack_system(&self, flavour: &str, scratch: &Path) -> Result<System> {
        let catalogue = self.read_indexes(Http::new(&self.archives)?)?;
        System::unpack(&catalogue, &format!("linux-image-6.12-{flavour}"), scratch.join("system"))
    }

    fn read_indexes(&self, http: Http) -> Result<Catalogue> {
        let progress = Progress::new("reading Debian's package lists");
        let mut indexes = Vec::new();
        for (done, (archive, suite)) in self.archives.iter().zip(SUITES).enumerate() {
            let report = |fraction| progress.set((done as f64 + fraction) / SUITES.len() as f64);
            indexes.push((archive.clone(), self.read_index(&http, archive, suite, report)?));
        }
        Ok(Catalogue { http, indexes })
    }

    fn read_index(&self, http: &Http, archive: &Address, suite: &str, report: impl Fn(f64)) -> Result<String> {
        let address = archive.with_suffix(&format!("/dists/{suite}/InRelease"));
        let release = http.get(&address, RELEASE_LIMIT, |_| ());
        let release =
            release.with_context(|| format!("cannot download {address} ({MIRROR_VARIABLE} sets the mirror)"))?;
        let checksum = self.keyring.verify(&release).and_then(|release| index::index_checksum(&release, suite));
        let checksum = checksum.with_context(|| format!("{address} is refused"))?;

        let folder = archive.with_suffix(&format!("/dists/{suite}/{INDEX_FOLDER}"));
        let get = |name| download(http, &folder.with_suffix(name), &checksum, &report);
        // The name by hash stays right while the mirror is being updated, but not every mirror has it.
        let (by_hash, by_name) = (format!("/by-hash/SHA256/{}", checksum.sha256), format!("/{INDEX_NAME}"));
        let packed = get(&by_hash).or_else(|_| get(&by_name))?;
        io::read_to_string(XzReader::new(&packed[..], true)).with_context(|| format!("cannot read {suite}'s index"))
    }
}

fn download(http: &Http, address: &Address, checksum: &Checksum, report: impl Fn(f64)) -> Result<Vec<u8>> {
    // One byte more shows that a file is too long.
    let content = http.get(address, checksum.bytes + 1, |bytes| report(bytes as f64 / checksum.bytes as f64));
    let content = content.with_context(|| format!("cannot download {address}"))?;
    checksum.check(&content).with_context(|| format!("{address} is refused"))?;
    Ok(content)
}

/// The verified indexes, each with its archive's address.
struct Catalogue {
    http: Http,
    indexes: Vec<(Address, String)>,
}

impl Catalogue {
    fn newest(&self, name: &str) -> Result<(&Address, Package<'_>)> {
        let indexes = self.indexes.iter();
        let all = indexes.flat_map(|(archive, index)| Package::find(index, name).map(move |found| (archive, found)));
        let newest = all.max_by(|(_, one), (_, other)| deb_version::compare_versions(one.version(), other.version()));
        newest.with_context(|| format!("the mirror has no package {name}"))
    }

    fn locate(&self, name: &str) -> Result<(Address, Checksum)> {
        let (archive, package) = self.newest(name)?;
        let (path, checksum) = package.file().with_context(|| format!("the index has no file or SHA-256 of {name}"))?;
        Ok((archive.with_suffix(&format!("/{path}")), checksum))
    }
}

impl Source for Catalogue {
    fn depends(&self, package: &str) -> Result<Vec<String>> {
        Ok(self.newest(package)?.1.depends())
    }

    fn unpack(&self, title: &str, packages: &[&str], into: &Path) -> Result<()> {
        let files = packages.iter().map(|name| self.locate(name)).collect::<Result<Vec<_>>>()?;
        let total: u64 = files.iter().map(|(_, checksum)| checksum.bytes).sum();
        let progress = Progress::new(title);
        let mut contents = Vec::<Vec<u8>>::new();
        for (address, checksum) in &files {
            let done: usize = contents.iter().map(Vec::len).sum();
            let report = |fraction| progress.set((done as f64 + fraction * checksum.bytes as f64) / total as f64);
            contents.push(download(&self.http, address, checksum, report)?);
        }
        drop(progress);

        let _progress = Progress::new("unpacking");
        fs::create_dir(into).with_context(|| format!("cannot create {into:?}"))?;
        let unpack = |(name, content)| deb::unpack(content, into).with_context(|| format!("cannot unpack {name}"));
        packages.iter().zip(contents.iter().map(Vec::as_slice)).try_for_each(unpack)
    }
}
