//! The metadata service, under frames that never leave the process. Without a token the guest never sees the secret, the service
//! keeps no timer for long, and it still answers afterwards.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bellows_devices::mmds::{Endpoint, Mmds, Options, Store};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::*;

use crate::Reached;
use crate::input::Input;

const MAC: [u8; 6] = [6, 0, 0, 0, 0, 2];
const GUEST: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 2);
/// Where a frame has that.
const SOURCE: usize = 26;
const SECRET: &str = "sesame";
/// So many of them need several windows.
const REPEATS: usize = 8000;
const REQUESTS: [&str; 6] = [
    "GET /secret HTTP/1.1\r\n\r\n",
    "GET / HTTP/1.0\r\nAccept: application/json\r\nX-metadata-token: AAAAAAAAAAA=\r\n\r\n",
    "PUT /latest/api/token HTTP/1.1\r\nX-metadata-token-ttl-seconds: 60\r\n\r\n",
    "PUT /secret HTTP/1.1\r\nContent-Length: 3\r\n\r\nabc",
    "POST / HTTP/1.1\r\nConnection: close\r\n\r\n",
    "GET /absent HTTP/1.1\r\nHost: ",
];

/// The guest's end of a connection.
#[derive(Default)]
struct Client {
    next: TcpSeqNumber,
    expected: Option<TcpSeqNumber>,
    received: Vec<u8>,
}

struct Rig {
    mmds: Arc<Mmds>,
    endpoint: Endpoint,
    now: Instant,
    /// The one at index N has the port N + 1.
    clients: Vec<Client>,
    may_see_the_secret: bool,
}

impl Rig {
    fn new(requires_token: bool) -> (Self, Arc<Mmds>) {
        let (store, mut options) = (Arc::new(Store::default()), Options::default());
        store.put(serde_json::json!({ "secret": SECRET.repeat(REPEATS) })).unwrap();
        options.requires_token = requires_token;
        let (service, now) = (Arc::new(Mmds::new(store, options).unwrap()), Instant::now());
        let (endpoint, clients) = (Endpoint::new(service.clone(), now), (0..40).map(|_| Client::default()).collect());
        (Self { mmds: service.clone(), endpoint, now, clients, may_see_the_secret: !requires_token }, service)
    }

    fn frame(&mut self, index: usize, control: TcpControl, payload: &[u8], input: &mut Input<'_>) -> Vec<u8> {
        let (client, service) = (&mut self.clients[index], Options::default().address);
        if control == TcpControl::Syn {
            *client = Client { next: client.next + 100_000, ..Client::default() };
        }
        let mut astray = |number: TcpSeqNumber| TcpSeqNumber(number.0.wrapping_add(input.mostly(0, 6) as i32));
        let (seq_number, ack_number) = (astray(client.next), client.expected.map(&mut astray));
        let segment = TcpRepr {
            src_port: index as u16 + 1,
            dst_port: 80,
            control,
            seq_number,
            ack_number,
            window_len: input.mostly(65_535, 3) as u16,
            window_scale: (control == TcpControl::Syn).then(|| input.mostly(0, 4) as u8),
            max_seg_size: (control == TcpControl::Syn).then(|| input.mostly(1460, 4) as u16),
            sack_permitted: control == TcpControl::Syn,
            sack_ranges: [None; 3],
            timestamp: None,
            payload,
        };
        client.next += segment.segment_len();
        let (payload_len, next_header) = (segment.buffer_len(), IpProtocol::Tcp);
        let header = Ipv4Repr { src_addr: GUEST, dst_addr: service, next_header, payload_len, hop_limit: 64 };
        let (mut bytes, sums) = (vec![0; header.buffer_len() + payload_len], ChecksumCapabilities::ignored());
        let mut packet = Ipv4Packet::new_unchecked(&mut bytes);
        header.emit(&mut packet, &sums);
        segment.emit(&mut TcpPacket::new_unchecked(packet.payload_mut()), &GUEST.into(), &service.into(), &sums);
        [&[0xff; 6][..], &MAC, &[8, 0], &bytes].concat()
    }

