//! Makes a clone a machine of its own: its time, random numbers, host name, MAC addresses and machine id.
//!
//! The monitor presses a key, which the kernel turns into [`SIGNAL`] for this process. That needs no device beyond the
//! keyboard, and nothing polls.

use core::ffi::CStr;

use rustix::fs::{OFlags, stat};
use rustix::io::Errno;
use rustix::process::{Signal, WaitOptions, waitpid};
use rustix::system::sethostname;

use crate::protocol::*;
use crate::sys::{self, Error, Ports};
use crate::text::{complain, shown, strings, text};

/// It says when to call [`Identity::renew`].
pub const SIGNAL: Signal = Signal::WINCH;
/// Linux's code for F12.
const KEY: u8 = 88;
const MACHINE_ID: &CStr = c"/etc/machine-id";
/// It is mounted over that, so a root that is read-only or frozen is no obstacle.
const OWN_MACHINE_ID: &CStr = c"/dev/.machine-id";
/// How long an identity waits for the disk.
const MOST_WAIT_MS: u32 = 500;
/// More virtio devices than a guest can have.
const MOST_DEVICES: u8 = 32;

/// The monitor's ports, where the kernel has a keyboard to hear it by.
pub struct Identity(Option<Ports>);

impl Identity {
    /// Tells the monitor that clones of this guest will take an identity.
    pub fn listen() -> Self {
        let ports = sys::signal_on_key(KEY, SIGNAL).and_then(|()| Ports::claim(IDENTITY_PORTS)).ok();
        ports.inspect(|ports| ports.write(TICKET, &[0; 4]));
        Self(ports)
    }

    /// Whether the monitor can send [`SIGNAL`].
    pub fn listens(&self) -> bool {
        self.0.is_some()
    }

    /// Takes the identity that the monitor offers, if there is one.
    pub fn renew(&self) {
        let Some(ports) = self.0 else { return };
        loop {
            let ticket = read::<4>(ports, TICKET);
            // Another monitor answers with either.
            if [[0; 4], [0xff; 4]].contains(&ticket) {
                return;
            }
            let (time, seed, machine_id) = (read(ports, IDENTITY), read::<32>(ports, IDENTITY), read(ports, IDENTITY));
            let (mac, name) = (read(ports, IDENTITY), read::<{ HOST_NAME_BYTES + 1 }>(ports, IDENTITY));
            // A fork or a restore in between has a ticket of its own.
            if read(ports, TICKET) != ticket {
                continue;
            }
            report("time", sys::set_time(u64::from_le_bytes(time)));
            report("random numbers", sys::reseed(&seed));
            if let Some(name) = strings(&name).next().filter(|name| !name.is_empty()) {
                report("host name", sethostname(name.to_bytes()).map_err(Into::into));
                report("machine id", set_machine_id(u128::from_le_bytes(machine_id)));
                set_macs(mac);
                aside(|| report("line in /etc/hosts", add_to_hosts(name)));
            }
            ports.write(TICKET, &ticket);
        }
    }
}

fn read<const BYTES: usize>(ports: Ports, port: u16) -> [u8; BYTES] {
    let mut bytes = [0; BYTES];
    ports.read(port, &mut bytes);
    bytes
}

fn report(what: &str, result: sys::Result) {
    if let Err(error) = result {
        complain(format_args!("bellows: cannot give this clone its own {what}: {error}"));
    }
}

/// Has a child do `work`, and waits for that only a while. A write to a frozen root waits for the thaw, which may be the
/// user's next command.
fn aside(work: impl FnOnce()) {
    match sys::fork() {
        Ok(Some(child)) => {
            let is_at_work = || matches!(waitpid(Some(child), WaitOptions::NOHANG), Ok(None));
            (0..MOST_WAIT_MS).take_while(|_| is_at_work()).for_each(|_| sys::sleep(1));
        }
        Ok(None) => {
            work();
            sys::exit(0)
        }
        Err(_) => work(),
    }
}

/// A root without the file has no id that two guests could share.
fn set_machine_id(id: u128) -> sys::Result {
    let file = |path| stat(path).map(|about| (about.st_dev, about.st_ino));
    let Ok(present) = file(MACHINE_ID) else { return Ok(()) };
    // All ids are as long, so a reader never finds the file empty.
    sys::write_all(sys::open(OWN_MACHINE_ID, OFlags::WRONLY | OFlags::CREATE)?, text!("{id:032x}\n").to_bytes())?;
    if file(OWN_MACHINE_ID)? != present {
        rustix::mount::mount_bind(OWN_MACHINE_ID, MACHINE_ID)?;
    }
    Ok(())
}

/// Programs look their own name up. The file is not mounted over, since later edits of it would then be lost.
fn add_to_hosts(name: &CStr) -> sys::Result {
    match sys::open(c"/etc/hosts", OFlags::WRONLY | OFlags::APPEND) {
        Err(Error(Errno::NOENT | Errno::ROFS)) => Ok(()),
        file => sys::write_all(file?, text!("\n127.0.1.1 {}\n", shown(name)).to_bytes()),
    }
}

/// Interfaces count in the order of their devices, whatever they are called by now.
fn set_macs(first: [u8; 6]) {
    let folders = (0..MOST_DEVICES).map(|device| text!("/sys/bus/virtio/devices/virtio{device}/net"));
    for (place, folder) in folders.filter(|folder| sys::exists(folder)).enumerate() {
        // One that has been moved to another network namespace has no name here.
        let mut result = Err(Error(Errno::NODEV));
        sys::for_each_name(&folder, |interface| result = sys::set_mac(interface, mac_of_interface(first, place)));
        report(shown(&text!("MAC address for interface {place}")), result);
    }
}
