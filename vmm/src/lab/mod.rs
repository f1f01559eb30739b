//! The guests of `bellows stress` and `bellows bench`. What needs no KVM is in `bellows-workloads`.

pub(crate) mod builtin;
mod hearing;
pub(crate) mod linux_stress;
mod monitor;
mod network;
pub(crate) mod scenarios;

use bellows_workloads::Kind;
use bellows_workloads::stress::{Failure, Run, hasten_drains};

use crate::error::one_line;
use crate::vm::Instruments;
use crate::{Error, Exit, emulate};

/// What the figures of a guest that runs here are.
pub(crate) fn guest_kind() -> Kind {
    if emulate::is_inside() { Kind::Emulated } else { Kind::HardwareKvm }
}

/// What those of host threads are.
pub(crate) fn thread_kind() -> Kind {
    if emulate::is_inside() { Kind::Emulated } else { Kind::Native }
}

/// For a VM whose devices report to a stress run.
pub(crate) fn stress_instruments(run: &Run) -> Instruments {
    let index = run.settings.index;
    let adjust = move |config: &mut guest_mm::Config| {
        config.index = index;
        hasten_drains(config);
    };
    Instruments { adjust: Some(Box::new(adjust)), observer: Some(run.ledger.clone()) }
}

/// No guest here ever ends by itself.
pub(crate) fn untimely(exit: &Exit) -> Failure {
    match exit {
        Exit::Failed(error @ Error::Forbidden(address)) => Failure::new(Some(*address), one_line(error)),
        Exit::Failed(error) => Failure::new(None, one_line(error)),
        _ => Failure::new(None, "the guest has crashed".into()),
    }
}
