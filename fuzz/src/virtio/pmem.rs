//! A flush succeeds, and any other request fails.

use std::io;
use std::sync::Arc;

use bellows_devices::pmem::Pmem;
use bellows_devices::virtio::Interrupt;
use guest_mm::{ByteSize, Gpa, PageRange};

use super::{Message, Request, Subject, only};
use crate::guest::Guest;
use crate::input::Input;

const FLUSH: [u8; 4] = [0; 4];

pub(super) struct Model;

impl Subject for Model {
    type Device = Pmem;

    fn new(_: &mut Input<'_>) -> Self {
        Self
    }

    fn build(&self, guest: &Guest, _: Arc<Interrupt>) -> io::Result<Pmem> {
        let range = PageRange::new(Gpa::new(1 << 40), ByteSize::BLOCK).unwrap();
        Pmem::new("fuzzed", range, None, only(0), guest.memory(1))
    }

    fn message(&mut self, input: &mut Input<'_>) -> Message {
        Message::new(0, vec![input.pick(&[0, 0, 1]); input.pick(&[4, 4, 0, 3, 5])], input.pick(&[4, 4, 3, 9]))
    }

    fn check(&mut self, done: &[Request], _: &mut Guest, input: &mut Input<'_>) {
        for Request { written, reply, sent, .. } in done.iter().filter(|it| it.is_proper && it.reply.len() >= 4) {
            let is_flush = sent.as_deref() == Some(&FLUSH);
            assert_eq!(reply[..*written], u32::from(!is_flush).to_le_bytes());
            input.reached.insert(if is_flush { "a flush" } else { "another request" });
        }
    }

    fn probe(&mut self, _: &Arc<Pmem>) -> Vec<Message> {
        vec![Message::new(0, FLUSH, 4)]
    }
}
