//! What the emulated host is made of: QEMU, a kernel with 9p and KVM, and an initrd.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bellows_confine::{folders, process};
use bellows_images::Archive;
use bellows_images::debian::{Apt, Suite};

/// The cache's entry. Its number changes with its contents.
const ENTRY: &str = "host-4";
const QEMU: [&str; 4] = ["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios"];
/// What the host needs, if its kernel does not have it built in.
const MODULES: [&str; 10] =
    ["virtio_pci", "virtio_console", "9pnet_virtio", "9p", "tun", "loop", "fuse", "crc32c_generic", "ext4", "kvm-amd"];

pub struct Assets {
    /// The folder that has `qemu`.
    pub(super) emulator: PathBuf,
    /// The one that has the kernel and its initrd.
    system: PathBuf,
}

impl Assets {
    pub fn are_cached() -> bool {
        folders::cache().is_ok_and(|cache| cache.join(ENTRY).exists())
    }

    /// Downloads them the first time. The kernel is that of `suite`, if there is one.
    pub fn prepare(suite: Option<&Suite>) -> Result<Self> {
        let advice = "cannot prepare the emulated host (use a machine with KVM, or Debian with a working apt)";
        let emulator = folders::cached(ENTRY, download).context(advice)?;
        let Some(suite) = suite else { return Ok(Self { system: emulator.clone(), emulator }) };
        let download = |folder: &Path, scratch: &Path| download_system(&Apt::for_suite(suite, scratch)?, folder);
        let system = folders::cached(&format!("{ENTRY}-{}", suite.name()), download)
            .with_context(|| format!("cannot get the kernel of Debian's {}", suite.name()))?;
        Ok(Self { emulator, system })
    }

    pub(super) fn kernel(&self) -> PathBuf {
        self.system.join("bzImage")
    }

    /// The initrd of a host whose relay is the program at `relay`.
    pub(super) fn initrd(&self, relay: &Path) -> Result<Vec<u8>> {
        let mut archive = Archive::default();
        archive.file("/init", include_bytes!("init.sh"));
        archive.file("/relay", relay.as_os_str().as_encoded_bytes());
        let base = fs::read(self.system.join("base.cpio"))
            .with_context(|| format!("{:?} is damaged (delete it)", self.system))?;
        Ok([base, archive.finish()].concat())
    }
}

fn download(folder: &Path, scratch: &Path) -> Result<()> {
    let apt = Apt::new(scratch)?;
    process::notice("preparing the emulated host, which is done once");
    apt.unpack_program("QEMU", &QEMU, &folder.join("qemu"))?;
    download_system(&apt, folder)
}

fn download_system(apt: &Apt, folder: &Path) -> Result<()> {
    // The cloud kernel has no 9p.
    let system = apt.unpack_system("amd64")?;
    fs::copy(system.bzimage()?, folder.join("bzImage"))?;
    let mut archive = Archive::default();
    archive.file("/bin/busybox", &fs::read(system.busybox()?)?);
    let mut modules = Vec::new();
    MODULES.into_iter().try_for_each(|name| system.gather(name, &mut modules))?;
    for (index, (name, module)) in modules.iter().enumerate() {
        archive.file(&format!("/modules/{index:02}-{name}.ko"), module);
    }
    Ok(fs::write(folder.join("base.cpio"), archive.finish())?)
}
