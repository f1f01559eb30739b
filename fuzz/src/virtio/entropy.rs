//! A request gets as many fresh bytes as it has room for, up to a page.

use std::io;
use std::sync::Arc;

use bellows_devices::entropy::Entropy;
use bellows_devices::virtio::Interrupt;

use super::{Message, Request, Subject, only};
use crate::guest::Guest;
use crate::input::Input;

pub(super) struct Model;

impl Subject for Model {
    type Device = Entropy;

    fn new(_: &mut Input<'_>) -> Self {
        Self
    }

    fn build(&self, guest: &Guest, _: Arc<Interrupt>) -> io::Result<Entropy> {
        Entropy::new(only(0), guest.memory(1))
    }

    fn message(&mut self, input: &mut Input<'_>) -> Message {
        Message::new(0, [], input.index(5000))
    }

    fn check(&mut self, done: &[Request], _: &mut Guest, input: &mut Input<'_>) {
        for Request { written, reply, .. } in done.iter().filter(|request| request.is_proper) {
            assert_eq!(*written, reply.len().min(4096));
            let (filled, rest) = reply.split_at(*written);
            assert!(filled.as_chunks::<16>().0.iter().all(|part| *part != [part[0]; 16]), "a part is not random");
            assert!(rest == vec![0xee; rest.len()], "it has written more than it says");
            input.reached.extend((!rest.is_empty()).then_some("a long request"));
        }
    }

    fn probe(&mut self, _: &Arc<Entropy>) -> Vec<Message> {
        vec![Message::new(0, [], 64)]
    }
}
