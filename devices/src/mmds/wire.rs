//! The link between the guest and the TCP stack. The stack sees only IP packets, so it never has to ask the guest for an address.

use std::collections::VecDeque;
use std::net::Ipv4Addr;

use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::time::Instant;
use smoltcp::wire::{ArpOperation, ArpPacket, ArpRepr, EthernetAddress, EthernetProtocol, Ipv4Packet};

/// Firecracker's.
const OUR_MAC: EthernetAddress = EthernetAddress([0x06, 0x01, 0x23, 0x45, 0x67, 0x01]);
const MTU: usize = 1500;
/// Further frames for a guest that takes none are lost.
pub(super) const MOST_WAITING: usize = 64;
/// The guest's addresses whose MAC is remembered. Frames for others go to all.
const MOST_NEIGHBOURS: usize = 64;

#[derive(Default)]
pub(super) struct Wire {
    /// The one packet that the stack has yet to see.
    incoming: Option<Vec<u8>>,
    /// Frames for the guest.
    outgoing: VecDeque<Vec<u8>>,
    /// The latest comes first.
    neighbours: VecDeque<(Ipv4Addr, EthernetAddress)>,
}

impl Wire {
    pub(super) fn take_frame(&mut self) -> Option<Vec<u8>> {
        self.outgoing.pop_front()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.outgoing.is_empty()
    }

    pub(super) fn has_room(&self) -> bool {
        self.outgoing.len() < MOST_WAITING
    }

    fn send(&mut self, to: EthernetAddress, protocol: EthernetProtocol, payload: &[u8]) {
        if self.has_room() {
            self.outgoing.push_back([&to.0[..], &OUR_MAC.0, &u16::from(protocol).to_be_bytes(), payload].concat());
        }
    }

    /// `None` if it is no request.
    pub(super) fn answer_arp(&mut self, packet: &[u8]) -> Option<()> {
        let ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Request,
            source_hardware_addr,
            source_protocol_addr,
            target_protocol_addr,
            ..
        } = ArpRepr::parse(&ArpPacket::new_checked(packet).ok()?).ok()?
        else {
            return None;
        };
        let reply = ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Reply,
            source_hardware_addr: OUR_MAC,
            source_protocol_addr: target_protocol_addr,
            target_hardware_addr: source_hardware_addr,
            target_protocol_addr: source_protocol_addr,
        };
        let mut bytes = vec![0; reply.buffer_len()];
        reply.emit(&mut ArpPacket::new_unchecked(&mut bytes));
        self.send(source_hardware_addr, EthernetProtocol::Arp, &bytes);
        Some(())
    }

    /// The stack finds it at its next poll.
    pub(super) fn deliver(&mut self, packet: &Ipv4Packet<&[u8]>, from: EthernetAddress) {
        self.neighbours.retain(|&(address, _)| address != packet.src_addr());
        self.neighbours.push_front((packet.src_addr(), from));
        self.neighbours.truncate(MOST_NEIGHBOURS);
        self.incoming = Some(packet.as_ref().into());
    }
}

pub(super) struct Received(Vec<u8>);

impl phy::RxToken for Received {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for &mut Wire {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let mut packet = vec![0; len];
        let result = write(&mut packet);
        let to = Ipv4Packet::new_unchecked(&packet).dst_addr();
        let known = self.neighbours.iter().find(|&&(address, _)| address == to);
        self.send(known.map_or(EthernetAddress::BROADCAST, |&(_, mac)| mac), EthernetProtocol::Ipv4, &packet);
        result
    }
}

impl phy::Device for Wire {
    type RxToken<'a> = Received;
    type TxToken<'a> = &'a mut Self;

    fn receive(&mut self, _: Instant) -> Option<(Received, &mut Self)> {
        Some((Received(self.incoming.take()?), self))
    }

    fn transmit(&mut self, _: Instant) -> Option<&mut Self> {
        self.has_room().then_some(self)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        (capabilities.medium, capabilities.max_transmission_unit) = (Medium::Ip, MTU);
        // The guest leaves its checksums to the device, and nothing lies between them that could damage a frame.
        (capabilities.checksum.ipv4, capabilities.checksum.tcp) = (Checksum::Tx, Checksum::Tx);
        capabilities
    }
}
