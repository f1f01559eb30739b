//! Serves some of a device's queues, on a thread that ends when they have been quiet for a while.
//!
//! A worker lives as long as the device, and is given a job each time that the driver starts it.
//! It holds its lock for one step at a time, so a reset or a pause waits for one step at most, and
//! for the requests that the host is still working on. All of a job's system calls happen here,
//! but for those of a brief step, which a vCPU takes under the same lock.
//!
//! A step may wait for a page or for the host without end. So a pause has a lock of its own, which is taken
//! after the other and only for a moment, and it can be given up.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bellows_on_call::{Next, OnCall};
use parking_lot::{Condvar, Mutex, MutexGuard};
use virtio_queue::QueueState;
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::common::QUEUE_SIZE;
use super::{Fault, Memory, Virtqueue};
use crate::complaint::complain;
use crate::threads::{self, Kind};

pub(crate) enum Progress {
    /// There may be more to do.
    Busy,
    /// Nothing is to do before a doorbell rings, or this time comes.
    Idle(Option<Instant>),
}

impl Progress {
    /// Of two pieces of work together.
    pub(crate) fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Idle(one), Self::Idle(other)) => Self::Idle(one.into_iter().chain(other).min()),
            _ => Self::Busy,
        }
    }
}

/// The work on a set of queues, from the driver's start to its reset.
pub(crate) trait Job: Send {
    /// Serves a bounded number of requests.
    fn step(&mut self, memory: &Memory, queues: &mut [Virtqueue]) -> Result<Progress, Fault>;

    /// A step on a vCPU's thread, for the requests that only change the map. It sets no time to wake.
    fn step_briefly(&mut self, _memory: &Memory, _queues: &mut [Virtqueue]) -> Result<Progress, Fault> {
        Ok(Progress::Busy)
    }

    /// Otherwise another process does.
    fn hears_doorbells(&self) -> bool {
        true
    }

    /// Follows the driver's reset, on the worker's thread.
    fn end(&mut self, _queues: &[Virtqueue]) {}

    /// Whether the host is working on a request, which the end of the thread would cancel.
    fn has_requests_in_flight(&self) -> bool {
        false
    }

    /// Waits for what earlier steps have left to the host, and starts nothing new.
    fn settle(&mut self, _memory: &Memory, _queues: &mut [Virtqueue]) -> Result<(), Fault> {
        Ok(())
    }
}

/// What another thread waits for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Order {
    CatchUp,
    Stop,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Activity {
    #[default]
    Running,
    /// It takes no further step, and a request may still be in progress.
    Pausing,
    Paused,
    /// The thread has failed.
    Gone,
}

#[derive(Default)]
struct State {
    job: Option<(Box<dyn Job>, Vec<Virtqueue>)>,
    order: Option<Order>,
    /// It has no thread, and no request in flight.
    is_resting: bool,
    ended: bool,
}

struct Shared {
    state: Mutex<State>,
    carried_out: Condvar,
    activity: Mutex<Activity>,
    settled: Condvar,
    /// Edge-triggered on the alarm and the job's doorbells, which therefore need never be read.
    epoll: Arc<Epoll>,
    alarm: EventFd,
}

/// Serves some of a device's queues.
pub struct Worker {
    name: String,
    shared: Arc<Shared>,
    _on_call: OnCall,
}

impl Worker {
    pub(crate) fn new(kind: Kind, name: String, memory: Memory) -> io::Result<Self> {
        Self::with_chore(kind, name, memory, || {})
    }

    /// `chore` is done each time that the thread wakes, with or without a job. It must not touch the guest.
    pub(crate) fn with_chore(
        kind: Kind,
        name: String,
        memory: Memory,
        chore: impl Fn() + Send + 'static,
    ) -> io::Result<Self> {
        let alarm = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?;
        let (state, carried_out, activity, settled) = Default::default();
        let shared = Arc::new(Shared { state, carried_out, activity, settled, epoll: Epoll::new()?.into(), alarm });
        shared.watch(ControlOperation::Add, &shared.alarm)?;
        let (theirs, their_name) = (shared.clone(), name.clone());
        let work = move |patience| {
            let result = theirs.run(&their_name, &memory, &chore, patience);
            if let Ok(rest @ Next::Rest(_)) = result {
                return rest;
            }
            *theirs.state.lock() = State { ended: true, ..State::default() };
            theirs.carried_out.notify_all();
            *theirs.activity.lock() = Activity::Gone;
            theirs.settled.notify_all();
            result.map(drop).unwrap_or_else(|error| memory.fail(guest_mm::Error::Thread(error)));
            Next::Done
        };
        let events = Arc::new(Events(shared.epoll.clone()));
        Ok(Self { _on_call: threads::on_call(kind, name.clone(), vec![events], work)?, name, shared })
    }

