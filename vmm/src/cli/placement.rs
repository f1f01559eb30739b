//! Whether guests run in this process, or on the emulated host.

use bellows_confine::relay;

use crate::{Host, kvm};

/// Why guests cannot run in this process, if they cannot.
pub(in crate::cli) fn reason_to_move(host: Host) -> Option<&'static str> {
    match host {
        _ if relay::is_inside() => None,
        Host::Emulated => Some("--host says so"),
        Host::Auto if !kvm::has_hardware_virtualization() => Some("this processor shows neither vmx nor svm"),
        Host::Auto | Host::Kvm => None,
    }
}
