//! Chooses between this machine's apt and a mirror.

use std::path::Path;

use anyhow::{Result, anyhow};

use super::{Apt, MIRROR_VARIABLE, Mirror, Release, System, host_codename};

/// Where the default guest's packages come from.
pub enum Origin {
    /// Only apt knows the mirror, the proxy and the credentials of a Debian machine.
    Apt(Release),
    Mirror(Box<Mirror>),
}

impl Origin {
    /// It downloads nothing. A Debian whose apt does not work is an error, and no reason to go round its settings.
    pub fn detect() -> Result<Self> {
        match (Mirror::chosen()?, host_codename()) {
            (Some(mirror), _) => Ok(Self::Mirror(mirror.into())),
            (None, None) => Ok(Self::Mirror(Mirror::debian()?.into())),
            (None, Some(_)) => Release::detect()
                .map(Self::Apt)
                .map_err(|error| anyhow!("{error:#} (set {MIRROR_VARIABLE} to do without apt)")),
        }
    }

    /// Unpacks a kernel of a `flavour` such as `cloud-amd64`, and a static busybox.
    pub fn unpack_system(self, flavour: &str, scratch: &Path) -> Result<System> {
        match self {
            Self::Apt(release) => Apt::of(release, "", scratch)?.unpack_system(flavour),
            Self::Mirror(mirror) => mirror.unpack_system(flavour, scratch),
        }
    }
}
