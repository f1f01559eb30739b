//! The balloon holds the writable pages that were inflated and not deflated, and no other page changes (I2).

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bellows_devices::balloon::{Balloon, Options};
use bellows_devices::driver::{Transport, WRITABLE};
use bellows_devices::virtio::Interrupt;
use guest_mm::ByteSize;
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_CONFIG;

use super::request::extent;
use super::{Message, Request, Subject};
use crate::guest::{BLOCK, Guest, PAGE, RAM, READ_ONLY, place};
use crate::input::Input;

const INFLATE: usize = 0;
const DEFLATE: usize = 1;
const MUST_TELL_HOST: u64 = 1;
const STATISTICS: u64 = 2;
const HINTING: u64 = 8;
const REPORTING: u64 = 32;
/// The longest list that the device reads.
const LONGEST: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Model {
    features: u64,
    /// By address.
    ballooned: BTreeSet<u64>,
}

fn list(queue: usize, addresses: impl Iterator<Item = u64>) -> Message {
    Message::new(queue, Vec::from_iter(addresses.flat_map(|at| ((at / PAGE) as u32).to_le_bytes())), 0)
}

/// `None` if the device cannot read it.
fn listed(request: &Request) -> Option<impl Iterator<Item = u64>> {
    let bytes = request.sent.as_ref().filter(|bytes| bytes.len() <= LONGEST)?;
    Some(bytes.as_chunks().0.iter().map(|&number| u64::from(u32::from_le_bytes(number)) * PAGE))
}

fn is_writable(page: u64, guest: &Guest) -> bool {
    RAM.contains(&page) && !(READ_ONLY.contains(&page) && guest.can_protect())
}

impl Model {
    fn statistics_queue(&self) -> Option<usize> {
        (self.features & STATISTICS != 0).then_some(2)
    }

    fn hints_queue(&self) -> Option<usize> {
        (self.features & HINTING != 0).then_some(2 + usize::from(self.statistics_queue().is_some()))
    }

    fn reports_queue(&self) -> Option<usize> {
        (self.features & REPORTING != 0).then_some(2 + (self.features & (STATISTICS | HINTING)).count_ones() as usize)
    }
}

impl Subject for Model {
    type Device = Balloon;
    const IS_SERIAL: bool = true;

    fn new(_: &mut Input<'_>) -> Self {
        Self::default()
    }

    fn build(&self, guest: &Guest, line: Arc<Interrupt>) -> io::Result<Balloon> {
        let mut options = Options::default();
        (options.deflate_on_oom, options.hinting, options.reporting) = (true, true, Some(guest.memory(2)));
        options.statistics_interval = Some(Duration::from_secs(3600));
        Balloon::new(options, guest.memory(1), line)
    }

    fn started(&mut self, _: &Arc<Balloon>, features: u64, guest: &mut Guest) {
        *self = Self { features, ballooned: BTreeSet::new() };
        assert_eq!(guest.space.stats().unwrap().ballooned, ByteSize::ZERO, "a reset has left pages in the balloon");
    }

    fn message(&mut self, input: &mut Input<'_>) -> Message {
        let range = |input: &mut Input<'_>| (place(input), (input.pick(&[1, 2, 512]) * PAGE) as u32, WRITABLE);
        match (input.below(10), self.statistics_queue(), self.reports_queue()) {
            (6, Some(queue), _) => {
                let entry = |_| [&(input.number() as u16).to_le_bytes()[..], &input.number().to_le_bytes()].concat();
                Message::new(queue, Vec::from_iter((0..4).flat_map(entry)), 0)
            }
            (7, _, Some(queue)) => Message { queue, placed: vec![range(input), range(input)], ..Message::default() },
            (8, ..) if let Some(queue) = self.hints_queue() => {
                Message::new(queue, (input.below(4) as u32).to_le_bytes(), 0)
            }
            (9, ..) if let Some(queue) = self.hints_queue() => {
                Message { queue, placed: vec![range(input)], ..Message::default() }
            }
            (kind, ..) => {
                let runs = Vec::from_iter((0..=input.below(3)).map(|_| {
                    let (start, count, stride) = (place(input), input.pick(&[1, 1, 3, 40, 512]), 1 + input.below(2));
                    (0..count).map(move |page| start.wrapping_add(page * stride * PAGE))
                }));
                list(kind as usize % 2, runs.into_iter().flatten())
            }
        }
    }

    fn event(&mut self, device: &Arc<Balloon>, transport: &Transport, input: &mut Input<'_>) {
        match input.below(6) {
            0 => device.ask_for_statistics(),
            1 => device.set_target(ByteSize::from_pages(input.number() as u32 as u64)),
            2 => _ = transport.get(VIRTIO_MMIO_CONFIG),
            3 => transport.set(VIRTIO_MMIO_CONFIG + 4, input.number() as u32),
            4 => _ = device.hinting().map(|hinting| hinting.start(true)),
            _ => transport.set(VIRTIO_MMIO_CONFIG + 12, input.mostly(0, 2) as u32),
        }
    }

    fn submitted(&mut self, request: &Request, guest: &mut Guest) {
        match (request.queue, listed(request)) {
            (INFLATE, Some(pages)) => {
                for page in Vec::from_iter(pages.filter(|&page| is_writable(page, guest))) {
                    guest.unwatch(page..page + PAGE);
                    self.ballooned.extend((self.features & MUST_TELL_HOST != 0).then_some(page));
                }
            }
            (DEFLATE, Some(pages)) => pages.for_each(|page| _ = self.ballooned.remove(&page)),
            (DEFLATE, None) => self.ballooned.clear(),
            (queue, _) if Some(queue) == self.reports_queue() => {
                for bytes in request.buffers.iter().map(extent).filter(|it| (it.start | it.end) % PAGE == 0) {
                    let kept = if guest.can_protect() { READ_ONLY } else { RAM.end..RAM.end };
                    guest.unwatch(bytes.start.min(kept.start)..bytes.end.min(kept.start));
                    guest.unwatch(bytes.start.max(kept.end)..bytes.end.max(kept.end));
                }
            }
            _ => {}
        }
    }

    fn may_keep(&self, queue: usize) -> bool {
        Some(queue) == self.statistics_queue()
    }

    fn check(&mut self, done: &[Request], guest: &mut Guest, input: &mut Input<'_>) {
        if done.is_empty() {
            return;
        }
        let stats = guest.space.stats().unwrap();
        assert_eq!(stats.ballooned.pages(), self.ballooned.len() as u64);
        // The guest uses at once what is its own again, so a discard that is still pending would show.
        let marks = Guest::ram_marks().into_iter().flat_map(|bytes| bytes.step_by(PAGE as usize));
        marks.filter(|page| !self.ballooned.contains(page)).for_each(|page| guest.watch(page..page + PAGE));
        let states = [
            (stats.shootdowns_cancelled > 0, "a discard cancelled"),
            (stats.freed > ByteSize::ZERO, "pages freed"),
            (self.ballooned.range(BLOCK..2 * BLOCK).count() == 512, "a whole block"),
            (Some(done[0].queue) == self.statistics_queue(), "statistics"),
            (Some(done[0].queue) == self.reports_queue(), "a report"),
        ];
        input.reached.extend(states.into_iter().filter_map(|(holds, state)| holds.then_some(state)));
    }

    fn probe(&mut self, _: &Arc<Balloon>) -> Vec<Message> {
        [INFLATE, DEFLATE].map(|queue| list(queue, [BLOCK].into_iter())).into()
    }
}
