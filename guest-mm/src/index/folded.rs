//! Trees in the shape of a page table, in which one slot stands for all the pages below it if they
//! are alike. This is what `radix` and `page_table` share; each adds its locks and its reclamation.
//!
//! Threads: a slot is written only by whoever has locked it, in the way of the design.
//! Guarantee: a reader sees a [`map`] at one moment. Every slot that changes is first marked, and a
//! reader that meets a mark comes again.

use std::ops::ControlFlow::{self, Break, Continue};

use super::Value;
use crate::sabotage::Sabotage;
use crate::sync::atomic::AtomicU64;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sync::{Backoff, scaled};
use crate::{Gfn, PageRange};

const BITS: u32 = scaled(9, 2) as u32;
pub(super) const FANOUT: usize = 1 << BITS;

/// What a slot holds: nothing, a value or a link to a child, and two flags.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Word(u64);

impl Word {
    pub(super) const EMPTY: Self = Self(0);
    const LOCKED: u64 = 1;
    const CHANGING: u64 = 2;
    const VALUE: u64 = 4;
    const LINK: u64 = 8;
    const SHIFT: u32 = u64::BITS - Value::BITS;

    pub(super) fn leaf(value: Option<Value>) -> Self {
        value.map_or(Self::EMPTY, |value| Self(value.get() << Self::SHIFT | Self::VALUE))
    }

    /// `link` has at most [`Value::BITS`].
    pub(super) fn to_child(link: u64) -> Self {
        Self(Value::new(link).get() << Self::SHIFT | Self::LINK)
    }

    pub(super) fn value(self) -> Option<Value> {
        (self.0 & Self::VALUE != 0).then_some(Value::new(self.0 >> Self::SHIFT))
    }

    pub(super) fn link(self) -> Option<u64> {
        (self.0 & Self::LINK != 0).then_some(self.0 >> Self::SHIFT)
    }

    pub(super) fn is_locked(self) -> bool {
        self.0 & Self::LOCKED != 0
    }

    pub(super) fn locked(self, on: bool) -> Self {
        Self(self.0 & !Self::LOCKED | u64::from(on))
    }

    fn is_changing(self) -> bool {
        self.0 & Self::CHANGING != 0
    }
}

/// The pages that a node stands for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Place {
    start: u64,
    /// Each slot has `1 << shift` pages.
    shift: u32,
}

impl Place {
    /// The lowest node that reaches from page 0 to the end of the sections.
    pub(super) fn root(sections: &[PageRange]) -> Self {
        let bits = sections.last().map_or(0, |last| last.end.next_power_of_two().ilog2());
        Self { start: 0, shift: bits.saturating_sub(1) / BITS * BITS }
    }

    pub(super) fn range(self) -> PageRange {
        PageRange::raw(self.start, self.start + ((FANOUT as u64) << self.shift))
    }

    fn slot(self, number: usize) -> PageRange {
        let start = self.start + ((number as u64) << self.shift);
        PageRange::raw(start, start + (1 << self.shift))
    }

    /// The numbers of the slots that overlap `range`.
    fn numbers(self, range: PageRange) -> std::ops::Range<usize> {
        let number = |page: u64| ((page - self.start) >> self.shift) as usize;
        range.intersect(self.range()).map_or(0..0, |range| number(range.start)..number(range.end - 1) + 1)
    }
}

/// The part of a node that both designs have.
#[repr(C)]
pub(super) struct Slots {
    pub(super) place: Place,
    words: Words,
}

/// On cache lines of their own, so that a slot's writer disturbs only its neighbours.
#[repr(align(64))]
struct Words([AtomicU64; FANOUT]);

impl Slots {
    pub(super) fn new(place: Place, word: Word) -> Self {
        Self { place, words: Words(std::array::from_fn(|_| AtomicU64::new(word.0))) }
    }

    /// The slots that overlap `range`.
    pub(super) fn overlapping(&self, range: PageRange) -> impl DoubleEndedIterator<Item = Slot<'_>> + Clone {
        self.place.numbers(range).map(|number| Slot { word: &self.words.0[number], range: self.place.slot(number) })
    }

    pub(super) fn all(&self) -> impl Iterator<Item = Slot<'_>> + Clone {
        self.overlapping(self.place.range())
    }
}

/// One slot, and the pages that it stands for.
#[derive(Clone, Copy)]
pub(super) struct Slot<'n> {
    word: &'n AtomicU64,
    pub(super) range: PageRange,
}

impl Slot<'_> {
    pub(super) fn load(self) -> Word {
        // Acquire, paired with both writes below: who sees a link sees the child, who sees a slot
        // unlocked sees what was done under it, and who sees a new value sees all marks of its change.
        Word(self.word.load(Acquire))
    }

    pub(super) fn store(self, word: Word) {
        self.word.store(word.0, Release);
    }

    pub(super) fn replace(self, old: Word, new: Word) -> bool {
        self.word.compare_exchange(old.0, new.0, AcqRel, Relaxed).is_ok()
    }

    /// Where its child belongs. It must have more than one page.
    pub(super) fn below(self) -> Place {
        Place { start: self.range.start, shift: self.range.pages().ilog2() - BITS }
    }
}

/// A node that stays allocated for `'n`, as do the children that it gives.
pub(super) trait Branch<'n>: Copy {
    fn slots(self) -> &'n Slots;

    /// `None` if the child has been freed, which it was only while empty.
    fn follow(self, link: u64) -> Option<Self>;

    fn child(self, word: Word) -> Option<Self> {
        self.follow(word.link()?)
    }
}

