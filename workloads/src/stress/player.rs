//! A vCPU's thread in a run of the built-in guest or of native threads, and the auditor beside them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bellows_devices::Operation::{self, *};
use guest_mm::{AddressSpace, ByteSize, Gpa};
use parking_lot::{Mutex, RwLock};

use super::pool::{Holdings, Lot};
use super::virtio::Estate;
use super::{Action, Failure, Run};
use crate::crew::native::range;
use crate::crew::{Crew, Seat, Vcpu};
use crate::program::{Call, Order, Reply, Span};

/// What a run must do through arena calls.
pub const ARENA_CALLS: &[Operation] = &[Alloc, Map, Free, Protect, Unprotect];
/// What it must do through virtio.
pub const VIRTIO: &[Operation] = &[Inflate, Deflate, Report, Plug, Unplug];

/// The least time between audits. It is also at least four times what the last one took.
const BETWEEN_AUDITS: Duration = Duration::from_millis(100);

/// However late it gets its first turn, as one of hundreds on few cores may, a vCPU makes so many.
const FEWEST_MOVES: u64 = 8;

/// What the players share.
#[derive(Default)]
pub(super) struct Table {
    /// Read for a move, and written for an audit, which orders the counts.
    rest: RwLock<()>,
    playing: AtomicU64,
    /// In pages, as the players believe.
    pub(super) plugged: AtomicU64,
    pub(super) ballooned: AtomicU64,
    /// Allocations on their way from one vCPU to another.
    pub(super) handed_over: Mutex<Vec<Lot>>,
}

/// A player's means.
pub(super) struct Hand<'a> {
    pub(super) run: &'a Run,
    pub(super) table: &'a Table,
    pub(super) rng: fastrand::Rng,
    number: usize,
    vcpu: Box<dyn Vcpu>,
}

impl Hand<'_> {
    pub(super) fn awaits(&self, what: &'static str, span: Span) {
        self.run.ledger.awaits(self.number, what, (span.start != 0).then_some(Gpa::new(span.start)));
    }

    pub(super) fn call(&mut self, call: Call, span: Span) -> Result<Reply, Failure> {
        self.awaits("an arena call", span);
        Ok(self.vcpu.obey(Order::Call(call, span))?)
    }

    fn access(&mut self, action: Action, span: Span, order: Order) -> Result<(), Failure> {
        self.awaits("a page", span);
        let start = Instant::now();
        self.vcpu.obey(order)??;
        self.run.ledger.record(self.number, action, vec![range(span)], start.elapsed());
        Ok(())
    }

    /// Writes a new pattern, and returns its stamp.
    pub(super) fn write(&mut self, span: Span) -> Result<u64, Failure> {
        let stamp = self.rng.u64(1..);
        self.restore(span, stamp).map(|()| stamp)
    }

    pub(super) fn restore(&mut self, span: Span, stamp: u64) -> Result<(), Failure> {
        self.access(Action::Write, span, Order::Fill(span, stamp))
    }

    pub(super) fn check(&mut self, span: Span, stamp: u64) -> Result<(), Failure> {
        self.access(Action::Check, span, Order::Check(span, stamp))
    }

    fn play(&mut self, mut estate: Option<Estate>) -> Result<(), Failure> {
        let (mut holdings, table) = (Holdings::default(), self.table);
        for moves in 0u64.. {
            self.run.ledger.idles(self.number);
            let _moving = table.rest.read();
            if moves >= FEWEST_MOVES && self.run.is_over() {
                break;
            }
            match &mut estate {
                Some(estate) if self.rng.bool() => estate.step(self)?,
                _ => holdings.step(self)?,
            }
        }
        let _moving = table.rest.read();
        holdings.check_all(self)?;
        estate.map_or(Ok(()), |estate| estate.check_all(self))
    }
}

/// Starts the players, each with what it owns beside the pool, and the auditor.
pub(super) fn start(run: &Arc<Run>, space: Arc<AddressSpace>, ram: ByteSize, players: Vec<(Seat, Option<Estate>)>) {
    let table =
        Arc::new(Table { plugged: ram.pages().into(), playing: (players.len() as u64).into(), ..Table::default() });
    for (number, (seat, estate)) in players.into_iter().enumerate() {
        let table = table.clone();
        run.spawn(format!("vcpu {number}"), move |run| {
            Hand { run, table: &table, rng: run.rng(number), number, vcpu: seat() }.play(estate)?;
            run.ledger.idles(number);
            table.playing.fetch_sub(1, Relaxed);
            Ok(())
        });
    }
    run.spawn("auditor".into(), move |run| {
        let (sheet, mut took) = (run.ledger.steward(0), Duration::ZERO);
        loop {
            let last = !run.pause(BETWEEN_AUDITS.max(4 * took));
            while last && table.playing.load(Relaxed) > 0 {
                std::thread::sleep(Duration::from_millis(5));
            }
            let (start, _rest) = (Instant::now(), table.rest.write());
            run.ledger.awaits(sheet, "an audit", None);
            run.audit(
                &space,
                [&table.plugged, &table.ballooned].map(|pages| Some(ByteSize::from_pages(pages.load(Relaxed)))),
            )?;
            run.ledger.idles(sheet);
            took = start.elapsed();
            if last {
                return Ok(());
            }
        }
    });
}

/// Starts a run of arena calls. The crew's devices must report to the run's ledger.
pub fn start_builtin(run: &Arc<Run>, crew: Crew) {
    let players = crew.seats.into_iter().map(|seat| (seat, None)).collect();
    start(run, crew.space.expect("a guest has a space"), ByteSize::new(crate::program::RAM), players);
}
