//! Who depends on this process, and what a signal therefore does to it.

use std::ffi::c_int;
use std::path::Path;
use std::sync::{Arc, Weak};

use bellows_confine::process::{self, notice};
use parking_lot::Mutex;

use super::monitor::Monitor;

struct Roster {
    visits: usize,
    monitors: Vec<Weak<Monitor>>,
    /// The signal that ends the process after the last visit.
    leaving: Option<c_int>,
}

impl Roster {
    fn stop_all(&self, cause: &str) {
        self.monitors.iter().filter_map(Weak::upgrade).for_each(|monitor| monitor.stop(cause));
    }
}

static ROSTER: Mutex<Roster> = Mutex::new(Roster { visits: 0, monitors: Vec::new(), leaving: None });

/// A connection, from its start until its monitor has gone.
pub(super) struct Visit(());

impl Visit {
    pub(super) fn begin() -> Self {
        ROSTER.lock().visits += 1;
        Self(())
    }

    pub(super) fn admit(&self, monitor: Monitor) -> Arc<Monitor> {
        let (monitor, monitors) = (Arc::new(monitor), &mut ROSTER.lock().monitors);
        monitors.retain(|earlier| earlier.strong_count() > 0);
        monitors.push(Arc::downgrade(&monitor));
        monitor
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        let mut roster = ROSTER.lock();
        roster.visits -= 1;
        if let Some(signal) = roster.leaving.filter(|_| roster.visits == 0) {
            process::die_of(signal);
        }
    }
}

/// The first signal only takes `socket` away while there are monitors. The second stops them.
pub(super) fn on_signal(signal: c_int, socket: &Path) {
    let mut roster = ROSTER.lock();
    if roster.visits > 0 && roster.leaving.replace(signal).is_none() {
        process::remove_temporary(socket);
        return notice("the pager ends when its monitors have; a second signal kills them");
    }
    roster.stop_all("the pager was told to end");
    process::die_of(signal)
}

/// Ends the process, since no monitor can be given the right pages any more.
pub(super) fn give_up(cause: &str) -> ! {
    let roster = ROSTER.lock();
    notice(cause);
    roster.stop_all("its memory is lost");
    process::exit(1)
}
