//! A thread that serves some of a device's queues.
//!
//! The thread lives as long as the device, and is given a job each time that the driver starts it.
//! It holds its lock for one step at a time, so a reset or a pause waits for one request at most.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::{Fault, Memory, Virtqueue};
use crate::complaint::complain;

pub(crate) enum Progress {
    /// There may be more to do.
    Busy,
    /// Nothing is to do before a doorbell rings, or this time comes.
    Idle(Option<Instant>),
}

/// The work on a set of queues, from the driver's start to its reset.
pub(crate) trait Job: Send {
    /// Serves at most one request of each queue.
    fn step(&mut self, memory: &Memory, queues: &mut [Virtqueue]) -> Result<Progress, Fault>;
}

#[derive(Default)]
struct State {
    job: Option<(Box<dyn Job>, Vec<Virtqueue>)>,
    paused: bool,
    ended: bool,
}

struct Shared {
    state: Mutex<State>,
    /// Edge-triggered on the alarm and the job's doorbells, which therefore need never be read.
    epoll: Epoll,
    alarm: EventFd,
}

pub(crate) struct Worker {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    pub(crate) fn spawn(name: String, memory: Memory) -> io::Result<Self> {
        let alarm = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?;
        let shared = Arc::new(Shared { state: Mutex::default(), epoll: Epoll::new()?, alarm });
        shared.watch(ControlOperation::Add, &shared.alarm)?;
        let theirs = shared.clone();
        let thread = std::thread::Builder::new().name(name.clone()).spawn(move || {
            if let Err(error) = theirs.run(&name, &memory) {
                memory.fail(guest_mm::Error::Thread(error));
            }
        })?;
        Ok(Self { shared, thread: Some(thread) })
    }

    pub(crate) fn start(&self, job: impl Job + 'static, queues: Vec<Virtqueue>) {
        for queue in &queues {
            if let Err(error) = self.shared.watch(ControlOperation::Add, &queue.doorbell) {
                complain!("cannot watch a queue: {error}");
                queue.interrupt.demand_reset();
            }
        }
        self.shared.state.lock().job = Some((Box::new(job), queues));
        self.wake();
    }

    pub(crate) fn stop(&self) {
        let job = self.shared.state.lock().job.take();
        for queue in job.iter().flat_map(|job| &job.1) {
            // Fails only where adding it had failed.
            let _ = self.shared.watch(ControlOperation::Delete, &queue.doorbell);
        }
    }

    pub(crate) fn set_paused(&self, paused: bool) {
        self.shared.state.lock().paused = paused;
        self.wake();
    }

    /// Has the job take a step, without waiting for it.
    pub(crate) fn wake(&self) {
        self.shared.alarm.write(1).expect("an eventfd takes 2^64 writes");
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.shared.state.lock().ended = true;
        self.wake();
        // A panic there has been reported already.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn watch(&self, operation: ControlOperation, event: &EventFd) -> io::Result<()> {
        self.epoll.ctl(operation, event.as_raw_fd(), EpollEvent::new(EventSet::IN | EventSet::EDGE_TRIGGERED, 0))
    }

    fn run(&self, name: &str, memory: &Memory) -> io::Result<()> {
        let mut state = self.state.lock();
        while !state.ended {
            match state.step(name, memory) {
                Progress::Busy => MutexGuard::bump(&mut state),
                Progress::Idle(until) => MutexGuard::unlocked(&mut state, || self.sleep(until))?,
            }
        }
        Ok(())
    }

    fn sleep(&self, until: Option<Instant>) -> io::Result<()> {
        let millis = |until: Instant| until.saturating_duration_since(Instant::now()).as_millis() + 1;
        let timeout = until.map_or(-1, |until| millis(until).try_into().unwrap_or(i32::MAX));
        match self.epoll.wait(timeout, &mut [EpollEvent::default(); 8]) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => Err(error),
            _ => Ok(()),
        }
    }
}

impl State {
    fn step(&mut self, name: &str, memory: &Memory) -> Progress {
        let Some((job, queues)) = &mut self.job else { return Progress::Idle(None) };
        if self.paused || queues[0].interrupt.demands_reset() {
            return Progress::Idle(None);
        }
        job.step(memory, queues).unwrap_or_else(|fault| {
            complain!("{name}: the guest broke a queue, and must reset the device: {fault}");
            queues[0].interrupt.demand_reset();
            Progress::Idle(None)
        })
    }
}
