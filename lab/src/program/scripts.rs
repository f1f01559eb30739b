//! The benchmarks' workloads, each as a row of steps.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::pattern::{check_touch, touch};
use super::{Call, Cpu, OrderError, PAGE, Span, Station, Status, call};

/// Each vCPU's own part of the pool. The shared half has as much again for each.
pub const PART: u64 = 32 << 20;
/// The 16 KiB that CortenMM's benchmarks work on, in pages.
const REGION: u64 = 4;
const BLOCK: u64 = 512;
/// The 64 KiB that each vCPU adds in RadixVM's global benchmark.
const SHARE: u64 = 16;
// A station's posts. Those of the first also serve all.
const OUTBOX: u64 = 4;
const ARRIVALS: u64 = OUTBOX;
const ABANDONED: u64 = OUTBOX + 1;

/// A workload. The catalogue of `bellows bench` says what each does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Script {
    Alloc,
    AllocFaultModify,
    Local,
    Pipeline,
    Global,
    MapLow,
    MapHigh,
    MapFaultLow,
    MapFaultHigh,
    UnmapLow,
    UnmapHigh,
    FaultLow,
    FaultHigh,
    Balloon,
    Hotplug,
    Cycle,
}

impl Script {
    pub(super) const ALL: [Self; 16] = {
        use Script::*;
        [
            Alloc,
            AllocFaultModify,
            Local,
            Pipeline,
            Global,
            MapLow,
            MapHigh,
            MapFaultLow,
            MapFaultHigh,
            UnmapLow,
            UnmapHigh,
            FaultLow,
            FaultHigh,
            Balloon,
            Hotplug,
            Cycle,
        ]
    };
}

/// A part of a round. All vCPUs finish one before any starts the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Not timed.
    Prepare,
    /// Timed.
    Measure,
    /// Not timed. It checks what is left, and unmaps it.
    Clear,
}

impl Phase {
    /// In their order.
    pub const ALL: [Self; 3] = [Self::Prepare, Self::Measure, Self::Clear];
}

/// One phase of one round of a workload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Round {
    /// The workload.
    pub script: Script,
    /// The phase.
    pub phase: Phase,
    /// At most 1,024. [`Script::Global`] needs a multiple of 3.
    pub steps: u64,
    /// How many vCPUs take part.
    pub vcpus: u64,
    /// Where the pool starts.
    pub pool: u64,
}

/// The number at this position in a fixed, random-looking order of the numbers below `count`.
fn shuffled(mut position: u64, count: u64) -> u64 {
    let mask = count.next_power_of_two() - 1;
    loop {
        // Each step is a permutation of the numbers up to `mask`.
        for factor in [0x9e37_79b9_7f4a_7c15_u64, 0xbf58_476d_1ce4_e5b9, 0x94d0_49bb_1331_11eb] {
            position = (position + 1).wrapping_mul(factor) & mask;
            position ^= position >> (mask.count_ones() / 2).max(1);
        }
        if position < count {
            return position;
        }
    }
}

type Done = Result<(), OrderError>;

impl Round {
    /// The operations that all vCPUs together do in the measured phase.
    pub fn operations(self) -> u64 {
        self.vcpus
            * match self.script {
                Script::Global => self.steps / 3 * self.vcpus * SHARE,
                Script::Cycle => self.steps * 4,
                _ => self.steps,
            }
    }

    pub(super) fn run(self, cpu: &mut impl Cpu) -> Done {
        let result = (0..self.steps).try_for_each(|index| self.step(cpu, index));
        result.inspect_err(|_| Station(0).post(cpu, ABANDONED).store(1, Relaxed))
    }

    /// Takes one step.
    pub fn step(self, cpu: &mut impl Cpu, index: u64) -> Done {
        let station = Station(cpu.number());
        if (self.phase, index) == (Phase::Prepare, 0) {
            station.rounds(cpu).fetch_add(1, Relaxed);
            station.post(cpu, ARRIVALS).store(0, Relaxed);
        }
        let stamp = station.rounds(cpu).load(Relaxed) << 12 | index;
        Step { round: self, me: station.0, cpu, index, stamp }.take()
    }
}

struct Step<'c, C> {
    round: Round,
    cpu: &'c mut C,
    me: u64,
    index: u64,
    stamp: u64,
}

