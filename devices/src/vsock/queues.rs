//! Moves packets between the queues and the connections.

use guest_mm::{Access, Arena};

use super::MAX_CONNECTIONS;
use super::connection::Due;
use super::packet::{HEADER_BYTES, Packet};
use super::switch::{Switch, Token};
use crate::complaint::complain;
use crate::virtio::{BadRequest, Fault, Job, Memory, Progress, Request, Ring, Side, Spans, Virtqueue};

/// The packets that one step takes from the guest.
const PACKETS: usize = 32;
/// The turns that one step gives to connections.
const TURNS: usize = 8;
/// The guest's buffers that one turn fills, with one read.
const BUFFERS: usize = 16;
/// The longest payload that Linux takes.
const LONGEST: usize = 64 << 10;

fn return_unused(ring: &mut Ring<'_, '_>, buffer: Request, flaw: &BadRequest) -> Result<Progress, Fault> {
    complain!("vsock: cannot use a buffer: {flaw}");
    ring.stage(buffer, 0).map(|()| Progress::Busy)
}

impl Switch {
    fn take_packet(&mut self, ring: &mut Ring<'_, '_>, arena: Arena<'_>) -> Result<Progress, Fault> {
        // A guest that takes no answers is asked to wait, so that they cannot pile up.
        if self.resets.len() >= MAX_CONNECTIONS {
            return Ok(Progress::Idle(None));
        }
        let Some(request) = ring.pop()? else { return Ok(Progress::Idle(None)) };
        let mut header = [0; HEADER_BYTES];
        match request
            .read_at(&arena.access(), 0, &mut header)
            .map(|()| Packet::from_guest(&header, self.shared.guest_cid))
        {
            Ok(Some(packet)) => {
                self.shared.tally.tx_packets_count.add(1);
                self.shared.tally.tx_bytes_count.add(packet.len.into());
                self.route(&packet, &request, arena);
            }
            Ok(None) => complain!("vsock: dropped a packet that is not from this guest to the host"),
            Err(flaw) => complain!("vsock: dropped a packet: {flaw}"),
        }
        ring.stage(request, 0).map(|()| Progress::Busy)
    }

    /// Writes the header of a packet whose payload is in place.
    fn deliver(&self, packet: Packet, buffer: &Request, memory: &Access<'_>) -> Result<usize, BadRequest> {
        memory.wake();
        buffer.write_at(memory, 0, &packet.to_guest(self.shared.guest_cid))?;
        self.shared.tally.rx_packets_count.add(1);
        self.shared.tally.rx_bytes_count.add(packet.len.into());
        Ok(HEADER_BYTES + packet.len as usize)
    }

    /// Calls `delivered` if the guest had a buffer for `packet`.
    fn signal(
        &mut self,
        ring: &mut Ring<'_, '_>,
        arena: Arena<'_>,
        packet: Packet,
        delivered: impl FnOnce(&mut Self),
    ) -> Result<Progress, Fault> {
        let Some(buffer) = ring.pop()? else { return Ok(Progress::Idle(None)) };
        match self.deliver(packet, &buffer, &arena.access()) {
            Ok(written) => {
                delivered(self);
                ring.stage(buffer, written).map(|()| Progress::Busy)
            }
            Err(flaw) => return_unused(ring, buffer, &flaw),
        }
    }

    fn give_data(
        &mut self,
        ring: &mut Ring<'_, '_>,
        arena: Arena<'_>,
        token: Token,
        mut credit: usize,
    ) -> Result<Progress, Fault> {
        // What has been read cannot be put back, so the headers' places are held from before, each with its payload.
        let (mut payloads, mut buffers) = (Spans::new(arena, Side::ToGuest), Vec::new());
        while credit > 0 && buffers.len() < BUFFERS {
            let Some(buffer) = ring.pop()? else { break };
            let room = buffer.len(Side::ToGuest).saturating_sub(HEADER_BYTES).clamp(1, LONGEST.min(credit));
            match buffer
                .check_room(payloads.memory(), 0..HEADER_BYTES + room)
                .and_then(|()| payloads.add(&buffer, HEADER_BYTES..HEADER_BYTES + room))
            {
                Ok(()) => buffers.push((buffer, room)),
                Err(flaw) if buffers.is_empty() => return return_unused(ring, buffer, &flaw),
                Err(_) => {
                    ring.put_back([buffer]);
                    break;
                }
            }
            credit -= room;
        }
        if buffers.is_empty() {
            return Ok(Progress::Idle(None));
        }
        let read = self.connection(token).read_into(&payloads);
        let (mut rest, mut buffers) = (*read.as_ref().unwrap_or(&0), buffers.into_iter());
        while rest > 0 {
            let (buffer, room) = buffers.next().expect("no more is read than there is room for");
            let packet = self.connection(token).data(room.min(rest));
            // The place is held, so only a host that has no page for it fails this, and the VM then ends.
            let written = self.deliver(packet, &buffer, payloads.memory()).map_err(|_| Fault::RingOutsideMemory)?;
            self.connection(token).delivered(&packet);
            ring.stage(buffer, written)?;
            rest -= room.min(rest);
        }
        ring.put_back(buffers.map(|(buffer, _)| buffer));
        if read.is_err() {
            self.shared.tally.rx_read_fails.add(1);
            self.review(token, read.map(drop));
        }
        Ok(Progress::Busy)
    }

    /// Resets come first, since the guest may be waiting to use their ports again.
    fn give_turn(&mut self, ring: &mut Ring<'_, '_>, arena: Arena<'_>) -> Result<Progress, Fault> {
        if let Some(&ports) = self.resets.front() {
            return self.signal(ring, arena, Packet::reset(ports), |switch| _ = switch.resets.pop_front());
        }
        let Some(token) = self.line.pop_front() else { return Ok(Progress::Idle(None)) };
        self.connection(token).is_in_line = false;
        let progress = match self.connection(token).due() {
            Some(Due::Signal(packet)) => {
                self.signal(ring, arena, packet, |switch| switch.connection(token).delivered(&packet))?
            }
            Some(Due::Data(credit)) => self.give_data(ring, arena, token, credit)?,
            None => Progress::Busy,
        };
        self.review(token, Ok(()));
        Ok(progress)
    }
}

impl Job for Switch {
    fn step(&mut self, memory: &Memory, queues: &mut [Virtqueue]) -> Result<Progress, Fault> {
        let arena = memory.arena();
        let held_until = self.severance.step(arena, &mut queues[2])?;
        let taken = queues[1].serve(arena, PACKETS, |ring| self.take_packet(ring, arena))?;
        let (polled, owed) = (self.poll(), self.resets.len());
        let given = match held_until {
            Some(_) => Progress::Idle(held_until),
            None => queues[0].serve(arena, TURNS, |ring| self.give_turn(ring, arena))?,
        };
        let has_made_room = owed >= MAX_CONNECTIONS && self.resets.len() < owed;
        Ok(if has_made_room { Progress::Busy } else { taken.and(polled).and(given) })
    }
}
