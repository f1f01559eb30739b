//! The state of the 512 pages of one block, and its folded form.

use crate::ldu::Ticket;
use crate::mask::Mask;

/// One bit per page for each state. A page with no bit is absent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Pages {
    /// The host backs it, a pager is about to make it so, or its block is delegated. Kernel paging never sets this.
    pub(crate) resident: Mask,
    /// Claimed by a pager. Implies `resident`.
    pub(crate) filling: Mask,
    /// Given back, and to be discarded unless it is taken back first.
    pub(crate) pending: Mask,
    /// Claimed by a drain, as a pending page or as a bridge, or by an eviction. Excludes `filling`.
    pub(crate) discarding: Mask,
    /// In the balloon of a guest that must ask before reuse.
    pub(crate) ballooned: Mask,
    /// Write-protected. Fills keep to it, and spans avoid it.
    pub(crate) protected: Mask,
    /// Set up in the host so that a forbidden access raises a signal.
    pub(crate) barred: Mask,
    /// Its content is in the cold store. Excludes `resident`, but while it is `filling`.
    pub(crate) cold: Mask,
    /// Still the shared image's, write-protected, and charged to no limit. Implies `resident`.
    pub(crate) shared: Mask,
}

impl Pages {
    pub(crate) fn busy(&self) -> Mask {
        self.filling | self.discarding
    }

    /// What a limit counts.
    pub(crate) fn private(&self) -> Mask {
        self.resident & !self.shared
    }

    /// Those whose write protection must stay.
    pub(crate) fn unwritable(&self) -> Mask {
        self.protected | self.shared
    }

    /// Makes these absent, and returns how many of them were charged.
    pub(crate) fn vacate(&mut self, mask: Mask) -> u64 {
        let charged = (self.private() & mask).count();
        self.resident &= !mask;
        self.shared &= !mask;
        charged
    }

    /// Absent, and nobody is working on it.
    pub(crate) fn vacant(&self) -> Mask {
        !(self.resident | self.pending | self.discarding | self.barred | self.cold)
    }

    fn planes(&mut self) -> [&mut Mask; 9] {
        let Self { resident, filling, pending, discarding, ballooned, protected, barred, cold, shared } = self;
        [resident, filling, pending, discarding, ballooned, protected, barred, cold, shared]
    }
}

/// Whether no fill runs in a block, for [`PageTable::update_when`](super::PageTable::update_when) to wait for.
pub(crate) fn is_filled(pages: &Pages, _: &Flags) -> bool {
    !pages.filling.any()
}

/// Where a block stands with a live copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum CopyState {
    /// There is none, or it has read the block.
    #[default]
    Done,
    Pending,
    /// Pending, and somebody waits for it.
    Urgent,
}

/// What is known about a block as a whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Flags {
    /// Whether a shootdown log has an entry for it.
    pub(crate) ticket: Ticket,
    /// A fault waits for a busy page here; whoever ends that work wakes it.
    pub(crate) parked: bool,
    /// Somebody is changing the host's write protection here, so nobody else may, and no write goes on.
    pub(crate) protection_locked: bool,
    pub(crate) copy: CopyState,
    /// The host kernel fills it. See [`crate::delegation`].
    pub(crate) is_delegated: bool,
    /// And from a private mapping of the memory file, which no userfaultfd knows.
    pub(crate) is_lent: bool,
    /// Some of its charged pages may still be the shared image's.
    pub(crate) has_credit: bool,
    /// One huge page backs it.
    pub(crate) huge: bool,
    /// The host has a last-level page table here, which would split a huge frame moved in.
    pub(crate) has_host_table: bool,
    /// How many blocks a stream had filled before it reached this one.
    pub(crate) streak: u8,
    /// When a page was last claimed for a fill, by [`PageTable::now`](super::PageTable::now).
    pub(crate) filled_at: u64,
}

/// [`Pages`] as stored: one bit per state where all pages agree.
pub(super) enum Stored {
    Folded(u16),
    Unfolded(Box<Pages>),
}

impl Default for Stored {
    fn default() -> Self {
        Self::Folded(0)
    }
}

impl Stored {
    pub(super) fn load(&self) -> Pages {
        match self {
            Self::Unfolded(pages) => **pages,
            Self::Folded(bits) => {
                let mut pages = Pages::default();
                for (bit, plane) in pages.planes().into_iter().enumerate() {
                    if bits >> bit & 1 == 1 {
                        *plane = Mask::ALL;
                    }
                }
                pages
            }
        }
    }

    pub(super) fn store(&mut self, pages: &mut Pages) {
        let folded = pages.planes().into_iter().enumerate().try_fold(0, |bits, (bit, plane)| {
            (plane.is_full() || !plane.any()).then(|| bits | u16::from(plane.any()) << bit)
        });
        match (folded, &mut *self) {
            (Some(bits), _) => *self = Self::Folded(bits),
            (None, Self::Unfolded(stored)) => **stored = *pages,
            (None, Self::Folded(_)) => *self = Self::Unfolded(Box::new(*pages)),
        }
    }
}
