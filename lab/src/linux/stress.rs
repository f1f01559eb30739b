//! `bellows stress --guest linux`: each vCPU churns through memory, while the host moves the balloon
//! and the hotplug target at random and Linux's own drivers follow.

use std::io::{BufRead, BufReader, PipeReader};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;
use guest_mm::{AddressSpace, ByteSize};

use crate::Kind;
use crate::program::OrderError;
use crate::stress::{Action, Failure, Run};

/// How much memory the guest must be able to plug.
pub const HOTPLUG_MIB: u64 = 384;
const BALLOON_MIB: u64 = 96;
/// Linux may put a request off for minutes, which is its right. So another replaces it after this.
const TARGET_LIFE: Duration = Duration::from_secs(8);
const POLL: Duration = Duration::from_millis(20);

type Task = Box<dyn FnOnce(&Run, &dyn Machine) -> Result<(), Failure> + Send>;

/// A Linux guest with a shell, a balloon and hotplug memory, whose drivers are up.
pub trait Machine: Send + Sync {
    /// Its memory.
    fn space(&self) -> &Arc<AddressSpace>;
    /// Gives the shell a line.
    fn send(&self, line: &str);
    /// Brings the vCPUs and the devices to rest.
    fn pause(&self) -> Result<()>;
    /// Undoes that.
    fn resume(&self);
    /// Its memory without what is plugged.
    fn boot_size(&self) -> ByteSize;
    /// What the driver has put into the balloon.
    fn ballooned(&self) -> Result<ByteSize>;
    /// Asks the driver for a balloon of this size.
    fn set_balloon(&self, target: ByteSize) -> Result<()>;
    /// What the driver has plugged.
    fn plugged(&self) -> Result<ByteSize>;
    /// Asks the driver to have so much plugged.
    fn set_hotplug(&self, target: ByteSize) -> Result<()>;
}

/// Returns once the run has its threads. `reader` has the shell's output, and memory is plugged by the `block`.
pub fn start(run: &Arc<Run>, vm: Arc<dyn Machine>, reader: PipeReader, block: ByteSize) {
    run.limit(vm.space(), || false).unwrap_or_else(|failure| run.fail(failure));

    // Busy vCPUs would starve the drivers on the emulated host's one CPU.
    let pause = if run.settings.kind == Kind::Emulated { 75 * run.settings.cpus } else { 0 };
    let (last, seed) = (run.settings.cpus - 1, run.settings.seed);
    let churn = format!("taskset -c $n pattern churn $n {seed} {pause} || echo died $n $?");
    vm.send(&format!("for n in $(seq 0 {last}); do ({churn}) & done"));

    // Each holds a sender until it has finished.
    let (busy, finished) = mpsc::channel::<()>();
    let spawn = |name: &str, body: Task| {
        let (vm, busy) = (vm.clone(), busy.clone());
        run.spawn(name.into(), move |run| {
            let _busy = busy;
            body(run, &*vm)
        });
    };
    spawn("listener", Box::new(|run, _| listen(run, reader)));
    spawn("balloon target", Box::new(|run, vm| Target::balloon().turn(run, vm)));
    spawn("hotplug target", Box::new(move |run, vm| Target::hotplug(block.mib()).turn(run, vm)));
    run.spawn("auditor".into(), move |run| {
        let mut took = Duration::ZERO;
        while run.pause(Duration::from_secs(1).max(10 * took)) {
            took = audit(run, &*vm, None)?;
        }
        vm.send("touch /tmp/stop");
        let _ = finished.recv();
        audit(run, &*vm, Some(ByteSize::ZERO)).map(drop)
    });
}

/// The balloon's size is known only while the driver has nothing to do. Returns the time taken.
fn audit(run: &Run, vm: &dyn Machine, ballooned: Option<ByteSize>) -> Result<Duration, Failure> {
    let (sheet, start) = (run.recorder.host_thread(0), Instant::now());
    run.recorder.awaits(sheet, "the VM to come to rest", None);
    vm.pause()?;
    run.audit(vm.space(), [Some(vm.boot_size().saturating_add(vm.plugged()?)), ballooned])?;
    vm.resume();
    run.recorder.idles(sheet);
    Ok(start.elapsed())
}

/// Reads the lines of the agent's `churn` until every vCPU is done.
fn listen(run: &Run, lines: PipeReader) -> Result<(), Failure> {
    let (recorder, mut working) = (&run.recorder, run.settings.cpus);
    (0..working).for_each(|cpu| recorder.awaits(cpu, "its first write", None));
    for line in BufReader::new(lines).lines() {
        let line = line?;
        let (verb, numbers) = line.split_once(' ').unwrap_or_default();
        let numbers: Vec<u64> = numbers.split(' ').map_while(|number| number.parse().ok()).collect();
        let cpu = numbers.first().map(|&cpu| cpu as usize).filter(|&cpu| cpu < run.settings.cpus);
        match (verb, cpu, numbers.get(1..).unwrap_or_default()) {
            ("write" | "check", Some(cpu), &[took]) => {
                let action = if verb == "write" { Action::Write } else { Action::Check };
                recorder.record(cpu, action, Vec::new(), Duration::from_nanos(took));
                recorder.awaits(cpu, "its next step", None);
            }
            ("done", Some(cpu), []) => {
                recorder.idles(cpu);
                working -= 1;
            }
            ("changed", _, &[address, expected, found]) => {
                return Err(OrderError::Changed { address, expected, found }.into());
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
struct Target {
    host_thread: usize,
    step: u64,
    most: u64,
    /// Where it ends. Linux can always follow there, so a failure to do so is a stall.
    rest: u64,
    set: fn(&dyn Machine, ByteSize) -> Result<()>,
    get: fn(&dyn Machine) -> Result<ByteSize>,
}

impl Target {
    fn balloon() -> Self {
        Self {
            host_thread: 1,
            step: 1,
            most: BALLOON_MIB,
            rest: 0,
            set: |vm, target| vm.set_balloon(target),
            get: |vm| vm.ballooned(),
        }
    }

    fn hotplug(step: u64) -> Self {
        Self {
            host_thread: 2,
            step,
            most: HOTPLUG_MIB,
            rest: HOTPLUG_MIB,
            set: |vm, target| vm.set_hotplug(target),
            get: |vm| vm.plugged(),
        }
    }

    /// However short the run, it goes on until Linux has moved both ways.
    fn turn(self, run: &Run, vm: &dyn Machine) -> Result<(), Failure> {
        let (mut rng, steps, start) = (run.rng(self.host_thread), self.most / self.step, Instant::now());
        let mut moved = [false; 2];
        let goes_on = |moved| !run.is_over() || (moved != [true; 2] && start.elapsed() < run.settings.timeout);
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
        let (sheet, rest) = (run.recorder.host_thread(self.host_thread), ByteSize::from_mib(self.rest));
        run.recorder.awaits(sheet, "Linux to take its memory back", None);
        (self.set)(vm, rest)?;
        while (self.get)(vm)? != rest {
            std::thread::sleep(POLL);
        }
        run.recorder.idles(sheet);
        Ok(())
    }
}
