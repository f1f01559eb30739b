//! Process 1: mounts, drivers, the root file system, one command, and the end of the guest.

use rustix::event::PollFlags;
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::fs::{FallocateFlags, MemfdFlags, OFlags, fallocate, memfd_create};
use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, setsid, wait};
use rustix::system::{RebootCommand, reboot, sethostname};
use rustix::termios::tcdrain;

use crate::boot_args::BootArgs;
use crate::cpus::Cpus;
use crate::identity::{self, Identity};
use crate::job::Job;
use crate::pipes::{self, Outputs};
use crate::service::Service;
use crate::sys::{self, Ports, SignalSet};
use crate::text::{Text, complain, shown, text};
use crate::throttle::Throttle;
use crate::{disks, drivers, mounts, network, overlay, protocol, root, switch, terminal};

/// Files keep their memory through an OOM kill, so this much is held back for the next shell,
/// or for unmounting disks.
const RESERVE: u64 = 8 << 20;
const KILLED: u8 = 128 + Signal::KILL.as_raw() as u8;

enum End {
    Exited(u8),
    PowerOff,
    Reboot,
}

pub fn run() -> ! {
    let signals = sys::take_signals().expect("the kernel must have signalfd");
    // Ctrl-Alt-Del then comes as SIGINT, and no longer resets the machine at once.
    let _ = reboot(RebootCommand::CadOff);
    mounts::set_up();
    drivers::start();
    let _ = sethostname(b"bellows");
    let given = Job::given();
    let terminal = sys::open(c"/dev/ttyS0", OFlags::RDWR | OFlags::NOCTTY);
    let is_on_a_disk = settle_root(given);
    given.filter(|job| job.settings.has("network")).inspect(|_| network::set_up(is_on_a_disk));
    let (identity, cpus) = (Identity::listen(), Cpus::watch());
    let claim = |_| Ports::claim(protocol::PORTS).expect("the kernel must allow ioperm (CONFIG_X86_IOPL_IOPERM)");
    let (ports, job) = (given.as_ref().map(claim), given.unwrap_or_default());

    // The session is ours and not the command's, whose end would hang up on its last output.
    let _ = setsid();
    let terminal = terminal.expect("the kernel must have a serial port");
    let (mut pipes, mut outputs) = (None, None);
    match (job.terminal(), ports) {
        (None, Some(ports)) => {
            (pipes, outputs) = pipes::start(ports, &terminal).map(Some).expect("the kernel must have pipes").unzip()
        }
        (size, _) => size.into_iter().for_each(|(rows, columns)| _ = terminal::take_control(&terminal, rows, columns)),
    }
    let mut service = Service::start(job);
    ports.inspect(|ports| ports.write(protocol::STARTED, &[1]));
    let (has_disks, mut out_of_memory) = (disks::are_present(), false);
    let mut reserve = (job.is_interactive_shell() || has_disks).then(|| hold_back(RESERVE).ok()).flatten();
    let mut throttle = Throttle::start(identity.listens());
    let end = loop {
        let kills = oom_kills();
        let Some(child) = sys::fork().expect("there must be memory for one process") else {
            throttle.enter();
            service.launch(pipes.as_ref().map_or([&terminal; 3], |pipes| pipes.each_ref()).map(AsFd::as_fd))
        };
        (pipes, service.launching) = (None, None);
        let end = supervise(child, signals.as_fd(), &mut outputs, &mut throttle, &identity, &cpus, &service);
        if !matches!(end, End::Exited(KILLED)) {
            break end;
        }
        reserve = None;
        if oom_kills() == kills {
            break end;
        }
        if !job.is_interactive_shell() {
            out_of_memory = true;
            complain(format_args!(
                "bellows: the guest ran out of memory: give it more with --memory or `bellows resize`"
            ));
            break end;
        }
        // The guest's files would end with it, so it stays.
        complain(format_args!(
            "\nbellows: the guest ran out of memory and lost its shell: delete files, or `bellows resize` it"
        ));
    };
    // Group 1 stands for every process but this one.
    let _ = kill_process_group(Pid::INIT, Signal::KILL);
    drop(service);
    outputs.iter_mut().for_each(Outputs::finish);
    drop(reserve);
    rustix::fs::sync();
    // With no reserve to draw on, even looking for mounts could make the kernel panic.
    if has_disks || !out_of_memory {
        disks::put_away();
    }
    let _ = tcdrain(&terminal);
    if let (End::Exited(status), Some(ports)) = (&end, ports) {
        ports.write(protocol::EXITED, &[*status]);
        // The monitor ends the guest now, and the kernel's farewell is no part of the output.
        loop {
            rustix::event::pause();
        }
    }
    shut_down(if matches!(end, End::Reboot) { RebootCommand::Restart } else { RebootCommand::PowerOff })
}

