//! `bellows demo`: a Linux guest grows and shrinks, and checks its data after every step.

use std::io::{self, BufRead, BufReader};
use std::num::NonZeroUsize;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use bellows_confine::process::output_failed;
use bellows_lab::Kind;
use guest_mm::ByteSize;

use super::job::{Job, Session, Streams, default_boot_source};
use super::{placement, print};
use crate::cli::vm_process::Ending;
use crate::config::{BalloonConfig, HotplugConfig, Paging, VmConfig};
use crate::{Exit, Host, MemoryReport};

const VCPUS: u32 = 4;
const BOOT_MIB: u64 = 384;
const PLUG_MIB: u64 = 512;
const BALLOON_MIB: u64 = 160;
/// The longest that one step may take, on a busy emulator.
const TIMEOUT: Duration = Duration::from_secs(300);

pub(super) fn demo(host: Host) -> Result<u8> {
    let mut config = VmConfig { boot_source: default_boot_source()?, ..VmConfig::default() };
    (config.machine.vcpu_count, config.machine.mem_size_mib) = (VCPUS, BOOT_MIB);
    (config.balloon, config.hotplug) = (Some(BalloonConfig::default()), Some(HotplugConfig::new(PLUG_MIB)));
    config.memory.paging = Paging::Managed;
    (config.memory.pager_threads, config.memory.hotplug_devices) = (NonZeroUsize::new(2), NonZeroUsize::new(2));

    if let Some(reason) = placement::reason_to_move_unprivileged(host) {
        return placement::move_over(reason, Some(config.max_size()), []);
    }

    let kind = Kind::of_guests();
    print(format_args!("Linux on {VCPUS} vCPUs, with managed paging and two hotplug devices. Figures: {kind}.\n"));
    print(format_args!("{:<30}{:>22}{:>27}", "", "MiB", "shootdowns"));
    print(row(["step", "guest", "resident", "faults", "asked", "issued", "data", "seconds"].map(String::from)));
    Demo::boot(&config, host)?.play()?;
    print("\nNo page changed, and the host got its memory back.");
    Ok(0)
}

fn row([step, guest, resident, faults, asked, issued, data, seconds]: [String; 8]) -> String {
    format!("{step:<36}{guest:>6}{resident:>10}{faults:>9}{asked:>9}{issued:>9}{data:>9}{seconds:>9}")
}

struct Demo {
    session: Session,
    statuses: mpsc::Receiver<String>,
    ending: mpsc::Receiver<Ending>,
    /// The files that the guest must keep whole, with their sizes in MiB.
    kept: Vec<(&'static str, u64)>,
    /// When the last step ended, and the figures then.
    last: (Instant, MemoryReport),
}

impl Demo {
    fn boot(config: &VmConfig, host: Host) -> Result<Self> {
        let ((reader, writer), (lines, statuses)) = (io::pipe()?, mpsc::channel());
        std::thread::spawn(move || {
            BufReader::new(reader).lines().map_while(Result::ok).try_for_each(|line| lines.send(line))
        });
        let streams = Streams::Pipes { stdout: Box::new(writer), stderr: Box::new(io::stderr()) };
        let last = (Instant::now(), MemoryReport::default());
        let (session, ending) =
            Job::new(vec!["sh".into()], streams).start(config, host, io::stderr(), output_failed)?;
        Ok(Self { session, statuses, ending, kept: Vec::new(), last })
    }

