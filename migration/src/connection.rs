//! A socket, perhaps under TLS, whose every wait can be ended.

use std::io::{self, BufReader, ErrorKind, IoSlice, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags, recv, sendmsg};
use rustls::pki_types::ServerName;
use rustls::{CertificateError, ClientConfig, ClientConnection, ServerConfig, ServerConnection};

/// How often a wait asks its [`Halt`].
pub(crate) const TICK: Duration = Duration::from_millis(50);
/// rustls reads a few KiB at a time.
const READ_AHEAD: usize = 64 << 10;
const FULL_RECORD: usize = 16 << 10;

/// Says whether waiting has become pointless.
pub type Halt = Arc<dyn Fn() -> bool + Send + Sync>;

/// What lies between a socket and its frames.
#[derive(Clone)]
pub enum Security {
    /// Nothing.
    Plain,
    /// From [`Credentials::for_dialling`](crate::Credentials::for_dialling).
    Dialling(Arc<ClientConfig>, ServerName<'static>),
    /// From [`Credentials::for_listening`](crate::Credentials::for_listening).
    Listening(Arc<ServerConfig>),
}

/// How long a wait lasts.
#[derive(Clone)]
pub(crate) struct Patience {
    pub(crate) halt: Halt,
    /// The longest that the other side may stand still.
    pub(crate) silence: Duration,
}

impl Patience {
    pub(crate) fn wait(&self, socket: BorrowedFd<'_>, events: PollFlags) -> io::Result<()> {
        let (start, tick) = (Instant::now(), Timespec::try_from(TICK).expect("a short time"));
        loop {
            match poll(&mut [PollFd::new(&socket, events)], Some(&tick)) {
                Ok(1..) => return Ok(()),
                _ if (self.halt)() => return Err(io::Error::other("the migration has been given up")),
                _ if start.elapsed() > self.silence => {
                    let flaw = format!("the other side has stood still for {:?}", self.silence);
                    return Err(io::Error::new(ErrorKind::TimedOut, flaw));
                }
                Ok(0) | Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}

struct Socket(Arc<OwnedFd>, Patience);

impl Socket {
    fn when_ready(&self, events: PollFlags, mut call: impl FnMut() -> rustix::io::Result<usize>) -> io::Result<usize> {
        loop {
            match call() {
                Err(Errno::AGAIN | Errno::INTR) => self.1.wait(self.0.as_fd(), events)?,
                other => return Ok(other?),
            }
        }
    }
}

impl Read for Socket {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::IN, || Ok(recv(&self.0, &mut *into, RecvFlags::DONTWAIT)?.0))
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::OUT, || rustix::net::send(&self.0, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL))
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        match parts {
            // A pager's filter allows only the plain call, and it writes only short records.
            [first, ..] if first.len() < FULL_RECORD => self.write(first),
            _ => {
                self.when_ready(PollFlags::OUT, || sendmsg(&self.0, parts, &mut SendAncillaryBuffer::default(), flags))
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Bytes in both directions. What is written may wait for a flush.
pub struct Connection {
    socket: BufReader<Socket>,
    tls: Option<Box<rustls::Connection>>,
}

fn explain(error: rustls::Error) -> io::Error {
    io::Error::other(match error {
        rustls::Error::AlertReceived(alert) => {
            format!("the other side has refused our certificate or our TLS ({alert:?})")
        }
        rustls::Error::InvalidCertificate(CertificateError::BadSignature | CertificateError::UnknownIssuer) => {
            format!("TLS has failed: {error}: give both hosts the same folder of credentials")
        }
        rustls::Error::InvalidMessage(_) => "the other side does not speak TLS".into(),
        other => format!("TLS has failed: {other}"),
    })
}

impl Connection {
    /// On a socket that is connected. A wait fails once the other side has been silent for so long, or `halt` says so.
    pub fn new(socket: OwnedFd, security: &Security, halt: Halt, silence: Duration) -> io::Result<Self> {
        Self::sharing(socket.into(), security, Patience { halt, silence })
    }

    /// The same for a socket that another thread may shut down.
    pub(crate) fn sharing(socket: Arc<OwnedFd>, security: &Security, patience: Patience) -> io::Result<Self> {
        let tls = match security {
            Security::Plain => None,
            Security::Dialling(config, name) => {
                Some(ClientConnection::new(config.clone(), name.clone()).map(Into::into))
            }
            Security::Listening(config) => Some(ServerConnection::new(config.clone()).map(Into::into)),
        };
        let socket = BufReader::with_capacity(READ_AHEAD, Socket(socket, patience));
        let mut connection = Self { socket, tls: tls.transpose().map_err(explain)?.map(Box::new) };
        while connection.tls.as_ref().is_some_and(|tls| tls.is_handshaking()) {
            connection.flush().and_then(|()| connection.take_records())?;
        }
        connection.flush().map(|()| connection)
    }

    pub(crate) fn patience(&mut self) -> &mut Patience {
        &mut self.socket.get_mut().1
    }

    fn take_records(&mut self) -> io::Result<()> {
        let tls = self.tls.as_mut().expect("it has TLS");
        if tls.read_tls(&mut self.socket)? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        // The alert tells the other side why.
        tls.process_new_packets().map(drop).map_err(explain).inspect_err(|_| _ = self.flush())
    }
}

impl Read for Connection {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        loop {
            let Some(tls) = &mut self.tls else { return self.socket.read(into) };
            match tls.reader().read(into) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.take_records()?,
                other => return other,
            }
        }
    }
}

impl Write for Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.flush()?;
        match &mut self.tls {
            Some(tls) => tls.writer().write(bytes),
            None => self.socket.get_mut().write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        while let Some(tls) = self.tls.as_mut().filter(|tls| tls.wants_write()) {
            tls.write_tls(self.socket.get_mut())?;
        }
        Ok(())
    }
}
