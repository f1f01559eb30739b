//! What the end of a VM waits for, in figures that change for as long as it gets on.

use guest_mm::ByteSize;

use super::Vm;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Unfinished {
    /// Of a save or a fork that is under way: what is done, and what there is in all.
    pub(crate) copy: Option<(ByteSize, ByteSize)>,
    /// What vsock holds for programs on the host.
    vsock_bytes: usize,
}

impl Unfinished {
    /// Whether a save has written all memory, and has yet to make it durable.
    pub(crate) fn is_flushing(&self) -> bool {
        self.copy.is_some_and(|(done, total)| done == total && total > ByteSize::ZERO)
    }
}

impl Vm {
    /// Waits for nothing.
    pub(crate) fn unfinished(&self) -> Unfinished {
        Unfinished {
            copy: self.history.is_locked().then(|| self.copy_progress()),
            vsock_bytes: self.devices.vsock.as_ref().map_or(0, |vsock| vsock.held_bytes()),
        }
    }
}
