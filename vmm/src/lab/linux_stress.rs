//! `bellows stress --guest linux`: each vCPU churns through memory, while the host moves the balloon
//! and the hotplug target at random and Linux's own drivers follow.

use std::io::{self, BufRead, BufReader, PipeReader};
use std::num::NonZeroUsize;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bellows_workloads::Kind;
use bellows_workloads::program::Mishap;
use bellows_workloads::stress::{Action, Failure, Run};
use guest_mm::ByteSize;

use crate::config::{BalloonConfig, HotplugConfig, Paging, VmConfig};
use crate::guest::{Ending, Images, Job, Session, Streams};
use crate::process::output_failed;
use crate::{Host, Vm};

const HOTPLUG_MIB: u64 = 384;
const BALLOON_MIB: u64 = 96;
/// Linux may put a request off for minutes, which is its right. So another replaces it after this.
const TARGET_LIFE: Duration = Duration::from_secs(8);
const POLL: Duration = Duration::from_millis(20);

type Task = Box<dyn FnOnce(&Run, &Session) -> Result<(), Failure> + Send>;

pub(crate) fn config(cpus: usize, kind: Kind, limit: Option<ByteSize>) -> Result<VmConfig> {
    let mut config = VmConfig { boot_source: Images::prepare()?.boot_source(), ..VmConfig::default() };
    // Room for each vCPU's 16 MiB with a full balloon and nothing plugged.
    (config.machine.vcpu_count, config.machine.mem_size_mib) = (cpus.try_into()?, 224 + 24 * cpus as u64);
    config.balloon = Some(BalloonConfig { free_page_reporting: true, ..BalloonConfig::default() });
    // For each block that it unplugs, Linux waits for every vCPU, which is slow on one emulated CPU.
    let block_size_mib = if kind == Kind::Emulated { 16 } else { 2 };
    config.hotplug = Some(HotplugConfig { block_size_mib, ..HotplugConfig::new(HOTPLUG_MIB) });
    (config.memory.paging, config.memory.hotplug_devices) = (Paging::Managed, NonZeroUsize::new(3));
    config.memory.limit_mib = limit.map(ByteSize::mib);
    Ok(config)
}

/// Returns once the guest has booted and the run has its threads.
pub(crate) fn start(run: &Arc<Run>, config: &VmConfig, host: Host) -> Result<()> {
    let (reader, writer) = io::pipe()?;
    let mut job =
        Job::new(vec!["sh".into()], Streams::Pipes { stdout: Box::new(writer), stderr: Box::new(io::stderr()) });
    job.instruments = super::stress_instruments(run);
    let (session, ending) = job.start(config, host, io::stderr(), output_failed)?;
    let since = Instant::now();
    while !session.vm.memory()?.drivers_ready {
        if let Ok(ending) = ending.recv_timeout(POLL) {
            session.flush();
            bail!("Linux did not boot: {}", failure(&ending).cause);
        } else if since.elapsed() > 3 * run.settings.patience {
            bail!("Linux did not boot within {:.0?}: try fewer --cpus", since.elapsed());
        }
    }
    run.limit(session.vm.space(), || false).unwrap_or_else(|failure| run.fail(failure));
    let watched = run.clone();
    std::thread::Builder::new().spawn(move || ending.recv().map(|ending| watched.fail(failure(&ending))))?;

    // Busy vCPUs would starve the drivers on the emulated host's one CPU.
    let pause = if run.settings.kind == Kind::Emulated { 75 * run.settings.cpus } else { 0 };
    let (last, seed) = (run.settings.cpus - 1, run.settings.seed);
    let churn = format!("taskset -c $n pattern churn $n {seed} {pause} || echo died $n $?");
    session.send(format!("for n in $(seq 0 {last}); do ({churn}) & done\n").as_bytes());

    // Each holds a sender until it has finished.
    let (busy, finished) = mpsc::channel::<()>();
    let spawn = |name: &str, body: Task| {
        let (session, busy) = (session.clone(), busy.clone());
        run.spawn(name.into(), move |run| {
            let _busy = busy;
            body(run, &session)
        });
    };
    spawn("listener", Box::new(|run, _| listen(run, reader)));
    spawn("balloon target", Box::new(|run, session| Dial::balloon().turn(run, &session.vm)));
    let block = config.hotplug.expect("it has hotplug memory").block_size_mib;
    spawn("hotplug target", Box::new(move |run, session| Dial::hotplug(block).turn(run, &session.vm)));
    run.spawn("auditor".into(), move |run| {
        let mut took = Duration::ZERO;
        while run.pause(Duration::from_secs(1).max(10 * took)) {
            took = audit(run, &session.vm, None)?;
        }
        session.send(b"touch /tmp/stop\n");
        let _ = finished.recv();
        audit(run, &session.vm, Some(ByteSize::ZERO)).map(drop)
    });
    Ok(())
}

