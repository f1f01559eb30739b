//! Starts each CPU that is added, which Linux leaves to a program.

use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with};

use crate::sys;
use crate::text::{shown, strings, text};

/// The kernel's own events.
const GROUP: u32 = 1;

/// It has a socket only on a machine whose CPUs can come and go.
pub struct Cpus(Option<OwnedFd>);

fn start(name: &str) {
    let switch = sys::open(&text!("/sys/devices/system/cpu/{name}/online"), OFlags::WRONLY);
    // It may have gone again, or be no CPU.
    let _ = switch.and_then(|switch| sys::write_all(switch, b"1"));
}

/// Unless the command line has the kernel leave some alone.
fn start_all() {
    let mut line = [0; 4096];
    let mut words = sys::read_file(c"/proc/cmdline", &mut line).unwrap_or_default().split(u8::is_ascii_whitespace);
    if !words.any(|word| word.starts_with(b"maxcpus=")) {
        sys::for_each_name(c"/sys/devices/system/cpu", |name| start(shown(name)));
    }
}

impl Cpus {
    /// It also starts those that have come during the boot.
    pub fn watch() -> Self {
        let listen = || {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, Some(KOBJECT_UEVENT)).ok()?;
            bind(&socket, &SocketAddrNetlink::new(0, GROUP)).ok().map(|()| socket)
        };
        Self(sys::exists(c"/sys/bus/acpi/devices/ACPI0010:00").then(listen).flatten().inspect(|_| start_all()))
    }

    /// It is readable when there is work for [`Self::start_new`].
    pub fn events(&self) -> Option<BorrowedFd<'_>> {
        self.0.as_ref().map(AsFd::as_fd)
    }

    pub fn start_new(&self) {
        let Some(socket) = &self.0 else { return };
        // The rest of a longer event is dropped.
        let mut event = [0; 64];
        loop {
            match rustix::io::read(socket, &mut event) {
                Ok(length) => {
                    let added = strings(&event[..length])
                        .next()
                        .and_then(|it| shown(it).strip_prefix("add@/devices/system/cpu/"));
                    added.into_iter().for_each(start);
                }
                // Events have been lost.
                Err(Errno::NOBUFS) => start_all(),
                Err(_) => return,
            }
        }
    }
}
