//! Each request gets the answer that an array of blocks gives, and the address space has those blocks.

use std::io;
use std::sync::Arc;

use bellows_devices::driver::Transport;
use bellows_devices::mem::{Hotplug, Mem};
use bellows_devices::virtio::Interrupt;
use guest_mm::{ByteSize, Gpa};

use super::{Message, Request, Subject};
use crate::guest::{BLOCK, Guest, HOTPLUG, PAGE, pages, place};
use crate::input::Input;

const PLUG: u16 = 0;
const UNPLUG: u16 = 1;
const UNPLUG_ALL: u16 = 2;
const STATE: u16 = 3;
const ACK: u8 = 0;
const NACK: u8 = 1;
const ERROR: u8 = 3;
const BLOCKS: usize = ((HOTPLUG.end - HOTPLUG.start) / BLOCK) as usize;

#[derive(Default)]
pub(super) struct Model {
    plugged: [bool; BLOCKS],
    /// In blocks, as the next.
    requested: usize,
    /// What the device believes to be plugged, which a forged state may have set.
    counted: usize,
}

fn owner(device: &Arc<Mem>) -> Hotplug {
    Hotplug::new(vec![device.clone()], ByteSize::BLOCK)
}

fn start_of(block: usize) -> u64 {
    HOTPLUG.start + block as u64 * BLOCK
}

fn in_space(guest: &Guest) -> [bool; BLOCKS] {
    std::array::from_fn(|block| guest.arena().query(Gpa::new(start_of(block)).gfn()).is_some())
}

fn ask(kind: u64, at: u64, count: u64) -> Message {
    Message::new(0, [kind, at, count].map(u64::to_le_bytes).as_flattened(), 10)
}

/// The kind, and the blocks if they are some of the region's.
fn parse(request: &Request) -> Option<(u16, Option<std::ops::Range<usize>>)> {
    let &[kind, at, count, ..] = request.sent.as_ref()?.as_chunks().0 else { return None };
    let [kind, at, count] = [kind, at, count].map(u64::from_le_bytes);
    let first = (HOTPLUG.contains(&at) && at % BLOCK == 0).then(|| ((at - HOTPLUG.start) / BLOCK) as usize);
    let blocks = first.map(|first| first..first + usize::from(count as u16));
    Some((kind as u16, blocks.filter(|blocks| !blocks.is_empty() && blocks.end <= BLOCKS)))
}

impl Model {
    /// The status, and the state of the blocks.
    fn serve(&mut self, request: &Request) -> (u8, u8) {
        let (kind, blocks) = match parse(request) {
            Some((UNPLUG_ALL, _)) => {
                (self.plugged, self.counted) = Default::default();
                return (ACK, 0);
            }
            Some((kind, Some(blocks))) => (kind, &mut self.plugged[blocks]),
            _ => return (ERROR, 0),
        };
        let (all, none) = (!blocks.contains(&false), !blocks.contains(&true));
        match kind {
            PLUG if self.counted + blocks.len() > self.requested => return (NACK, 0),
            PLUG if none => self.counted += blocks.len(),
            UNPLUG if all => self.counted = self.counted.saturating_sub(blocks.len()),
            STATE => return (ACK, u8::from(!all) + u8::from(!all && !none)),
            _ => return (ERROR, 0),
        }
        blocks.fill(kind == PLUG);
        (ACK, 0)
    }

    fn request(&mut self, device: &Arc<Mem>, blocks: usize) {
        self.requested = blocks;
        owner(device).request(ByteSize::new(blocks as u64 * BLOCK));
    }
}

impl Subject for Model {
    type Device = Mem;
    const IS_SERIAL: bool = true;

    fn new(_: &mut Input<'_>) -> Self {
        Self::default()
    }

    fn build(&self, guest: &Guest, line: Arc<Interrupt>) -> io::Result<Mem> {
        Mem::new(pages(&HOTPLUG), ByteSize::BLOCK, guest.memory(1), line)
    }

    fn started(&mut self, device: &Arc<Mem>, _: u64, guest: &mut Guest) {
        (self.plugged, self.counted) = (in_space(guest), (owner(device).plugged().bytes() / BLOCK) as usize);
        self.request(device, BLOCKS);
    }

    fn message(&mut self, input: &mut Input<'_>) -> Message {
        let kind = input.pick(&[PLUG, PLUG, PLUG, UNPLUG, UNPLUG, STATE, STATE, UNPLUG_ALL]);
        let at = if input.one_in(8) { place(input) } else { start_of(input.index(BLOCKS)) };
        let count = input.pick(&[1, 1, 2, 3]);
        ask(input.mostly(kind.into(), 16), at, input.mostly(count, 8))
    }

    fn event(&mut self, device: &Arc<Mem>, _: &Transport, input: &mut Input<'_>) {
        self.request(device, BLOCKS - input.index(BLOCKS + 1));
    }

    fn submitted(&mut self, request: &Request, guest: &mut Guest) {
        match parse(request) {
            Some((UNPLUG_ALL, _)) => guest.unwatch(HOTPLUG),
            Some((UNPLUG, Some(blocks))) => guest.unwatch(start_of(blocks.start)..start_of(blocks.end)),
            _ => {}
        }
    }

    fn check(&mut self, done: &[Request], guest: &mut Guest, input: &mut Input<'_>) {
        for request in done {
            let before = (self.plugged, self.counted);
            let (status, state) = self.serve(request);
            if request.is_proper {
                assert_eq!((request.written, request.reply[0], request.reply[8]), (10, status, state));
                input.reach(match (status, state) {
                    (ACK, 2) => "mixed blocks",
                    (ACK, _) if self.counted < before.1 => "an unplug",
                    (ACK, _) => "an acknowledgement",
                    (NACK, _) => "a plug declined",
                    _ => "an error",
                });
            } else if in_space(guest) == before.0 && self.plugged != before.0 {
                // A request with a flaw is done in full or not at all.
                (self.plugged, self.counted) = before;
            }
            assert_eq!(in_space(guest), self.plugged);
        }
        for block in (0..BLOCKS).filter(|&block| self.plugged[block]) {
            guest.watch(start_of(block)..start_of(block) + PAGE);
        }
    }

    fn probe(&mut self, _: &Arc<Mem>) -> Vec<Message> {
        [UNPLUG_ALL, PLUG, STATE].map(|kind| ask(kind.into(), HOTPLUG.start, 2)).into()
    }
}
