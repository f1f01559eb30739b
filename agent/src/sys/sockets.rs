//! vsock's addresses, and the ioctls of sockets and network interfaces.

use core::ffi::CStr;
use core::net::Ipv4Addr;

use linux_raw_sys::if_arp::ARPHRD_ETHER;
use linux_raw_sys::ioctl::{
    SIOCADDRT, SIOCGIFFLAGS, SIOCSIFADDR, SIOCSIFFLAGS, SIOCSIFHWADDR, SIOCSIFNETMASK, TIOCOUTQ,
};
use linux_raw_sys::net::{ifreq, net_device_flags};
use rustix::fd::{AsFd, OwnedFd};
use rustix::ioctl::{Getter, Updater, ioctl};
use rustix::net::addr::SocketAddrStorage;
use rustix::net::{AddressFamily, SocketAddrAny, SocketFlags, SocketType, socket_with};

use super::Result;

pub const HOST_CID: u32 = 2;
pub const ANY_CID: u32 = u32::MAX;

pub fn stream_socket(family: AddressFamily) -> Result<OwnedFd> {
    Ok(socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?)
}

pub fn vsock_address(cid: u32, port: u32) -> SocketAddrAny {
    // A `sockaddr_vm`: the family and two reserved bytes, the port, the CID, and padding.
    let address = [AddressFamily::VSOCK.as_raw().into(), port, cid, 0];
    // SAFETY: the address is as long as is said, and no more of it is read.
    unsafe { SocketAddrAny::read(address.as_ptr().cast::<SocketAddrStorage>(), size_of_val(&address) as _) }
}

/// The CID and the port in an address of vsock's.
pub fn vsock_peer(address: &SocketAddrAny) -> (u32, u32) {
    // SAFETY: the storage is longer than this, and aligned for it.
    let [_, port, cid] = unsafe { address.as_ptr().cast::<[u32; 3]>().read() };
    (cid, port)
}

/// How many of the bytes sent the peer has not confirmed.
pub fn unacknowledged(socket: impl AsFd) -> Result<u32> {
    // SAFETY: it writes one `int`.
    Ok(unsafe { ioctl(socket, Getter::<TIOCOUTQ, u32>::new()) }?)
}

fn request_about(interface: &CStr) -> ifreq {
    // SAFETY: zeros are a valid request, and every bit pattern is valid in its unions.
    unsafe {
        let mut request: ifreq = core::mem::zeroed();
        let name = &mut request.ifr_ifrn.ifrn_name[..15];
        name.iter_mut().zip(interface.to_bytes()).for_each(|(place, &byte)| *place = byte as _);
        request
    }
}

pub fn bring_up(interface: &CStr) -> Result {
    let (socket, mut request) = (stream_socket(AddressFamily::INET)?, request_about(interface));
    // SAFETY: every bit pattern is valid in its unions, and both calls take one request.
    unsafe {
        ioctl(&socket, Updater::<SIOCGIFFLAGS, _>::new(&mut request))?;
        request.ifr_ifru.ifru_flags |= net_device_flags::IFF_UP as i16;
        Ok(ioctl(&socket, Updater::<SIOCSIFFLAGS, _>::new(&mut request))?)
    }
}

/// virtio-net takes it while the interface is up.
pub fn set_mac(interface: &CStr, [a, b, c, d, e, f]: [u8; 6]) -> Result {
    let (socket, mut request) = (stream_socket(AddressFamily::INET)?, request_about(interface));
    let [kind_low, kind_high] = (ARPHRD_ETHER as u16).to_le_bytes();
    // SAFETY: the union is longer than these bytes, which are the start of a `sockaddr`, and the call takes one request.
    unsafe {
        (&raw mut request.ifr_ifru).cast::<[u8; 8]>().write([kind_low, kind_high, a, b, c, d, e, f]);
        Ok(ioctl(&socket, Updater::<SIOCSIFHWADDR, _>::new(&mut request))?)
    }
}

/// A `sockaddr_in`.
fn socket_address(address: Ipv4Addr) -> [u32; 4] {
    [AddressFamily::INET.as_raw().into(), u32::from_ne_bytes(address.octets()), 0, 0]
}

pub fn set_address(interface: &CStr, address: Ipv4Addr, netmask: Ipv4Addr) -> Result {
    let (socket, mut request) = (stream_socket(AddressFamily::INET)?, request_about(interface));
    // SAFETY: the union is as long as an address, and both calls take one request.
    unsafe {
        (&raw mut request.ifr_ifru).cast::<[u32; 4]>().write(socket_address(address));
        ioctl(&socket, Updater::<SIOCSIFADDR, _>::new(&mut request))?;
        (&raw mut request.ifr_ifru).cast::<[u32; 4]>().write(socket_address(netmask));
        Ok(ioctl(&socket, Updater::<SIOCSIFNETMASK, _>::new(&mut request))?)
    }
}

/// Adds the default route.
pub fn set_gateway(gateway: Ipv4Addr) -> Result {
    /// An `rtentry`, whose other fields stay zero.
    #[repr(C)]
    struct Route(u64, [[u32; 4]; 3], [u64; 8]);
    const UP_AND_THROUGH_A_GATEWAY: u64 = 3;
    let mut route = Route(0, [Ipv4Addr::UNSPECIFIED, gateway, Ipv4Addr::UNSPECIFIED].map(socket_address), [0; 8]);
    route.2[0] = UP_AND_THROUGH_A_GATEWAY;
    // SAFETY: the call takes one such record, whose pointers are null.
    Ok(unsafe { ioctl(stream_socket(AddressFamily::INET)?, Updater::<SIOCADDRT, _>::new(&mut route)) }?)
}
