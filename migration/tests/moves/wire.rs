//! A relay between the two sides, which sees each frame, and can hold it, damage it or cut all connections. The tests with
//! real guests include this file by its path.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;

/// Gets each frame, and says whether to pass it on. Otherwise the wire is cut.
type Judge = Box<dyn Fn(&mut Vec<u8>) -> bool + Send + Sync>;

struct Shared {
    judge: Judge,
    /// `None` while it is cut.
    sockets: Mutex<Option<Vec<UnixStream>>>,
    is_over: AtomicBool,
}

pub struct Wire {
    pub path: PathBuf,
    shared: Arc<Shared>,
}

pub fn message(frame: &[u8]) -> &str {
    str::from_utf8(&frame[12..][..u32::from_le_bytes(*frame.first_chunk().unwrap()) as usize]).unwrap()
}

impl Shared {
    fn cut(&self) {
        self.sockets.lock().take().iter().flatten().for_each(|socket| _ = socket.shutdown(Shutdown::Both));
    }

    fn relay(&self, mut from: UnixStream, mut to: UnixStream) -> std::io::Result<()> {
        let mut pass = || {
            let mut frame = vec![0; 12];
            from.read_exact(&mut frame)?;
            let lengths = frame.as_chunks().0[..2].iter().map(|&word| u32::from_le_bytes(word) as usize);
            frame.resize(12 + lengths.sum::<usize>(), 0);
            from.read_exact(&mut frame[12..])?;
            (!(self.judge)(&mut frame)).then(|| self.cut());
            to.write_all(&frame)
        };
        while pass().is_ok() {}
        let _ = from.shutdown(Shutdown::Read);
        to.shutdown(Shutdown::Write)
    }
}

impl Wire {
    /// To the `destination`'s socket.
    pub fn new(destination: &Path, judge: impl Fn(&mut Vec<u8>) -> bool + Send + Sync + 'static) -> Self {
        let (path, destination) = (destination.with_extension("wire"), destination.to_owned());
        let shared =
            Arc::new(Shared { judge: Box::new(judge), sockets: Some(Vec::new()).into(), is_over: false.into() });
        let (listener, theirs) = (UnixListener::bind(&path).unwrap(), shared.clone());
        std::thread::spawn(move || {
            for source in listener.incoming().flatten().take_while(|_| !theirs.is_over.load(SeqCst)) {
                let mut sockets = theirs.sockets.lock();
                let Some((sockets, Ok(far))) = sockets.as_mut().map(|it| (it, UnixStream::connect(&destination)))
                else {
                    continue;
                };
                for pair in [[&source, &far], [&far, &source]] {
                    let ([from, to], shared) = (pair.map(|socket| socket.try_clone().unwrap()), theirs.clone());
                    std::thread::spawn(move || shared.relay(from, to));
                }
                sockets.extend([source, far]);
            }
        });
        Self { path, shared }
    }

    pub fn is_cut(&self) -> bool {
        self.shared.sockets.lock().is_none()
    }

    pub fn mend(&self) {
        self.shared.sockets.lock().get_or_insert_default();
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        self.shared.is_over.store(true, SeqCst);
        self.shared.cut();
        let _ = UnixStream::connect(&self.path);
    }
}
