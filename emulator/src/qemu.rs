//! Starts the emulator.

use std::fs::File;
use std::io::{Read, Seek};
use std::num::NonZeroUsize;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use anyhow::{Context, Result};
use bellows_confine::folders::unnamed;
use bellows_confine::process;
use guest_mm::ByteSize;

use crate::assets::Assets;

const BOOT_ARGS: &str = "console=ttyS0 quiet panic=-1 mitigations=off transparent_hugepage=madvise";
/// Without the hints that `rep movsb` and `rep stosb` are fast. QEMU runs those a byte at a time,
/// and a kernel that believes the hints clears and copies every page with them.
const PROCESSOR: &str = "max,-erms,-fsrm,-fzrm,-fsrs,-fsrc";

#[derive(Clone, Copy)]
pub struct HostSize {
    pub cpus: NonZeroUsize,
    pub nodes: NonZeroUsize,
    pub memory: ByteSize,
}

impl HostSize {
    /// One CPU, since QEMU loses nested guests with more. Memory is taken as it is touched: room for
    /// a guest of this size, or for an unknown one, within what this machine has.
    pub fn for_guest(size: Option<ByteSize>) -> Self {
        let machine = rustix::system::sysinfo();
        let most = ByteSize::new(machine.totalram * u64::from(machine.mem_unit) / 4 * 3);
        let wanted = size.unwrap_or(ByteSize::from_mib(7 << 10)).saturating_add(ByteSize::from_mib(1024));
        Self { cpus: NonZeroUsize::MIN, nodes: NonZeroUsize::MIN, memory: wanted.min(most) }
    }

    /// With several nodes each CPU is a socket, and the nodes take those in turn.
    fn options(self) -> Vec<String> {
        let (cpus, nodes) = (self.cpus.get(), self.nodes.get());
        let (each, sockets) = (self.memory.mib() / nodes as u64, if nodes > 1 { cpus } else { 1 });
        let mut line = format!("-smp {cpus},sockets={sockets} -m {}", each * nodes as u64);
        for node in (0..nodes).filter(|_| nodes > 1) {
            line += &format!(" -object memory-backend-ram,id=node{node},size={each}M -numa node,memdev=node{node}");
            line.extend((node..cpus).step_by(nodes).map(|cpu| format!(",cpus={cpu}")));
        }
        line.split(' ').map(String::from).collect()
    }
}

/// Killed when dropped, and when the thread that started it ends.
pub(super) struct Qemu {
    child: Child,
    /// QEMU's own messages, and the emulated host's console.
    log: File,
    _initrd: File,
}

impl Qemu {
    /// Also returns the other end of the relay's port. No text of the user's reaches QEMU's options.
    pub(super) fn start(assets: &Assets, size: HostSize) -> Result<(Self, UnixStream)> {
        let (initrd, initrd_name) = unnamed(&assets.initrd(&std::env::current_exe()?)?)?;
        let ((log, log_name), (ours, theirs)) = (unnamed(&[])?, UnixStream::pair()?);
        let mut command = Command::new(assets.emulator.join("qemu/usr/bin/qemu-system-x86_64"));
        process::tie(&mut command)
            .current_dir(&assets.emulator)
            .env("LD_LIBRARY_PATH", "qemu/usr/lib/x86_64-linux-gnu:qemu/lib/x86_64-linux-gnu")
            .env("QEMU_MODULE_DIR", "qemu/usr/lib/x86_64-linux-gnu/qemu")
            .args(["-L", "qemu/usr/share/qemu", "-L", "qemu/usr/share/seabios", "-no-user-config"])
            .args(["-accel", "tcg,thread=multi", "-cpu", PROCESSOR, "-display", "none", "-nodefaults", "-no-reboot"])
            .args(size.options())
            .args(["-chardev", &format!("file,id=log,append=on,path={log_name}"), "-serial", "chardev:log"])
            .args(["-chardev", "socket,id=relay,fd=0", "-device", "virtio-serial-pci"])
            .args(["-device", "virtserialport,chardev=relay"])
            .args(["-virtfs", "local,path=/,mount_tag=root,security_model=none,multidevs=remap"])
            .args(["-initrd", &initrd_name, "-append", BOOT_ARGS, "-kernel"])
            .arg(assets.kernel())
            .stdin(OwnedFd::from(theirs))
            .stdout(File::options().append(true).open(&log_name)?)
            .stderr(File::options().append(true).open(&log_name)?)
            // The terminal's signals are for the command, and reach it through the relay.
            .process_group(0);
        let child = command
            .spawn()
            .with_context(|| format!("cannot start QEMU (delete {:?} to fetch it anew)", assets.emulator))?;
        Ok((Self { child, log, _initrd: initrd }, ours))
    }

    /// Stops it, and returns the last that it and its kernel said.
    pub(super) fn last_words(mut self) -> String {
        let _ = self.child.kill();
        let mut log = Vec::new();
        let _ = self.log.rewind().and_then(|()| self.log.read_to_end(&mut log));
        let log = String::from_utf8_lossy(&log);
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(40)..].iter().map(|line| format!("  {}\n", line.trim_end())).collect()
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