    fn send(&mut self, index: usize, control: TcpControl, payload: &[u8]) {
        let frame = self.frame(index, control, payload, &mut Input::new(&[]));
        assert!(self.mmds.is_addressed_by(&frame[..Mmds::HEAD]));
        self.endpoint.receive(&frame, self.now);
        self.listen(&mut Input::new(&[]));
    }

    fn listen(&mut self, input: &mut Input<'_>) {
        for count in 0.. {
            let Some(frame) = self.endpoint.transmit(self.now) else { break };
            assert!(count < 2000 && frame.len() <= 1514, "it floods the guest");
            assert!(self.may_see_the_secret || !frame.windows(SECRET.len()).any(|it| it == SECRET.as_bytes()));
            let frame = EthernetFrame::new_checked(&frame[..]).unwrap();
            if frame.ethertype() == EthernetProtocol::Arp {
                input.reach("an address resolved");
                continue;
            }
            let packet = Ipv4Packet::new_checked(frame.payload()).unwrap();
            let segment = TcpPacket::new_checked(packet.payload()).unwrap();
            assert!(
                packet.verify_checksum()
                    && segment.verify_checksum(&packet.src_addr().into(), &packet.dst_addr().into())
            );
            assert!(segment.payload().is_empty() || packet.hop_limit() == 1, "data could be routed on");
            input.reached.extend(
                [(segment.rst(), "a reset"), (segment.fin(), "a close")].iter().filter(|it| it.0).map(|it| it.1),
            );
            let Some(client) = self.clients.get_mut(usize::from(segment.dst_port()).wrapping_sub(1)) else { continue };
            if segment.syn() || client.expected == Some(segment.seq_number()) {
                client.expected = Some(segment.seq_number() + segment.segment_len());
                client.received.extend(segment.payload());
                let statuses = ["HTTP/1.1 200", "HTTP/1.1 400", "HTTP/1.1 401"];
                input.reached.extend(statuses.into_iter().find(|it| segment.payload().starts_with(it.as_bytes())));
            }
        }
        assert!(self.endpoint.due().is_none_or(|due| due > self.now), "it would spin");
    }

    fn step(&mut self, input: &mut Input<'_>) {
        let index = input.index(3);
        let mut frame = match input.below(16) {
            0..3 => self.frame(index, TcpControl::Syn, &[], input),
            3..9 => {
                let mut request = Vec::from(input.pick(&REQUESTS).repeat(input.pick(&[1, 1, 2, 400])));
                if input.one_in(4) {
                    input.damage(&mut request);
                }
                self.frame(index, TcpControl::Psh, &request, input)
            }
            9 | 10 => self.frame(index, TcpControl::None, &[], input),
            11 => {
                let payload = vec![b'x'; input.pick(&[0, 0, 1, 8191, 8192, 8193])];
                self.frame(index, input.pick(&[TcpControl::Fin, TcpControl::Rst]), &payload, input)
            }
            12 => bellows_devices::net::passt::greeting(MAC, Options::default().address).split_off(12),
            13 => return self.now += Duration::from_millis(input.pick(&[1, 300, 1500, 20_000])),
            14 if input.one_in(2) => {
                // Their resets fill the queue for the guest, and their addresses that of its neighbours.
                self.clients[3].expected = Some(TcpSeqNumber(1));
                let mut stray = self.frame(3, TcpControl::None, &[], input);
                return (0..70).for_each(|last| {
                    stray[SOURCE..][..4].copy_from_slice(&[10, 8, 0, last]);
                    self.endpoint.receive(&stray, self.now);
                });
            }
            14 => return (3..self.clients.len()).for_each(|index| self.send(index, TcpControl::Syn, &[])),
            _ => input.bytes(60).into(),
        };
        while input.one_in(5) {
            input.damage(&mut frame);
        }
        self.endpoint.receive(&frame, self.now);
    }

    /// The body of the response, on a new connection.
    fn fetch(&mut self, index: usize, request: &str) -> String {
        self.send(index, TcpControl::Syn, &[]);
        self.send(index, TcpControl::Psh, request.as_bytes());
        (0..10).for_each(|_| self.send(index, TcpControl::None, &[]));
        let response = String::from_utf8_lossy(&self.clients[index].received);
        assert!(response.starts_with("HTTP/1.1 200"), "it answers {response:?}");
        response.split_once("\r\n\r\n").unwrap().1.into()
    }

