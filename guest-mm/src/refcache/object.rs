//! One object: its value, its global count, and the word that weak references test.

// The value is read without a lock.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::num::NonZeroU64;

use crate::sabotage::Sabotage;
use crate::sync::atomic::AtomicU64;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{Mutex, note_read, note_write};

/// Names an object without keeping it. It stays harmless once the object has gone, even if another
/// has taken its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Weak(NonZeroU64);

impl Weak {
    /// How many bits [`Self::to_bits`] uses.
    pub const BITS: u32 = 56;
    /// Enough for a radix node in every 2 MiB of 64 TiB. The rest count a place's occupants.
    pub(super) const PLACE_BITS: u32 = 26;

    /// The name of a place's first occupant.
    pub(super) fn first_at(place: usize) -> Self {
        assert!(place >> Self::PLACE_BITS == 0, "there are too many objects");
        Self::from_bits(1 << Self::PLACE_BITS | place as u64).expect("it has a bit")
    }

    /// The name of the next occupant. Names come round again after a billion.
    pub(super) fn successor(self) -> Self {
        Self::from_bits(self.to_bits() + (1 << Self::PLACE_BITS)).unwrap_or_else(|| Self::first_at(self.place()))
    }

    pub(super) fn place(self) -> usize {
        (self.to_bits() & ((1 << Self::PLACE_BITS) - 1)) as usize
    }

    /// For storing it in part of a word. Never zero.
    pub fn to_bits(self) -> u64 {
        self.0.get()
    }

    /// The reverse of [`Self::to_bits`].
    #[inline]
    pub fn from_bits(bits: u64) -> Option<Self> {
        NonZeroU64::new(bits).filter(|_| bits >> Self::BITS == 0).map(Self)
    }
}

/// References of both kinds, or a change in them.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Counts {
    pub(super) refs: i64,
    pub(super) links: i64,
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, change: Self) {
        *self = Self { refs: self.refs + change.refs, links: self.links.wrapping_add(change.links) };
    }
}

#[derive(Default)]
struct Global {
    counts: Counts,
    /// It awaits a review.
    queued: bool,
    /// A cache has given up an entry for it since it was queued.
    dirty: bool,
}

pub(super) enum Verdict<T> {
    InUse,
    /// It must be reviewed again.
    Doubtful,
    Released(T),
}

const DYING: u64 = 1 << Weak::BITS;

#[repr(align(64))]
pub(super) struct Object<T> {
    /// The occupant's name, perhaps with [`DYING`]; or zero. Relaxed but for publishing the value: the
    /// caches' locks order everything else.
    name: AtomicU64,
    value: UnsafeCell<Option<T>>,
    global: Mutex<Global>,
}

// SAFETY: the value is shared between threads and dropped on any, and `name` orders its uses.
unsafe impl<T: Send + Sync> Sync for Object<T> {}

impl<T> Default for Object<T> {
    fn default() -> Self {
        Self { name: AtomicU64::default(), value: UnsafeCell::new(None), global: Mutex::default() }
    }
}

impl<T> Object<T> {
    /// # Safety
    /// The place must be vacant, and the caller's alone.
    pub(super) unsafe fn occupy(&self, weak: Weak, value: T) {
        // SAFETY: nobody reads the value while the name is zero.
        note_write(unsafe { &mut *self.value.get() }.insert(value));
        // Release, paired with `revive`: who sees the name sees the value.
        self.name.store(weak.to_bits(), Release);
    }

    /// # Safety
    /// [`Self::revive`] must have succeeded, and the result be dropped before the object can be released.
    pub(super) unsafe fn value(&self) -> &T {
        // SAFETY: it is written only by `occupy` and `review`, which the caller excludes.
        unsafe { &*self.value.get() }.as_ref().inspect(|&value| note_read(value)).expect("it has a name")
    }

    /// Whether `weak` is still the occupant. If so, it is no longer dying.
    pub(super) fn revive(&self, weak: Weak) -> bool {
        let (alive, name) = (weak.to_bits(), self.name.load(Acquire));
        if name != alive | DYING || Sabotage::NoRevival.is_on() {
            return name & !DYING == alive;
        }
        // Against the exchange in `review`: whichever is first decides.
        self.name.compare_exchange(name, alive, Acquire, Acquire).map_or_else(|now| now == alive, |_| true)
    }

    fn is(&self, weak: Weak) -> bool {
        self.name.load(Relaxed) & !DYING == weak.to_bits()
    }

    fn set_dying(&self, weak: Weak, dying: bool) {
        // An exchange would do no more: under the count's lock, only a revival races with this.
        self.name.store(weak.to_bits() | if dying { DYING } else { 0 }, Release);
    }

    pub(super) fn counts(&self, weak: Weak) -> Counts {
        Some(self.global.lock()).filter(|_| self.is(weak)).map(|global| global.counts).unwrap_or_default()
    }

    /// Takes a cache's entry. Says whether the object must now be queued for a review.
    ///
    /// An entry that sums to zero still makes a zero dirty. Otherwise a reference could stay unseen for
    /// ever, by always moving to an arena that has been flushed from one that is about to be.
    pub(super) fn absorb(&self, weak: Weak, change: Counts) -> bool {
        let mut global = self.global.lock();
        if !self.is(weak) {
            return false;
        }
        global.counts += change;
        global.dirty |= global.queued && !(Sabotage::CleanZero.is_on() && change == Counts::default());
        let queue = global.counts == Counts::default() && !global.queued;
        if queue {
            global.queued = true;
            self.set_dying(weak, true);
        }
        queue
    }

    /// # Safety
    /// It must be queued, and every cache must have been flushed since it was queued or last reviewed.
    pub(super) unsafe fn review(&self, weak: Weak) -> Verdict<T> {
        let mut global = self.global.lock();
        let (unused, dirty) = (global.counts == Counts::default(), std::mem::take(&mut global.dirty));
        if unused && !dirty && self.name.compare_exchange(weak.to_bits() | DYING, 0, Relaxed, Relaxed).is_ok() {
            global.queued = false;
            // SAFETY: whoever got it before it was dying has since closed the cache that it used, and
            // dropped each `Ref`, or else the zero would be dirty. Nobody has got it since, or the exchange
            // would have failed, and now nobody can.
            let value = unsafe { &mut *self.value.get() };
            value.iter().for_each(|value| note_write(value));
            return Verdict::Released(value.take().expect("it had a name"));
        }
        global.queued = unused;
        self.set_dying(weak, unused);
        if unused { Verdict::Doubtful } else { Verdict::InUse }
    }
}
