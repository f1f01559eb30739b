//! Many byte streams over one link.
//!
//! A frame is a kind, a stream number, a length and so many bytes. A sender may have only a few
//! frames unread, so a stream whose reader stalls holds up no other, and buffers stay bounded.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read, Write};
use std::sync::{Arc, mpsc};

use parking_lot::{Condvar, Mutex};

const LONGEST_FRAME: usize = 16 << 10;
const WINDOW: usize = 8;

const OPEN: u8 = 0;
const DATA: u8 = 1;
/// A frame has been read.
const CREDIT: u8 = 2;
/// The sender has finished.
const END: u8 = 3;
/// The receiver reads no more.
const GONE: u8 = 4;

#[derive(Default)]
struct State {
    inbox: VecDeque<io::Cursor<Vec<u8>>>,
    ended: bool,
    unread: usize,
    gone: bool,
}

#[derive(Default)]
struct Channel {
    state: Mutex<State>,
    changed: Condvar,
}

struct Table {
    /// The streams on which the other side may still send something.
    channels: HashMap<u32, Arc<Channel>>,
    next: u32,
    broken: bool,
}

pub(super) struct Mux {
    link: Mutex<Box<dyn Write + Send>>,
    table: Mutex<Table>,
}

/// Dropping the sender ends the other side's input; dropping the receiver fails its writes.
pub(super) type Stream = (Receiver, Sender);

#[derive(Clone, Copy)]
pub(super) enum Side {
    Outside,
    Inside,
}

impl Mux {
    /// Also returns the streams that the other side opens, until the link breaks.
    pub(super) fn new(
        side: Side,
        reader: impl Read + Send + 'static,
        writer: impl Write + Send + 'static,
    ) -> (Arc<Self>, mpsc::Receiver<Stream>) {
        let table = Table { channels: HashMap::new(), next: side as u32, broken: false };
        let mux = Arc::new(Self { link: Mutex::new(Box::new(writer)), table: Mutex::new(table) });
        let ((opened, accepted), ours) = (mpsc::channel(), mux.clone());
        std::thread::spawn(move || {
            let _ = ours.dispatch(io::BufReader::new(reader), &opened);
            let mut table = ours.table.lock();
            table.broken = true;
            for (_, channel) in table.channels.drain() {
                let mut state = channel.state.lock();
                (state.ended, state.gone) = (true, true);
                channel.changed.notify_all();
            }
        });
        (mux, accepted)
    }

    pub(super) fn open(self: &Arc<Self>) -> io::Result<Stream> {
        let mut table = self.table.lock();
        if table.broken {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        table.next = table.next.wrapping_add(2);
        let id = table.next;
        let stream = self.register(&mut table, id);
        drop(table);
        self.send(OPEN, id, &[]).map(|()| stream)
    }

    fn register(self: &Arc<Self>, table: &mut Table, id: u32) -> Stream {
        let half = Half { mux: self.clone(), id, channel: table.channels.entry(id).or_default().clone() };
        (Receiver(half.clone()), Sender(half))
    }

    fn send(&self, kind: u8, id: u32, bytes: &[u8]) -> io::Result<()> {
        self.link
            .lock()
            .write_all(&[&[kind][..], &id.to_le_bytes(), &(bytes.len() as u16).to_le_bytes(), bytes].concat())
    }

    /// Never waits for anything but the link.
    fn dispatch(self: &Arc<Self>, mut link: impl Read, opened: &mpsc::Sender<Stream>) -> io::Result<()> {
        loop {
            let mut header = [0; 7];
            link.read_exact(&mut header)?;
            let [kind, id @ .., low, high] = header;
            let (id, mut bytes) = (u32::from_le_bytes(id), vec![0; u16::from_le_bytes([low, high]).into()]);
            link.read_exact(&mut bytes)?;
            let mut table = self.table.lock();
            if kind == OPEN {
                let _ = opened.send(self.register(&mut table, id));
            } else if let Some(channel) = table.channels.get(&id).cloned() {
                let mut state = channel.state.lock();
                match kind {
                    DATA => state.inbox.push_back(io::Cursor::new(bytes)),
                    CREDIT => state.unread = state.unread.saturating_sub(1),
                    END => state.ended = true,
                    _ => state.gone = true,
                }
                if state.ended && state.gone {
                    table.channels.remove(&id);
                }
                channel.changed.notify_all();
            }
        }
    }
}

#[derive(Clone)]
struct Half {
    mux: Arc<Mux>,
    id: u32,
    channel: Arc<Channel>,
}

pub(super) struct Receiver(Half);

impl Read for Receiver {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Half { mux, id, channel } = &self.0;
        let mut state = channel.state.lock();
        channel.changed.wait_while(&mut state, |state| state.inbox.is_empty() && !state.ended);
        let Some(frame) = state.inbox.front_mut() else { return Ok(0) };
        let count = frame.read(buffer)?;
        if frame.position() == frame.get_ref().len() as u64 {
            state.inbox.pop_front();
            drop(state);
            // What has arrived can be read even if the link has broken since.
            let _ = mux.send(CREDIT, *id, &[]);
        }
        Ok(count)
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        let _ = self.0.mux.send(GONE, self.0.id, &[]);
    }
}

pub(super) struct Sender(Half);

impl Write for Sender {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (Half { mux, id, channel }, bytes) = (&self.0, &bytes[..bytes.len().min(LONGEST_FRAME)]);
        if bytes.is_empty() {
            return Ok(0);
        }
        let mut state = channel.state.lock();
        channel.changed.wait_while(&mut state, |state| state.unread >= WINDOW && !state.gone);
        if state.gone {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        state.unread += 1;
        drop(state);
        mux.send(DATA, *id, bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        let _ = self.0.mux.send(END, self.0.id, &[]);
    }
}

#[cfg(test)]
mod tests {
    use std::net::Shutdown;
    use std::os::unix::net::UnixStream;

    use super::*;

    fn linked() -> (Arc<Mux>, mpsc::Receiver<Stream>, UnixStream) {
        let (a, b) = UnixStream::pair().unwrap();
        let (outside, _) = Mux::new(Side::Outside, a.try_clone().unwrap(), a.try_clone().unwrap());
        (outside, Mux::new(Side::Inside, b.try_clone().unwrap(), b).1, a)
    }

    #[test]
    fn a_stalled_stream_holds_up_no_other_and_loses_nothing() {
        let (mux, accepted, _link) = linked();
        let sent: Vec<u8> = (0..251).cycle().take(4 << 20).collect();
        let writers = [(); 2].map(|()| {
            let ((_, mut sender), sent) = (mux.open().unwrap(), sent.clone());
            std::thread::spawn(move || sender.write_all(&sent).unwrap())
        });
        let [stalled, moving] = [(); 2].map(|()| accepted.recv().unwrap().0);
        let read = |mut receiver: Receiver| {
            let mut received = Vec::new();
            receiver.read_to_end(&mut received).map(|_| received).unwrap()
        };
        assert!(read(moving) == sent && !writers[0].is_finished());
        assert!(read(stalled) == sent);
    }

    #[test]
    fn a_reader_that_leaves_or_a_broken_link_ends_every_wait() {
        let (mux, accepted, link) = linked();
        let (_, mut sender) = mux.open().unwrap();
        drop(accepted.recv());
        assert_eq!(sender.write_all(&vec![0; 1 << 20]).unwrap_err().kind(), io::ErrorKind::BrokenPipe);
        let (mut receiver, _sender) = mux.open().unwrap();
        link.shutdown(Shutdown::Both).unwrap();
        assert_eq!(receiver.read(&mut [0]).unwrap(), 0);
    }
}
