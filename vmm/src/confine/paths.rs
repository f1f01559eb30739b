//! Landlock, as far as the host has it.

use landlock::*;

/// Leaves this thread, and those that it starts, two devices and no other path, no TCP, and no
/// signal to another process.
pub(super) fn give_up() -> Result<(), RulesetError> {
    let (abi, devices) = (ABI::V6, [crate::kvm::DEVICE, "/dev/userfaultfd"]);
    Ruleset::default()
        .handle_access(AccessFs::from_all(abi))?
        .handle_access(AccessNet::from_all(abi))?
        .scope(Scope::from_all(abi))?
        .create()?
        .add_rules(path_beneath_rules(devices, AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::IoctlDev))?
        .restrict_self()
        .map(drop)
}
