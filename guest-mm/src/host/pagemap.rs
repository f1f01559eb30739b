//! Linux's account of this process's pages. Unlike `mincore` it knows swapped pages, and leaves out
//! those of a file that are cached but not mapped.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use super::mapping::{PAGE, Span};

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const OF_A_FILE: u64 = 1 << 61;

/// The pages to look for.
#[derive(Clone, Copy)]
pub(crate) enum Wanted {
    Mapped,
    /// Those, and the ones in swap.
    Touched,
    /// Those of them that are no file's.
    Private,
    /// The mapped ones that are.
    OfAFile,
    /// The mapped ones that are not.
    Copied,
}

/// With the process that opened it, since a forked child would read its parent's.
static PAGEMAP: LazyLock<Option<(u32, File)>> =
    LazyLock::new(|| File::open("/proc/self/pagemap").ok().map(|file| (std::process::id(), file)));

/// Opens what saves and file mappings need of `/proc`, and the NUMA nodes and the switches for huge pages in `/sys`, for a process
/// that is about to lose its paths. Without the first, a save on a host that has swap reads untouched pages too,
/// unless a pager of ours knows them, and a file's cached pages count as resident.
pub fn prepare_for_confinement() {
    LazyLock::force(&PAGEMAP);
    LazyLock::force(&super::node::PROCESSORS);
    super::thp::open_switches();
}

#[derive(Clone, Copy)]
pub(crate) struct Pagemap(&'static File);

impl Pagemap {
    pub(crate) fn get() -> Option<Self> {
        PAGEMAP.as_ref().filter(|(owner, _)| *owner == std::process::id()).map(|(_, file)| Self(file))
    }

    /// Calls `found` with the index of each `wanted` page.
    pub(crate) fn for_each(self, span: Span<'_>, wanted: Wanted, mut found: impl FnMut(usize)) -> io::Result<()> {
        let pages = span.len() / PAGE;
        // On the stack, these would stay with each thread that has ever asked.
        let mut entries = vec![[0u8; 8]; pages.clamp(1, 4096)];
        let is_wanted = |entry: u64| match wanted {
            Wanted::Mapped => entry & PRESENT != 0,
            Wanted::Touched => entry & (PRESENT | SWAPPED) != 0,
            Wanted::Private => entry & (PRESENT | SWAPPED) != 0 && entry & OF_A_FILE == 0,
            Wanted::OfAFile => entry & (PRESENT | OF_A_FILE) == PRESENT | OF_A_FILE,
            Wanted::Copied => entry & (PRESENT | OF_A_FILE) == PRESENT,
        };
        for first in (0..pages).step_by(entries.len()) {
            let entries = &mut entries[..(pages - first).min(4096)];
            self.0.read_exact_at(entries.as_flattened_mut(), (span.address() / PAGE + first) as u64 * 8)?;
            let pages = (first..).zip(entries).filter(|(_, entry)| is_wanted(u64::from_ne_bytes(**entry)));
            pages.for_each(|(page, _)| found(page));
        }
        Ok(())
    }
}
