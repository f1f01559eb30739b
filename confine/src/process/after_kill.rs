//! What a broker does for a monitor that has died without a word.

use std::fs::read_to_string;

/// How many processes have been killed for want of memory: in this cgroup if it counts them, or else on the host.
pub fn oom_kills() -> Option<u64> {
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = groups.lines().find_map(|line| line.strip_prefix("0::"));
    let counts = own.and_then(|own| read_to_string(format!("/sys/fs/cgroup{own}/memory.events")).ok());
    let counts = counts.or_else(|| read_to_string("/proc/vmstat").ok())?;
    counts.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

/// `kills` is [`oom_kills`] at the monitor's start.
pub fn tidy_after_kill(kills: Option<u64>) {
    super::remove_orphans();
    if oom_kills() > kills {
        super::notice(
            "the monitor was killed, perhaps because the host or its cgroup has been out of memory: give it more, or \
             keep the guest within what there is by --limit or limit_mib",
        );
    }
}
