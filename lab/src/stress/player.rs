//! A vCPU's thread in a run of the built-in guest or of native threads, and the auditor beside them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bellows_devices::Operation::{self, *};
use guest_mm::{AddressSpace, ByteSize, Gpa, Region, RegionKind};
use parking_lot::{Mutex, RwLock};

use super::model::Model;
use super::pool::{Allocation, Allocations, Ballast};
use super::virtio::OwnedMemory;
use super::{Action, Failure, Run, saver};
use crate::program::{Call, Order, Reply, Span};
use crate::vcpus::native::range;
use crate::vcpus::{UnboundVcpu, Vcpu, VcpuSet};

/// What a run must do through arena calls.
pub const ARENA_CALLS: &[Operation] = &[Alloc, Map, Free, Protect, Unprotect];
/// What it must do through virtio.
pub const VIRTIO: &[Operation] = &[Inflate, Deflate, Report, Plug, Unplug];

/// The least time between audits. It is also at least four times what the last one took.
const BETWEEN_AUDITS: Duration = Duration::from_millis(100);

/// However late it gets its first turn, as one of hundreds on few cores may, a vCPU makes so many.
const FEWEST_MOVES: u64 = 8;

/// All that one vCPU owns.
struct Property {
    allocations: Allocations,
    ballast: Ballast,
    owned: Option<OwnedMemory>,
}

/// What the players share.
#[derive(Default)]
pub(super) struct Table {
    /// Read for a move, and written for an audit or a capture, which orders the counts.
    pub(super) rest: RwLock<()>,
    /// Each vCPU's. It is locked after `rest`, so nobody ever waits for one.
    properties: Vec<Mutex<Property>>,
    playing: AtomicU64,
    /// In pages, as the players believe.
    pub(super) plugged: AtomicU64,
    pub(super) ballooned: AtomicU64,
    /// Allocations on their way from one vCPU to another.
    pub(super) handed_over: Mutex<Vec<Allocation>>,
}

impl Table {
    /// What the players, who must be at rest, believe of all but boot memory.
    pub(super) fn model(&self) -> Model {
        let mut model = Model::default();
        for property in self.properties.iter().map(Mutex::lock) {
            property.allocations.declare(&mut model);
            property.ballast.declare(&mut model);
            property.owned.iter().for_each(|owned| owned.declare(&mut model));
        }
        self.handed_over.lock().iter().for_each(|held| held.declare(&mut model));
        model
    }
}

/// A player's means.
pub(super) struct PlayerContext<'a> {
    pub(super) run: &'a Run,
    pub(super) table: &'a Table,
    pub(super) rng: fastrand::Rng,
    space: &'a AddressSpace,
    number: usize,
    vcpu: Box<dyn Vcpu>,
}

impl PlayerContext<'_> {
    pub(super) fn awaits(&self, what: &'static str, span: Span) {
        self.run.recorder.awaits(self.number, what, (span.start != 0).then_some(Gpa::new(span.start)));
    }

    pub(super) fn call(&mut self, call: Call, span: Span) -> Result<Reply, Failure> {
        self.awaits("an arena call", span);
        Ok(self.vcpu.execute(Order::Call(call, span))?)
    }

    fn access(&mut self, action: Action, span: Span, order: Order) -> Result<(), Failure> {
        self.awaits("a page", span);
        let start = Instant::now();
        self.vcpu.execute(order)??;
        self.run.recorder.record(self.number, action, vec![range(span)], start.elapsed());
        Ok(())
    }

    /// Writes a new pattern, and returns its stamp.
    pub(super) fn write(&mut self, span: Span) -> Result<u64, Failure> {
        let stamp = self.rng.u64(1..);
        self.restore(span, stamp).map(|()| stamp)
    }

    pub(super) fn restore(&mut self, span: Span, stamp: u64) -> Result<(), Failure> {
        // In place of KVM's dirty log.
        self.space.mark_dirty(range(span));
        self.access(Action::Write, span, Order::Fill(span, stamp))
    }

    pub(super) fn check(&mut self, span: Span, stamp: u64) -> Result<(), Failure> {
        self.access(Action::Check, span, Order::Check(span, stamp))
    }

    fn play(&mut self) -> Result<(), Failure> {
        let (table, property) = (self.table, &self.table.properties[self.number]);
        let (settings, mut moves) = (&self.run.settings, 0);
        loop {
            self.run.recorder.idles(self.number);
            let _moving = table.rest.read();
            if moves >= FEWEST_MOVES && self.run.is_over() {
                break;
            }
            let Property { allocations, ballast, owned } = &mut *property.lock();
            if !ballast.is_loaded(settings) || settings.limit.is_some() && self.rng.u8(..4) == 0 {
                ballast.step(self)?;
                continue;
            }
            match owned {
                Some(owned) if self.rng.bool() => owned.step(self)?,
                _ => allocations.step(self)?,
            }
            moves += 1;
        }
        let _moving = table.rest.read();
        let Property { allocations, ballast, owned } = &mut *property.lock();
        allocations.check_all(self)?;
        ballast.check_all(self)?;
        owned.as_ref().map_or(Ok(()), |owned| owned.check_all(self))
    }
}

