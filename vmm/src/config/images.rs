//! Opening the files that a configuration names.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use bellows_arch::{BootPlan, Kernel};

use super::{BootSource, ConfigError, VmConfig};

/// What Firecracker passes when it is given no `boot_args`.
const DEFAULT_BOOT_ARGS: &str =
    "reboot=k panic=1 nomodule 8250.nr_uarts=0 i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce";

fn open(role: &'static str, path: &Path) -> Result<File, ConfigError> {
    // Opening a FIFO would wait for a writer.
    let opened = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).and_then(|file| {
        if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
    });
    opened.map_err(|cause| ConfigError::File { role, path: path.into(), cause })
}

impl BootSource {
    pub(crate) fn paths(&self) -> impl Iterator<Item = &Path> {
        [self.kernel_image_path.as_path()].into_iter().chain(self.initrd_path.as_deref())
    }

    /// Checks the images alone, whatever memory the guest will have.
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        self.plan(u64::MAX, Vec::new()).map(drop)
    }

    /// Checks the images against `ram_bytes` of memory. `overlay` is appended to the initrd.
    fn plan(&self, ram_bytes: u64, overlay: Vec<u8>) -> Result<BootPlan, ConfigError> {
        let path = &self.kernel_image_path;
        if path.as_os_str().is_empty() {
            return Err(ConfigError::Value("there is no kernel to boot: set kernel_image_path in boot-source".into()));
        }
        let kernel = Kernel::new(open("kernel", path)?).map_err(|flaw| ConfigError::Kernel(path.clone(), flaw))?;
        let initrd = self.initrd_path.as_ref().map(|path| open("initrd", path)).transpose()?;
        Ok(BootPlan::new(kernel, initrd, overlay, self.boot_args.as_deref().unwrap_or(DEFAULT_BOOT_ARGS), ram_bytes)?)
    }
}

impl VmConfig {
    /// Checks all that can be checked without KVM.
    pub(crate) fn plan(&self, overlay: Vec<u8>) -> Result<BootPlan, ConfigError> {
        self.check()?;
        self.boot_source.plan(self.boot_size().bytes(), overlay)
    }
}
