//! How much more memory this process can take before the kernel kills one: the least that the host and each of its
//! cgroups have left. Page cache counts as free, and swap does as far as it may be used.

use std::fs::read_to_string;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

/// The files of one version of cgroups.
struct Version {
    /// In `/proc/self/cgroup`.
    controller: &'static str,
    mount: &'static str,
    /// Each is a limit and what counts against it.
    memory: [&'static str; 2],
    swap: [&'static str; 2],
    /// Whether the second pair counts memory too.
    swap_includes_memory: bool,
    /// In `memory.stat`.
    caches: &'static [&'static str],
}

const VERSIONS: [Version; 2] = [
    Version {
        controller: "",
        mount: "sys/fs/cgroup",
        memory: ["memory.max", "memory.current"],
        swap: ["memory.swap.max", "memory.swap.current"],
        swap_includes_memory: false,
        caches: &["active_file", "inactive_file", "slab_reclaimable"],
    },
    Version {
        controller: "memory",
        mount: "sys/fs/cgroup/memory",
        memory: ["memory.limit_in_bytes", "memory.usage_in_bytes"],
        swap: ["memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes"],
        swap_includes_memory: true,
        caches: &["total_active_file", "total_inactive_file"],
    },
];

/// The number after the word `name`.
fn figure(text: &str, name: &str) -> Option<u64> {
    text.split_whitespace().skip_while(|&word| word != name).nth(1)?.parse().ok()
}

impl Version {
    /// `None` for a cgroup without a limit.
    fn left_in(&self, cgroup: &Path, hosts_swap: u64) -> Option<u64> {
        let number = |name: &str| read_to_string(cgroup.join(name)).ok()?.trim().parse::<u64>().ok();
        let left = |[limit, used]: [&str; 2]| Some(number(limit)?.saturating_sub(number(used)?));
        let memory = left(self.memory)?;
        let counted_twice = if self.swap_includes_memory { memory } else { 0 };
        let swap = left(self.swap).map_or(hosts_swap, |left| left.saturating_sub(counted_twice).min(hosts_swap));
        let statistics = read_to_string(cgroup.join("memory.stat")).unwrap_or_default();
        let caches = self.caches.iter().filter_map(|name| figure(&statistics, name)).sum();
        Some(memory.saturating_add(swap).saturating_add(caches))
    }

    /// The least of this process's cgroup and those above it.
    fn left(&self, root: &Path, hosts_swap: u64) -> Option<u64> {
        let memberships = read_to_string(root.join("proc/self/cgroup")).ok()?;
        let own = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|name| name == self.controller).then_some(Path::new(path))
        })?;
        own.ancestors().filter_map(|cgroup| self.left_in(&root.join(self.mount).join(cgroup), hosts_swap)).min()
    }
}

/// `None` where the kernel's files are out of sight, as in a jail.
fn measure(root: &Path) -> Option<u64> {
    let host = read_to_string(root.join("proc/meminfo")).unwrap_or_default();
    let bytes = |name| figure(&host, name).map(|kib| kib << 10);
    let swap = bytes("SwapFree:").unwrap_or(0);
    let cgroups = VERSIONS.iter().filter_map(|version| version.left(root, swap));
    cgroups.chain(bytes("MemAvailable:").map(|memory| memory + swap)).min()
}

/// A pipe that holds the figure.
pub(in crate::broker) fn report() -> io::Result<OwnedFd> {
    let (reader, mut writer) = io::pipe()?;
    writer.write_all(&measure(Path::new("/")).unwrap_or(u64::MAX).to_le_bytes())?;
    Ok(reader.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_of_the_host_and_the_cgroups_counts() {
        let root = tempfile::tempdir().unwrap();
        let after = |files: &[(&str, &str)]| {
            for (name, text) in files {
                let path = root.path().join(name.replace('@', "sys/fs/cgroup/"));
                std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, text)).unwrap();
            }
            measure(root.path())
        };
        assert_eq!(after(&[]), None);
        assert_eq!(after(&[("proc/meminfo", "MemAvailable: 100 kB\nSwapFree: 1 kB\n")]), Some(101 << 10));
        let own = [("proc/self/cgroup", "0::/a/b\n"), ("@a/b/memory.max", "max\n"), ("@a/b/memory.current", "5\n")];
        assert_eq!(after(&own), Some(101 << 10));
        assert_eq!(after(&[("@a/memory.max", "9000\n"), ("@a/memory.current", "6000\n")]), Some(3000 + 1024));
        assert_eq!(after(&[("@a/memory.swap.max", "0\n"), ("@a/memory.swap.current", "0\n")]), Some(3000));
        assert_eq!(after(&[("@a/memory.stat", "shmem 900\ninactive_file 20\nactive_file 3\n")]), Some(3023));
        let first_version = [
            ("proc/self/cgroup", "4:cpu,memory:/c\n0::/\n"),
            ("@memory/c/memory.limit_in_bytes", "800\n"),
            ("@memory/c/memory.usage_in_bytes", "100\n"),
            ("@memory/c/memory.memsw.limit_in_bytes", "850\n"),
            ("@memory/c/memory.memsw.usage_in_bytes", "100\n"),
        ];
        assert_eq!(after(&first_version), Some(750));
    }
}
