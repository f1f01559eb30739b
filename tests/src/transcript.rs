//! What one stream of a process has said.

use std::io::Read;
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::Mutex;

use crate::eventually;

pub(crate) struct Transcript {
    name: &'static str,
    /// Without carriage returns.
    heard: Arc<Mutex<Vec<u8>>>,
    consumed: usize,
    listener: JoinHandle<()>,
}

impl Transcript {
    pub(crate) fn new(name: &'static str, mut stream: impl Read + Send + 'static) -> Self {
        let heard = Arc::<Mutex<Vec<u8>>>::default();
        let (sink, mut chunk) = (heard.clone(), [0; 4096]);
        let listener = std::thread::spawn(move || {
            while let Ok(count @ 1..) = stream.read(&mut chunk) {
                sink.lock().extend(chunk[..count].iter().filter(|&&byte| byte != b'\r'));
            }
        });
        Self { name, heard, consumed: 0, listener }
    }

    #[track_caller]
    pub(crate) fn expect(&mut self, text: &str) -> String {
        let mut found = None;
        eventually(&format!("the {} has {text:?}", self.name), || {
            let ended = self.listener.is_finished();
            found = self.heard.lock()[self.consumed..].windows(text.len()).position(|there| there == text.as_bytes());
            assert!(found.is_some() || !ended, "the {} ended without {text:?}", self.name);
            found.is_some()
        });
        let (start, length) = (self.consumed, found.unwrap());
        self.consumed += length + text.len();
        String::from_utf8_lossy(&self.heard.lock()[start..start + length]).into()
    }

    #[track_caller]
    pub(crate) fn rest(&mut self) -> String {
        eventually(&format!("the {} ends", self.name), || self.listener.is_finished());
        String::from_utf8_lossy(&self.heard.lock()[self.consumed..]).into()
    }

    pub(crate) fn skip(&mut self) {
        self.consumed = self.heard.lock().len();
    }
}

impl Drop for Transcript {
    fn drop(&mut self) {
        let heard = self.heard.lock();
        if std::thread::panicking() && !heard.is_empty() {
            let last = String::from_utf8_lossy(&heard[heard.len().saturating_sub(8000)..]);
            eprintln!("--- the end of a process's {}:\n{last}\n---", self.name);
        }
    }
}
