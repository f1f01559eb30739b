//! Process 1: mounts, drivers, the root file system, one command, and the end of the guest.

use crate::boot_args::BootArgs;
use crate::job::Job;
use crate::relay::{self, Outputs};
use crate::runtime::{Text, complain, shown};
use crate::sys::{self, Fd, Ports};
use crate::throttle::Throttle;
use crate::{disks, drivers, mounts, protocol, root, switch};

/// Files keep their memory through an OOM kill, so this much is held back for the next shell,
/// or for unmounting disks.
const RESERVE: usize = 8 << 20;
const KILLED: u8 = 128 + sys::SIGKILL as u8;

enum End {
    Exited(u8),
    PowerOff,
    Reboot,
}

pub fn run() -> ! {
    let signals = Fd::signals().expect("the kernel must have signalfd");
    sys::catch_ctrl_alt_del(true);
    mounts::set_up();
    drivers::start();
    sys::set_host_name("bellows");
    let given = Job::given();
    let terminal = Fd::open(c"/dev/ttyS0", sys::READ_WRITE | sys::NOT_CONTROLLING);
    settle_root(given.is_some());
    let claim = |_| Ports::claim(protocol::PORTS).expect("the kernel must allow ioperm (CONFIG_X86_IOPL_IOPERM)");
    let (ports, job) = (given.as_ref().map(claim), given.unwrap_or_default());

    // The session is ours and not the command's, whose end would hang up on its last output.
    sys::new_session();
    let terminal = terminal.expect("the kernel must have a serial port");
    let (streams, mut outputs) = match ports.filter(|_| job.on_pipes) {
        Some(ports) => relay::start(ports, terminal).expect("the kernel must have pipes"),
        None => {
            // Until the command has the foreground, Ctrl-C would come here and pass for Ctrl-Alt-Del.
            let _ = terminal.set_signal_keys(false);
            let _ = terminal.control().and_then(|()| terminal.set_window(job.rows, job.columns));
            ([terminal; 3], Outputs::NONE)
        }
    };
    ports.inspect(|ports| ports.write(protocol::STARTED, &[1]));
    let (has_disks, mut out_of_memory) = (disks::are_present(), false);
    let mut reserve = (job.is_interactive_shell() || has_disks).then(|| Fd::reserve(RESERVE).ok()).flatten();
    let mut throttle = Throttle::start();
    let end = loop {
        let kills = oom_kills();
        let Some(child) = sys::fork().expect("there must be memory for one process") else {
            throttle.enter();
            job.become_command(streams)
        };
        if job.on_pipes {
            streams.into_iter().for_each(Fd::close);
        }
        let end = supervise(child, signals, &mut outputs, &mut throttle);
        if !matches!(end, End::Exited(KILLED)) {
            break end;
        }
        reserve.take().into_iter().for_each(Fd::close);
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
    sys::signal_group(1, sys::SIGKILL);
    outputs.finish();
    reserve.into_iter().for_each(Fd::close);
    sys::sync();
    // With no reserve to draw on, even looking for mounts could make the kernel panic.
    if has_disks || !out_of_memory {
        disks::put_away();
    }
    terminal.drain();
    if let (End::Exited(status), Some(ports)) = (&end, ports) {
        ports.write(protocol::EXITED, &[*status]);
        // The monitor ends the guest now, and the kernel's farewell is no part of the output.
        loop {
            sys::wait_for_input([Fd::NONE]);
        }
    }
    sys::shut_down(matches!(end, End::Reboot))
}

/// Switches to the root file system, if there is one. Without a job, its init then takes over.
fn settle_root(has_job: bool) {
    let mut line = [0; 4096];
    let args = BootArgs::parse(sys::read_file(c"/proc/cmdline", &mut line).unwrap_or_default());
    let Some(root) = root::mount(&args).unwrap_or_else(|message| give_up(&message)) else { return };
    if let Err(error) = switch::enter(&root, has_job) {
        give_up(&Text::new(format_args!("cannot switch to the root file system: {error}")));
    }
    if !has_job {
        sys::catch_ctrl_alt_del(false);
        sys::set_signal_mask(0);
        give_up(&switch::become_init(args.init));
    }
}

/// Reboots, since that ends a guest of Firecracker too, where powering off only halts it.
fn give_up(message: &Text) -> ! {
    complain(format_args!("bellows: {}", shown(message.as_c_str())));
    disks::put_away();
    Fd::STDERR.drain();
    sys::shut_down(true)
}

fn oom_kills() -> Option<u64> {
    let mut text = [0; 8192];
    let text = str::from_utf8(sys::read_file(c"/proc/vmstat", &mut text).ok()?).ok()?;
    text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

fn supervise(child: usize, signals: Fd, outputs: &mut Outputs, throttle: &mut Throttle) -> End {
    const STOPPED: i32 = 0x7f;
    loop {
        outputs.relay_until(signals);
        let mut record = [0; 128];
        let _ = signals.read(&mut record);
        // These are how busybox's halt, poweroff and reboot ask, and the kernel for Ctrl-Alt-Del.
        match usize::from(record[0]) {
            sys::SIGUSR1 | sys::SIGUSR2 => return End::PowerOff,
            sys::SIGTERM | sys::SIGINT => return End::Reboot,
            sys::SIGALRM => throttle.review(),
            _ => {}
        }
        while let Some((id, status)) = sys::reap() {
            match status & 0x7f {
                _ if id != child => {}
                STOPPED => sys::signal_group(child, sys::SIGCONT),
                0 => return End::Exited((status >> 8) as u8),
                signal => return End::Exited(128 + signal as u8),
            }
        }
    }
}