    fn play(mut self) -> Result<()> {
        let mib = ByteSize::from_mib;
        let vm = self.session.vm.clone();
        self.shell(&format!("[ $(nproc) = {VCPUS} ]"))?;
        self.report("boot")?;
        self.keep("first", 64)?;
        self.report("fill 64 MiB")?;

        vm.set_hotplug(mib(PLUG_MIB))?;
        self.settle()?;
        self.report(&format!("plug {PLUG_MIB} MiB"))?;
        // This file lands in plugged memory, so the unplug has to move it.
        self.keep("second", 32)?;
        self.shell("for n in 0 1 2 3; do taskset -c $n pattern fill /tmp/scratch$n 136 & done; wait")?;
        self.shell("for n in 0 1 2 3; do pattern check /tmp/scratch$n 136 || exit; done; rm /tmp/scratch?")?;
        self.report("fill 576 MiB more, free 544 of it")?;

        self.shrink(&format!("unplug {PLUG_MIB} MiB"), || vm.set_hotplug(ByteSize::ZERO))?;
        self.shell("pattern fill /tmp/scratch 160 && pattern thin /tmp/scratch 160")?;
        self.report("fill 160 MiB, free 3 pages in 4")?;
        self.shrink(&format!("inflate {BALLOON_MIB} MiB"), || vm.set_balloon(mib(BALLOON_MIB)))?;
        self.shell("pattern check-thin /tmp/scratch 160")?;

        vm.set_balloon(ByteSize::ZERO)?;
        self.settle()?;
        self.report("deflate")?;
        self.keep("third", 128)?;

        self.report("fill 128 MiB of what came back")
    }

    /// Calls `poll` until it has an answer, while the guest lives.
    fn wait<T>(&self, what: &str, mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let start = Instant::now();
        while start.elapsed() < TIMEOUT {
            if let Some(answer) = poll()? {
                return Ok(answer);
            }
            if let Ok(ending) = self.ending.recv_timeout(Duration::from_millis(20)) {
                self.session.flush();
                match ending {
                    Ending::Guest { exit: Exit::Failed(error), .. } => return Err(error.into()),
                    _ => bail!("the guest ended during {what}"),
                }
            }
        }
        bail!("the guest did not finish {what} within {} s", TIMEOUT.as_secs())
    }

    fn shell(&self, script: &str) -> Result<()> {
        self.session.send(format!("({script}); echo $?\n").as_bytes());
        let status = self.wait(&format!("`{script}`"), || Ok(self.statuses.try_recv().ok()))?;
        self.session.flush();
        ensure!(status == "0", "`{script}` failed in the guest with status {status}");
        Ok(())
    }

    fn keep(&mut self, name: &'static str, mib: u64) -> Result<()> {
        self.kept.push((name, mib));
        self.shell(&format!("pattern fill /tmp/{name} {mib}"))
    }

    /// Waits until the guest has its size, and nothing is left to discard.
    fn settle(&self) -> Result<ByteSize> {
        self.wait("a resize", || {
            let now = self.session.vm.memory()?;
            Ok((now.guest_bytes == now.target_bytes && now.pending_bytes == 0)
                .then_some(ByteSize::new(now.guest_bytes)))
        })
    }

    /// Afterwards the host, by its own kernel's count, may back no more than the guest still has.
    fn shrink(&mut self, step: &str, ask: impl FnOnce() -> Result<(), crate::Error>) -> Result<()> {
        let before = self.session.vm.host_resident()?;
        ask()?;
        let (size, after) = (self.settle()?, self.session.vm.host_resident()?);
        self.report(step)?;
        ensure!(before > size, "the step proves nothing: only {before} were resident before it");
        ensure!(after <= size, "memory did not come back: the guest has {size}, and the host still backs {after}");
        Ok(())
    }

    /// Has the guest check its data, and prints a line.
    fn report(&mut self, step: &str) -> Result<()> {
        for (name, mib) in &self.kept {
            self.shell(&format!("pattern check /tmp/{name} {mib}"))?;
        }
        let now = self.session.vm.memory()?;
        let (since, before) = std::mem::replace(&mut self.last, (Instant::now(), now));
        print(row([
            step.into(),
            ByteSize::new(now.guest_bytes).mib().to_string(),
            self.session.vm.host_resident()?.mib().to_string(),
            (now.faults - before.faults).to_string(),
            (now.shootdowns_asked - before.shootdowns_asked).to_string(),
            (now.shootdowns_issued - before.shootdowns_issued).to_string(),
            if self.kept.is_empty() { "-" } else { "intact" }.into(),
            format!("{:.1}", since.elapsed().as_secs_f64()),
        ]));
        Ok(())
    }
}