fn failure(ending: &Ending) -> Failure {
    match ending {
        Ending::Guest { exit, .. } => super::untimely(exit),
        Ending::Status(status) => Failure::new(None, format!("the guest's shell has ended with status {status}")),
    }
}

/// The balloon's size is known only while the driver has nothing to do. Returns the time taken.
fn audit(run: &Run, vm: &Vm, ballooned: Option<ByteSize>) -> Result<Duration, Failure> {
    let (sheet, start) = (run.ledger.steward(0), Instant::now());
    run.ledger.awaits(sheet, "the VM to come to rest", None);
    vm.pause()?;
    run.audit(vm.space(), [Some(vm.config().boot_size().saturating_add(vm.hotplug()?.plugged())), ballooned])?;
    vm.resume();
    run.ledger.idles(sheet);
    Ok(start.elapsed())
}

/// Reads the lines of `agent/churn.rs` until every vCPU is done.
fn listen(run: &Run, lines: PipeReader) -> Result<(), Failure> {
    let (ledger, mut working) = (&run.ledger, run.settings.cpus);
    (0..working).for_each(|cpu| ledger.awaits(cpu, "its first write", None));
    for line in BufReader::new(lines).lines() {
        let line = line?;
        let (verb, numbers) = line.split_once(' ').unwrap_or_default();
        let numbers: Vec<u64> = numbers.split(' ').map_while(|number| number.parse().ok()).collect();
        let cpu = numbers.first().map(|&cpu| cpu as usize).filter(|&cpu| cpu < run.settings.cpus);
        match (verb, cpu, numbers.get(1..).unwrap_or_default()) {
            ("write" | "check", Some(cpu), &[took]) => {
                let action = if verb == "write" { Action::Write } else { Action::Check };
                ledger.record(cpu, action, Vec::new(), Duration::from_nanos(took));
                ledger.awaits(cpu, "its next step", None);
            }
            ("done", Some(cpu), []) => {
                ledger.idles(cpu);
                working -= 1;
            }
            ("changed", _, &[address, expected, found]) => {
                return Err(Mishap::Changed { address, expected, found }.into());
            }
            _ => return Err(Failure::new(None, format!("the guest said {line:?}"))),
        }
        if working == 0 {
            break;
        }
    }
    Ok(())
}

/// A target that the host moves up and down, in steps of MiB.
struct Dial {
    steward: usize,
    step: u64,
    most: u64,
    /// Where it ends. Linux can always follow there, so a failure to do so is a stall.
    rest: u64,
    set: fn(&Vm, ByteSize) -> Result<(), crate::Error>,
    get: fn(&Vm) -> Result<ByteSize, crate::Error>,
}

impl Dial {
    fn balloon() -> Self {
        Self {
            steward: 1,
            step: 1,
            most: BALLOON_MIB,
            rest: 0,
            set: Vm::set_balloon,
            get: |vm| Ok(vm.balloon()?.actual()),
        }
    }

    fn hotplug(step: u64) -> Self {
        Self {
            steward: 2,
            step,
            most: HOTPLUG_MIB,
            rest: HOTPLUG_MIB,
            set: Vm::set_hotplug,
            get: |vm| Ok(vm.hotplug()?.plugged()),
        }
    }

    /// However short the run, it goes on until Linux has moved both ways.
    fn turn(self, run: &Run, vm: &Vm) -> Result<(), Failure> {
        let (mut rng, steps, start) = (run.rng(self.steward), self.most / self.step, Instant::now());
        let mut moved = [false; 2];
        let goes_on = |moved| !run.is_over() || (moved != [true; 2] && start.elapsed() < run.settings.patience);
        for rising in [true, false].into_iter().cycle() {
            let (mut now, since) = ((self.get)(vm)?, Instant::now());
            let at = now.mib() / self.step;
            let target = if rising { rng.u64((at + 1).min(steps)..=steps) } else { rng.u64(..at.max(1)) };
            let target = ByteSize::from_mib(target * self.step);
            (self.set)(vm, target)?;
            // Now and then the guest is left halfway.
            let life = if rng.u8(..4) == 0 { TARGET_LIFE.mul_f64(rng.f64() / 8.0) } else { TARGET_LIFE };
            while goes_on(moved) && now != target && since.elapsed() < life {
                std::thread::sleep(POLL);
                let before = std::mem::replace(&mut now, (self.get)(vm)?);
                moved[usize::from(now > before)] |= now != before;
            }
            if !goes_on(moved) {
                break;
            }
        }
        let (sheet, rest) = (run.ledger.steward(self.steward), ByteSize::from_mib(self.rest));
        run.ledger.awaits(sheet, "Linux to take its memory back", None);
        (self.set)(vm, rest)?;
        while (self.get)(vm)? != rest {
            std::thread::sleep(POLL);
        }
        run.ledger.idles(sheet);
        Ok(())
    }
}