impl<C: Cpu> Step<'_, C> {
    fn take(mut self) -> Done {
        use {Phase::*, Script::*};
        let Round { script, phase, .. } = self.round;
        match (script, phase) {
            (Alloc, Measure) => {
                let span = call(self.cpu, Call::Alloc, Span::of(1))?;
                Station(self.me).note(self.cpu, self.index).store(span.start, Relaxed);
                Ok(())
            }
            (Alloc, Clear) => {
                let start = Station(self.me).note(self.cpu, self.index).load(Relaxed);
                self.call(Call::Free, Span { start, pages: 1 })
            }
            (AllocFaultModify, Measure) => self.use_once(Call::Alloc, Span::of(BLOCK)),
            (Local, Measure) => self.use_once(Call::Alloc, Span::of(1)),
            (Hotplug, Measure) => self.use_once(Call::Map, self.own(self.index % 16 * BLOCK, BLOCK)),
            (Pipeline, Measure) => self.pipeline(),
            (Global, Measure) => self.global(),
            (Balloon, _) => self.balloon(),
            (Cycle, _) => self.cycle(),
            (Alloc | AllocFaultModify | Local | Hotplug | Pipeline | Global, _) => Ok(()),
            (MapLow | MapHigh, _) => self.region(Measure, None, Clear),
            (MapFaultLow | MapFaultHigh, _) => self.region(Measure, Some(Measure), Clear),
            (UnmapLow | UnmapHigh, _) => self.region(Prepare, Some(Prepare), Measure),
            (FaultLow | FaultHigh, _) => self.region(Prepare, Some(Measure), Clear),
        }
    }

    fn call(&mut self, which: Call, span: Span) -> Done {
        call(self.cpu, which, span).map(drop)
    }

    fn own(&self, first: u64, pages: u64) -> Span {
        Span { start: self.round.pool + self.me * PART, pages }.part(first, pages)
    }

    fn shared(&self, first: u64, pages: u64) -> Span {
        Span { start: self.round.pool + self.round.vcpus * PART, pages }.part(first, pages)
    }

    fn check_and_free(&mut self, span: Span, stamp: u64) -> Done {
        check_touch(self.cpu, span, stamp)?;
        self.call(Call::Free, span)
    }

    fn use_once(&mut self, how: Call, span: Span) -> Done {
        let span = call(self.cpu, how, span)?;
        touch(self.cpu, span, self.stamp);
        self.check_and_free(span, self.stamp)
    }

    fn wait<T>(&self, ready: impl Fn(&C) -> Option<T>) -> Result<T, OrderError> {
        loop {
            for _ in 0..64 {
                if let Some(value) = ready(self.cpu) {
                    return Ok(value);
                }
                core::hint::spin_loop();
            }
            if Station(0).post(self.cpu, ABANDONED).load(Relaxed) != 0 {
                return Err(OrderError::Abandoned);
            }
            self.cpu.relax();
        }
    }

    /// Maps, touches and frees one region, each in the given phase. The regions of a round lie at
    /// random and fill half of their range: at low contention the vCPU's own, and at high a shared one.
    fn region(&mut self, map: Phase, write: Option<Phase>, free: Phase) -> Done {
        use Script::*;
        let Round { script, phase, vcpus, steps, .. } = self.round;
        let span = if matches!(script, MapHigh | MapFaultHigh | UnmapHigh | FaultHigh) {
            self.shared(shuffled(self.index * vcpus + self.me, 2 * steps * vcpus) * REGION, REGION)
        } else {
            self.own(shuffled(self.index, 2 * steps) * REGION, REGION)
        };
        if phase == map {
            self.call(Call::Map, span)?;
        }
        if Some(phase) == write {
            touch(self.cpu, span, self.stamp);
        }
        match write {
            _ if phase != free => Ok(()),
            Some(_) => self.check_and_free(span, self.stamp),
            None => self.call(Call::Free, span),
        }
    }

    /// Hands a page on, and frees the one that the vCPU before handed on a step earlier. The page
    /// is published by a Release of its address, which the Acquire of the next vCPU pairs with.
    fn pipeline(&mut self) -> Done {
        let (mine, slot) = (Station(self.me), self.index % OUTBOX);
        let span = call(self.cpu, Call::Alloc, Span::of(1))?;
        touch(self.cpu, span, self.stamp);
        self.wait(|cpu| (mine.post(cpu, slot).load(Relaxed) == 0).then_some(()))?;
        mine.post(self.cpu, slot).store(span.start, Release);
        // The last step of a round has no later one to leave its page to.
        let end = if self.index + 1 == self.round.steps { self.round.steps } else { self.index };
        let before = Station((self.me + self.round.vcpus - 1) % self.round.vcpus);
        for index in self.index.saturating_sub(1)..end {
            let start = self.wait(|cpu| Some(before.post(cpu, index % OUTBOX).load(Acquire)).filter(|&at| at != 0))?;
            before.post(self.cpu, index % OUTBOX).store(0, Relaxed);
            let span = Span { start, pages: 1 };
            check_touch(self.cpu, span, self.stamp - self.index + index)?;
            touch(self.cpu, span, !self.stamp);
            self.check_and_free(span, !self.stamp)?;
        }
        Ok(())
    }

    /// Maps a share, then writes to every vCPU's, then unmaps it. The arrivals are a barrier.
    fn global(&mut self) -> Done {
        let (vcpus, mine) = (self.round.vcpus, self.shared(self.me * SHARE, SHARE));
        let (stamp, due) = (self.stamp - self.index % 3, self.index * vcpus);
        self.wait(|cpu| (Station(0).post(cpu, ARRIVALS).load(Acquire) >= due).then_some(()))?;
        match self.index % 3 {
            0 => self.call(Call::Map, mine)?,
            1 => (0..vcpus * SHARE)
                .map(|page| self.shared(shuffled((page + self.me * SHARE) % (vcpus * SHARE), vcpus * SHARE), 1))
                .for_each(|page| touch(self.cpu, page, stamp)),
            _ => self.check_and_free(mine, stamp)?,
        }
        Station(0).post(self.cpu, ARRIVALS).fetch_add(1, AcqRel);
        Ok(())
    }

    /// Gives every other page of a block to the balloon, takes them back, and writes to them.
    fn balloon(&mut self) -> Done {
        const BLOCKS: u64 = 4;
        let (block, stamp) = (self.own(self.index % BLOCKS * BLOCK, BLOCK), self.stamp - self.index);
        match self.round.phase {
            Phase::Prepare if self.index < BLOCKS => {
                self.call(Call::Map, block).map(|()| touch(self.cpu, block, stamp))
            }
            Phase::Measure => {
                self.call(Call::Inflate, block)?;
                self.call(Call::Deflate, block)?;
                (0..BLOCK).step_by(2).for_each(|page| touch(self.cpu, block.part(page, 1), stamp));
                Ok(())
            }
            Phase::Clear if self.index < BLOCKS => self.check_and_free(block, stamp),
            _ => Ok(()),
        }
    }

    /// Alloc, Map, and the unmapping of both, between extents that stay.
    fn cycle(&mut self) -> Done {
        const STANDING: u64 = 16;
        let slot = |slot: u64| self.own(PART / PAGE / 2 + slot * 2 * REGION, REGION);
        let (standing, fixed) = (slot(self.index % STANDING * 16), slot(shuffled(self.index % 256, 256) | 1));
        match self.round.phase {
            Phase::Prepare if self.index < STANDING => self.call(Call::Map, standing),
            Phase::Measure => {
                // Without arenas, another vCPU's Alloc can be in the way for a moment.
                while let Err(status) = self.cpu.call(Call::Map, fixed) {
                    if status != Status::ALLOCATED {
                        return Err(OrderError::Refused(Call::Map, fixed, status));
                    }
                    self.cpu.relax();
                }
                let found = call(self.cpu, Call::Alloc, Span::of(REGION))?;
                // The next Alloc takes the gap that is freed last. If that were always the same, a
                // whole run would depend on the height that one address happens to get.
                self.call(Call::Free, found)?;
                self.call(Call::Free, fixed)
            }
            Phase::Clear if self.index < STANDING => self.call(Call::Free, standing),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_shuffle_hits_every_number_once_and_leaves_runs_as_chance_would() {
        for count in [1, 2, 12, 48, 1000, 2048, 65_536] {
            let mut all: Vec<_> = (0..count).map(|position| super::shuffled(position, count)).collect();
            all[..count as usize / 2].sort_unstable();
            let runs = all[..count as usize / 2].chunk_by(|a, b| a + 1 == *b).count() as u64;
            assert!(count < 1000 || (count / 5..count * 3 / 10).contains(&runs), "{runs} runs among {count}");
            all.sort_unstable();
            assert!(all.into_iter().eq(0..count));
        }
    }
}
