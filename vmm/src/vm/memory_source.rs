//! Watches what a restored guest's memory still comes from: a memory file (I12), or a page-fault handler (I6).

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use bellows_confine::files::{Lease, Watch};
use bellows_confine::roles::{self, Role};
use bellows_layers::{DEEP, TOO_DEEP};
use guest_mm::{AddressSpace, Paging, Recall};

use super::{Exit, Vm};
use crate::Error;
use crate::error::{host_call, unusable};

#[derive(Default)]
pub(super) enum MemorySource {
    /// Nobody else can change it, or take it away.
    #[default]
    Own,
    File(Watch),
    Handler(HandlerWatch),
}

/// Dropping it closes the connection, which a handler may take for the end of the VM.
pub(super) struct HandlerWatch {
    stop: UnixStream,
    thread: Option<JoinHandle<()>>,
    /// Relaxed: the end of the VM, which follows, orders it.
    is_lost: Arc<AtomicBool>,
}

impl Drop for HandlerWatch {
    fn drop(&mut self) {
        let _ = self.stop.shutdown(Shutdown::Both);
        // A panic there has been reported already.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn changed_under_guest(path: &Path) -> Error {
    unusable("memory file", path, "another process has changed it before the guest could move to a copy").into()
}

impl Vm {
    /// Moves the guest to a private copy when a writer comes. It is paused meanwhile, so that it sees nothing of a
    /// writer whom Linux has let in before the copy was done.
    pub(crate) fn watch_memory_file(
        &mut self,
        lease: Lease,
        path: PathBuf,
        move_to_copy: impl FnOnce(&AddressSpace) -> Result<(), Error> + Send + 'static,
    ) -> Result<(), Error> {
        let (run_state, space, watched) = (self.run_state.clone(), self.space.clone(), path.clone());
        let on_break = move |lease: &Lease| {
            let (path, hold) = (watched, run_state.hold(run_state.order.lock()));
            // Pagers can change files under a guest that will not come to rest, as a mapping cannot. But whoever keeps a stalled guest from
            // its rest waits in a fault, and so touches nothing.
            let is_mapped = || matches!(space.paging(), Paging::File | Paging::SharedImage) || space.has_loans();
            let is_ready = || run_state.halt().is_ok() || !is_mapped() || space.stall().is_some();
            while lease.has_held() && !is_ready() {}
            run_state.begin_halt();
            let moved = if lease.has_held() { move_to_copy(&space) } else { Err(changed_under_guest(&path)) };
            if let Err(error) = moved.and_then(|()| lease.end().then_some(()).ok_or_else(|| changed_under_guest(&path)))
            {
                return hold.end_vm(Exit::Failed(error));
            }
            tracing::warn!(
                "another process has opened {path:?} for writing, so the guest now runs from a private copy"
            );
        };
        let watch = lease.watch(on_break).map_err(host_call("watch the memory file"))?;
        let lease = Arc::downgrade(&watch.lease);
        let is_intact = move || {
            if lease.upgrade().is_none_or(|lease| lease.has_held()) { Ok(()) } else { Err(changed_under_guest(&path)) }
        };
        self.control.precondition.get_or_init(|| Box::new(is_intact));
        self.source = MemorySource::File(watch);
        Ok(())
    }

    /// Starts the thread for that, and the merges that its disks need, with the caller's rights. A failure ends the VM.
    pub(crate) fn start_watching(&self) {
        // The clones of one fork would each merge the same layers, so they leave that to their parent for longer.
        self.merge_disks_deeper_than(DEEP.midpoint(TOO_DEEP));
        if let MemorySource::File(watch) = &self.source
            && let Err(error) = watch.start()
        {
            self.control.end(Exit::Failed(host_call("watch the memory file")(error)));
        }
    }

    /// Has the pagers trap the faults of lent blocks from here on, as a live copy needs. Returns how long the VM was held for that.
    pub(super) fn recall_loans(&self) -> Result<Duration, Error> {
        if self.space.await_recall() { self.recall(|space| Ok(space.recall_loans())) } else { Ok(Duration::ZERO) }
    }

    /// The VM pauses only to `begin` it, for the time that is returned.
    pub(super) fn recall(
        &self,
        begin: fn(&AddressSpace) -> Result<Recall<'_>, guest_mm::Error>,
    ) -> Result<Duration, Error> {
        let since = Instant::now();
        let recall = self.at_rest(|_| begin(&self.space))?;
        let pause = since.elapsed();
        drop(recall?);
        self.check_memory_file().map(|()| pause)
    }

    /// For whoever has copied guest memory, and so kept the guest from moving. An error has ended the VM.
    pub(crate) fn check_memory_file(&self) -> Result<(), Error> {
        self.control.check_precondition()
    }

    /// Ends the VM when it waits for a handler that has gone. `watch` fails then, and returns when its stream is hung up.
    pub(crate) fn watch_handler(
        &mut self,
        watch: impl FnOnce(&AddressSpace, &UnixStream) -> Result<(), Error> + Send + 'static,
    ) -> Result<(), Error> {
        let (control, space) = (self.control.clone(), self.space.clone());
        let is_lost = Arc::new(AtomicBool::new(false));
        let start = || {
            let ((stop, stopped), lost) = (UnixStream::pair()?, is_lost.clone());
            let thread = roles::spawn(Role::Memory, "handler", move || {
                if let Err(error) = watch(&space, &stopped) {
                    lost.store(true, Relaxed);
                    control.end(Exit::Failed(error));
                }
            })?;
            io::Result::Ok(HandlerWatch { stop, thread: Some(thread), is_lost })
        };
        self.source = MemorySource::Handler(start().map_err(host_call("watch the handler"))?);
        Ok(())
    }

    /// Whatever then waits for guest memory waits for ever.
    pub(super) fn has_lost_its_handler(&self) -> bool {
        matches!(&self.source, MemorySource::Handler(watch) if watch.is_lost.load(Relaxed))
    }
}
