//! The thread that waits for all resting duties.
//!
//! It uses `poll`. A standing epoll entry would cost each wakeup of a busy thread a lock that all of them share.
//!
//! Lock order: the roster, and then a task's state.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::Builder;
use std::time::Instant;

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;

use crate::standby::Standby;
use crate::task::{Awaited, Task, Work};
use crate::{Duty, RETRY};

struct Roster {
    tasks: Vec<Arc<Task>>,
    alarm: Arc<OwnedFd>,
    standby: Option<Standby>,
    is_kept: bool,
}

/// Present while there is a dispatcher.
static ROSTER: Mutex<Option<Roster>> = Mutex::new(None);

/// Starts the dispatcher and the standby now, for the rest of the process's life. Each calls its function first. That is for a
/// process that confines itself, since every duty's thread starts with the dispatcher's rights.
///
/// # Errors
/// If there is a dispatcher already, or the host refuses what they need.
pub fn keep_dispatcher(prepare: fn(), prepare_standby: fn()) -> io::Result<()> {
    let mut slot = ROSTER.lock();
    if slot.is_some() {
        return Err(io::Error::other("a dispatcher runs already"));
    }
    let standby = Some(Standby::start(prepare_standby)?);
    start(prepare).map(|roster| *slot = Some(Roster { standby, is_kept: true, ..roster }))
}

pub(crate) fn enrol(duty: Duty, work: Work) -> io::Result<Arc<Task>> {
    let mut slot = ROSTER.lock();
    let roster = match &mut *slot {
        Some(roster) => roster,
        vacant => vacant.insert(start(|| ())?),
    };
    if duty.may_block && roster.standby.is_none() {
        roster.standby = Some(Standby::start(|| ())?);
    }
    let standby = roster.standby.clone().filter(|_| duty.may_block);
    let task = Arc::new(Task::new(duty, work, roster.alarm.clone(), standby));
    roster.tasks.push(task.clone());
    task.tell_dispatcher();
    Ok(task)
}

/// The caller holds the lock on the roster until it has entered the result.
fn start(prepare: fn()) -> io::Result<Roster> {
    let alarm = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
    let theirs = alarm.clone();
    Builder::new().name("dispatcher".into()).spawn(move || {
        prepare();
        while let Some(resting) = resting() {
            await_due(&theirs, resting).into_iter().for_each(Task::start);
        }
    })?;
    Ok(Roster { tasks: Vec::new(), alarm, standby: None, is_kept: false })
}

/// `None` if the dispatcher is to end.
fn resting() -> Option<Vec<(Arc<Task>, Awaited)>> {
    let mut slot = ROSTER.lock();
    slot.as_mut()?.tasks.retain(|task| !task.is_over());
    slot.take_if(|roster| roster.tasks.is_empty() && !roster.is_kept);
    Some(slot.as_ref()?.tasks.iter().filter_map(|task| Some((task.clone(), task.awaited()?))).collect())
}

/// Returns none if it is only the `alarm` that has ended the wait.
fn await_due(alarm: &OwnedFd, resting: Vec<(Arc<Task>, Awaited)>) -> Vec<Arc<Task>> {
    let sources = resting.iter().flat_map(|(_, awaited)| &awaited.sources);
    let sources = sources.map(|source| PollFd::from_borrowed_fd(source.as_fd(), PollFlags::IN));
    let mut waits = Vec::from_iter(sources.chain([PollFd::new(alarm, PollFlags::IN)]));
    let due = resting.iter().filter_map(|(_, awaited)| awaited.due).min();
    let timeout = due.and_then(|due| Timespec::try_from(due.saturating_duration_since(Instant::now())).ok());
    let is_blind = poll(&mut waits, timeout.as_ref()).is_err_and(|error| error != Errno::INTR);
    if is_blind {
        std::thread::sleep(RETRY);
    }
    // Whatever has raised it shows in the next look at the roster.
    let _ = rustix::io::read(alarm, &mut [0; 8]);
    let (mut waits, now) = (waits.iter(), Instant::now());
    let is_due = |(_, awaited): &&(_, Awaited)| {
        let readable = waits.by_ref().take(awaited.sources.len()).filter(|wait| !wait.revents().is_empty()).count();
        is_blind || readable > 0 || awaited.due.is_some_and(|due| due <= now)
    };
    resting.iter().filter(is_due).map(|(task, _)| task.clone()).collect()
}
