//! Opens a kernel and an initrd, and places them.

use bellows_arch::{BootPlan, Kernel};

use super::Resources;
use crate::config::{BootSource, ConfigError, VmConfig};

impl BootSource {
    /// Checks the images alone, whatever memory the guest will have.
    pub(crate) fn check(&self, resources: &dyn Resources) -> Result<(), ConfigError> {
        self.plan(resources, u64::MAX, Vec::new(), self.given_arguments()).map(drop)
    }

    /// Checks the images against `ram_bytes` of memory. `overlay` is appended to the initrd.
    fn plan(
        &self,
        resources: &dyn Resources,
        ram_bytes: u64,
        overlay: Vec<u8>,
        command_line: &str,
    ) -> Result<BootPlan, ConfigError> {
        let path = &self.kernel_image_path;
        if path.as_os_str().is_empty() {
            return Err(ConfigError::Value("there is no kernel to boot: set kernel_image_path in boot-source".into()));
        }
        let kernel =
            Kernel::new(resources.image("kernel", path)?).map_err(|flaw| ConfigError::Kernel(path.clone(), flaw))?;
        let initrd = self.initrd_path.as_ref().map(|path| resources.image("initrd", path)).transpose()?;
        Ok(BootPlan::new(kernel, initrd, overlay, command_line, ram_bytes)?)
    }
}

impl VmConfig {
    /// Checks the values, and places the images.
    pub(crate) fn plan(&self, resources: &dyn Resources, overlay: Vec<u8>) -> Result<BootPlan, ConfigError> {
        self.check_whole()?;
        self.boot_source.plan(resources, self.boot_size().bytes(), overlay, &self.command_line())
    }
}
