//! The kernel's command line: the user's words, and those that describe the machine.

use bellows_arch::COMMAND_LINE_LIMIT;
use bellows_arch::layout::VirtioSlot;

use super::{BootSource, VmConfig};

/// What Firecracker passes when it is given no `boot_args`.
const DEFAULT_BOOT_ARGS: &str =
    "reboot=k panic=1 nomodule 8250.nr_uarts=0 i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce";

/// The kernel's part of a line, and init's, which starts with the first `--` outside quotes.
fn split(line: &str) -> (&str, &str) {
    let is_word = |at: usize| {
        let (before, after) = (&line[..at], &line[at + 2..]);
        let is_apart =
            [before.chars().next_back(), after.chars().next()].into_iter().flatten().all(char::is_whitespace);
        is_apart && before.matches('"').count().is_multiple_of(2)
    };
    line.split_at(line.match_indices("--").map(|(at, _)| at).find(|&at| is_word(at)).unwrap_or(line.len()))
}

fn without(line: &str, word: &str) -> String {
    line.split_inclusive(char::is_whitespace).filter(|found| found.trim_end() != word).collect()
}

impl BootSource {
    pub(crate) fn given_arguments(&self) -> &str {
        self.boot_args.as_deref().unwrap_or(DEFAULT_BOOT_ARGS)
    }
}

impl VmConfig {
    /// The words that only a kernel without ACPI needs give way to a line that is too long for them.
    pub(crate) fn command_line(&self) -> String {
        let (kernel, init) = split(self.boot_source.given_arguments());
        let root = self.drives.iter().find(|drive| drive.is_root_device).map(|drive| {
            let device = drive.partuuid.as_ref().map_or("/dev/vda".into(), |uuid| format!("PARTUUID={uuid}"));
            format!("root={device} {}", if drive.is_read_only { "ro" } else { "rw" })
        });
        let root = root.or_else(|| {
            let (place, pmem) = self.pmem.iter().enumerate().find(|(_, pmem)| pmem.root_device)?;
            Some(format!("root=/dev/pmem{place} {}", if pmem.read_only { "ro" } else { "rw" }))
        });
        // Linux would refuse an allocation that is larger than the guest is now. A later word overrides this one.
        let overcommit = if self.memory.auto_size { "sysctl.vm.overcommit_memory=1" } else { "" };
        let has_pci_off = kernel.split_whitespace().any(|word| word == "pci=off");
        let no_pci = (!has_pci_off).then(|| "pci=off".to_owned());
        let slots = VirtioSlot::all().take(self.virtio_count()).map(VirtioSlot::kernel_argument);
        let buses = Vec::from_iter(no_pci.into_iter().chain(slots).filter(|_| !self.pci)).join(" ");
        // Clients send that word by habit, and with it the guest would find no device.
        let kernel = if self.pci && has_pci_off { &without(kernel, "pci=off") } else { kernel };
        let join = |overcommit: &str, buses: &str| {
            let parts = [overcommit, kernel.trim_end(), root.as_deref().unwrap_or_default(), buses, init];
            Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(" ")
        };
        Some(join(overcommit, &buses)).filter(|line| line.len() <= COMMAND_LINE_LIMIT).unwrap_or_else(|| {
            tracing::warn!("boot_args leave no room for `{buses}`, so the guest's kernel must have ACPI");
            join("", "")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::DriveConfig;

    fn line(given: &str, drives: &[DriveConfig]) -> String {
        let mut config = VmConfig { drives: drives.into(), ..VmConfig::default() };
        config.boot_source.boot_args = Some(given.into());
        config.command_line()
    }

    #[test]
    fn the_machine_is_described_before_the_words_for_init() {
        let root = DriveConfig { is_root_device: true, ..DriveConfig::new("root", "image") };
        let by_uuid = DriveConfig { partuuid: Some("0eaa91a0-01".into()), is_read_only: true, ..root.clone() };
        let slot = "virtio_mmio.device=4K@0xc0001000:5";
        assert_eq!(line("quiet -- a -- b", &[root]), format!("quiet root=/dev/vda rw pci=off {slot} -- a -- b"));
        assert_eq!(line("pci=off", &[by_uuid]), format!("pci=off root=PARTUUID=0eaa91a0-01 ro {slot}"));
        assert_eq!(line("a=\"b -- c\" --d", &[]), "a=\"b -- c\" --d pci=off");
    }

    #[test]
    fn a_guest_with_pci_is_left_to_find_its_devices() {
        let mut config = VmConfig { pci: true, drives: vec![DriveConfig::new("data", "image")], ..VmConfig::default() };
        config.boot_source.boot_args = Some("quiet pci=off a -- pci=off".into());
        assert_eq!(config.command_line(), "quiet a -- pci=off");
    }

    #[test]
    fn a_guest_that_sizes_itself_overcommits() {
        let mut config = VmConfig::default();
        (config.memory.auto_size, config.boot_source.boot_args) = (true, Some("quiet".into()));
        assert_eq!(config.command_line(), "sysctl.vm.overcommit_memory=1 quiet pci=off");
    }

    #[test]
    fn the_longest_line_still_fits() {
        let longest = "x".repeat(COMMAND_LINE_LIMIT);
        assert_eq!(line(&longest, &[DriveConfig::new("data", "image")]), longest);
    }
}
