//! Turns a fuzzer's bytes into choices. After the last byte every choice is the first, which is the tamest.

use crate::Reached;

pub(crate) struct Input<'b> {
    bytes: &'b [u8],
    pub(crate) reached: Reached,
}

impl<'b> Input<'b> {
    pub(crate) fn new(bytes: &'b [u8]) -> Self {
        Self { bytes, reached: Reached::new() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub(crate) fn reach(&mut self, state: &'static str) {
        self.reached.insert(state);
    }

    /// All that the run has reached, of which `state` is the last.
    pub(crate) fn end(mut self, state: &'static str) -> Reached {
        self.reach(state);
        self.reached
    }

    /// Fewer at the end.
    pub(crate) fn bytes(&mut self, count: usize) -> &'b [u8] {
        self.bytes.split_off(..count.min(self.bytes.len())).expect("there are so many")
    }

    /// A number of so many bytes.
    pub(crate) fn word(&mut self, bytes: usize) -> u64 {
        self.bytes(bytes).iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
    }

    pub(crate) fn byte(&mut self) -> u8 {
        self.word(1) as u8
    }

    pub(crate) fn below(&mut self, end: u64) -> u64 {
        self.word((u64::BITS - (end - 1).leading_zeros()).div_ceil(8) as usize) % end
    }

    pub(crate) fn index(&mut self, len: usize) -> usize {
        self.below(len as u64) as usize
    }

    pub(crate) fn one_in(&mut self, times: u64) -> bool {
        self.below(times) == times - 1
    }

    pub(crate) fn pick<T: Copy>(&mut self, among: &[T]) -> T {
        among[self.index(among.len())]
    }

    /// Any number, but mostly a small one, or one next to a power of two or to the largest.
    pub(crate) fn number(&mut self) -> u64 {
        match self.below(8) {
            0 | 1 => self.below(8),
            2 => self.word(1),
            3 => self.word(2),
            4 => 1 << self.below(64),
            5 => (1u64 << self.below(64)).wrapping_add(self.below(5)).wrapping_sub(2),
            6 => u64::MAX << self.below(16),
            _ => self.word(8),
        }
    }

    /// `usual`, or once in so many times any number.
    pub(crate) fn mostly(&mut self, usual: u64, times: u64) -> u64 {
        if self.one_in(times) { self.number() } else { usual }
    }

    /// So many bytes for the price of one.
    pub(crate) fn filler(&mut self, len: usize) -> Vec<u8> {
        let period = Vec::from_iter((0..=250).map({
            let start = self.byte();
            move |offset| start.wrapping_add(offset)
        }));
        let mut bytes = period.repeat(len.div_ceil(period.len()));
        bytes.truncate(len);
        bytes
    }

    /// Overwrites, inserts or cuts off bytes.
    pub(crate) fn damage(&mut self, bytes: &mut Vec<u8>) {
        let (at, count) = (self.index(bytes.len() + 1), 1 + self.index(8));
        match self.below(4) {
            0 => bytes.truncate(at),
            1 => drop(bytes.splice(at..at, self.bytes(count).iter().copied())),
            _ => bytes[at..].iter_mut().zip(self.bytes(count)).for_each(|(old, new)| *old = *new),
        }
    }
}