fn shut_down(how: RebootCommand) -> ! {
    let _ = reboot(how);
    sys::exit(125)
}

/// Takes memory that is freed when the descriptor is closed. Nothing touches it.
fn hold_back(bytes: u64) -> sys::Result<OwnedFd> {
    let file = memfd_create(c"reserve", MemfdFlags::CLOEXEC)?;
    fallocate(&file, FallocateFlags::empty(), 0, bytes)?;
    Ok(file)
}

/// Switches to the root file system, if there is one, and says whether that is a disk's. Without a job, its init then takes over.
fn settle_root(job: Option<Job>) -> bool {
    let (mut line, has_job) = ([0; 4096], job.is_some());
    let args = BootArgs::parse(sys::read_file(c"/proc/cmdline", &mut line).unwrap_or_default());
    let has_image = job.is_some_and(|job| job.settings.has("image"));
    let root = if has_image {
        overlay::mount_root().map(|()| Some(root::Mounted { read_only: false }))
    } else {
        root::mount(&args)
    };
    let Some(root) = root.unwrap_or_else(|message| give_up(&message)) else { return false };
    if let Err(error) = switch::enter(&root, has_job) {
        give_up(&text!("cannot switch to the root file system: {error}"));
    }
    has_image.then(overlay::furnish);
    if !has_job {
        let _ = reboot(RebootCommand::CadOn);
        sys::set_signal_mask(SignalSet::NONE);
        give_up(&switch::become_init(args.init));
    }
    !has_image
}

/// Reboots, since that ends a guest of Firecracker too, where powering off only halts it.
fn give_up(message: &Text) -> ! {
    complain(format_args!("bellows: {}", shown(message)));
    disks::put_away();
    let _ = tcdrain(sys::stderr());
    shut_down(RebootCommand::Restart)
}

fn oom_kills() -> Option<u64> {
    let mut text = [0; 8192];
    let text = str::from_utf8(sys::read_file(c"/proc/vmstat", &mut text).ok()?).ok()?;
    text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

fn supervise(
    child: Pid,
    signals: BorrowedFd<'_>,
    outputs: &mut Option<Outputs>,
    throttle: &mut Throttle,
    identity: &Identity,
    cpus: &Cpus,
    service: &Service,
) -> End {
    loop {
        let [one, other] = outputs.as_ref().map_or([(None, PollFlags::IN); 2], Outputs::wanted);
        let wanted = [
            (Some(signals), PollFlags::IN),
            (service.listener(), PollFlags::IN),
            (cpus.events(), PollFlags::IN),
            one,
            other,
        ];
        let [has_signal, has_client, has_events, ready @ ..] = sys::wait_for(wanted, None);
        // A command that follows a resize finds its CPUs.
        has_events.then(|| cpus.start_new());
        outputs.iter_mut().for_each(|outputs| outputs.advance(ready));
        // A clone takes its identity before it runs anything.
        if !has_signal {
            has_client.then(|| service.accept(throttle));
            continue;
        }
        let mut record = [0; 128];
        let _ = rustix::io::read(signals, &mut record);
        // These are how busybox's halt, poweroff and reboot ask, and the kernel for Ctrl-Alt-Del.
        match Signal::from_named_raw(record[0].into()) {
            Some(Signal::USR1 | Signal::USR2) => return End::PowerOff,
            Some(Signal::TERM | Signal::INT) => return End::Reboot,
            Some(Signal::ALARM) => throttle.review(),
            Some(identity::SIGNAL) => {
                identity.renew();
                throttle.review();
            }
            _ => {}
        }
        while let Ok(Some((id, status))) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
            match sys::shell_status(status) {
                _ if id != child => {}
                Some(status) => return End::Exited(status),
                None => _ = kill_process_group(child, Signal::CONT),
            }
        }
    }
}
