//! The host's end of an interface where that is passt: a stream of frames, each after its length.
//!
//! Frames are read and written whole, so another process can take the stream over at any pause. passt makes its connections as
//! the user, so a frame for a loopback or a link-local address must not reach it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Ipv4Addr;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::ioctl_fionread;
use rustix::net::{RecvFlags, recv};

use super::HEADER_BYTES;

/// Of the length.
const PREFIX: usize = 4;
const ETHERNET_HEADER: usize = 14;
const IPV4: [u8; 2] = [8, 0];
const ARP: [u8; 2] = [8, 6];
/// The most that passt takes.
const LONGEST: usize = 0xffff;
/// For the rest of a frame of which the socket has taken only a part.
const PATIENCE: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };

/// Whether passt may have a frame of the guest's: ARP, DHCP, or IPv4 for another machine.
pub(super) fn is_allowed(frame: &[u8]) -> bool {
    let Some((&[.., high, low], packet)) = frame.split_first_chunk::<ETHERNET_HEADER>() else { return false };
    let Some(&[first, .., protocol, _, _, _, _, _, _, a, b, c, d]) = packet.first_chunk::<20>() else { return false };
    let to = Ipv4Addr::new(a, b, c, d);
    let is_dhcp = (first, protocol) == (0x45, libc::IPPROTO_UDP as u8) && packet.get(22..24) == Some(&[0, 67]);
    // Linux takes 0.0.0.0 for itself, and from 224 on there are only groups.
    let is_remote = (1..224).contains(&a) && !to.is_loopback() && !to.is_link_local();
    frame.len() <= LONGEST && ([high, low] == ARP || [high, low] == IPV4 && (is_remote || to.is_broadcast() && is_dhcp))
}

/// An ARP request of `mac` for `wanted`, after room for a virtio header. passt answers it, and learns where to send frames.
pub fn greeting(mac: [u8; 6], wanted: Ipv4Addr) -> Vec<u8> {
    let request = [&[0, 1][..], &IPV4, &[6, 4, 0, 1], &mac, &[0; 10], &wanted.octets()].concat();
    [&[0; HEADER_BYTES][..], &[0xff; 6], &mac, &ARP, &request].concat()
}

fn has_room(socket: &File, patience: &Timespec) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::OUT)], Some(patience)) == Ok(1)
}

/// Whether a frame would go through at once. Linux says so only while most of the socket's buffer is free.
pub(super) fn takes_more(socket: &File) -> bool {
    has_room(socket, &Timespec::default())
}

/// Sends a frame that comes after a virtio header, which it overwrites.
pub fn send(mut socket: &File, frame: &mut [u8]) -> io::Result<()> {
    let (len, mut rest) = (frame.len() - HEADER_BYTES, HEADER_BYTES - PREFIX);
    frame[rest..HEADER_BYTES].copy_from_slice(&(len as u32).to_be_bytes());
    while rest < frame.len() {
        match socket.write(&frame[rest..]) {
            Ok(count) => rest += count,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && has_room(socket, &PATIENCE) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Reads a frame as a tap would give it, if a whole one is there. `room` holds the longest.
pub fn receive(mut socket: &File, room: &mut [u8]) -> io::Result<usize> {
    // What comes between the two calls only makes the frame seem less complete than it is.
    let (mut prefix, there) = ([0; PREFIX], ioctl_fionread(socket)? as usize);
    if recv(socket, &mut prefix, RecvFlags::PEEK | RecvFlags::DONTWAIT)?.1 == 0 {
        return Err(io::ErrorKind::BrokenPipe.into());
    }
    let len = u32::from_be_bytes(prefix) as usize;
    let frame = room.get_mut(..HEADER_BYTES + len).ok_or(io::ErrorKind::InvalidData)?;
    if there < PREFIX + len {
        return Err(io::ErrorKind::WouldBlock.into());
    }
    socket.read_exact(&mut frame[HEADER_BYTES - PREFIX..])?;
    frame[..HEADER_BYTES].fill(0);
    Ok(frame.len())
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn only_frames_for_other_machines_are_allowed() {
        let frame = |kind: [u8; 2], to: &str, port: u8| {
            let to: Ipv4Addr = to.parse().unwrap();
            [&[0; 12][..], &kind, &[0x45, 0, 0, 0, 0, 0, 0, 0, 0, 17], &[0; 6], &to.octets(), &[0, 68, 0, port]]
                .concat()
        };
        let allows = |to| is_allowed(&frame(IPV4, to, 53));
        assert_eq!(["192.0.2.1", "10.0.2.3", "126.255.0.1", "169.253.0.1"].map(allows), [true; 4]);
        assert_eq!(
            ["127.0.0.1", "127.9.9.9", "0.0.0.0", "169.254.1.1", "224.0.0.1", "255.255.255.255"].map(allows),
            [false; 6]
        );
        assert!(is_allowed(&frame(IPV4, "255.255.255.255", 67)) && !is_allowed(&frame(IPV4, "127.0.0.1", 67)));
        assert!(is_allowed(&greeting([2; 6], Ipv4Addr::UNSPECIFIED)[HEADER_BYTES..]));
        // IPv6, a VLAN tag, and too little.
        assert!(![[0x86, 0xdd], [0x81, 0]].into_iter().any(|kind| is_allowed(&frame(kind, "192.0.2.1", 53))));
        assert!(!is_allowed(&frame(IPV4, "192.0.2.1", 53)[..33]));
    }

    #[test]
    fn nothing_of_a_frame_is_read_before_all_of_it_has_come() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        let (ours, mut room) = (File::from(OwnedFd::from(ours)), [9; 400]);
        for part in [&[0, 0, 1][..], &[44], &[7; 299], &[7]] {
            assert_eq!(receive(&ours, &mut room).unwrap_err().kind(), io::ErrorKind::WouldBlock);
            theirs.write_all(part).unwrap();
        }
        assert_eq!(receive(&ours, &mut room).unwrap(), HEADER_BYTES + 300);
        assert!(room[..HEADER_BYTES] == [0; HEADER_BYTES] && room[HEADER_BYTES..][..300] == [7; 300]);
        drop(theirs);
        assert_eq!(receive(&ours, &mut room).unwrap_err().kind(), io::ErrorKind::BrokenPipe);
    }
}
