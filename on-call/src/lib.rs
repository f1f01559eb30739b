//! Threads that exist only while they have work.
//!
//! A [`Duty`] is work that comes and goes. While it *rests* it has no thread, and the process's one dispatcher watches its
//! descriptors, its deadline and its [`Bell`]. The dispatcher starts each thread, so whoever rings needs no right to start one.
//! It ends with the last duty, unless it is [kept](keep_dispatcher).
//!
//! Where the host refuses a thread, the dispatcher does the work itself, a little at a time, and no other duty starts meanwhile.
//! Work that [may block](Duty::may_block) goes to one further thread instead, which stands by for that.

mod dispatcher;
mod standby;
mod task;

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use dispatcher::keep_dispatcher;
use task::Task;

/// How long a thread waits for more work. It is the patience that work gets on a thread of its own.
pub const PATIENCE: Duration = Duration::from_secs(1);

/// The pause after the host has refused to watch the sources, or a thread while the standby is busy.
const RETRY: Duration = Duration::from_millis(10);

/// A descriptor that a duty waits for.
pub type Source = Arc<dyn AsFd + Send + Sync>;

/// Why work has returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// It wants a thread again when a source is readable, when its bell rings, or at this time.
    Rest(Option<Instant>),
    /// It is over, and is dropped.
    Done,
}

/// What a thread is started for, and when.
pub struct Duty {
    /// The name of its threads.
    pub name: String,
    /// It is due while one of these is readable.
    pub sources: Vec<Source>,
    /// When it is first due, apart from those.
    pub due: Option<Instant>,
    /// Whether it may wait without end for another program, as a write to a pipe does.
    pub may_block: bool,
    /// Each of its threads calls this first.
    pub prepare: Box<dyn Fn() + Send + Sync>,
}

impl Duty {
    /// Has `work` called whenever it is due, by one thread at a time. It must return once it has had nothing to do for the time
    /// that it is given. If that is zero it has no thread of its own, and must return after a bounded amount of work too.
    ///
    /// # Errors
    /// If the host refuses a dispatcher or a standby, where there is none yet.
    pub fn take_on(self, work: impl FnMut(Duration) -> Next + Send + 'static) -> io::Result<OnCall> {
        dispatcher::enrol(self, Box::new(work)).map(|task| OnCall(Some(task)))
    }
}

/// A duty that has been taken on. Dropping it waits until the work has returned, and drops that.
pub struct OnCall(Option<Arc<Task>>);

impl OnCall {
    /// The way to call for the work.
    pub fn bell(&self) -> Bell {
        Bell(self.0.clone().expect("only a drop finds none"))
    }

    /// Lets the work go on until it is [done](Next::Done).
    pub fn detach(mut self) -> Bell {
        Bell(self.0.take().expect("only a drop finds none"))
    }
}

impl Drop for OnCall {
    fn drop(&mut self) {
        self.0.iter().for_each(|task| task.dismiss());
    }
}

/// Calls for a duty's work.
#[derive(Clone)]
pub struct Bell(Arc<Task>);

impl Bell {
    /// The work is called once more, if need be after the call that is under way. It waits for nothing.
    pub fn ring(&self) {
        self.0.ring();
    }
}

#[cfg(test)]
mod tests;
