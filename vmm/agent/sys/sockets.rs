//! Stream sockets over IPv4 and vsock, and network interfaces.

use core::ffi::CStr;
use core::net::Ipv4Addr;

use super::{CLOSE_ON_EXEC, Errno, Fd, Result};

const INET: u32 = 2;
const VSOCK: u32 = 40;

#[derive(Clone, Copy)]
pub enum Address {
    Tcp(Ipv4Addr, u16),
    Vsock { cid: u32, port: u32 },
}

impl Address {
    /// A `sockaddr_in` or a `sockaddr_vm`.
    fn encoded(self) -> [u32; 4] {
        match self {
            Self::Tcp(host, port) => [INET | u32::from(port.to_be()) << 16, host.to_bits().to_be(), 0, 0],
            Self::Vsock { cid, port } => [VSOCK, port, cid, 0],
        }
    }
}

fn socket(family: u32) -> Result<Fd> {
    call!(41, family, 1 | CLOSE_ON_EXEC, 0).map(|fd| Fd(fd as i32))
}

impl Fd {
    pub fn connect(address: Address) -> Result<Self> {
        let address = address.encoded();
        let socket = socket(address[0] & 0xffff)?;
        call!(42, socket.0, address.as_ptr(), size_of_val(&address)).map(|_| socket)
    }

    pub fn listen(address: Address) -> Result<Self> {
        let (address, reuse_address) = (address.encoded(), 1i32);
        let socket = socket(address[0] & 0xffff)?;
        call!(54, socket.0, 1, 2, &raw const reuse_address, 4)?;
        call!(49, socket.0, address.as_ptr(), size_of_val(&address))?;
        call!(50, socket.0, 1).map(|_| socket)
    }

    pub fn accept(self) -> Result<Self> {
        call!(288, self.0, 0, 0, CLOSE_ON_EXEC).map(|fd| Self(fd as i32))
    }

    pub fn stop_sending(self) -> Result {
        call!(48, self.0, 1).map(drop)
    }

    /// How many of the bytes sent the peer has not confirmed.
    pub fn unacknowledged(self) -> Result<u32> {
        let mut bytes = 0u32;
        call!(16, self.0, 0x5411, &raw mut bytes).map(|_| bytes)
    }

    /// Fails if the connection has failed since the last call on it.
    pub fn take_error(self) -> Result {
        let (mut error, mut len) = (0u32, 4u32);
        call!(55, self.0, 1, 4, &raw mut error, &raw mut len)?;
        if error == 0 { Ok(()) } else { Err(Errno(error as usize)) }
    }

    /// Makes `close` wait for the peer, for so long at most.
    pub fn linger(self, seconds: u32) -> Result {
        let setting = [1, seconds];
        call!(54, self.0, 1, 13, setting.as_ptr(), size_of_val(&setting)).map(drop)
    }
}

pub fn bring_up(interface: &CStr) -> Result {
    // The name, and then the flags, of which the lowest means up.
    let mut request = [0u8; 40];
    request[..15].iter_mut().zip(interface.to_bytes()).for_each(|(place, &byte)| *place = byte);
    let socket = socket(INET)?;
    let result = call!(16, socket.0, 0x8913, request.as_mut_ptr()).and_then(|_| {
        request[16] |= 1;
        call!(16, socket.0, 0x8914, request.as_ptr())
    });
    socket.close();
    result.map(drop)
}