    /// Has the job take a step whenever `source` gets more to read.
    pub(crate) fn watch(&self, source: &impl AsRawFd) -> io::Result<()> {
        self.shared.watch(ControlOperation::Add, source)
    }

    pub(crate) fn start(&self, job: impl Job + 'static, queues: Vec<Virtqueue>) {
        for queue in queues.iter().filter(|_| job.hears_doorbells()) {
            if let Err(error) = self.shared.watch(ControlOperation::Add, &*queue.doorbell) {
                complain!("cannot watch a queue: {error}");
                queue.interrupt.device.demand_reset();
            }
        }
        self.shared.state.lock().job = Some((Box::new(job), queues));
        self.wake();
    }

    pub(crate) fn stop(&self) {
        self.give(self.shared.state.lock(), Order::Stop);
    }

    /// Lets the job take no further step. It waits for nothing.
    pub(crate) fn begin_pause(&self) {
        let quiet = self.shared.state.try_lock().filter(|state| state.job.is_none() || state.is_resting);
        if quiet.is_some() {
            self.shared.change(&[Activity::Running, Activity::Pausing], Activity::Paused);
        } else if self.shared.change(&[Activity::Running], Activity::Pausing) {
            self.wake();
        }
    }

    /// After that, waits until no request is in progress, and says whether that was so by the deadline.
    pub(crate) fn await_pause(&self, deadline: Option<Instant>) -> bool {
        let mut activity = self.shared.activity.lock();
        let is_busy = |activity: &mut Activity| *activity == Activity::Pausing;
        match deadline {
            Some(deadline) => _ = self.shared.settled.wait_while_until(&mut activity, is_busy, deadline),
            None => self.shared.settled.wait_while(&mut activity, is_busy),
        }
        !is_busy(&mut activity)
    }

    /// Ends a pause, or gives one up. It waits for nothing.
    pub(crate) fn resume(&self) {
        self.shared.change(&[Activity::Pausing, Activity::Paused], Activity::Running);
        self.wake();
    }

    /// Where the job is in each of its queues, by their numbers.
    pub(super) fn positions(&self) -> Vec<(usize, QueueState)> {
        self.shared.state.lock().job.iter().flat_map(|job| &job.1).map(|it| (it.number(), it.state())).collect()
    }

    /// Waits until the job has seen the requests that are in its queues now, unless it is paused.
    pub(crate) fn catch_up(&self) {
        self.give(self.shared.state.lock(), Order::CatchUp);
    }

    /// Takes brief steps on the caller's thread, unless another thread is at work or the job is paused.
    /// Returns whether they have left no such request.
    pub(super) fn serve_briefly(&self, memory: &Memory) -> bool {
        // A pause that begins after this look waits for the lock.
        let Some(mut state) = self.shared.state.try_lock().filter(|_| self.shared.is_running()) else { return false };
        let mut step = || state.work(&self.name, |job, queues| job.step_briefly(memory, queues));
        // The second finds the queues empty, if the driver waits for each answer as Linux does.
        (0..2).any(|_| matches!(step(), Some(Progress::Idle(_))))
    }

    /// Takes the steps of a paused job on the caller's thread. Returns whether `most` were enough.
    pub(crate) fn serve_here(&self, memory: &Memory, most: usize) -> bool {
        let (mut state, name) = (self.shared.state.lock(), &self.name);
        assert!(*self.shared.activity.lock() == Activity::Paused, "its own thread is at work");
        // What the host finishes may make room for more, so only an idle step after a wait is the last.
        let mut has_settled = false;
        let has_ended = (0..most).any(|_| {
            let is_idle = !matches!(state.work(name, |job, queues| job.step(memory, queues)), Some(Progress::Busy));
            if is_idle {
                state.work(name, |job, queues| job.settle(memory, queues));
            }
            std::mem::replace(&mut has_settled, is_idle) && is_idle
        });
        state.work(name, |job, queues| job.settle(memory, queues));
        has_ended
    }

    fn give(&self, mut state: MutexGuard<'_, State>, order: Order) {
        if state.job.is_some() && !state.ended {
            state.order = state.order.max(Some(order));
            self.wake();
            self.shared.carried_out.wait_while(&mut state, |state| state.order.is_some());
        }
    }

    /// Has the job take a step, without waiting for it.
    pub(crate) fn wake(&self) {
        self.shared.wake();
    }

    /// The same, for the job of another worker.
    pub(crate) fn waker(&self) -> impl Fn() + Send + Sync + use<> {
        let shared = self.shared.clone();
        move || shared.wake()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.shared.state.lock().ended = true;
        self.wake();
    }
}

impl Shared {
    fn wake(&self) {
        self.alarm.write(1).expect("an eventfd takes 2^64 writes");
    }

