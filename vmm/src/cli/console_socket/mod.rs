//! A clone's console, on its sockets.
//!
//! Threads: the output's threads write to the client, and wait for it. One more accepts clients and reads their input,
//! and waits neither for a client nor for the guest. It ends when nobody types or may type.

pub(super) mod frame;

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bellows_confine::roles::{self, Role};
use bellows_on_call::{Next, Source};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{SendFlags, send};

use frame::{Decoder, Frame};

pub(super) use frame::Stream;

/// The latest output that is kept for the next client.
const BACKLOG: usize = 64 << 10;
/// How often a guest that reads no input is offered it again.
const OFFER: Duration = Duration::from_millis(10);
/// How long a client that is displaced has for the write that is under way.
const LAST_WRITE: Duration = Duration::from_secs(1);

/// Where `attach` meets a clone that has these sockets, if their names let it find the clone.
pub(super) fn attach_socket(api: &Path, console: &Path) -> Option<PathBuf> {
    let is_named_so = api.extension()? == "sock" && console == api.with_extension("console");
    is_named_so.then(|| api.with_extension("attach"))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Protocol {
    /// Bytes as they are, with both streams in one.
    Raw,
    /// [`Frame`]s.
    Framed,
}

#[derive(Clone)]
struct Client {
    socket: Arc<UnixStream>,
    protocol: Protocol,
}

impl Client {
    fn write(&self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        match self.protocol {
            Protocol::Raw => (&*self.socket).write_all(bytes),
            Protocol::Framed => {
                bytes.chunks(frame::LONGEST).try_for_each(|chunk| self.tell(&Frame::Output(stream, chunk.into())))
            }
        }
    }

    /// A raw client hears nothing of it.
    fn tell(&self, frame: &Frame) -> io::Result<()> {
        if self.protocol == Protocol::Framed { (&*self.socket).write_all(&frame.encode()) } else { Ok(()) }
    }
}

#[derive(Default)]
struct Line {
    client: Option<Client>,
    backlog: VecDeque<(Stream, u8)>,
}

/// Takes a guest's output, whether or not anybody listens.
#[derive(Clone, Default)]
pub(super) struct Console(Arc<Mutex<Line>>);

/// One of its two streams.
pub(super) struct Writer(Console, Stream);

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Self(Console(line), stream) = self;
        let line = &mut *line.lock();
        line.client.take_if(|client| client.write(*stream, bytes).is_err());
        if line.client.is_none() {
            let kept = &bytes[bytes.len().saturating_sub(BACKLOG)..];
            line.backlog.drain(..(line.backlog.len() + kept.len()).saturating_sub(BACKLOG));
            line.backlog.extend(kept.iter().map(|&byte| (*stream, byte)));
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// What the latest client types.
struct ClientInput {
    client: Client,
    decoder: Decoder,
    has_ended: bool,
}

impl ClientInput {
    /// Reads once, and adds pieces of input to `unsent`. An empty one is the end of the input.
    fn read(&mut self, unsent: &mut VecDeque<Vec<u8>>) {
        let mut chunk = [0; 4096];
        let Ok(count @ 1..) = (&*self.client.socket).read(&mut chunk) else { return self.has_ended = true };
        if self.client.protocol == Protocol::Raw {
            return unsent.push_back(chunk[..count].into());
        }
        self.decoder.feed(&chunk[..count]);
        loop {
            match self.decoder.take() {
                Ok(None) => return,
                Ok(Some(Frame::Input(bytes))) => unsent.extend(Some(bytes).filter(|bytes| !bytes.is_empty())),
                Ok(Some(Frame::EndOfInput)) => unsent.push_back(Vec::new()),
                _ => return self.has_ended = true,
            }
        }
    }
}

impl Console {
    pub(super) fn writer(&self, stream: Stream) -> Writer {
        Writer(self.clone(), stream)
    }

    /// One client at a time, of which each takes over from the last. `offer` says whether the guest has taken a piece
    /// of input, and gets an empty one for the end.
    pub(super) fn serve(
        &self,
        listeners: Vec<(UnixListener, Protocol)>,
        on_pipes: bool,
        offer: impl Fn(&[u8]) -> bool + Send + 'static,
    ) -> io::Result<()> {
        let console = self.clone();
        let mut reader = None::<ClientInput>;
        let mut unsent = VecDeque::<Vec<u8>>::new();
        let listeners =
            Vec::from_iter(listeners.into_iter().map(|(listener, protocol)| (Arc::new(listener), protocol)));
        let sources = listeners.iter().map(|(listener, _)| listener.clone() as Source).collect();
        let serve = move |patience: Duration| loop {
            while unsent.front().is_some_and(|piece| offer(piece)) {
                unsent.pop_front();
            }
            let keys =
                reader.as_ref().filter(|it| !it.has_ended && unsent.is_empty()).map(|it| it.client.socket.as_fd());
            let is_in_use = keys.is_some() || !unsent.is_empty();
            let timeout = match keys {
                Some(_) if !patience.is_zero() => None,
                _ => Some(if is_in_use { OFFER.min(patience) } else { patience }),
            };
            let sockets = listeners.iter().map(|(listener, _)| listener.as_fd()).chain(keys);
            let mut waits = Vec::from_iter(sockets.map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN)));
            let _ = poll(&mut waits, timeout.and_then(|time| Timespec::try_from(time).ok()).as_ref());
            // What the last client has typed goes first.
            let Some(ready) = waits.iter().rposition(|wait| !wait.revents().is_empty()) else {
                if is_in_use && !patience.is_zero() {
                    continue;
                }
                return Next::Rest(is_in_use.then(|| Instant::now() + OFFER));
            };
            let Some((listener, protocol)) = listeners.get(ready) else {
                reader.iter_mut().for_each(|reader| reader.read(&mut unsent));
                if patience.is_zero() {
                    return Next::Rest(Some(Instant::now()));
                }
                continue;
            };
            // The host may have no descriptor for a client just now.
            if let Ok((socket, _)) = listener.accept().inspect_err(|_| std::thread::sleep(patience.max(OFFER))) {
                let client = Client { socket: socket.into(), protocol: *protocol };
                reader.take().inspect(|last| console.displace(&last.client));
                console.admit(client.clone(), on_pipes);
                reader = Some(ClientInput { client, decoder: Decoder::default(), has_ended: false });
            }
            if patience.is_zero() {
                return Next::Rest(Some(Instant::now()));
            }
        };
        roles::on_call(Role::Vsock, "console", sources, serve)
    }

    fn displace(&self, last: &Client) {
        let gone = self.0.try_lock_for(LAST_WRITE).and_then(|mut line| line.client.take());
        if gone.is_some_and(|client| client.protocol == Protocol::Framed) {
            let _ = send(&*last.socket, &Frame::Displaced.encode(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
        // A write that still waits for it ends with this.
        let _ = last.socket.shutdown(Shutdown::Both);
    }

    fn admit(&self, client: Client, on_pipes: bool) {
        let line = &mut *self.0.lock();
        let mut greeting = Vec::new();
        let backlog = &*line.backlog.make_contiguous();
        match client.protocol {
            Protocol::Raw => greeting.extend(backlog.iter().map(|&(_, byte)| byte)),
            Protocol::Framed => {
                greeting.extend(Frame::Hello { on_pipes }.encode());
                for run in backlog.chunk_by(|one, next| one.0 == next.0).flat_map(|run| run.chunks(frame::LONGEST)) {
                    greeting.extend(Frame::Output(run[0].0, run.iter().map(|&(_, byte)| byte).collect()).encode());
                }
            }
        }
        // In one write, which a new socket has room for.
        if (&*client.socket).write_all(&greeting).is_ok() {
            *line = Line { client: Some(client), backlog: VecDeque::new() };
        }
    }

    /// Tells the client the status with which the clone ends.
    pub(super) fn finish(&self, status: u8) {
        self.0.lock().client.iter().for_each(|client| _ = client.tell(&Frame::Exit(status)));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn clients_of_both_kinds_take_turns_also_while_the_guest_reads_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let connect = |name| UnixStream::connect(folder.path().join(name)).unwrap();
        let listeners = [("raw", Protocol::Raw), ("framed", Protocol::Framed)]
            .map(|(name, protocol)| (UnixListener::bind(folder.path().join(name)).unwrap(), protocol));
        let (console, (typed, input)) = (Console::default(), mpsc::channel());
        static READS: AtomicBool = AtomicBool::new(false);
        let offer = move |piece: &[u8]| READS.load(SeqCst) && typed.send(piece.to_vec()).is_ok();
        console.serve(listeners.into(), true, offer).unwrap();
        let say = |stream, text: &str| console.writer(stream).write_all(text.as_bytes()).unwrap();

        say(Stream::Stdout, &"x".repeat(BACKLOG));
        say(Stream::Stderr, "err");
        let (mut raw, mut backlog) = (connect("raw"), vec![0; BACKLOG]);
        raw.read_exact(&mut backlog).unwrap();
        assert!(backlog.ends_with(b"xxerr"));
        raw.write_all(b"first").and_then(|()| raw.shutdown(Shutdown::Write)).unwrap();
        say(Stream::Stdout, "more");

        let (displaced, mut decoder) = (connect("framed"), Decoder::default());
        assert_eq!(decoder.read(&displaced).unwrap(), Some(Frame::Hello { on_pipes: true }));
        assert_eq!(io::read_to_string(raw).unwrap(), "more");
        let mut last = connect("framed");
        assert_eq!(decoder.read(&displaced).unwrap(), Some(Frame::Displaced));
        assert_eq!(decoder.read(&last).unwrap(), Some(Frame::Hello { on_pipes: true }));

        // Neither of those that have left has ended the input.
        last.write_all(&[Frame::Input(b"second".into()).encode(), Frame::EndOfInput.encode()].concat()).unwrap();
        READS.store(true, SeqCst);
        assert_eq!(Vec::from_iter(input.iter().take(3)), [&b"first"[..], b"second", b""]);
        say(Stream::Stdout, "out");
        say(Stream::Stderr, "err");
        console.finish(42);
        let expected = [
            Frame::Output(Stream::Stdout, b"out".into()),
            Frame::Output(Stream::Stderr, b"err".into()),
            Frame::Exit(42),
        ];
        assert_eq!([(); 3].map(|()| decoder.read(&last).unwrap().unwrap()), expected);
    }
}
