//! The one place that opens `/dev/kvm`.
//!
//! A machine without hardware virtualization may still have the device, with a software back end
//! that expects a guest kernel of its own. Running an ordinary guest there can take the host down.

use std::arch::x86_64::__cpuid;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::sync::LazyLock;

use kvm_ioctls::Kvm;

/// For confinement, which must leave the gate its way.
pub(crate) const DEVICE: &str = "/dev/kvm";

/// Where guests run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Host {
    /// This machine if its processor shows vmx or svm, and else the emulated host
    #[default]
    Auto,
    /// This machine's /dev/kvm, whatever its processor shows
    Kvm,
    /// The emulated host
    Emulated,
}

/// Why `/dev/kvm` was not opened.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum GateError {
    /// The device was left alone.
    #[error("this processor shows neither vmx nor svm: run the program under `bellows emulate`")]
    NoVirtualization,
    /// The host refused.
    #[error("cannot open /dev/kvm: {0}; {fix}, or pass --host emulated", fix = fix(.0))]
    Open(io::Error),
}

fn fix(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::PermissionDenied => "join the kvm group",
        _ => "load kvm_intel or kvm_amd",
    }
}

/// As first found, since a confined process cannot ask Linux.
pub(crate) fn has_hardware_virtualization() -> bool {
    static FOUND: LazyLock<bool> = LazyLock::new(probe);
    *FOUND
}

/// The processor must show the feature. Linux, where it can be asked, must show it too: it hides
/// one that the firmware has locked.
fn probe() -> bool {
    let (vmx, svm) = (__cpuid(1).ecx & 1 << 5, __cpuid(0x8000_0001).ecx & 1 << 2);
    let flags = || {
        let info = BufReader::new(File::open("/proc/cpuinfo").ok()?);
        info.lines().map_while(Result::ok).find(|line| line.starts_with("flags"))
    };
    vmx | svm != 0 && flags().is_none_or(|flags| flags.split(' ').any(|flag| ["vmx", "svm"].contains(&flag)))
}

impl Host {
    pub(crate) fn open_kvm(self) -> Result<Kvm, GateError> {
        #[expect(clippy::disallowed_methods, reason = "this is the gate")]
        self.pass(has_hardware_virtualization(), || Ok(Kvm::new()?))
    }

    fn pass<T>(self, hardware: bool, open: impl FnOnce() -> io::Result<T>) -> Result<T, GateError> {
        if hardware || self == Self::Kvm { open().map_err(GateError::Open) } else { Err(GateError::NoVirtualization) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_device_is_touched_only_with_hardware_or_on_demand() {
        let touched = |hardware| {
            [Host::Auto, Host::Emulated, Host::Kvm].map(|host| {
                let mut touched = false;
                let result = host.pass(hardware, || {
                    touched = true;
                    Ok(())
                });
                assert_eq!(result.is_ok(), touched);
                touched
            })
        };
        assert_eq!((touched(false), touched(true)), ([false, false, true], [true; 3]));
    }
}
