//! Back-pressure for auto size: a program that allocates faster than memory is plugged waits, and is not killed.
//!
//! The programs run in a cgroup whose `memory.high` lies a margin short of all that the guest has. Linux puts
//! whoever passes it to sleep, and the margin is left to the kernel, which needs it to take new memory in. A late
//! review only makes a program wait longer, because the monitor gives notice before it takes memory away.
//!
//! Until auto size is switched on, nothing in the guest is changed.

use core::ffi::CStr;

use rustix::fd::OwnedFd;
use rustix::fs::OFlags;

use crate::mounts;
use crate::protocol::{AT_FULL_SIZE, ROOM};
use crate::sys::{self, Ports};
use crate::text::{shown, text};

const MIB: u64 = 1 << 20;
/// The margin is this, or a sixteenth of what the programs hold. Both are below the monitor's reserve, so it plugs
/// memory whenever a program waits.
const LEAST_MARGIN: u64 = 48 * MIB;
/// Linux measures an excess as a share of the limit, so a tiny one would mean the longest sleep at once.
const LEAST_HIGH: u64 = 16 * MIB;
/// Milliseconds between reviews, with auto size, and without it where the monitor cannot tell of a change.
const BRISK: u64 = 100;
const IDLE: u64 = 1000;
/// After so many nanoseconds without room, no memory is expected any more.
const TIMEOUT: u64 = 30_000_000_000;
/// The kernel cannot keep its own data in movable memory. With less than this left for it, new memory is its own.
const KERNEL_RESERVE: u64 = 16 * MIB;

const MOUNT: &str = "/dev/.cgroup";
const OVERCOMMIT: &CStr = c"/proc/sys/vm/overcommit_memory";
const ONLINING: &CStr = c"/sys/devices/system/memory/auto_online_blocks";

fn text_of<'a>(path: &CStr, buffer: &'a mut [u8]) -> &'a str {
    str::from_utf8(sys::read_file(path, buffer).unwrap_or_default()).unwrap_or_default()
}

fn put(path: &CStr, text: &str) -> sys::Result {
    sys::write_all(sys::open(path, OFlags::RDWR)?, text.as_bytes())
}

/// Changes a setting only if it is `from`, and so leaves a user's choice alone.
fn replace(path: &CStr, from: &str, to: &str) -> bool {
    text_of(path, &mut [0; 32]).trim_ascii() == from && put(path, to).is_ok()
}

/// The number after the word `name`.
fn figure(text: &str, name: &str) -> Option<u64> {
    text.split_ascii_whitespace().skip_while(|&word| word != name).nth(1)?.parse().ok()
}

/// The free bytes in the zones that the kernel allocates from.
fn free_for_kernel() -> u64 {
    let zone = |line: &str| {
        let mut words = line.split_ascii_whitespace().skip(3);
        let is_kernels = matches!(words.next(), Some("DMA32" | "Normal"));
        let bytes = words.zip(12..).map(|(count, order)| count.parse::<u64>().unwrap_or(0) << order);
        if is_kernels { bytes.sum() } else { 0 }
    };
    text_of(c"/proc/buddyinfo", &mut [0; 1024]).lines().map(zone).sum()
}

/// Only these descriptors are kept, so the guest is free to mount cgroups as it likes.
struct Cgroup {
    members: OwnedFd,
    high: OwnedFd,
    current: OwnedFd,
    statistics: OwnedFd,
}

impl Cgroup {
    /// Holds every program that runs already.
    fn new() -> sys::Result<Self> {
        let mount = text!("{MOUNT}");
        mounts::mount(c"cgroup2", &mount, c"")?;
        let made = Self::in_mount();
        mounts::detach(&mount);
        let _ = rustix::fs::rmdir(&*mount);
        made
    }

    fn in_mount() -> sys::Result<Self> {
        let path = |name: &str| text!("{MOUNT}/{name}");
        put(&path("cgroup.subtree_control"), "+memory")?;
        sys::make_folder(&path("bellows"));
        let open = |name: &str, flags| sys::open(&path(name), flags);
        let cgroup = Self {
            members: open("bellows/cgroup.procs", OFlags::RDWR)?,
            high: open("bellows/memory.high", OFlags::RDWR)?,
            current: open("bellows/memory.current", OFlags::RDONLY)?,
            statistics: open("bellows/memory.stat", OFlags::RDONLY)?,
        };
        // The second pass finds those that were started during the first.
        for _ in 0..2 {
            sys::for_each_name(c"/proc", |id| cgroup.adopt(shown(id)));
        }
        Ok(cgroup)
    }

    /// Leaves the agent, the kernel's threads and whatever has a cgroup of its own where they are.
    fn adopt(&self, id: &str) {
        let path = |name| text!("/proc/{id}/{name}");
        if id.parse::<u32>().is_ok_and(|id| id > 1)
            && sys::exists(&path("exe"))
            && text_of(&path("cgroup"), &mut [0; 1024]).lines().any(|line| line == "0::/")
        {
            let _ = sys::write_all(&self.members, id.as_bytes());
        }
    }

