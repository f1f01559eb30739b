//! The thread that stands by for work that the host refuses one, and that would hold the dispatcher up.

use std::io;
use std::sync::mpsc;
use std::thread::Builder;

type Step = Box<dyn FnOnce() + Send>;

/// The thread ends when this is dropped.
#[derive(Clone)]
pub(crate) struct Standby(mpsc::SyncSender<Step>);

impl Standby {
    pub(crate) fn start(prepare: fn()) -> io::Result<Self> {
        // Nothing waits in line behind work that is stuck, since the host may give it a thread meanwhile.
        let (sender, steps) = mpsc::sync_channel::<Step>(0);
        let serve = move || {
            prepare();
            steps.into_iter().for_each(|step| step());
        };
        Builder::new().name("standby".into()).spawn(serve).map(|_| Self(sender))
    }

    /// Says whether it was free.
    pub(crate) fn take(&self, step: impl FnOnce() + Send + 'static) -> bool {
        self.0.try_send(Box::new(step)).is_ok()
    }
}
