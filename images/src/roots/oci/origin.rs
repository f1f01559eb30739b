//! What the name of an image stands for.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bellows_confine::folders;
use oci_client::Reference;

use super::local::Local;
use super::reference;

pub enum Origin {
    Registry(Reference),
    Local { path: PathBuf, tag: Option<String> },
}

impl Origin {
    pub fn of(name: &OsStr) -> Result<Self> {
        let bytes = name.as_bytes();
        let is_path = matches!(bytes.first(), Some(b'.' | b'/'));
        // A project's folder often has the name of an image that it uses.
        let is_meant = |path: &Path| is_path || !path.is_dir() || Local::is_layout(path);
        let error = match Path::new(name).canonicalize() {
            Ok(path) if is_meant(&path) => return Ok(Self::Local { path, tag: None }),
            Ok(_) => ErrorKind::NotFound.into(),
            Err(error) => error,
        };
        for colon in (0..bytes.len()).rev().filter(|&at| bytes[at] == b':') {
            let Ok(path) = Path::new(OsStr::from_bytes(&bytes[..colon])).canonicalize() else { continue };
            if is_meant(&path) {
                return Ok(Self::Local { path, tag: Some(String::from_utf8_lossy(&bytes[colon + 1..]).into()) });
            }
        }
        ensure!(!is_path || error.kind() != ErrorKind::NotFound, "{name:?} does not exist");
        ensure!(!is_path, "cannot read {name:?}: {error}");
        let reference = reference::parse(&name.to_string_lossy());
        reference.map(Self::Registry).with_context(|| format!("{name:?} is neither a file nor a reference to an image"))
    }

    /// As the cache lists it.
    pub fn whole_name(&self) -> String {
        match self {
            Self::Registry(reference) => reference.whole(),
            Self::Local { path, tag: None } => path.to_string_lossy().into(),
            Self::Local { path, tag: Some(tag) } => format!("{}:{tag}", path.display()),
        }
    }
}

/// What the cache may call an image or a folder, even one that is gone, with the likeliest first.
pub fn whole_names(name: &str) -> Vec<String> {
    let present = Origin::of(name.as_ref()).ok().map(|origin| origin.whole_name());
    let reference = reference::parse(name).ok().map(|reference| Origin::Registry(reference).whole_name());
    let path = folders::absolute(name.trim_end_matches('/').as_ref()).to_string_lossy().into();
    [Some(name.into()), present, reference, Some(path)].into_iter().flatten().collect()
}