    fn check_recovery(&mut self, input: &mut Input<'_>) {
        for _ in 0..10 {
            self.now += Duration::from_secs(20);
            self.listen(input);
        }
        assert_eq!(self.endpoint.due(), None, "a timer outlasts the guest's silence");
        let token = self.fetch(0, REQUESTS[2]);
        self.may_see_the_secret = true;
        let request = format!("GET /secret HTTP/1.1\r\nX-metadata-token: {token}\r\n\r\n");
        assert_eq!(self.fetch(1, &request), SECRET.repeat(REPEATS));
    }
}

/// Sends the service segments, requests and noise, and lets time pass.
pub fn mmds(bytes: &[u8]) -> Reached {
    let mut input = Input::new(bytes);
    let (mut rig, service) = Rig::new(input.one_in(2));
    // So many steps out of four go unheard.
    let deafness = input.below(5);
    while !input.is_empty() {
        rig.step(&mut input);
        if input.below(4) >= deafness {
            rig.listen(&mut input);
        }
        let count = |name| service.counts().into_iter().find(|count| count.0 == name).unwrap().1;
        let open = count("connections_created") - count("connections_destroyed");
        assert!(open <= 32);
        input.reached.extend((open == 32).then_some("no room for a connection"));
    }
    rig.check_recovery(&mut input);
    input.reached
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Where a frame has its sequence number and its window.
    const SEQUENCE: usize = 38;
    const WINDOW: usize = 48;

    impl Rig {
        /// Sends a segment that has `bytes` at `offset`, and takes no frame.
        fn forge(&mut self, index: usize, control: TcpControl, payload: &[u8], offset: usize, bytes: &[u8]) {
            let mut frame = self.frame(index, control, payload, &mut Input::new(&[]));
            frame[offset..][..bytes.len()].copy_from_slice(bytes);
            self.endpoint.receive(&frame, self.now);
        }
    }

    #[test]
    fn i9_a_response_that_is_acknowledged_behind_a_closed_window_starts_no_flood() {
        let (request, input) = (b"GET /absent HTTP/1.0\r\n\r\n", &mut Input::new(&[]));
        for strangers in [0, 100] {
            let (mut rig, _) = Rig::new(false);
            rig.send(0, TcpControl::Syn, &[]);
            rig.send(0, TcpControl::Psh, request);
            rig.forge(1, TcpControl::Syn, &[], WINDOW, &[0, 0]);
            rig.listen(input);
            rig.forge(1, TcpControl::Psh, request, WINDOW, &[0, 0]);
            rig.forge(1, TcpControl::None, &[], WINDOW, &[0, 0]);
            rig.clients[1].expected = rig.clients[1].expected.map(|next| next + rig.clients[0].received.len() + 1);
            rig.forge(1, TcpControl::None, &[], WINDOW, &[0, 0]);
            (0..strangers).for_each(|last| rig.forge(2, TcpControl::Rst, &[], SOURCE, &[10, 8, 0, last]));
            rig.listen(input);
            rig.check_recovery(input);
        }
    }

    #[test]
    fn i9_a_segment_that_lies_opposite_an_overfull_window_is_dropped() {
        let (mut rig, _) = Rig::new(false);
        rig.send(0, TcpControl::Syn, &[]);
        rig.send(0, TcpControl::None, &[]);
        // Their resets leave no room for an acknowledgement.
        rig.clients[1].expected = Some(TcpSeqNumber(5));
        (0..80).for_each(|_| rig.forge(1, TcpControl::None, &[], 0, &[]));
        rig.forge(0, TcpControl::Fin, &[b'x'; 8192], 0, &[]);
        let opposite = rig.clients[0].next.0.wrapping_add(i32::MAX);
        rig.forge(0, TcpControl::None, &[], SEQUENCE, &opposite.to_be_bytes());
        rig.check_recovery(&mut Input::new(&[]));
    }
}
