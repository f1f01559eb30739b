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
    fn new(player: &mut PlayerContext<'_>, span: Span) -> Result<Self, Failure> {
        player.table.plugged.fetch_add(span.pages, Relaxed);
        let used = if span.pages > 2048 { span.part(0, 4) } else { span };
        Ok(Self { span, used, stamp: player.write(used)?, protected: false })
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
    pub(super) fn step(&mut self, player: &mut PlayerContext<'_>) -> Result<(), Failure> {
        if !self.is_loaded(&player.run.settings) {
            let span = player.call(Call::Alloc, Span::of(SANDBAG))??;
            return Allocation::new(player, span).map(|held| self.0.push(held));
        }
        let Some(held) = player.rng.choice(&mut self.0) else { return Ok(()) };
        player.check(held.used, held.stamp)?;
        if player.rng.bool() {
            held.stamp = player.write(held.used)?;
        }
        Ok(())
    }

    pub(super) fn check_all(&self, player: &mut PlayerContext<'_>) -> Result<(), Failure> {
        self.0.iter().try_for_each(|held| player.check(held.used, held.stamp))
    }

    pub(super) fn declare(&self, model: &mut Model) {
        self.0.iter().for_each(|held| held.declare(model));
    }
}

#[derive(Default)]
pub(super) struct Allocations(Vec<Allocation>);

impl Allocations {
    pub(super) fn step(&mut self, player: &mut PlayerContext<'_>) -> Result<(), Failure> {
        if player.rng.usize(..MOST) >= self.0.len() * 2 {
            return self.allocate(player);
        }
        let mut held = self.0.swap_remove(player.rng.usize(..self.0.len()));
        player.check(held.used, held.stamp)?;
        match player.rng.u8(..10) {
            0..3 => return free(player, held.span),
            3..5 => {
                player.call(if held.protected { Call::Unprotect } else { Call::Protect }, held.span)??;
                held.protected = !held.protected;
            }
            5..7 if held.span.pages > 1 => return self.punch(player, held),
            7 => {
                // Some other vCPU will free it, in an arena that is not its own.
                let mut waiting = player.table.handed_over.lock();
                self.0.extend(waiting.pop());
                waiting.push(held);
                return Ok(());
            }
            _ if held.protected => {}
            _ => held.stamp = player.write(held.used)?,
        }
        self.0.push(held);
        Ok(())
    }

    fn allocate(&mut self, player: &mut PlayerContext<'_>) -> Result<(), Failure> {
        let pages = match player.rng.u8(..64) {
            // Hardly touched. Two of these overflow into the shared half of the pool.
            0..2 => PART / PAGE * 2 / 3,
            // Enough for a huge frame. Hundreds of vCPUs share a few of these.
            2 if player.rng.usize(..player.run.settings.cpus) < 8 => player.rng.u64(1024..1536),
            _ => player.rng.u64(1..=16),
        };
        match player.call(Call::Alloc, Span::of(pages))? {
            Err(OrderError::Refused(_, _, Status::NO_ROOM)) if pages > 16 => Ok(()),
            reply => self.adopt(player, reply?),
        }
    }

    fn adopt(&mut self, player: &mut PlayerContext<'_>, span: Span) -> Result<(), Failure> {
        Allocation::new(player, span).map(|held| self.0.push(held))
    }

    /// Frees the end of an allocation, and at once tries to map that again.
    fn punch(&mut self, player: &mut PlayerContext<'_>, held: Allocation) -> Result<(), Failure> {
        let kept = player.rng.u64(1..held.span.pages);
        let (span, end) = (held.span.part(0, kept), held.span.part(kept, held.span.pages - kept));
        self.0.push(Allocation { span, used: span.part(0, kept.min(held.used.pages)), ..held });
        free(player, end)?;
        let end = end.part(0, end.pages.min(64));
        match player.call(Call::Map, end)? {
            // The arena to which the range belongs was quicker.
            Err(OrderError::Refused(_, _, Status::ALLOCATED)) => Ok(()),
            reply => self.adopt(player, reply?),
        }
    }

    pub(super) fn check_all(&mut self, player: &mut PlayerContext<'_>) -> Result<(), Failure> {
        self.0.extend(player.table.handed_over.lock().pop());
        self.0.iter().try_for_each(|held| player.check(held.used, held.stamp))
    }

    pub(super) fn declare(&self, model: &mut Model) {
        self.0.iter().for_each(|held| held.declare(model));
    }
}

fn free(player: &mut PlayerContext<'_>, span: Span) -> Result<(), Failure> {
    player.call(Call::Free, span)??;
    player.table.plugged.fetch_sub(span.pages, Relaxed);
    Ok(())
}
