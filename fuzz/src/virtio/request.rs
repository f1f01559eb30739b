//! What a driver asks, and the chains that it makes of that: proper ones, and ones with flaws.

use std::ops::Range;

use bellows_devices::driver::{INDIRECT, Link, NEXT, WRITABLE, descriptor};

use crate::guest::{Guest, PAGE, place};
use crate::input::Input;

/// The most of a request's bytes that are kept for the oracles.
const LONGEST: usize = 128 << 10;
/// The most links in a proper chain.
const LINKS: usize = 8;

/// A request before it is cut into buffers.
#[derive(Default)]
pub(super) struct Message {
    pub(super) queue: usize,
    pub(super) bytes: Vec<u8>,
    /// For the reply.
    pub(super) room: usize,
    /// Buffers that the device's protocol places, as a free page report's.
    pub(super) placed: Vec<Link>,
}

impl Message {
    pub(super) fn new(queue: usize, bytes: impl Into<Vec<u8>>, room: usize) -> Self {
        Self { queue, bytes: bytes.into(), room, placed: Vec::new() }
    }

    /// Of the driver's memory that it takes, with an indirect table.
    pub(super) fn footprint(&self) -> u64 {
        (16 * LINKS + self.bytes.len() + self.room).next_multiple_of(16) as u64
    }
}

pub(super) struct Request {
    pub(super) queue: usize,
    /// Its place in the driver's memory.
    pub(super) slot: Range<u64>,
    pub(super) buffers: Vec<Link>,
    /// What goes into the ring: the buffers, or their table.
    pub(super) chain: Vec<Link>,
    /// Whether it is its message and nothing else.
    pub(super) is_proper: bool,
    /// Whether its descriptors are a chain that ends, of less than 4 GiB.
    pub(super) is_chain: bool,
    /// What the device finds in it, unless that is unreadable or very long.
    pub(super) sent: Option<Vec<u8>>,
    /// The length in the used ring, once it has come back.
    pub(super) written: usize,
    /// What its room then holds, if it is proper.
    pub(super) reply: Vec<u8>,
}

pub(super) fn extent(&(at, len, _): &Link) -> Range<u64> {
    at..at.saturating_add(len.into())
}

fn cut(mut at: u64, mut len: usize, flags: u16, input: &mut Input<'_>, links: &mut Vec<Link>) {
    for _ in 0..if len == 0 { 0 } else { input.pick(&[0, 0, 1, 2]) } {
        let part = input.index(len + 1);
        links.push((at, part as u32, flags));
        (at, len) = (at + part as u64, len - part);
    }
    links.extend((len > 0).then_some((at, len as u32, flags)));
}

impl Request {
    /// Writes `message` into the slot at `start`.
    pub(super) fn new(message: Message, start: u64, guest: &Guest, input: &mut Input<'_>) -> Self {
        let (slot, data) = (start..start + message.footprint(), start + 16 * LINKS as u64);
        let Message { queue, bytes, room, placed: mut buffers } = message;
        guest.write(data, &[bytes.as_slice(), &vec![0xee; room]].concat());
        cut(data, bytes.len(), 0, input, &mut buffers);
        cut(data + bytes.len() as u64, room, WRITABLE, input, &mut buffers);
        buffers.extend(buffers.is_empty().then_some((data, 0, 0)));

        let is_proper = !input.one_in(4);
        for _ in 0..if is_proper { 0 } else { 1 + input.below(2) } {
            let (at, last) = (input.index(buffers.len()), buffers.len() - 1);
            match input.below(8) {
                0 | 1 => buffers[at].0 = place(input),
                2 => (buffers[at].0, buffers[at].1) = (place(input), input.number() as u32),
                3 => buffers[at].1 = input.below(u64::from(buffers[at].1) + 1) as u32,
                4 => buffers[at].2 ^= WRITABLE,
                5 => buffers.swap(0, at),
                6 => buffers[last].2 |= NEXT,
                _ => buffers.insert(at, (place(input), input.below(2 * PAGE) as u32, input.pick(&[0, WRITABLE]))),
            }
        }
        let loops = buffers.last().is_some_and(|link| link.2 & NEXT != 0);
        let is_chain = !loops && buffers.iter().map(|link| u64::from(link.1)).sum::<u64>() <= u32::MAX.into();
        let mut chain = buffers.clone();
        if input.one_in(8) && buffers.len() <= LINKS {
            let entry = |(&(at, len, flags), next): (&Link, u16)| match usize::from(next) == buffers.len() {
                true => descriptor((at, len, flags), 0),
                false => descriptor((at, len, flags | NEXT), next),
            };
            let table = Vec::from_iter(buffers.iter().zip(1..).flat_map(entry));
            guest.write(start, &table);
            chain = vec![(start, table.len() as u32, INDIRECT)];
        }
        let (sent, written, reply) = (None, 0, Vec::new());
        Self { queue, slot, buffers, chain, is_proper, is_chain, sent, written, reply }
    }

    pub(super) fn side(&self, flag: u16) -> impl Iterator<Item = &Link> {
        self.buffers.iter().filter(move |link| link.2 & WRITABLE == flag)
    }

    pub(super) fn len(&self, flag: u16) -> usize {
        self.side(flag).map(|link| link.1 as usize).sum()
    }

    /// The bytes of one side as they are now.
    pub(super) fn gather(&self, flag: u16, guest: &Guest) -> Option<Vec<u8>> {
        if !self.is_chain || self.len(flag) > LONGEST {
            return None;
        }
        let parts: Option<Vec<_>> = self.side(flag).map(|&(at, len, _)| guest.read(at, len as usize)).collect();
        parts.map(|parts| parts.concat())
    }
}