/// Visits the slots without a child that overlap `range`, each with its node and what it held.
pub(super) fn leaves<'n, const ASCENDING: bool, N: Branch<'n>, T>(
    node: N,
    range: PageRange,
    visit: &mut impl FnMut(N, Slot<'n>, Word) -> ControlFlow<T>,
) -> ControlFlow<T> {
    let step = |slot: Slot<'n>| {
        let word = slot.load();
        match node.child(word) {
            Some(child) => leaves::<ASCENDING, N, T>(child, range, visit),
            None => visit(node, slot, word),
        }
    };
    let mut slots = node.slots().overlapping(range);
    if ASCENDING { slots.try_for_each(step) } else { slots.rev().try_for_each(step) }
}

pub(super) fn for_each_leaf<'n, N: Branch<'n>>(node: N, range: PageRange, mut visit: impl FnMut(N, Slot<'n>, Word)) {
    let _ = leaves::<true, N, ()>(node, range, &mut |node, slot, word| {
        visit(node, slot, word);
        Continue(())
    });
}

/// A reader has met a change that is under way.
pub(super) struct Changing;

/// Repeats a read until it meets no change. Between attempts it holds nothing.
pub(super) fn patiently<T>(mut attempt: impl FnMut() -> Result<T, Changing>) -> T {
    let backoff = Backoff::default();
    loop {
        match attempt() {
            Ok(found) => return found,
            Err(Changing) => backoff.wait(),
        }
    }
}

/// One attempt at [`Index::find`](super::Index::find).
pub(super) fn find<'n, N: Branch<'n>>(
    root: N,
    page: Gfn,
    reach: PageRange,
) -> Result<Option<(PageRange, Value)>, Changing> {
    let mut found = None;
    let ended = leaves::<true, N, _>(root, PageRange::raw(page.0, reach.end), &mut |_, slot, word| {
        match &mut found {
            None if word.is_changing() => return Break(Some(Changing)),
            None => found = word.value().map(|value| (slot.range, value)),
            Some((range, value)) if holds(word, *value) => range.end = slot.range.end,
            Some(_) => return Break(None),
        }
        Continue(())
    });
    if let Break(Some(changing)) = ended {
        return Err(changing);
    }
    if let Some((range, value)) = found.as_mut().filter(|found| found.0.contains(page))
        && let Some(before) = PageRange::between(reach.start, range.start)
    {
        let _ = leaves::<false, N, _>(root, before, &mut |_, slot, word| {
            if !holds(word, *value) {
                return Break(());
            }
            range.start = slot.range.start;
            Continue(())
        });
    }
    Ok(found)
}

fn holds(word: Word, value: Value) -> bool {
    word.value() == Some(value) && !word.is_changing()
}

/// [`Transaction::visit`](super::Transaction::visit), on locked slots below `top`.
pub(super) fn visit<'n>(top: impl Branch<'n>, within: PageRange, mut visit: impl FnMut(PageRange, Value)) {
    let mut run = None::<(PageRange, Value)>;
    for_each_leaf(top, within, |_, slot, word| {
        let next = slot.range.intersect(within).zip(word.value());
        match (&mut run, next) {
            (Some(run), Some(next)) if run.1 == next.1 => run.0.end = next.0.end,
            _ => std::mem::replace(&mut run, next).into_iter().for_each(|(range, value)| visit(range, value)),
        }
    });
    run.into_iter().for_each(|(range, value)| visit(range, value));
}

/// [`Transaction::map`](super::Transaction::map), on locked slots below `top`. `expand` gives a slot a
/// child in which every slot holds its word, and which is locked as it was.
pub(super) fn map<'n, N: Branch<'n>>(
    top: N,
    range: PageRange,
    value: Option<Value>,
    mut expand: impl FnMut(N, Slot<'n>, Word),
) {
    let (mut last, mut several) = (None, false);
    mark(top, range, value, &mut expand, &mut |slot, word| several |= last.replace((slot, word)).is_some());
    let write = |slot: Slot<'n>, word: Word| slot.store(Word::leaf(value).locked(word.is_locked()));
    if several {
        for_each_leaf(top, range, |_, slot, word| {
            if word.value() != value {
                write(slot, word);
            }
        });
    } else if let Some((slot, word)) = last {
        write(slot, word);
    }
}

/// Marks the slots that will change, and expands those of which only a part will.
fn mark<'n, N: Branch<'n>>(
    node: N,
    range: PageRange,
    value: Option<Value>,
    expand: &mut impl FnMut(N, Slot<'n>, Word),
    marked: &mut impl FnMut(Slot<'n>, Word),
) {
    for slot in node.slots().overlapping(range) {
        let mut word = slot.load();
        if word.link().is_none() && word.value() != value {
            if range.covers(slot.range) {
                slot.store(if Sabotage::TornMap.is_on() { word } else { Word(word.0 | Word::CHANGING) });
                marked(slot, word);
                continue;
            }
            expand(node, slot, word);
            word = slot.load();
        }
        if let Some(child) = node.child(word) {
            mark(child, range, value, expand, marked);
        }
    }
}

/// Checks that each child is in its place and that no flag is left, then asks `own` about each node.
/// Returns the number of nodes.
pub(super) fn check<'n, N: Branch<'n>>(node: N, own: &impl Fn(N) -> Result<(), String>) -> Result<usize, String> {
    own(node)?;
    node.slots().all().try_fold(1, |nodes, slot| {
        let word = slot.load();
        match node.child(word) {
            _ if word.is_locked() || word.is_changing() => Err(format!("a flag is left on {}", slot.range)),
            None if word.link().is_some() => Err(format!("{} leads to a freed node", slot.range)),
            None => Ok(nodes),
            Some(child) if slot.range.pages() > 1 && child.slots().place == slot.below() => {
                Ok(nodes + check(child, own)?)
            }
            Some(child) => Err(format!("{} leads to the node of {}", slot.range, child.slots().place.range())),
        }
    })
}
