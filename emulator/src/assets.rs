//! What the emulated host is made of: QEMU, a kernel with 9p and KVM, and an initrd.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bellows_confine::{folders, process};
use bellows_images::Archive;
use bellows_images::debian::Apt;

/// The cache's entry. Its number changes with its contents.
const ENTRY: &str = "host-2";
const QEMU: [&str; 4] = ["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios"];
/// In the order in which they load.
const MODULES: [&str; 11] =
    ["virtio_pci", "netfs", "9pnet", "9pnet_virtio", "9p", "tun", "loop", "irqbypass", "kvm", "ccp", "kvm-amd"];

pub struct Assets(pub(super) PathBuf);

impl Assets {
    pub fn are_cached() -> bool {
        folders::cache().is_ok_and(|cache| cache.join(ENTRY).exists())
    }

    /// Downloads them the first time.
    pub fn prepare() -> Result<Self> {
        let advice = "cannot prepare the emulated host (use a machine with KVM, or Debian with a working apt)";
        folders::cached(ENTRY, download).map(Self).context(advice)
    }

    /// The initrd of a host whose relay is the program at `relay`.
    pub(super) fn initrd(&self, relay: &Path) -> Result<Vec<u8>> {
        let mut archive = Archive::default();
        archive.file("/init", include_bytes!("init.sh"));
        archive.file("/relay", relay.as_os_str().as_encoded_bytes());
        let base =
            fs::read(self.0.join("base.cpio")).with_context(|| format!("{:?} is damaged (delete it)", self.0))?;
        Ok([base, archive.finish()].concat())
    }
}

fn download(folder: &Path, scratch: &Path) -> Result<()> {
    let apt = Apt::new(scratch)?;
    process::notice("preparing the emulated host, which is done once");
    apt.unpack_program("QEMU", &QEMU, &folder.join("qemu"))?;
    // The cloud kernel has no 9p.
    let system = apt.unpack_system("amd64")?;
    fs::copy(system.bzimage()?, folder.join("bzImage"))?;
    let mut archive = Archive::default();
    archive.file("/bin/busybox", &fs::read(system.busybox()?)?);
    for (index, name) in MODULES.into_iter().enumerate() {
        if let Some(module) = system.module(name)? {
            archive.file(&format!("/modules/{index:02}-{name}.ko"), &module);
        }
    }
    Ok(fs::write(folder.join("base.cpio"), archive.finish())?)
}
