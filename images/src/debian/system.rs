//! A kernel with its modules, and a static busybox.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use bellows_confine::process::Progress;

use super::{Apt, output};

/// What has Debian's packages, and checks them.
pub(super) trait Source {
    /// The names of what `package` needs.
    fn depends(&self, package: &str) -> Result<Vec<String>>;

    /// Downloads just these packages, and unpacks them into a new folder.
    fn unpack(&self, title: &str, packages: &[&str], into: &Path) -> Result<()>;
}

/// The packages of one build of Linux.
#[derive(Debug, PartialEq, Eq)]
struct KernelPackages {
    release: String,
    names: Vec<String>,
}

impl KernelPackages {
    /// Those behind the package `meta`. From Debian 14 on `linux-image-RELEASE` is empty, and depends on the packages
    /// that have the files.
    fn resolve(meta: &str, needs: impl Fn(&str) -> Result<Vec<String>>) -> Result<Self> {
        let release = needs(meta)?.iter().find_map(|name| name.strip_prefix("linux-image-").map(String::from));
        let release = release.with_context(|| format!("Debian has no kernel {meta}"))?;
        let image = format!("linux-image-{release}");
        let parts = needs(&image)?.into_iter().filter(|name| name.ends_with(&release));
        Ok(Self { names: [image].into_iter().chain(parts).collect(), release })
    }
}

impl Apt {
    /// Unpacks a kernel of a `flavour` such as `cloud-amd64`, and a static busybox.
    pub fn unpack_system(&self, flavour: &str) -> Result<System> {
        let meta = format!("linux-image-{}{flavour}", if self.release.bookworm { "6.12-" } else { "" });
        System::unpack(self, &meta, self.folder.with_file_name("system"))
    }
}

/// Reads what `apt-cache depends` prints.
fn needs_in(table: &str) -> Vec<String> {
    table.lines().filter_map(|line| line.trim().strip_prefix("Depends: ")).map(String::from).collect()
}

impl Source for Apt {
    fn depends(&self, package: &str) -> Result<Vec<String>> {
        Ok(needs_in(&String::from_utf8(output(self.command("apt-cache").args(["depends", package]))?)?))
    }

    fn unpack(&self, title: &str, packages: &[&str], into: &Path) -> Result<()> {
        self.fetch(title, &[&["download"], packages].concat())?;
        let _progress = Progress::new("unpacking");
        self.unpack_downloads(into)
    }
}

/// An unpacked kernel and busybox.
pub struct System {
    root: PathBuf,
    pub release: String,
}

/// Linux takes `-` and `_` in a module's name for the same.
fn find(folder: &Path, name: &str) -> Option<PathBuf> {
    let is_it = |found: &str| found.replace('-', "_") == name.replace('-', "_");
    fs::read_dir(folder).ok()?.flatten().find_map(|entry| match entry.file_type().ok()? {
        kind if kind.is_dir() => find(&entry.path(), name),
        kind => (kind.is_file() && is_it(entry.file_name().to_str()?)).then(|| entry.path()),
    })
}

/// The modules that must be loaded before this one.
fn dependencies(module: &[u8]) -> Vec<String> {
    let listed = module.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(b"depends="));
    String::from_utf8_lossy(listed.unwrap_or_default()).split_terminator(',').map(String::from).collect()
}

impl System {
    /// Gets the kernel behind the package `meta`.
    pub(super) fn unpack(source: &impl Source, meta: &str, root: PathBuf) -> Result<Self> {
        let KernelPackages { release, names } = KernelPackages::resolve(meta, |name| source.depends(name))?;
        let packages = Vec::from_iter(["busybox-static"].into_iter().chain(names.iter().map(String::as_str)));
        source.unpack(&format!("downloading Linux {release} and busybox"), &packages, &root)?;
        Ok(Self { root, release })
    }

    pub fn bzimage(&self) -> Result<PathBuf> {
        let places = [format!("boot/vmlinuz-{}", self.release), format!("usr/lib/modules/{}/vmlinuz", self.release)];
        let found = places.into_iter().map(|place| self.root.join(place)).find(|path| path.exists());
        found.with_context(|| format!("the packages of Linux {} hold no kernel", self.release))
    }

    pub fn busybox(&self) -> Result<PathBuf> {
        let places = ["bin/busybox", "usr/bin/busybox"].map(|place| self.root.join(place));
        places.into_iter().find(|path| path.exists()).context("the busybox package holds no busybox")
    }

