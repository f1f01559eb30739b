//! The host's policy for transparent huge pages.
//!
//! It is read and not tried, since a try also fails where the host has no huge page free at that moment.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use super::mapping::{Advice, Mapping, PAGE};

/// Which mappings get huge pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Policy {
    Never,
    Advised,
    Always,
    /// The kernel has them, and there is no `/sys` to say more, as in a jail.
    Unknown,
}

struct Switches {
    /// By `PR_SET_THP_DISABLE`, which a process inherits.
    is_disabled: bool,
    /// That for 2 MiB, which newer hosts have, and the general one.
    files: [Option<File>; 2],
}

/// Only a process that loses its paths keeps them open.
static KEPT: OnceLock<Switches> = OnceLock::new();

impl Switches {
    fn open() -> Self {
        let open = |name| File::open(format!("/sys/kernel/mm/transparent_hugepage/{name}")).ok();
        // SAFETY: the call takes only numbers.
        #[allow(unsafe_code)]
        let disabled = unsafe { libc::prctl(libc::PR_GET_THP_DISABLE, 0usize, 0usize, 0usize, 0usize) };
        Self { is_disabled: disabled == 1, files: ["hugepages-2048kB/enabled", "enabled"].map(open) }
    }
}

pub(super) fn open_switches() {
    KEPT.get_or_init(Switches::open);
}

impl Policy {
    pub(crate) fn read() -> Self {
        KEPT.get().map_or_else(|| Self::of(&Switches::open()), Self::of)
    }

    fn of(switches: &Switches) -> Self {
        let has_advice = Mapping::new(PAGE).and_then(|mapping| mapping.all().advise(Advice::HugePages)).is_ok();
        if switches.is_disabled || !has_advice {
            return Self::Never;
        }
        let read = |file: &File| {
            let mut text = [0; 64];
            let len = file.read_at(&mut text, 0).ok()?;
            Self::parse(str::from_utf8(&text[..len]).ok()?)
        };
        switches.files.iter().flatten().find_map(read).unwrap_or(Self::Unknown)
    }

    /// `None` where a switch defers to the next.
    fn parse(switch: &str) -> Option<Self> {
        switch.split_whitespace().find_map(|word| match word {
            "[never]" => Some(Self::Never),
            "[madvise]" => Some(Self::Advised),
            "[always]" => Some(Self::Always),
            _ => None,
        })
    }
}