    fn is_running(&self) -> bool {
        *self.activity.lock() == Activity::Running
    }

    /// Says whether the activity was one of `from`, and so is now `to`.
    fn change(&self, from: &[Activity], to: Activity) -> bool {
        let mut activity = self.activity.lock();
        let applies = from.contains(&activity);
        if applies {
            *activity = to;
            self.settled.notify_all();
        }
        applies
    }

    fn watch(&self, operation: ControlOperation, event: &impl AsRawFd) -> io::Result<()> {
        self.epoll.ctl(operation, event.as_raw_fd(), EpollEvent::new(EventSet::IN | EventSet::EDGE_TRIGGERED, 0))
    }

    fn run(&self, name: &str, memory: &Memory, chore: impl Fn(), patience: Duration) -> io::Result<Next> {
        let mut state = self.state.lock();
        state.is_resting = false;
        // The step below answers these.
        self.take_events(0)?;
        while !state.ended {
            if let Some(order) = state.order.take() {
                self.carry_out(&mut state, order, name, memory);
            }
            if *self.activity.lock() == Activity::Pausing {
                state.work(name, |job, queues| job.settle(memory, queues));
                self.change(&[Activity::Pausing], Activity::Paused);
            }
            let step = |job: &mut dyn Job, queues: &mut _| job.step(memory, queues);
            let progress = if self.is_running() { state.work(name, step) } else { None };
            // After the step, which may have taken the event that the chore waits for.
            chore();
            let until = match progress.unwrap_or(Progress::Idle(None)) {
                Progress::Busy if !patience.is_zero() => {
                    MutexGuard::bump(&mut state);
                    continue;
                }
                Progress::Busy => Some(Instant::now()),
                Progress::Idle(until) => until,
            };
            let is_in_flight = state.job.as_ref().is_some_and(|(job, _)| job.has_requests_in_flight());
            let left = until.map(|until| until.saturating_duration_since(Instant::now()));
            let stays = is_in_flight || left.is_some_and(|left| left <= patience);
            let mut sleep = |time| MutexGuard::unlocked(&mut state, || self.sleep(time));
            // The dispatcher's thread outlasts any request.
            if patience.is_zero() || !sleep(if stays { left } else { Some(patience) })? && !stays {
                state.is_resting = !is_in_flight;
                return Ok(Next::Rest(until));
            }
        }
        Ok(Next::Done)
    }

    fn carry_out(&self, state: &mut State, order: Order, name: &str, memory: &Memory) {
        if order == Order::CatchUp {
            // Each step serves a request at least, so these empty a queue that nobody refills.
            let steps = if self.is_running() { QUEUE_SIZE } else { 0 };
            let mut is_busy =
                || matches!(state.work(name, |job, queues| job.step(memory, queues)), Some(Progress::Busy));
            (0..steps).all(|_| is_busy());
        } else {
            state.work(name, |job, queues| job.settle(memory, queues));
        }
        if let Some((mut job, queues)) = state.job.take_if(|_| order == Order::Stop) {
            job.end(&queues);
            // Fails only for one that is not watched.
            queues.iter().for_each(|queue| _ = self.watch(ControlOperation::Delete, &*queue.doorbell));
        }
        self.carried_out.notify_all();
    }

    /// Says whether it has ended before its `time`.
    fn sleep(&self, time: Option<Duration>) -> io::Result<bool> {
        self.take_events(time.map_or(-1, |time| (time.as_millis() + 1).try_into().unwrap_or(i32::MAX)))
    }

    fn take_events(&self, timeout_ms: i32) -> io::Result<bool> {
        match self.epoll.wait(timeout_ms, &mut [EpollEvent::default(); 8]) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(true),
            events => Ok(events? > 0),
        }
    }
}

/// Readable while a worker has an event.
struct Events(Arc<Epoll>);

impl AsFd for Events {
    #[allow(unsafe_code, reason = "`Epoll` lends only the number of its descriptor")]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open for as long as `self` is.
        unsafe { BorrowedFd::borrow_raw(self.0.as_raw_fd()) }
    }
}

impl State {
    /// `None` if there is no job, or the guest has broken a queue.
    fn work<T>(
        &mut self,
        name: &str,
        work: impl FnOnce(&mut dyn Job, &mut [Virtqueue]) -> Result<T, Fault>,
    ) -> Option<T> {
        let (job, queues) = self.job.as_mut().filter(|(_, queues)| !queues[0].interrupt.device.demands_reset())?;
        let give_up = |fault, queues: &[Virtqueue]| {
            complain!("{name}: the guest broke a queue, and must reset the device: {fault}");
            queues[0].interrupt.device.demand_reset();
        };
        work(&mut **job, queues).map_err(|fault| give_up(fault, queues)).ok()
    }
}
