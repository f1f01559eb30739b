//! Random balloon and hotplug requests, about memory that one vCPU owns.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bellows_devices::virtio::Memory;

use super::Failure;
use super::driver::Drivers;
use super::model::Model;
use super::player::PlayerContext;
use crate::program::Span;

enum State {
    /// It holds the pattern of this stamp, but for the pages that are in the balloon.
    Plugged {
        stamp: u64,
        ballooned: Vec<bool>,
    },
    Unplugged,
}

impl State {
    fn holding(stamp: u64) -> Self {
        Self::Plugged { stamp, ballooned: Vec::new() }
    }
}

pub(super) struct Plot {
    span: Span,
    /// The hotplug device whose block it is.
    device: Option<usize>,
    state: State,
}

/// The runs of `span` whose flag is `wanted`. No flags stand for none being set.
fn runs(span: Span, flags: &[bool], wanted: bool) -> Vec<Span> {
    if flags.is_empty() {
        return Vec::from_iter((!wanted).then_some(span));
    }
    let mut end = 0;
    let all = flags.chunk_by(|a, b| a == b).map(|run| {
        end += run.len() as u64;
        (run[0], span.part(end - run.len() as u64, run.len() as u64))
    });
    all.filter_map(|(flag, run)| (flag == wanted).then_some(run)).collect()
}

impl Plot {
    pub(super) fn new(span: Span, device: Option<usize>) -> Self {
        Self { span, device, state: if device.is_some() { State::Unplugged } else { State::holding(0) } }
    }

    fn check(&self, player: &mut PlayerContext<'_>) -> Result<(), Failure> {
        let State::Plugged { stamp, ballooned } = &self.state else { return Ok(()) };
        runs(self.span, ballooned, false).into_iter().try_for_each(|run| player.check(run, *stamp))
    }

    fn declare(&self, model: &mut Model) {
        let State::Plugged { stamp, ballooned } = &self.state else { return };
        model.plugged(self.span, false);
        runs(self.span, ballooned, false).into_iter().for_each(|run| model.holds(run, *stamp));
        runs(self.span, ballooned, true).into_iter().for_each(|run| model.ballooned(run));
    }

    fn step(&mut self, player: &mut PlayerContext<'_>, drivers: &Drivers, vcpu: &Memory) -> Result<(), Failure> {
        let span = self.span;
        // Zeros are often left unread, so that pages are also given back while a neighbour's fault
        // is filling them.
        if !matches!(self.state, State::Plugged { stamp: 0, .. }) || player.rng.bool() {
            self.check(player)?;
        }
        player.awaits("a virtio request", span);
        match (&mut self.state, self.device, player.rng.u8(..8)) {
            (State::Unplugged, device, _) => {
                drivers.plug(vcpu, device.expect("only blocks are unplugged"), span, true)?;
                player.table.plugged.fetch_add(span.pages, Relaxed);
                self.state = State::holding(player.write(span)?);
            }
            (State::Plugged { stamp, ballooned }, ..) if !ballooned.is_empty() => {
                let taken = runs(span, &std::mem::take(ballooned), true);
                player.table.ballooned.fetch_sub(drivers.balloon(vcpu, &taken, false, &mut player.rng)?, Relaxed);
                taken.into_iter().try_for_each(|run| player.restore(run, *stamp))?;
            }
            (_, Some(device), 0..=2) => {
                drivers.plug(vcpu, device, span, false)?;
                player.table.plugged.fetch_sub(span.pages, Relaxed);
                self.state = State::Unplugged;
            }
            (State::Plugged { ballooned, .. }, _, 0..4) => {
                let share = [0.05, 0.5, 1.0][player.rng.usize(..3)];
                *ballooned = (0..span.pages).map(|_| player.rng.f32() < share).collect();
                let given = drivers.balloon(vcpu, &runs(span, ballooned, true), true, &mut player.rng)?;
                player.table.ballooned.fetch_add(given, Relaxed);
            }
            (_, _, 4..6) => {
                drivers.report(vcpu, span)?;
                self.state = State::holding(0);
            }
            _ => self.state = State::holding(player.write(span)?),
        }
        Ok(())
    }
}

/// All that one vCPU owns outside the pool.
pub(super) struct OwnedMemory {
    /// Strips first.
    pub(super) plots: Vec<Plot>,
    pub(super) drivers: Arc<Drivers>,
    /// The vCPU's arena, in which it serves its own requests.
    pub(super) vcpu: Memory,
}

impl OwnedMemory {
    pub(super) fn step(&mut self, player: &mut PlayerContext<'_>) -> Result<(), Failure> {
        // Half of the moves go to the first two strips, where all vCPUs then meet in a few windows.
        let among = if player.rng.bool() { 2 } else { self.plots.len() };
        let plot = player.rng.usize(..among);
        self.plots[plot].step(player, &self.drivers, &self.vcpu)
    }

    pub(super) fn check_all(&self, player: &mut PlayerContext<'_>) -> Result<(), Failure> {
        self.plots.iter().try_for_each(|plot| plot.check(player))
    }

    pub(super) fn declare(&self, model: &mut Model) {
        self.plots.iter().for_each(|plot| plot.declare(model));
    }
}
