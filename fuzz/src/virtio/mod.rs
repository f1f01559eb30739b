//! The virtio devices under a driver that the input steers.
//!
//! While the driver keeps its rings in order, however wrong its requests, these must hold:
//! - The device comes to rest, and never demands a reset.
//! - Only what was asked comes back, once, with an interrupt, and with no more bytes than it had room for.
//! - Guest memory changes only in the used rings, in buffers for replies, and where it was given back.
//! - The device does what a model of it does.
//!
//! Whatever the driver does, its state can be saved and restored, the address space passes its audit, and
//! the device works again after a reset.

mod balloon;
mod block;
mod entropy;
mod mem;
mod net;
mod pmem;
mod registers;
mod request;
mod rig;
mod vsock;

use std::io;
use std::sync::Arc;

use bellows_devices::driver::Transport;
use bellows_devices::limiter::{Limits, Rate};
use bellows_devices::virtio::{Device, Interrupt};

use crate::Reached;
use crate::guest::Guest;
use crate::input::Input;
use request::{Message, Request};
use rig::Rig;

/// A kind of device: its protocol, its end on the host, and a model of both.
trait Subject {
    type Device: Device + 'static;
    /// Whether the model needs each request served before the next is made.
    const IS_SERIAL: bool = false;

    fn new(input: &mut Input<'_>) -> Self;
    fn build(&self, guest: &Guest, line: Arc<Interrupt>) -> io::Result<Self::Device>;
    /// The device has been reset and started. What happened before may be unknown to the model.
    fn started(&mut self, _device: &Arc<Self::Device>, _features: u64, _guest: &mut Guest) {}
    fn message(&mut self, input: &mut Input<'_>) -> Message;
    /// Something other than a request happens.
    fn event(&mut self, _: &Arc<Self::Device>, _: &Transport, _: &mut Input<'_>) {}
    /// The device is about to see `request`.
    fn submitted(&mut self, _request: &Request, _guest: &mut Guest) {}
    /// Whether a device at rest may leave requests of this queue unanswered.
    fn may_keep(&self, _queue: usize) -> bool {
        false
    }
    /// Holds what has come back since the device was last at rest against the model.
    fn check(&mut self, done: &[Request], guest: &mut Guest, input: &mut Input<'_>);
    /// Requests that a device which was just started with all its features must answer.
    fn probe(&mut self, device: &Arc<Self::Device>) -> Vec<Message>;
}

/// So many operations, and then none for the rest of the run. Zero lifts the limit.
fn only(operations: u64) -> Limits {
    let refill = std::time::Duration::from_secs(1 << 30);
    Limits { bytes: None, operations: Some(Rate { size: operations, refill, burst: 0 }) }
}

/// `registers` is the share of steps, in 64, that go to the transport's registers.
fn drive<S: Subject>(mut input: Input<'_>, registers: u64) -> Reached {
    let mut rig = Rig::<S>::new(&mut input);
    rig.restart(&mut input);
    while !input.is_empty() {
        if input.below(64) >= 64 - registers { rig.touch_register(&mut input) } else { rig.step(&mut input) }
    }
    rig.finish(&mut input);
    input.reached
}

/// Inflates, deflates, free page reports and statistics.
pub fn balloon(bytes: &[u8]) -> Reached {
    drive::<balloon::Model>(Input::new(bytes), 1)
}

/// A disk, on either engine.
pub fn block(bytes: &[u8]) -> Reached {
    drive::<block::Model>(Input::new(bytes), 1)
}

/// The entropy device.
pub fn entropy(bytes: &[u8]) -> Reached {
    drive::<entropy::Model>(Input::new(bytes), 1)
}

/// Memory hotplug.
pub fn mem(bytes: &[u8]) -> Reached {
    drive::<mem::Model>(Input::new(bytes), 1)
}

/// A network interface, with a pair of datagram sockets for its tap.
pub fn net(bytes: &[u8]) -> Reached {
    drive::<net::Model>(Input::new(bytes), 1)
}

/// A pmem device's flushes.
pub fn pmem(bytes: &[u8]) -> Reached {
    drive::<pmem::Model>(Input::new(bytes), 1)
}

/// vsock, with calls from both sides.
pub fn vsock(bytes: &[u8]) -> Reached {
    drive::<vsock::Model>(Input::new(bytes), 1)
}

/// Mostly the transport's registers, in front of any device.
pub fn mmio(bytes: &[u8]) -> Reached {
    let mut input = Input::new(bytes);
    let drive = input.pick(&[
        drive::<entropy::Model>,
        drive::<balloon::Model>,
        drive::<block::Model>,
        drive::<mem::Model>,
        drive::<net::Model>,
        drive::<vsock::Model>,
    ]);
    drive(input, 52)
}

/// Gives a new device a state from a state file, runs it, and demands that it works after a reset.
#[cfg(feature = "monitor")]
pub(crate) fn restore(kind: u32, state: &bellows_devices::saved::Virtio, input: &mut Input<'_>) {
    fn restore<S: Subject>(state: &bellows_devices::saved::Virtio, input: &mut Input<'_>) {
        let mut rig = Rig::<S>::new(input);
        rig.adopt(state, input);
        (0..8).for_each(|_| rig.step(input));
        rig.finish(input);
    }
    use virtio_bindings::virtio_ids::*;
    match kind {
        VIRTIO_ID_BALLOON => restore::<balloon::Model>(state, input),
        VIRTIO_ID_BLOCK => restore::<block::Model>(state, input),
        VIRTIO_ID_MEM => restore::<mem::Model>(state, input),
        VIRTIO_ID_NET => restore::<net::Model>(state, input),
        VIRTIO_ID_PMEM => restore::<pmem::Model>(state, input),
        VIRTIO_ID_VSOCK => restore::<vsock::Model>(state, input),
        _ => restore::<entropy::Model>(state, input),
    }
}