    pub fn run_busybox(&self, arguments: &[&std::ffi::OsStr]) -> Result<Vec<u8>> {
        output(Command::new(self.busybox()?).args(arguments))
    }

    /// A module's file, or `None` if it is built in.
    pub fn packed_module(&self, name: &str) -> Option<PathBuf> {
        find(&self.root, &format!("{name}.ko.xz"))
    }

    /// A module, uncompressed, or `None` if it is built in.
    pub fn module(&self, name: &str) -> Result<Option<Vec<u8>>> {
        match self.packed_module(name) {
            Some(path) => self.run_busybox(&["xzcat".as_ref(), path.as_ref()]).map(Some),
            None => Ok(find(&self.root, &format!("{name}.ko")).map(fs::read).transpose()?),
        }
    }

    /// Adds `name` to `modules`, after all that it needs and that they lack.
    pub fn gather(&self, name: &str, modules: &mut Vec<(String, Vec<u8>)>) -> Result<()> {
        if modules.iter().all(|(known, _)| known != name)
            && let Some(module) = self.module(name)?
        {
            dependencies(&module).iter().try_for_each(|needed| self.gather(needed, modules))?;
            modules.push((name.into(), module));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What `apt-cache depends` has printed, without most suggestions and conflicts.
    const TABLES: &str = "\
linux-image-6.12-cloud-amd64
  Depends: linux-image-6.12.122+deb12-cloud-amd64

linux-image-6.12.122+deb12-cloud-amd64
  PreDepends: linux-base
  Depends: kmod
 |Depends: initramfs-tools
  Depends: <linux-initramfs-tool>
    dracut
  Conflicts: linux-image-6.12.122+deb12-cloud-amd64-unsigned

linux-image-cloud-amd64
  Depends: linux-base-cloud-amd64
  Depends: linux-image-7.2.12+deb14-cloud-amd64

linux-image-7.2.12+deb14-cloud-amd64
  PreDepends: linux-base
 |Depends: dracut
 |Depends: initramfs-tools
  Depends: <linux-initramfs-tool>
    dracut
  Depends: linux-base-7.2.12+deb14-cloud-amd64
  Depends: linux-binary-7.2.12+deb14-cloud-amd64
  Depends: linux-modules-7.2.12+deb14-cloud-amd64
  Suggests: linux-doc-7.2";

    fn resolve(meta: &str) -> Result<KernelPackages> {
        let table = |name: &str| TABLES.split("\n\n").find(|table| table.lines().next() == Some(name));
        KernelPackages::resolve(meta, |name| Ok(needs_in(table(name).unwrap_or_default())))
    }

    #[test]
    fn a_kernel_is_one_package_in_debian_12_and_four_in_debian_14() {
        assert_eq!(resolve("linux-image-6.12-cloud-amd64").unwrap().names, ["linux-image-6.12.122+deb12-cloud-amd64"]);
        let release = "7.2.12+deb14-cloud-amd64";
        let names = ["image", "base", "binary", "modules"].map(|part| format!("linux-{part}-{release}")).into();
        assert_eq!(resolve("linux-image-cloud-amd64").unwrap(), KernelPackages { release: release.into(), names });
        assert_eq!(resolve("linux-image-none").unwrap_err().to_string(), "Debian has no kernel linux-image-none");
    }

    #[test]
    fn modules_come_once_and_after_what_they_need() {
        let folder = tempfile::tempdir().unwrap();
        for (name, needs) in [("kvm-amd", "kvm,built_in,irq_bypass"), ("kvm", "irq_bypass"), ("irq-bypass", "")] {
            fs::write(folder.path().join(format!("{name}.ko")), format!("\0name={name}\0depends={needs}\0")).unwrap();
        }
        let (system, mut modules) = (System { root: folder.path().into(), release: "7".into() }, Vec::new());
        system.gather("kvm-amd", &mut modules).unwrap();
        assert_eq!(Vec::from_iter(modules.iter().map(|module| &module.0)), ["irq_bypass", "kvm", "kvm-amd"]);
    }

    #[test]
    fn the_kernel_is_found_where_either_release_has_it() {
        for place in ["boot/vmlinuz-7", "usr/lib/modules/7/vmlinuz"] {
            let folder = tempfile::tempdir().unwrap();
            let (system, path) =
                (System { root: folder.path().into(), release: "7".into() }, folder.path().join(place));
            assert!(system.bzimage().is_err());
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, [])).unwrap();
            assert_eq!(system.bzimage().unwrap(), path);
        }
    }
}
