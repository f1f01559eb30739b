//! Frames may be lost, but those that arrive are whole and in order, in both directions.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;

use bellows_devices::driver::Transport;
use bellows_devices::net::{Net, Options};
use bellows_devices::virtio::Interrupt;

use super::{Message, Request, Subject, only};
use crate::guest::Guest;
use crate::input::Input;

const RECEIVE: usize = 0;
const SEND: usize = 1;
const HEADER: usize = 12;
const LONGEST: usize = HEADER + 18 + 40 + 0xffff;

pub(super) struct Model {
    tap: UnixDatagram,
    host: UnixDatagram,
    /// What the host has sent, and the guest has not seen.
    incoming: VecDeque<Vec<u8>>,
    is_limited: bool,
}

fn drain(socket: &UnixDatagram) -> Vec<Vec<u8>> {
    let mut frame = vec![0; 2 * LONGEST];
    std::iter::from_fn(|| socket.recv(&mut frame).ok().map(|len| frame[..len].to_vec())).collect()
}

impl Model {
    fn send(&mut self, frame: Vec<u8>) {
        if self.host.send(&frame).is_ok() {
            self.incoming.push_back(frame);
        }
    }

    fn check_sent(&self, done: &[&Request], input: &mut Input<'_>) {
        let arrived = drain(&self.host);
        assert!(arrived.len() <= done.len() && arrived.iter().all(|it| (HEADER + 1..=LONGEST).contains(&it.len())));
        if done.iter().all(|request| request.is_proper) {
            let sent = done.iter().flat_map(|request| &request.sent);
            let mut sent = sent.filter(|frame| (HEADER + 1..=LONGEST).contains(&frame.len())).peekable();
            assert_eq!(arrived.first(), sent.peek().copied(), "a frame was lost, though the tap had room");
            assert!(arrived.iter().all(|frame| sent.any(|sent| sent == frame)), "the host got what was not sent");
            input.reached.extend(arrived.first().map(|_| "a frame sent"));
        }
    }

    fn check_received(&mut self, mut done: &[&Request], input: &mut Input<'_>) {
        while let Some(first) = done.first() {
            if first.written == 0 {
                done = &done[1..];
                continue;
            }
            let mut frame = Vec::new();
            let mut buffers = 0;
            while frame.len() < HEADER || buffers < usize::from(u16::from_le_bytes([frame[10], frame[11]])) {
                let buffer = done.split_off_first().expect("the buffers of a frame come back together");
                frame.extend_from_slice(&buffer.reply[..buffer.written]);
                buffers += 1;
            }
            let is_it = |sent: Vec<u8>| sent[..10] == frame[..10] && sent[HEADER..] == frame[HEADER..];
            assert!(std::iter::from_fn(|| self.incoming.pop_front()).any(is_it), "the guest got what was not sent");
            input.reach(if buffers > 1 { "a frame in several buffers" } else { "a frame received" });
            input.reached.extend((frame.len() >= 16 << 10).then_some("a large frame"));
        }
    }
}

impl Subject for Model {
    type Device = Net;

    fn new(_: &mut Input<'_>) -> Self {
        let (tap, host) = UnixDatagram::pair().unwrap();
        [&tap, &host].into_iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
        Self { tap, host, incoming: VecDeque::new(), is_limited: false }
    }

    fn build(&self, guest: &Guest, line: Arc<Interrupt>) -> io::Result<Net> {
        let mut options = Options::default();
        (options.mac, options.mtu) = (Some([6, 0, 0, 0, 0, 1]), Some(1500));
        Net::new("fuzz", OwnedFd::from(self.tap.try_clone()?).into(), options, guest.memory(1), line)
    }

    fn started(&mut self, device: &Arc<Net>, _: u64, _: &mut Guest) {
        device.limit(only(0), only(0));
        self.is_limited = false;
        drop([&self.tap, &self.host].map(drain));
        self.incoming.clear();
    }

    fn message(&mut self, input: &mut Input<'_>) -> Message {
        let len = match input.below(8) {
            0..3 => 1526,
            3 => input.index(2 * HEADER),
            4 => LONGEST - 1 + input.index(3),
            _ => input.index(40_000),
        };
        if input.one_in(3) { Message::new(SEND, input.filler(len), 0) } else { Message::new(RECEIVE, [], len) }
    }

    fn event(&mut self, device: &Arc<Net>, _: &Transport, input: &mut Input<'_>) {
        if input.one_in(8) {
            let operations = input.pick(&[0, 0, 1]);
            device.limit(only(operations), only(operations));
            self.is_limited = operations > 0;
        } else {
            let most = input.pick(&[100, 3000, 30_000, LONGEST - HEADER]);
            let len = HEADER + 1 + input.index(most);
            self.send(input.filler(len));
        }
    }

    fn may_keep(&self, queue: usize) -> bool {
        queue == RECEIVE || self.is_limited
    }

    fn check(&mut self, done: &[Request], _: &mut Guest, input: &mut Input<'_>) {
        let (sent, received): (Vec<_>, Vec<_>) = done.iter().partition(|request| request.queue == SEND);
        self.check_sent(&sent, input);
        // An empty buffer among a frame's looks like one whose frame was dropped.
        if received.iter().all(|request| request.is_proper && !request.reply.is_empty()) {
            self.check_received(&received, input);
        }
    }

    fn probe(&mut self, _: &Arc<Net>) -> Vec<Message> {
        self.send(vec![1; 100]);
        vec![Message::new(SEND, [2; 100], 0), Message::new(RECEIVE, [], 1526)]
    }
}
