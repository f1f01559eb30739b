//! What a suite's `InRelease` and `Packages` say. Nothing is read here before it has been verified.

use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use ring::digest::{SHA256, digest};

/// Below the suite's folder.
pub const INDEX_FOLDER: &str = "main/binary-amd64";
pub const INDEX_NAME: &str = "Packages.xz";

/// What a signature promises of a file.
pub struct Checksum {
    pub bytes: u64,
    pub sha256: String,
}

impl Checksum {
    fn parse(sha256: &str, bytes: &str) -> Option<Self> {
        Some(Self { bytes: bytes.parse().ok()?, sha256: sha256.into() })
    }

    pub fn check(&self, content: &[u8]) -> Result<()> {
        let (found, bytes) = (content.len() as u64, self.bytes);
        ensure!(found >= bytes, "it ends after {found} of {bytes} bytes");
        ensure!(found == bytes, "it is longer than the {bytes} bytes that Debian has signed");
        let found = hex::encode(digest(&SHA256, content));
        ensure!(found == self.sha256, "its SHA-256 is {found}, and Debian has signed {}", self.sha256);
        Ok(())
    }
}

/// The first line of a field.
fn field<'a>(paragraph: &'a str, name: &str) -> Option<&'a str> {
    paragraph.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
}

/// The checksum of the index of `suite`. An old release, or another suite's, has a good signature too.
pub fn index_checksum(release: &str, suite: &str) -> Result<Checksum> {
    let name = field(release, "Codename").context("it names no suite")?;
    ensure!(name == suite, "it is the release of {name}, not of {suite}");
    if let Some(end) = field(release, "Valid-Until") {
        let time = httpdate::parse_http_date(&end.replace("UTC", "GMT"));
        let time = time.with_context(|| format!("it is valid until {end:?}"))?;
        ensure!(
            SystemTime::now() <= time,
            "it expired on {end}: the mirror is stale, or this machine's clock is wrong"
        );
    }
    let wanted = format!("{INDEX_FOLDER}/{INDEX_NAME}");
    let files = release.lines().skip_while(|&line| line != "SHA256:").skip(1).take_while(|line| line.starts_with(' '));
    let mut files = files.map(|line| Vec::from_iter(line.split_whitespace()));
    let checksum = files.find_map(|words| match words[..] {
        [sha256, bytes, path] if path == wanted => Checksum::parse(sha256, bytes),
        _ => None,
    });
    checksum.with_context(|| format!("it has no SHA-256 of {wanted}"))
}

/// A paragraph of an index.
pub struct Package<'a>(&'a str);

impl<'a> Package<'a> {
    /// Each version of `name` that `index` has.
    pub fn find(index: &'a str, name: &str) -> impl Iterator<Item = Self> {
        index.split("\n\n").filter(move |paragraph| field(paragraph, "Package") == Some(name)).map(Self)
    }

    pub fn version(&self) -> &'a str {
        field(self.0, "Version").unwrap_or_default()
    }

    /// The names of what it needs, except where there is a choice.
    pub fn depends(&self) -> Vec<String> {
        let needs = field(self.0, "Depends").unwrap_or_default().split(',').filter(|need| !need.contains('|'));
        needs.filter_map(|need| need.split_whitespace().next()).map(String::from).collect()
    }

    /// Its path below the archive's address, and its checksum.
    pub fn file(&self) -> Option<(&'a str, Checksum)> {
        Some((field(self.0, "Filename")?, Checksum::parse(field(self.0, "SHA256")?, field(self.0, "Size")?)?))
    }
}
