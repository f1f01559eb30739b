//! Opens the image that a drive names.

use std::fs::File;

use bellows_confine::broker::{self, Request};
use bellows_devices::block::Disk;

use crate::config::{ConfigError, DriveConfig};

impl DriveConfig {
    /// Without a lock.
    pub(crate) fn open_file(&self) -> Result<File, ConfigError> {
        let request = Request::Disk { path: self.path_on_host.clone().into(), writable: !self.is_read_only };
        broker::open(request).map_err(self.refusal())
    }

    /// To see whether that is possible.
    pub(crate) fn check_image(&self) -> Result<(), ConfigError> {
        let file = self.open_file()?;
        let is_layered = file.metadata().is_ok_and(|about| about.is_dir());
        if is_layered { Ok(()) } else { Disk::new(file).map(drop).map_err(self.refusal()) }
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
