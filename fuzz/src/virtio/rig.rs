//! One device with its driver, and the oracles that hold for every kind.

use std::ops::Range;
use std::sync::Arc;

use bellows_devices::driver::{INDIRECT, Ring, Transport, VERSION_1, WRITABLE};
use bellows_devices::saved::{self, RestoreError};
use bellows_devices::virtio::{Device, Features};
use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_INT_VRING, VIRTIO_MMIO_INTERRUPT_ACK, VIRTIO_MMIO_INTERRUPT_STATUS};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use super::request::{Message, Request, extent};
use super::{Subject, registers};
use crate::guest::{DRIVER, Guest, HOTPLUG, RAM, overlap, place};
use crate::input::Input;
use crate::json;

/// The balloon has so many.
const MOST_QUEUES: u64 = 5;
const RINGS: Range<u64> = DRIVER.start..DRIVER.start + MOST_QUEUES * Ring::BYTES;
/// Far more steps than full rings need.
const STEPS: usize = 2000;

/// The device is paused, except inside [`Self::serve`].
pub(super) struct Rig<S: Subject> {
    transport: Transport,
    device: Arc<S::Device>,
    model: S,
    guest: Guest,
    features: u64,
    rings: Vec<Ring>,
    /// By their heads.
    waiting: Vec<(u16, Request)>,
    /// Whether the driver has kept its rings in order since the last reset, and so knows what it has asked.
    is_tidy: bool,
}

fn attach<S: Subject>(model: &S, guest: &Guest) -> (Transport, Arc<S::Device>) {
    let (transport, device) =
        Transport::new(EventFd::new(EFD_NONBLOCK).unwrap(), |line| model.build(guest, line)).unwrap();
    device.set_paused(true);
    (transport, device)
}

impl<S: Subject> Rig<S> {
    pub(super) fn new(input: &mut Input<'_>) -> Self {
        let (guest, model) = (Guest::furnished(input), S::new(input));
        let (transport, device) = attach(&model, &guest);
        let rings = Vec::from_iter((0..MOST_QUEUES).map(|queue| Ring::new(RINGS.start + queue * Ring::BYTES, 256)));
        Self { transport, device, model, guest, features: 0, rings, waiting: Vec::new(), is_tidy: false }
    }

    pub(super) fn step(&mut self, input: &mut Input<'_>) {
        match input.below(64) {
            0..36 => {
                let message = self.model.message(input);
                let is_proper = self.submit(message, input);
                if S::IS_SERIAL || !is_proper || !input.one_in(2) {
                    self.serve(input);
                }
            }
            36..56 => {
                self.model.event(&self.device, &self.transport, input);
                self.serve(input);
            }
            56 if self.is_tidy => self.guest.audit(),
            57 => self.migrate(input),
            58 => self.break_ring(input),
            59 if input.one_in(2) => {
                let mut state = serde_json::to_value(self.transport.mmio.save()).unwrap();
                (0..=input.below(3)).for_each(|_| json::edit(&mut state, input));
                serde_json::from_value(state).into_iter().for_each(|state| self.adopt(&state, input));
            }
            60 => self.restart(input),
            _ if self.is_tidy => self.serve(input),
            _ => self.restart(input),
        }
    }

    pub(super) fn touch_register(&mut self, input: &mut Input<'_>) {
        self.lose_track();
        registers::touch(&self.transport, &*self.device, input);
    }

    /// From here to the next reset, the device may have been asked for anything.
    fn lose_track(&mut self) {
        self.is_tidy = false;
        self.waiting.clear();
        self.guest.unwatch(RAM.start..crate::guest::READ_ONLY.start);
        self.guest.unwatch(crate::guest::READ_ONLY.end..HOTPLUG.end);
        if !self.guest.can_protect() {
            self.guest.unwatch(RAM);
        }
    }

