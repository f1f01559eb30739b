//! Starts passt, which gives a guest a network with the user's own rights. It ends when its socket is closed.

use std::fs::File;
use std::io::{self, Read};
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use bellows_agent::protocol::passt::{GATEWAY, GUEST, NETMASK, RESOLVER};
use bellows_devices::net::passt;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::process;

pub const PROGRAM: &str = "passt";
/// The same for every guest, since a clone or a restored guest remembers it.
const GATEWAYS_MAC: &str = "02:62:65:6c:6c:01";
const TIMEOUT: Timespec = Timespec { tv_sec: 30, tv_nsec: 0 };

fn command(published: &[(u16, u16)]) -> Command {
    let mut command = Command::new(PROGRAM);
    // With an interface named, it also starts on a host that has no route. That only gives it defaults.
    command.args(["--foreground", "--quiet", "--fd", "3", "--ipv4-only", "--no-map-gw", "--interface", "lo"]);
    let addresses = [("--address", GUEST), ("--netmask", NETMASK), ("--gateway", GATEWAY), ("--dns-forward", RESOLVER)];
    addresses.into_iter().for_each(|(flag, address)| _ = command.arg(flag).arg(address.to_string()));
    command.args(["--mac-addr", GATEWAYS_MAC]);
    published.iter().for_each(|(host, guest)| _ = command.arg("--tcp-ports").arg(format!("127.0.0.1/{host}:{guest}")));
    command
}

/// Whether it answers a frame.
fn is_up(socket: &File) -> bool {
    let mut room = [0; 2048];
    let mut answer =
        passt::send(socket, &mut passt::greeting([2; 6], GATEWAY)).and(Err(io::ErrorKind::WouldBlock.into()));
    while answer.as_ref().is_err_and(|error: &io::Error| error.kind() == io::ErrorKind::WouldBlock)
        && poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&TIMEOUT)) == Ok(1)
    {
        answer = passt::receive(socket, &mut room);
    }
    answer.is_ok()
}

/// `published` has TCP ports of the host's loopback, each with the guest's.
pub(super) fn start(published: &[(u16, u16)]) -> io::Result<OwnedFd> {
    for &(port, _) in published {
        let refuse = |cause| io::Error::other(format!("port {port} cannot be published ({cause})"));
        TcpListener::bind((Ipv4Addr::LOCALHOST, port)).map_err(refuse)?;
    }
    let ((ours, theirs), (mut complaints, said)) = (UnixStream::pair()?, io::pipe()?);
    let mut command = command(published);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(said);
    process::detach(process::give_socket(&mut command, theirs.as_fd())).spawn()?.wait()?;
    drop((command, theirs));
    ours.set_nonblocking(true)?;
    let ours = File::from(OwnedFd::from(ours));
    if is_up(&ours) {
        return Ok(ours.into());
    }
    let mut said = [0; 16 << 10];
    let count = if rustix::io::ioctl_fionread(&complaints)? > 0 { complaints.read(&mut said)? } else { 0 };
    let said = String::from_utf8_lossy(&said[..count]);
    let reason = said.lines().rfind(|line| !line.is_empty() && !line.contains("syslog"));
    Err(io::Error::other(format!("it has not started ({})", reason.unwrap_or("no reason given"))))
}
