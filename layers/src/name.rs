//! The names that a disk's files can have. None leads out of its folder.

use std::str::FromStr;
use std::{fmt, io};

use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

/// Stands for what a disk holds, from one layer down. So a merged layer keeps the id of the highest that it replaces, and
/// the layers above it need no change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct LayerId(u64);

impl LayerId {
    /// One that no other layer has.
    pub fn random() -> io::Result<Self> {
        let mut bytes = [0; 8];
        getrandom(&mut bytes, GetRandomFlags::empty())?;
        Ok(Self(u64::from_le_bytes(bytes)))
    }
}

impl fmt::Display for LayerId {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(to, "{:016x}", self.0)
    }
}

impl FromStr for LayerId {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        u64::from_str_radix(text, 16).ok().map(Self).filter(|id| id.to_string() == text).ok_or(())
    }
}

/// Of a file in a disk's folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Name {
    /// The private layer.
    Top,
    /// The one that is about to take its place.
    NextTop,
    /// A sealed layer while it is written.
    Unfinished,
    /// A sealed layer.
    Sealed(LayerId),
    /// One that is a raw image, and so the lowest.
    Raw(LayerId),
}

impl Name {
    /// Whether nobody writes to the file.
    pub fn is_sealed(self) -> bool {
        self.format().is_some()
    }

    /// As QEMU calls that of a sealed layer.
    pub(crate) fn format(self) -> Option<&'static str> {
        match self {
            Self::Sealed(_) => Some("qcow2"),
            Self::Raw(_) => Some("raw"),
            _ => None,
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Top => to.write_str("top.qcow2"),
            Self::NextTop => to.write_str("top.partial"),
            Self::Unfinished => to.write_str("layer.partial"),
            Self::Sealed(id) => write!(to, "{id}.qcow2"),
            Self::Raw(id) => write!(to, "{id}.raw"),
        }
    }
}

impl FromStr for Name {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let id = text.split_once('.').and_then(|(stem, _)| stem.parse().ok());
        let sealed = id.into_iter().flat_map(|id| [Self::Sealed(id), Self::Raw(id)]);
        sealed.chain([Self::Top, Self::NextTop, Self::Unfinished]).find(|name| name.to_string() == text).ok_or(())
    }
}