/// Starts the players, each with what it owns beside the pool, the auditor, and the saver if one is wanted.
pub(super) fn start(
    run: &Arc<Run>,
    space: Arc<AddressSpace>,
    regions: Vec<Region>,
    players: Vec<(UnboundVcpu, Option<OwnedMemory>)>,
) {
    let ram = regions.iter().filter(|region| region.kind == RegionKind::Ram).map(|region| region.range.pages());
    let (plugged, playing) = (ram.sum::<u64>().into(), (players.len() as u64).into());
    let seated = |(vcpu_to_bind, owned)| {
        (vcpu_to_bind, Mutex::new(Property { allocations: Allocations::default(), ballast: Ballast::default(), owned }))
    };
    let (unbound, properties): (Vec<_>, _) = players.into_iter().map(seated).unzip();
    let table = Arc::new(Table { plugged, playing, properties, ..Table::default() });
    let watched = table.clone();
    run.limit(&space, move || watched.playing.load(Relaxed) > 0).unwrap_or_else(|failure| run.fail(failure));
    for (number, vcpu_to_bind) in unbound.into_iter().enumerate() {
        let (table, space) = (table.clone(), space.clone());
        run.spawn(format!("vcpu {number}"), move |run| {
            PlayerContext { run, table: &table, rng: run.rng(number), space: &space, number, vcpu: vcpu_to_bind() }
                .play()?;
            run.recorder.idles(number);
            table.playing.fetch_sub(1, Relaxed);
            Ok(())
        });
    }
    if !run.settings.captures().is_empty() {
        let (table, space) = (table.clone(), space.clone());
        run.spawn("saver".into(), move |run| saver::work(run, &table, &space, &regions));
    }
    run.spawn("auditor".into(), move |run| {
        let (sheet, mut took) = (run.recorder.host_thread(0), Duration::ZERO);
        loop {
            let last = !run.pause(BETWEEN_AUDITS.max(4 * took));
            while last && table.playing.load(Relaxed) > 0 {
                std::thread::sleep(Duration::from_millis(5));
            }
            let (start, _rest) = (Instant::now(), table.rest.write());
            run.recorder.awaits(sheet, "an audit", None);
            run.audit(
                &space,
                [&table.plugged, &table.ballooned].map(|pages| Some(ByteSize::from_pages(pages.load(Relaxed)))),
            )?;
            run.recorder.idles(sheet);
            took = start.elapsed();
            if last {
                return Ok(());
            }
        }
    });
}

/// Starts a run of arena calls. The vCPU set's space has these regions, and its devices must report to the
/// run's recorder.
pub fn start_builtin(run: &Arc<Run>, vcpu_set: VcpuSet, regions: Vec<Region>) {
    let players = vcpu_set.unbound.into_iter().map(|vcpu_to_bind| (vcpu_to_bind, None)).collect();
    start(run, vcpu_set.space.expect("a guest has a space"), regions, players);
}