    pub(super) fn restart(&mut self, input: &mut Input<'_>) {
        let before = self.guest.picture();
        self.transport.reset();
        self.guest.check_unchanged(before, &[]);
        self.guest.watch_ram();
        self.guest.write(RINGS.start, &[0; (RINGS.end - RINGS.start) as usize]);

        let declined = if input.one_in(2) { input.word(4) } else { 0 };
        self.features = self.device.features().0 & !declined | self.device.required_features().0 | VERSION_1;
        let ring = |queue| Ring::new(RINGS.start + queue as u64 * Ring::BYTES, input.pick(&[256, 64, 16, 16, 8, 2, 1]));
        self.rings = (0..self.device.queue_count(Features(self.features))).map(ring).collect();
        self.waiting.clear();
        self.is_tidy = true;
        if input.one_in(16) {
            let queue = input.index(self.rings.len());
            self.rings[queue].base = place(input);
            self.lose_track();
        }
        assert!(self.transport.start(self.features, &self.rings), "the device refuses features that it offers");
        if self.is_tidy {
            self.model.started(&self.device, self.features, &mut self.guest);
        }
    }

    /// Returns whether the request is proper. One for which there is no room is left out.
    fn submit(&mut self, message: Message, input: &mut Input<'_>) -> bool {
        let ends = self.waiting.iter().map(|(_, request)| request.slot.end);
        let is_free = |&start: &u64| {
            let slot = start..start + message.footprint();
            slot.end <= DRIVER.end && self.waiting.iter().all(|(_, request)| !overlap(&request.slot, &slot))
        };
        let start = [RINGS.end].into_iter().chain(ends.rev()).find(is_free);
        let (Some(start), Some(ring)) = (start, self.rings.get_mut(message.queue)) else { return true };
        let mut request = Request::new(message, start, &self.guest, input);
        let earlier = self.waiting.iter().filter(|(_, other)| other.queue == request.queue);
        let descriptors = earlier.map(|(_, other)| other.chain.len()).sum::<usize>() + request.chain.len();
        if self.is_tidy && descriptors.max(request.buffers.len()) > ring.size.into() {
            return true;
        }
        let head = ring.submit(&self.guest.access(), &request.chain);
        let is_proper = request.is_proper;
        if self.is_tidy {
            request.sent = request.gather(0, &self.guest);
            self.model.submitted(&request, &mut self.guest);
            let is_own = |bytes: &Range<u64>| request.slot.start < bytes.start && bytes.end <= request.slot.end;
            let is_table =
                |bytes: &Range<u64>| request.chain[0].2 & INDIRECT != 0 && overlap(bytes, &extent(&request.chain[0]));
            let trespasses =
                request.buffers.iter().map(extent).any(|it| is_table(&it) || overlap(&it, &DRIVER) && !is_own(&it));
            self.waiting.push((head.unwrap(), request));
            if trespasses || !self.guest.watches_all(DRIVER) {
                self.lose_track();
            }
        }
        is_proper
    }

    fn break_ring(&mut self, input: &mut Input<'_>) {
        self.lose_track();
        for _ in 0..=input.below(4) {
            let queue = input.index(self.rings.len());
            let (ring, bytes) = (&mut self.rings[queue], input.number().to_le_bytes());
            match input.below(4) {
                0 => _ = ring.offer(&self.guest.access(), input.number() as u16),
                1 => {
                    let link = (place(input), input.number() as u32, input.byte().into());
                    let _ = ring.submit(&self.guest.access(), &[link]);
                }
                2 => self.guest.write(ring.available_at().wrapping_add(2 * input.below(4)), &bytes[..2]),
                _ => self.guest.write(ring.base.wrapping_add(2 * input.below(128)), &bytes[..input.pick(&[2, 4, 8])]),
            }
        }
        self.serve(input);
    }

