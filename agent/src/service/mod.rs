//! Serves the host's requests on vsock: further commands, and files. Each connection gets a process.

mod exec;
mod files;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::io::{Errno, ioctl_fionread};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::pipe::{PipeFlags, pipe_with};

use crate::frame::{self, Kind, LONGEST_REQUEST, Settings};
use crate::job::Job;
use crate::protocol::{FIRST_MONITOR_PORT, NOT_SERVING, SERVICE, SERVICE_PORT, SERVING};
use crate::sys::{self, Error, HOST_CID, Ports};
use crate::text::text;
use crate::throttle::Throttle;

const DRIVER: &core::ffi::CStr = c"/sys/bus/virtio/drivers/vmw_vsock_virtio_transport";
/// The status of a command whose files have not arrived.
const UNFURNISHED: u8 = 125;

/// Waits until a pipe has some, or is closed. They stay there for the next to ask.
fn bytes_in(pipe: &OwnedFd) -> u64 {
    let _ = poll(&mut [PollFd::new(pipe, PollFlags::IN)], None);
    ioctl_fionread(pipe).unwrap_or(0)
}

/// Holds the guest's own command back until its files are in place, and other requests with it. Nobody reads the pipe: one
/// byte in it means to go on, and two to give up.
struct Gate(OwnedFd, OwnedFd);

impl Gate {
    fn open(&self, is_furnished: bool) {
        if ioctl_fionread(&self.0) == Ok(0) {
            let _ = sys::write_all(&self.1, if is_furnished { b"1" } else { b"22" });
        }
    }

    /// Says whether the command starts.
    fn pass(&self) -> bool {
        bytes_in(&self.0) == 1
    }
}

pub struct Service {
    /// `None` without a device, or a driver for it.
    listener: Option<OwnedFd>,
    gate: Option<Gate>,
    /// A pipe that closes when the guest's own command has started, and gets a byte if that fails. Only the command's process
    /// may keep this end.
    pub launching: Option<OwnedFd>,
    launched: OwnedFd,
    job: Job,
}

fn listen() -> sys::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::VSOCK, SocketType::STREAM, flags, None)?;
    net::bind(&socket, &sys::vsock_address(sys::ANY_CID, SERVICE_PORT)).and_then(|()| net::listen(&socket, 1024))?;
    Ok(socket)
}

impl Service {
    /// Tells the monitor whether there is one.
    pub fn start(job: Job) -> Self {
        let listener = sys::exists(DRIVER).then(listen).and_then(Result::ok);
        let pipe = || pipe_with(PipeFlags::CLOEXEC).expect("the kernel must have pipes");
        let (gate, (launched, launching)) =
            (job.settings.has("waits").then(pipe).map(|(from, to)| Gate(from, to)), pipe());
        gate.iter().filter(|_| listener.is_none()).for_each(|gate| gate.open(false));
        if let Ok(ports) = Ports::claim(SERVICE..SERVICE + 1) {
            ports.write(SERVICE, &[if listener.is_some() { SERVING } else { NOT_SERVING }]);
        }
        Self { listener, gate, launching: Some(launching), launched, job }
    }

    /// Readable while a connection waits.
    pub fn listener(&self) -> Option<BorrowedFd<'_>> {
        self.listener.as_ref().map(AsFd::as_fd)
    }

    /// For the process that is about to become the guest's own command.
    pub fn launch(&self, streams: [BorrowedFd<'_>; 3]) -> ! {
        let status =
            if self.gate.as_ref().is_none_or(Gate::pass) { self.job.become_command(streams) } else { UNFURNISHED };
        self.launching.iter().for_each(|pipe| _ = sys::write_all(pipe, &[status]));
        sys::exit(status)
    }

    /// Only the monitor's own calls count. Whoever can reach a user's vsock socket gains no right to run commands by that.
    pub fn accept(&self, throttle: &Throttle) {
        let Some(Ok((client, Some(peer)))) = self.listener().map(|it| net::acceptfrom_with(it, SocketFlags::CLOEXEC))
        else {
            return;
        };
        if !matches!(sys::vsock_peer(&peer), (HOST_CID, FIRST_MONITOR_PORT..)) {
            return;
        }
        match sys::fork() {
            Ok(Some(_)) => {}
            Ok(None) => {
                throttle.enter();
                let gate = self.gate.as_ref().map_or([client.as_fd(); 2], |gate| [gate.0.as_fd(), gate.1.as_fd()]);
                // It would keep the command's pipes open, and the reserve of memory taken.
                sys::close_all_but([client.as_fd(), self.launched.as_fd(), gate[0], gate[1]]);
                self.serve(client.as_fd()).unwrap_or_else(|error| refuse(&client, error));
                sys::exit(0)
            }
            Err(error) => refuse(&client, error),
        }
    }

    fn serve(&self, client: BorrowedFd<'_>) -> sys::Result {
        let (kind, settings) = frame::receive(client, sys::bytes(LONGEST_REQUEST)?)?;
        let job = self.job.beside(Settings(settings));
        let is_early = job.settings.has("early");
        if !is_early && !self.gate.as_ref().is_none_or(Gate::pass) {
            return frame::send(client, Kind::Failed, b"the guest's files have not arrived, so it ends");
        }
        match kind {
            Kind::Exec => exec::run(client, job),
            Kind::Put | Kind::Get | Kind::Read | Kind::Write => files::serve(client, kind, job),
            Kind::Start if is_early => {
                // The answer says that the end of the connection is noticed from here on.
                let ended = frame::send(client, Kind::WantsInput, &[]).and_then(|()| frame::read_header(client));
                self.gate.iter().for_each(|gate| gate.open(ended == Ok((Kind::Stdin, 0))));
                Ok(())
            }
            Kind::Start if bytes_in(&self.launched) > 0 => {
                frame::send(client, Kind::Failed, b"its own command cannot start")
            }
            Kind::Start => frame::send(client, Kind::Exit, &[0; 2]),
            _ => Err(Errno::PROTO.into()),
        }
    }
}

fn refuse(client: &OwnedFd, error: Error) {
    let _ = frame::send(client, Kind::Failed, text!("the guest's agent has failed: {error}").to_bytes());
}
