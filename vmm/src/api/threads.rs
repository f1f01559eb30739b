//! The threads on which requests wait, so that the API's own thread never does.

use std::io;
use std::sync::{Arc, mpsc};
use std::thread::Builder;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bellows_confine::roles::{self, Role};
use tokio::sync::{Semaphore, oneshot};

/// Further calls wait for one of these to end.
pub(super) const MOST_RUNNING: usize = 16;
/// Running and waiting. Further calls are refused, so that they never take all connections.
pub(super) const MOST_CALLS: usize = 128;
/// For the reads that walk the guest's memory. No call takes one of these.
const MOST_READERS: usize = 4;
/// For the calls that wait for the guest, which so hold up no other.
const MOST_IN_THE_GUEST: usize = 64;
/// How long a read waits for a VM that is being started without being asked for.
const START_TIMEOUT: Duration = Duration::from_secs(15);

type Job = Box<dyn FnOnce() + Send>;

pub(super) struct Threads {
    admitted: Semaphore,
    running: Arc<Semaphore>,
    readers: Arc<Semaphore>,
    in_the_guest: Arc<Semaphore>,
    /// Has no permits, and is closed once the first job is done.
    starting: Arc<Semaphore>,
    /// A thread that is there already when the host refuses another.
    standby: mpsc::Sender<Job>,
}

impl Threads {
    /// Does `first` before any call.
    pub(super) fn new(first: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        let (standby, jobs) = mpsc::channel::<Job>();
        let starting = Arc::new(Semaphore::new(0));
        let started = starting.clone();
        roles::spawn(Role::Control, "api call", move || {
            first();
            started.close();
            jobs.into_iter().for_each(|job| job());
        })?;
        Ok(Self {
            admitted: Semaphore::new(MOST_CALLS),
            running: Arc::new(Semaphore::new(MOST_RUNNING)),
            readers: Arc::new(Semaphore::new(MOST_READERS)),
            in_the_guest: Arc::new(Semaphore::new(MOST_IN_THE_GUEST)),
            starting,
            standby,
        })
    }

    /// Waits for the first job, unless that is stuck.
    pub(super) async fn await_start(&self) {
        let _ = tokio::time::timeout(START_TIMEOUT, self.starting.acquire()).await;
    }

    /// For `work` that may wait for anything.
    pub(super) async fn call<T: Send + 'static>(&self, work: impl Fn() -> T + Send + Sync + 'static) -> Result<T> {
        let refusal = |_| anyhow!("{MOST_CALLS} calls are waiting already, which is the most: wait for their answers");
        let _place = self.admitted.try_acquire().map_err(refusal)?;
        let _ = self.starting.acquire().await;
        run(&self.running, work, |job| _ = self.standby.send(job)).await
    }

    /// For `work` that waits for the guest.
    pub(super) async fn ask_the_guest<T: Send + 'static>(
        &self,
        work: impl Fn() -> T + Send + Sync + 'static,
    ) -> Result<T> {
        let _ = self.starting.acquire().await;
        let has_room = self.in_the_guest.available_permits() > 0;
        ensure!(
            has_room,
            "{MOST_IN_THE_GUEST} calls wait for the guest already, which is the most: wait for their answers"
        );
        run(&self.in_the_guest, work, drop).await.ok().context("the host has refused a thread")
    }

    /// For `work` that takes time, and waits for nothing.
    pub(super) async fn read<T: Send + 'static>(&self, work: impl Fn() -> T + Send + Sync + 'static) -> Result<T> {
        run(&self.readers, work, |job| job()).await
    }
}

/// tokio's pool would panic where the host refuses a thread, and so end the guest. Here `fall_back` gets the job.
async fn run<T: Send + 'static>(
    turns: &Arc<Semaphore>,
    work: impl Fn() -> T + Send + Sync + 'static,
    fall_back: impl FnOnce(Job),
) -> Result<T> {
    let turn = Arc::new(turns.clone().acquire_owned().await?);
    let work = Arc::new(work);
    let prepare = || {
        let (answer, answered) = oneshot::channel();
        let (turn, work) = (turn.clone(), work.clone());
        let job: Job = Box::new(move || {
            let _turn = turn;
            let _ = answer.send(work());
        });
        (job, answered)
    };
    let (job, answered) = prepare();
    // It has the role of this thread.
    if Builder::new().name("api call".into()).spawn(job).is_ok() {
        return Ok(answered.await?);
    }
    let (job, answered) = prepare();
    fall_back(job);
    Ok(answered.await?)
}
