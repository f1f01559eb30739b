//! Opening the files that a configuration names.

use std::fs::File;
use std::path::Path;

use bellows_arch::{BootPlan, Kernel};
use bellows_devices::block::Disk;

use super::{BootSource, ConfigError, DriveConfig, VmConfig};
use crate::broker::{self, Request};

fn open(role: &'static str, path: &Path) -> Result<File, ConfigError> {
    broker::open(Request::Image(path.into())).map_err(|cause| ConfigError::File { role, path: path.into(), cause })
}

impl DriveConfig {
    /// Without a lock.
    pub(crate) fn open_file(&self) -> Result<File, ConfigError> {
        let request = Request::Disk { path: self.path_on_host.clone().into(), writable: !self.is_read_only };
        broker::open(request).map_err(self.refusal())
    }

    /// To see whether that is possible.
    pub(crate) fn open(&self) -> Result<Disk, ConfigError> {
        Disk::new(self.open_file()?).map_err(self.refusal())
    }

    pub(crate) fn refusal(&self) -> impl FnOnce(std::io::Error) -> ConfigError {
        |cause| {
            let may_read = !self.is_read_only && matches!(cause.raw_os_error(), Some(libc::EACCES | libc::EROFS));
            let fix = if may_read {
                "check its permissions, or make the drive read-only"
            } else {
                "check the path and its permissions"
            };
            ConfigError::Backend { what: format!("the disk {:?}", self.path_on_host), cause, fix }
        }
    }
}

impl BootSource {
    pub(crate) fn paths(&self) -> impl Iterator<Item = &Path> {
        [self.kernel_image_path.as_path()].into_iter().chain(self.initrd_path.as_deref())
    }

    /// Checks the images alone, whatever memory the guest will have.
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        self.plan(u64::MAX, Vec::new(), self.given_arguments()).map(drop)
    }

    /// Checks the images against `ram_bytes` of memory. `overlay` is appended to the initrd.
    fn plan(&self, ram_bytes: u64, overlay: Vec<u8>, command_line: &str) -> Result<BootPlan, ConfigError> {
        let path = &self.kernel_image_path;
        if path.as_os_str().is_empty() {
            return Err(ConfigError::Value("there is no kernel to boot: set kernel_image_path in boot-source".into()));
        }
        let kernel = Kernel::new(open("kernel", path)?).map_err(|flaw| ConfigError::Kernel(path.clone(), flaw))?;
        let initrd = self.initrd_path.as_ref().map(|path| open("initrd", path)).transpose()?;
        Ok(BootPlan::new(kernel, initrd, overlay, command_line, ram_bytes)?)
    }
}

impl VmConfig {
    /// Checks the values, and places the images.
    pub(crate) fn plan(&self, overlay: Vec<u8>) -> Result<BootPlan, ConfigError> {
        self.check_whole()?;
        self.boot_source.plan(self.boot_size().bytes(), overlay, &self.command_line())
    }
}
