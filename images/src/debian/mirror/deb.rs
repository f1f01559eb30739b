//! Unpacks a package as `dpkg-deb --extract` does.

use std::io::Read;
use std::path::{Component, Path};

use anyhow::{Context, Result, bail, ensure};
use lzma_rust2::XzReader;

/// `into` must exist. It is never made anew, so that a signal's clean-up is final.
pub fn unpack(package: &[u8], into: &Path) -> Result<()> {
    let mut members = ar::Archive::new(package);
    while let Some(member) = members.next_entry().transpose()? {
        if member.header().identifier() == b"data.tar.xz" {
            return unpack_tar(XzReader::new(member, true), into);
        }
    }
    bail!("it has no data.tar.xz")
}

fn unpack_tar(tar: impl Read, into: &Path) -> Result<()> {
    for entry in tar::Archive::new(tar).entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        // `unpack_in` would skip or shorten such a path in silence. It does refuse to follow a link out of the folder.
        let is_inside = path.components().all(|part| matches!(part, Component::CurDir | Component::Normal(_)));
        ensure!(is_inside, "its entry {path:?} reaches outside its folder");
        entry.unpack_in(into).with_context(|| format!("cannot write its entry {path:?}"))?;
    }
    Ok(())
}
