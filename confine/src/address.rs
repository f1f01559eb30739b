//! Where a migration's destination listens.

use std::fmt;
use std::io;
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use rustix::net::sockopt;

use crate::relay;
use crate::socket::Purpose;

/// For each of a host's addresses. The broker serves nothing else meanwhile.
const CONNECTING: Duration = Duration::from_secs(3);
/// A peer that answers nothing for three times as long is gone.
const PROBING: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Unix(PathBuf),
    Tcp { host: String, port: u16 },
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains('/') && !text.contains("://") {
            return Ok(Self::Unix(text.into()));
        }
        let tcp = || {
            let (host, port) = text.trim().rsplit_once(':')?;
            let inner = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
            let host = inner.or(Some(host).filter(|host| !host.contains(':'))).filter(|host| !host.is_empty())?;
            Some(Self::Tcp { host: host.into(), port: port.parse().ok().filter(|&port| port > 0)? })
        };
        tcp().ok_or_else(|| {
            format!(
                "{text:?} is no address: give HOST:PORT, [IPV6]:PORT, or a socket's path with a slash, as in ./moving"
            )
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(to, "{}", path.display()),
            Self::Tcp { host, port } if host.contains(':') => write!(to, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(to, "{host}:{port}"),
        }
    }
}

/// A confined monitor can set no options. What a listener accepts has that one's.
fn tuned(socket: impl AsFd + Into<OwnedFd>) -> io::Result<OwnedFd> {
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, PROBING)?;
    sockopt::set_tcp_keepintvl(&socket, PROBING)?;
    sockopt::set_tcp_keepcnt(&socket, 2)?;
    Ok(socket.into())
}

impl Address {
    /// A Unix socket is private to its owner, and goes with the process.
    pub fn listen(&self) -> io::Result<OwnedFd> {
        let listener = match self {
            Self::Unix(path) => relay::listen(path, Purpose::Api)?.into(),
            Self::Tcp { host, port } => tuned(TcpListener::bind((&**host, *port))?)?,
        };
        Ok(rustix::io::ioctl_fionbio(&listener, true).map(|()| listener)?)
    }

    pub fn connect(&self) -> io::Result<OwnedFd> {
        match self {
            Self::Unix(path) => relay::connect(path).map(Into::into),
            Self::Tcp { host, port } => {
                let try_next =
                    |last: io::Result<_>, address| last.or_else(|_| TcpStream::connect_timeout(&address, CONNECTING));
                (&**host, *port)
                    .to_socket_addrs()?
                    .fold(Err(io::ErrorKind::HostUnreachable.into()), try_next)
                    .and_then(tuned)
            }
        }
    }
}

#[test]
fn an_address_is_a_path_or_has_a_port() {
    for text in ["./m", "/run/a:1", "host:4000", "10.0.0.1:1", "[::1]:4000"] {
        assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
    }
    for text in ["", "host", "m.sock", ":4000", "host:0", "host:70000", "::1", "::1:4000", "tcp://host:4000"] {
        assert!(text.parse::<Address>().unwrap_err().contains("is no address"), "{text}");
    }
}
