//! Mistakes made on purpose, so that a test can show that a stress run or a model notices them.
//!
//! Only a model's build, or one with the `sabotage` feature, reads `GUEST_MM_SABOTAGE`. In any other,
//! this is no code.

use std::sync::LazyLock;
use std::time::Duration;

macro_rules! mistakes {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Sabotage {
            $($(#[$doc])* $name,)*
        }

        const ALL: &[Sabotage] = &[$(Sabotage::$name),*];
    };
}

mistakes! {
    /// Taking memory back leaves its discard pending.
    I2,
    /// A discard does not wait for a fill, and fills are slow.
    I3,
    /// A drain does not wait for a live copy.
    I4,
    /// Nor does a write.
    UnprotectedCopy,
    /// A page above 4 GiB is writable while it is being evicted. Below lie a stress run's own rings and
    /// mailboxes, where a lost write shows as a stall or a broken queue, and so proves nothing about its checks.
    UnprotectedEviction,
    /// An eviction keeps a page that has been given back meanwhile.
    KeptGarbage,
    /// Fills go past the limit.
    I7,
    /// Taking memory back does not wait for a discard that has begun.
    HastyTakeBack,
    /// A device looks for closures before it lists its hold.
    LateHold,
    /// A drain claims pages that another has.
    SharedClaim,
    /// A plug lifts bars that are still being set.
    HastyUnbar,
    /// A recall asks the host for a block's pages before the kernel has stopped filling it.
    EarlyCensus,
    /// A drain leaves the unplugged pages of a delegated block unbarred.
    OpenHole,
    /// The counter checks its limit and adds in two steps.
    CheckThenAdd,
    /// An epoch ends although it is pinned.
    EarlyEpoch,
    /// Swap unlocks the old nodes, and does not invalidate them.
    NoInvalidation,
    /// The skiplist's links are stored without Release.
    RelaxedLink,
    /// Swap leaves the shortcuts to its old nodes.
    StaleShortcut,
    /// Refcache does not count a delta of zero as a sign of use.
    CleanZero,
    /// Refcache hands out a dying object without reviving it.
    NoRevival,
    /// Applying an item's updates leaves it marked as logged.
    KeptTicket,
    /// The range lock skips a writer's validation.
    NoValidation,
    /// The range lock's fast path empties the list without an exchange.
    BlindRelease,
    /// A radix slot's lock is not handed down to its new child.
    UnlockedExpansion,
    /// A page-table node is removed with no stale mark.
    NoStaleMark,
    /// The reader-writer protocol does not wait for a node's readers.
    IgnoredReaders,
    /// A query can see a change half made.
    TornMap,
}

impl Sabotage {
    #[inline]
    pub(crate) fn is_on(self) -> bool {
        static CHOSEN: LazyLock<Option<Sabotage>> = LazyLock::new(|| {
            let name = std::env::var("GUEST_MM_SABOTAGE").ok()?;
            let known = ALL.iter().find(|mistake| format!("{mistake:?}") == name);
            Some(*known.unwrap_or_else(|| panic!("GUEST_MM_SABOTAGE is {name:?}, and can be one of {ALL:?}")))
        });
        cfg!(any(feature = "sabotage", model)) && *CHOSEN == Some(self)
    }

    /// A model checker needs no help to find the slow order.
    pub(crate) fn dawdle(self, time: Duration) {
        if self.is_on() && !cfg!(model) {
            std::thread::sleep(time);
        }
    }
}
