//! What one stream of a process has said.

use std::io::Read;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use crate::TIMEOUT;

#[derive(Default)]
struct Heard {
    /// Without carriage returns.
    bytes: Vec<u8>,
    has_ended: bool,
}

pub(crate) struct Transcript {
    name: &'static str,
    heard: Arc<(Mutex<Heard>, Condvar)>,
    consumed: usize,
}

impl Transcript {
    pub(crate) fn new(name: &'static str, mut stream: impl Read + Send + 'static) -> Self {
        let heard = Arc::<(Mutex<Heard>, Condvar)>::default();
        let (shared, mut chunk) = (heard.clone(), [0; 4096]);
        std::thread::spawn(move || {
            let (heard, has_grown) = &*shared;
            while let Ok(count @ 1..) = stream.read(&mut chunk) {
                heard.lock().bytes.extend(chunk[..count].iter().filter(|&&byte| byte != b'\r'));
                has_grown.notify_all();
            }
            heard.lock().has_ended = true;
            has_grown.notify_all();
        });
        Self { name, heard, consumed: 0 }
    }

    /// Waits until `find` has found something in what is yet to be consumed. It is told whether that is all.
    #[track_caller]
    fn wait_for<T>(&self, what: &str, mut find: impl FnMut(&[u8], bool) -> Option<T>) -> T {
        let (mut heard, deadline) = (self.heard.0.lock(), Instant::now() + TIMEOUT);
        loop {
            if let Some(found) = find(&heard.bytes[self.consumed..], heard.has_ended) {
                return found;
            }
            assert!(!heard.has_ended, "the {} ended without {what}", self.name);
            let is_late = self.heard.1.wait_until(&mut heard, deadline).timed_out();
            assert!(!is_late, "the {} never came to {what}", self.name);
        }
    }

    #[track_caller]
    pub(crate) fn expect(&mut self, text: &str) -> String {
        let mut searched = 0;
        let (length, before) = self.wait_for(&format!("{text:?}"), |bytes, _| {
            let start = std::mem::replace(&mut searched, bytes.len().saturating_sub(text.len()));
            let length = start + bytes[start..].windows(text.len()).position(|there| there == text.as_bytes())?;
            Some((length, String::from_utf8_lossy(&bytes[..length]).into()))
        });
        self.consumed += length + text.len();
        before
    }

    #[track_caller]
    pub(crate) fn rest(&mut self) -> String {
        self.wait_for("its end", |bytes, is_all| is_all.then(|| String::from_utf8_lossy(bytes).into()))
    }

    pub(crate) fn skip(&mut self) {
        self.consumed = self.heard.0.lock().bytes.len();
    }
}

impl Drop for Transcript {
    fn drop(&mut self) {
        let heard = &self.heard.0.lock().bytes;
        if std::thread::panicking() && !heard.is_empty() {
            let last = String::from_utf8_lossy(&heard[heard.len().saturating_sub(8000)..]);
            eprintln!("--- the end of a process's {}:\n{last}\n---", self.name);
        }
    }
}
