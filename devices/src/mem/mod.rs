//! virtio-mem: a region in which the guest plugs and unplugs blocks until it has the size asked for.
//!
//! Threads: a request's own vCPU, or else the device's thread. Which blocks are plugged is known to the address space alone.

mod group;
mod requests;

use std::io;
use std::sync::Arc;

use guest_mm::{ByteSize, PageRange};
use parking_lot::Mutex;
use virtio_bindings::virtio_ids::VIRTIO_ID_MEM;

pub use group::{Hotplug, split};

use crate::Counts;
use crate::counts::counts;
use crate::saved::{self, RestoreError};
use crate::threads::Kind;
use crate::virtio::{Device, Features, Interrupt, Memory, Virtqueue, Worker};

const ACPI_PXM: u32 = 0;
const UNPLUGGED_INACCESSIBLE: u32 = 1;

counts!(Tally {
    plug_count,
    plug_bytes,
    plug_fails,
    unplug_count,
    unplug_bytes,
    unplug_fails,
    unplug_all_count,
    unplug_all_fails,
    state_count,
    state_fails,
});

#[derive(Default)]
struct State {
    requested: ByteSize,
    plugged: ByteSize,
    driven: bool,
}

/// One virtio-mem device.
pub struct Mem {
    region: PageRange,
    block: ByteSize,
    node: Option<u16>,
    state: Arc<Mutex<State>>,
    tally: Arc<Tally>,
    interrupt: Arc<Interrupt>,
    worker: Worker,
}

impl Mem {
    /// `region` is an unplugged region of the address space, and `block` a power
    /// of two that divides its address and size.
    pub fn new(region: PageRange, block: ByteSize, memory: Memory, interrupt: Arc<Interrupt>) -> io::Result<Self> {
        let worker = Worker::new(Kind::Memory, format!("mem {}G", region.start().get() >> 30), memory)?;
        Ok(Self { region, block, node: None, state: Arc::default(), tally: Arc::default(), interrupt, worker })
    }

    /// Tells the guest which of ACPI's NUMA nodes the memory joins.
    pub fn on_node(self, node: Option<u16>) -> Self {
        Self { node, ..self }
    }

    fn request(&self, size: ByteSize) {
        self.state.lock().requested = size;
        self.interrupt.config_changed();
    }
}

impl Device for Mem {
    fn kind(&self) -> u32 {
        VIRTIO_ID_MEM
    }

    fn features(&self) -> Features {
        self.required_features().with(ACPI_PXM, self.node.is_some())
    }

    /// A guest that may read unplugged memory would be stopped for it (I5).
    fn required_features(&self) -> Features {
        Features::default().with(UNPLUGGED_INACCESSIBLE, true)
    }

    fn queue_count(&self, _: Features) -> usize {
        1
    }

    fn config(&self) -> Vec<u8> {
        let (state, node, size) = (self.state.lock(), self.node.map_or(0, u64::from), self.region.size().bytes());
        let (start, usable) = (self.region.start().get(), size);
        let fields = [self.block.bytes(), node, start, size, usable, state.plugged.bytes(), state.requested.bytes()];
        fields.map(u64::to_le_bytes).concat()
    }

    fn start(&self, _: Features, queues: Vec<Virtqueue>) {
        self.state.lock().driven = true;
        let (state, tally) = (self.state.clone(), self.tally.clone());
        self.worker.start(requests::Requests { region: self.region, block: self.block, state, tally }, queues);
    }

    /// Plugged blocks stay plugged, with their contents.
    fn reset(&self) {
        self.worker.stop();
        self.state.lock().driven = false;
    }

    fn workers(&self) -> Vec<&Worker> {
        vec![&self.worker]
    }

    fn brief_worker(&self, queue: usize) -> Option<&Worker> {
        (queue == 0).then_some(&self.worker)
    }

    fn save(&self) -> saved::Device {
        let state = self.state.lock();
        saved::Device::Mem { requested_bytes: state.requested.bytes(), plugged_bytes: state.plugged.bytes() }
    }

    fn restore(&self, state: &saved::Device, _: bool) -> Result<(), RestoreError> {
        let &saved::Device::Mem { requested_bytes, plugged_bytes } = state else { return Err(RestoreError::OtherKind) };
        let size = |bytes: u64, name| {
            let fits = bytes <= self.region.size().bytes() && bytes.is_multiple_of(self.block.bytes());
            fits.then_some(ByteSize::new(bytes)).ok_or(RestoreError::Impossible(name))
        };
        let (requested, plugged) = (size(requested_bytes, "requested size")?, size(plugged_bytes, "plugged size")?);
        *self.state.lock() = State { requested, plugged, driven: false };
        Ok(())
    }

    fn counts(&self) -> Counts {
        self.tally.read()
    }
}
