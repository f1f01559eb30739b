//! Whether the guest's agent takes requests, and the way to it.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use bellows_agent::protocol::{FIRST_MONITOR_PORT, SERVICE_PORT, SERVING};
use bellows_devices::{Registers, vsock};
use parking_lot::{Condvar, Mutex};

use super::{INPUT_PATIENCE, Vm};
use crate::Error;

const _: () = assert!(FIRST_MONITOR_PORT == vsock::FIRST_OWN_PORT);

/// For a guest to boot.
const TIMEOUT: Duration = Duration::from_secs(120);

/// The port on which the agent says so.
#[derive(Default)]
pub(super) struct Service {
    /// `None` until it has.
    pub(super) is_up: Mutex<Option<bool>>,
    changed: Condvar,
}

impl Registers for Service {
    fn read(&self, _: u64, _: &mut [u8]) {}

    fn write(&self, _: u64, data: &[u8]) {
        *self.is_up.lock() = Some(data == [SERVING]);
        self.changed.notify_all();
    }
}

impl Vm {
    /// Waits until the agent takes requests.
    pub(crate) fn await_agent(&self) -> Result<(), Error> {
        self.devices.vsock.as_ref().ok_or(Error::NoAgent("the VM has no vsock device"))?;
        let deadline = Instant::now() + TIMEOUT;
        loop {
            // The agent cannot answer while a save or a fork holds the VM.
            if self.lock_run_state().map(|_order| self.is_paused())? {
                return Err(Error::NoAgent("it is paused: resume it"));
            }
            self.await_identity();
            let mut is_up = self.service.is_up.lock();
            self.service.changed.wait_while_for(&mut is_up, |is_up| is_up.is_none(), INPUT_PATIENCE);
            let flaw = match *is_up {
                _ if self.has_ended() => "it has ended",
                Some(true) => return Ok(()),
                Some(false) => "its kernel or its initrd lacks the driver for virtio-vsock",
                None if Instant::now() > deadline => "Bellows' agent is not its init, or is that of an earlier release",
                None => continue,
            };
            return Err(Error::NoAgent(flaw));
        }
    }

    /// Joins `socket` to the agent, or else closes it.
    pub(crate) fn call_agent(&self, socket: UnixStream) {
        self.devices.vsock.iter().zip([socket]).for_each(|(vsock, socket)| vsock.call(socket, SERVICE_PORT));
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.control.has_ended()
    }

    /// Neither it nor its command has ended.
    pub(crate) fn goes_on(&self) -> bool {
        !self.has_ended() && self.check_job_goes_on().is_ok()
    }

    /// Whether its end was the guest's own doing.
    pub(crate) fn has_ended_itself(&self) -> bool {
        self.control.has_ended_itself()
    }
}
