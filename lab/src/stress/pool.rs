//! Random arena calls.

use std::sync::atomic::Ordering::Relaxed;

use super::model::Model;
use super::player::PlayerContext;
use super::{Failure, Settings};
use crate::program::{Call, OrderError, PAGE, PART, Span, Status};

/// The most allocations that a vCPU holds.
const MOST: usize = 12;
/// The pages of one piece of ballast.
const SANDBAG: u64 = 32;

/// An allocation, of which `used` holds the pattern of `stamp`.
#[derive(Clone, Copy)]
pub(super) struct Allocation {
    span: Span,
    used: Span,
    stamp: u64,
    protected: bool,
}

impl Allocation {
    /// Counts a span that has just been mapped, and writes to it.
    fn new(hand: &mut PlayerContext<'_>, span: Span) -> Result<Self, Failure> {
        hand.table.plugged.fetch_add(span.pages, Relaxed);
        let used = if span.pages > 2048 { span.part(0, 4) } else { span };
        Ok(Self { span, used, stamp: hand.write(used)?, protected: false })
    }

    pub(super) fn declare(&self, model: &mut Model) {
        model.plugged(self.span, self.protected);
        model.holds(self.used, self.stamp);
    }
}

/// What a vCPU keeps for the whole run, so that all together are over the limit.
#[derive(Default)]
pub(super) struct Ballast(Vec<Allocation>);

impl Ballast {
    pub(super) fn is_loaded(&self, settings: &Settings) -> bool {
        self.0.len() as u64 * SANDBAG >= settings.ballast().pages()
    }

    /// Takes on a piece, or once it has all checks one, and perhaps writes it anew.
    pub(super) fn step(&mut self, hand: &mut PlayerContext<'_>) -> Result<(), Failure> {
        if !self.is_loaded(&hand.run.settings) {
            let span = hand.call(Call::Alloc, Span::of(SANDBAG))??;
            return Allocation::new(hand, span).map(|lot| self.0.push(lot));
        }
        let Some(lot) = hand.rng.choice(&mut self.0) else { return Ok(()) };
        hand.check(lot.used, lot.stamp)?;
        if hand.rng.bool() {
            lot.stamp = hand.write(lot.used)?;
        }
        Ok(())
    }

    pub(super) fn check_all(&self, hand: &mut PlayerContext<'_>) -> Result<(), Failure> {
        self.0.iter().try_for_each(|lot| hand.check(lot.used, lot.stamp))
    }

    pub(super) fn declare(&self, model: &mut Model) {
        self.0.iter().for_each(|lot| lot.declare(model));
    }
}

#[derive(Default)]
pub(super) struct Allocations(Vec<Allocation>);

impl Allocations {
    pub(super) fn step(&mut self, hand: &mut PlayerContext<'_>) -> Result<(), Failure> {
        if hand.rng.usize(..MOST) >= self.0.len() * 2 {
            return self.allocate(hand);
        }
        let mut lot = self.0.swap_remove(hand.rng.usize(..self.0.len()));
        hand.check(lot.used, lot.stamp)?;
        match hand.rng.u8(..10) {
            0..3 => return free(hand, lot.span),
            3..5 => {
                hand.call(if lot.protected { Call::Unprotect } else { Call::Protect }, lot.span)??;
                lot.protected = !lot.protected;
            }
            5..7 if lot.span.pages > 1 => return self.punch(hand, lot),
            7 => {
                // Some other vCPU will free it, in an arena that is not its own.
                let mut waiting = hand.table.handed_over.lock();
                self.0.extend(waiting.pop());
                waiting.push(lot);
                return Ok(());
            }
            _ if lot.protected => {}
            _ => lot.stamp = hand.write(lot.used)?,
        }
        self.0.push(lot);
        Ok(())
    }

    fn allocate(&mut self, hand: &mut PlayerContext<'_>) -> Result<(), Failure> {
        let pages = match hand.rng.u8(..64) {
            // Hardly touched. Two of these overflow into the shared half of the pool.
            0..2 => PART / PAGE * 2 / 3,
            // Enough for a huge frame. Hundreds of vCPUs share a few of these.
            2 if hand.rng.usize(..hand.run.settings.cpus) < 8 => hand.rng.u64(1024..1536),
            _ => hand.rng.u64(1..=16),
        };
        match hand.call(Call::Alloc, Span::of(pages))? {
            Err(OrderError::Refused(_, _, Status::NO_ROOM)) if pages > 16 => Ok(()),
            reply => self.adopt(hand, reply?),
        }
    }

    fn adopt(&mut self, hand: &mut PlayerContext<'_>, span: Span) -> Result<(), Failure> {
        Allocation::new(hand, span).map(|lot| self.0.push(lot))
    }

    /// Frees the end of a lot, and at once tries to map that again.
    fn punch(&mut self, hand: &mut PlayerContext<'_>, lot: Allocation) -> Result<(), Failure> {
        let kept = hand.rng.u64(1..lot.span.pages);
        let (span, end) = (lot.span.part(0, kept), lot.span.part(kept, lot.span.pages - kept));
        self.0.push(Allocation { span, used: span.part(0, kept.min(lot.used.pages)), ..lot });
        free(hand, end)?;
        let end = end.part(0, end.pages.min(64));
        match hand.call(Call::Map, end)? {
            // The arena to which the range belongs was quicker.
            Err(OrderError::Refused(_, _, Status::ALLOCATED)) => Ok(()),
            reply => self.adopt(hand, reply?),
        }
    }

    pub(super) fn check_all(&mut self, hand: &mut PlayerContext<'_>) -> Result<(), Failure> {
        self.0.extend(hand.table.handed_over.lock().pop());
        self.0.iter().try_for_each(|lot| hand.check(lot.used, lot.stamp))
    }

    pub(super) fn declare(&self, model: &mut Model) {
        self.0.iter().for_each(|lot| lot.declare(model));
    }
}

fn free(hand: &mut PlayerContext<'_>, span: Span) -> Result<(), Failure> {
    hand.call(Call::Free, span)??;
    hand.table.plugged.fetch_sub(span.pages, Relaxed);
    Ok(())
}