    /// The bytes of it that the kernel cannot reclaim.
    fn held(&self) -> Option<u64> {
        fn read<'a>(file: &OwnedFd, buffer: &'a mut [u8]) -> Option<&'a str> {
            let len = rustix::io::pread(file, &mut *buffer, 0).ok()?;
            str::from_utf8(&buffer[..len]).ok()
        }
        let mut buffer = [0; 4096];
        let statistics = read(&self.statistics, &mut buffer)?;
        let caches = ["active_file", "inactive_file", "slab_reclaimable"].map(|name| figure(statistics, name));
        let current: u64 = read(&self.current, &mut [0; 32])?.trim_ascii().parse().ok()?;
        Some(current.saturating_sub(caches.into_iter().flatten().sum()))
    }

    fn set_high(&self, mib: Option<u64>) {
        let text = mib.map_or(text!("max"), |mib| text!("{mib}M"));
        let _ = sys::write_all(&self.high, text.to_bytes());
    }
}

#[derive(Default)]
pub struct Throttle {
    /// Absent in a guest that cannot grow, or that has another monitor.
    port: Option<Ports>,
    /// The monitor has a review made when auto size is switched on.
    is_told: bool,
    is_on: bool,
    cgroup: Option<Cgroup>,
    /// Its limit in MiB.
    high: Option<u64>,
    /// What the latest reviews would have set. The largest counts, since a free page report hides memory for a moment.
    wanted: [u64; 3],
    /// Since when there has been no room.
    short_since: Option<u64>,
    has_changed_overcommit: bool,
    has_changed_onlining: bool,
}

impl Throttle {
    /// `SIGALRM` then says when to call [`Self::review`].
    pub fn start(is_told: bool) -> Self {
        let port = sys::exists(c"/sys/bus/virtio/drivers/virtio_mem").then(|| Ports::claim(ROOM..ROOM + 4).ok());
        let mut throttle = Self { port: port.flatten(), is_told, ..Self::default() };
        throttle.review();
        throttle
    }

    /// For a child, before it becomes the command.
    pub fn enter(&self) {
        self.cgroup.iter().for_each(|cgroup| _ = sys::write_all(&cgroup.members, b"0"));
    }

    pub fn review(&mut self) {
        let Some(port) = self.port else { return };
        let mut answer = [0; 4];
        port.read(ROOM, &mut answer);
        // That is Firecracker, which logs each such read. On the emulated host one after a restore even faults.
        if answer == [0; 4] {
            return self.port = None;
        }
        let room = Some(u32::from_le_bytes(answer)).filter(|&room| room != u32::MAX);
        if room.is_some() != self.is_on {
            self.switch(room.is_some());
        }
        let high = room.filter(|&room| room != AT_FULL_SIZE).and_then(|room| self.plan(u64::from(room) * MIB));
        if high.is_none() {
            self.wanted = [0; 3];
        }
        if high != core::mem::replace(&mut self.high, high) {
            self.cgroup.iter().for_each(|cgroup| cgroup.set_high(high));
        }
        if self.is_on || !self.is_told {
            sys::set_alarm(if self.is_on { BRISK } else { IDLE });
        }
    }

    /// By default Linux refuses at once an allocation that is larger than the memory it has now.
    fn switch(&mut self, is_on: bool) {
        (self.is_on, self.short_since) = (is_on, None);
        if is_on {
            self.has_changed_overcommit = replace(OVERCOMMIT, "0", "1");
            self.cgroup = self.cgroup.take().or_else(|| Cgroup::new().ok());
        } else {
            if self.has_changed_overcommit {
                replace(OVERCOMMIT, "1", "0");
            }
            self.keep_new_memory_for_kernel(false);
        }
    }

    /// The limit in MiB, if there is to be one. The guest may count on at most `assured` bytes more.
    fn plan(&mut self, assured: u64) -> Option<u64> {
        let mut buffer = [0; 1024];
        let memory = text_of(c"/proc/meminfo", &mut buffer);
        let bytes = |name| figure(memory, name).map(|kib| kib << 10);
        let room = bytes("MemAvailable:")?.min(assured);
        let cache = bytes("Active(file):")? + bytes("Inactive(file):")?;
        let held = self.cgroup.as_ref()?.held()?;
        self.keep_new_memory_for_kernel(free_for_kernel() + cache < KERNEL_RESERVE);

        let margin = LEAST_MARGIN.max(held / 16);
        self.wanted = [(held + room).saturating_sub(margin).max(LEAST_HIGH) / MIB, self.wanted[0], self.wanted[1]];
        self.short_since = (room <= margin).then(|| self.short_since.unwrap_or_else(sys::now));
        let is_hopeless = self.short_since.is_some_and(|since| sys::now() - since > TIMEOUT);
        self.wanted.into_iter().max().filter(|_| !is_hopeless)
    }

    fn keep_new_memory_for_kernel(&mut self, keep: bool) {
        if keep && !self.has_changed_onlining {
            self.has_changed_onlining = replace(ONLINING, "online_movable", "online_kernel");
        } else if !keep && core::mem::take(&mut self.has_changed_onlining) {
            replace(ONLINING, "online_kernel", "online_movable");
        }
    }
}