    /// Lets the device work until it rests, mostly on this thread, and checks what it has done.
    fn serve(&mut self, input: &mut Input<'_>) {
        let before = self.guest.picture();
        self.transport.set(VIRTIO_MMIO_INTERRUPT_ACK, u32::MAX);
        if input.one_in(32) {
            self.device.set_paused(false);
            self.transport.catch_up();
            self.device.set_paused(true);
        }
        // Rings that overlap can feed themselves for ever, as a guest could.
        let rests = self.transport.serve_here(&self.guest.memory(1), if self.is_tidy { STEPS } else { 32 });
        if !self.is_tidy {
            input.reached.extend(self.transport.needs_reset().then_some("a broken queue"));
            return self.guest.check_unchanged(before, &[]);
        }
        assert!(rests, "the device never comes to rest");
        assert!(!self.transport.needs_reset(), "the device has given up on rings that are in order");
        let replies = self.waiting.iter().flat_map(|(_, request)| request.side(WRITABLE)).map(extent);
        let used = self.rings.iter().map(|ring| ring.used_at()..ring.used_at() + 6 + 8 * u64::from(ring.size));
        self.guest.check_unchanged(before, &Vec::from_iter(replies.chain(used)));

        let done = self.collect();
        if !done.is_empty() && !Features(self.features).has(VIRTIO_RING_F_EVENT_IDX) {
            assert_ne!(self.transport.get(VIRTIO_MMIO_INTERRUPT_STATUS) & VIRTIO_MMIO_INT_VRING, 0, "no interrupt");
        }
        input.reached.extend(done.iter().map(|it| if it.is_proper { "a proper request" } else { "a flawed request" }));
        self.model.check(&done, &mut self.guest, input);
        let kept = self.waiting.iter().map(|(_, request)| request.queue).find(|&queue| !self.model.may_keep(queue));
        assert_eq!(kept, None, "the device rests, and has a request in this queue");
    }

    fn collect(&mut self) -> Vec<Request> {
        let mut done = Vec::new();
        for (queue, ring) in self.rings.iter_mut().enumerate() {
            while let Some([head, written]) = ring.take(self.guest.space.host_memory()).unwrap() {
                let asked = self.waiting.iter().position(|it| (u32::from(it.0), it.1.queue) == (head, queue));
                let (_, mut request) = self.waiting.remove(asked.expect("only what was asked comes back"));
                request.written = written as usize;
                assert!(request.written <= request.len(WRITABLE), "{written} bytes in {:x?}", request.buffers);
                if request.is_proper {
                    request.reply = request.gather(WRITABLE, &self.guest).unwrap_or_default();
                }
                done.push(request);
            }
        }
        done
    }

    fn restore(&mut self, state: &saved::Virtio) -> Result<(), RestoreError> {
        let (transport, device) = attach(&self.model, &self.guest);
        transport.mmio.restore(state)?;
        (self.transport, self.device) = (transport, device);
        Ok(())
    }

    /// A guest must not be able to spoil its own snapshots.
    fn migrate(&mut self, input: &mut Input<'_>) {
        let state = self.transport.mmio.save();
        let read = serde_json::from_value(serde_json::to_value(&state).unwrap()).unwrap();
        assert_eq!(state, read);
        let registers = registers::all(&self.transport);
        self.restore(&state).unwrap_or_else(|error| panic!("{error}: {state:#x?}"));
        assert_eq!(registers::all(&self.transport), registers, "a restore has changed a register");
        input.reach("a restore");
    }

    /// Goes on with a state that no device has saved, unless that is refused.
    pub(super) fn adopt(&mut self, state: &saved::Virtio, input: &mut Input<'_>) {
        self.lose_track();
        // The pages of the old balloon are not the new one's to give back.
        self.transport.reset();
        input.reach(if self.restore(state).is_ok() { "a forged state taken" } else { "a forged state refused" });
        self.serve(input);
    }

    pub(super) fn finish(mut self, input: &mut Input<'_>) {
        self.serve(input);
        let tame = &mut Input::new(&[]);
        self.restart(tame);
        for message in self.model.probe(&self.device) {
            self.submit(message, tame);
            self.serve(tame);
        }
        assert!(self.is_tidy && self.waiting.is_empty(), "the device does not work after a reset");
        assert!(tame.reached.contains("a proper request"));
        self.guest.audit();
    }
}
