//! Starts the guests of `bellows stress` and `bellows bench`, for `bellows-lab` to drive.

pub(super) mod builtin;
pub(super) mod linux;

use bellows_confine::process::one_line;
use bellows_lab::stress::{Failure, Run, hasten_drains};

use crate::vm::Instruments;
use crate::{Error, Exit};

/// For a VM whose devices report to a stress run.
pub(crate) fn stress_instruments(run: &Run) -> Instruments {
    let index = run.settings.index;
    let adjust = move |config: &mut guest_mm::Config| {
        config.index = index;
        hasten_drains(config);
    };
    Instruments { adjust: Some(Box::new(adjust)), observer: Some(run.recorder.clone()) }
}

/// No guest here ever ends by itself.
pub(crate) fn untimely(exit: &Exit) -> Failure {
    match exit {
        Exit::Failed(error @ Error::Forbidden(address)) => Failure::new(Some(*address), one_line(error)),
        Exit::Failed(error) => Failure::new(None, one_line(error)),
        _ => Failure::new(None, "the guest has crashed".into()),
    }
}
