//! The thread that stands by for work that the host refuses one, and that would hold the dispatcher up.

use std::io;
use std::sync::{Arc, mpsc};
use std::thread::Builder;

use crate::task::Task;

/// The thread ends when this is dropped.
#[derive(Clone)]
pub(crate) struct Standby(mpsc::SyncSender<Arc<Task>>);

impl Standby {
    pub(crate) fn start(prepare: fn()) -> io::Result<Self> {
        // Nothing waits in line behind work that is stuck, since the host may give it a thread meanwhile.
        let (sender, tasks) = mpsc::sync_channel::<Arc<Task>>(0);
        let serve = move || {
            prepare();
            tasks.into_iter().for_each(|task| task.run_briefly());
        };
        Builder::new().name("standby".into()).spawn(serve).map(|_| Self(sender))
    }

    /// Says whether it was free.
    pub(crate) fn take(&self, task: Arc<Task>) -> bool {
        self.0.try_send(task).is_ok()
    }
}
