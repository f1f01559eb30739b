//! Starts the writeback of a growing layer beside the requests, for which that would take a tenth longer.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use bellows_layers::Growth;
use bellows_on_call::{Bell, Next};

use crate::threads::{self, Kind};

pub(super) struct Writeback {
    /// `None` tells the thread to end.
    queue: mpsc::Sender<Option<Growth>>,
    bell: Bell,
}

impl Writeback {
    pub(super) fn new() -> io::Result<Self> {
        let (queue, waiting) = mpsc::channel::<Option<Growth>>();
        let work = move |patience: Duration| loop {
            match waiting.recv_timeout(patience) {
                Ok(Some(growth)) => growth.start_writeback(),
                Err(RecvTimeoutError::Timeout) => return Next::Rest(None),
                _ => return Next::Done,
            }
            if patience.is_zero() {
                return Next::Rest(Some(Instant::now()));
            }
        };
        Ok(Self { queue, bell: threads::on_call(Kind::Disk, "writeback".into(), Vec::new(), work)?.detach() })
    }

    fn send(&self, growth: Option<Growth>) {
        let _ = self.queue.send(growth);
        self.bell.ring();
    }

    pub(super) fn start(&self, growth: Growth) {
        self.send(Some(growth));
    }
}

impl Drop for Writeback {
    fn drop(&mut self) {
        self.send(None);
    }
}
