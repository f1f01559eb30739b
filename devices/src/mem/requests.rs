//! Plug, unplug, unplug all and state.

use std::sync::Arc;

use guest_mm::{ByteSize, Error, Gpa, PageRange};
use parking_lot::Mutex;

use super::{State, Tally};
use crate::Operation;
use crate::complaint::complain;
use crate::virtio::{BadRequest, Fault, Job, Memory, Progress, Request, Virtqueue};

const PLUG: u16 = 0;
const UNPLUG: u16 = 1;
const UNPLUG_ALL: u16 = 2;
const STATE: u16 = 3;

const REQUEST_BYTES: usize = 24;
const REPLY_BYTES: usize = 10;

#[derive(Clone, Copy)]
enum Blocks {
    Plugged = 0,
    Unplugged = 1,
    Mixed = 2,
}

/// There is no "busy": after one Linux waits for 50 s, so a request waits for its range instead.
enum Reply {
    Done,
    State(Blocks),
    Declined,
    Invalid,
}

impl Reply {
    fn bytes(self) -> [u8; REPLY_BYTES] {
        let mut bytes = [0; REPLY_BYTES];
        match self {
            Self::Done => {}
            Self::State(blocks) => bytes[8] = blocks as u8,
            Self::Declined => bytes[0] = 1,
            Self::Invalid => bytes[0] = 3,
        }
        bytes
    }
}

pub(super) struct Requests {
    pub(super) region: PageRange,
    pub(super) block: ByteSize,
    pub(super) state: Arc<Mutex<State>>,
    pub(super) tally: Arc<Tally>,
}

impl Requests {
    fn serve(&self, memory: &Memory, request: &Request) -> Result<(), BadRequest> {
        // Nothing is done that the guest could not be told of.
        request.check_room(&memory.arena().access(), 0..REPLY_BYTES)?;
        let bytes = request.read(memory.arena(), ByteSize::PAGE)?;
        let &[kind, address, count] = bytes.first_chunk::<REQUEST_BYTES>().ok_or(BadRequest::TooShort)?.as_chunks().0
        else {
            unreachable!("a request has three words");
        };
        let [kind, address, count] = [kind, address, count].map(u64::from_le_bytes);
        let reply = match (kind as u16, self.blocks(Gpa::new(address), count as u16)) {
            (UNPLUG_ALL, _) => self.unplug_all(memory),
            (PLUG, Some(range)) => self.plug(memory, range),
            (UNPLUG, Some(range)) => self.unplug(memory, range),
            (STATE, Some(range)) => Self::state(memory, range),
            _ => Ok(Reply::Invalid),
        };
        let reply = reply.unwrap_or_else(|error| match error {
            Error::Plugged(_) | Error::NotPlugged(_) => Reply::Invalid,
            Error::OverLimit(_) | Error::InUse(_) => Reply::Declined,
            error => {
                memory.fail(error);
                Reply::Invalid
            }
        });
        self.count(kind as u16, &reply);
        request.reply(memory.arena(), &reply.bytes())
    }

    fn count(&self, kind: u16, reply: &Reply) {
        let tally = &*self.tally;
        let (all, failed) = match kind {
            PLUG => (&tally.plug_count, &tally.plug_fails),
            UNPLUG => (&tally.unplug_count, &tally.unplug_fails),
            UNPLUG_ALL => (&tally.unplug_all_count, &tally.unplug_all_fails),
            STATE => (&tally.state_count, &tally.state_fails),
            _ => return,
        };
        all.add(1);
        failed.add(matches!(reply, Reply::Declined | Reply::Invalid).into());
    }

    fn blocks(&self, at: Gpa, count: u16) -> Option<PageRange> {
        let size = ByteSize::new(self.block.bytes().checked_mul(count.into())?);
        let range = PageRange::new(at, size).ok()?;
        (at.get().is_multiple_of(self.block.bytes()) && self.region.covers(range)).then_some(range)
    }

    fn plug(&self, memory: &Memory, range: PageRange) -> Result<Reply, Error> {
        let state = self.state.lock();
        let plugged = state.plugged.saturating_add(range.size());
        if plugged > state.requested {
            return Ok(Reply::Declined);
        }
        // A plug may wait for a discard, and the API must not wait with it.
        drop(state);
        memory.change(Operation::Plug, |arena| arena.plug(range).map(|()| range))?;
        self.state.lock().plugged = plugged;
        self.tally.plug_bytes.add(range.size().bytes());
        Ok(Reply::Done)
    }

    fn unplug(&self, memory: &Memory, range: PageRange) -> Result<Reply, Error> {
        memory.change(Operation::Unplug, |arena| arena.unplug(range).map(|()| range))?;
        Ok(self.unplugged(memory, range.size()))
    }

    fn unplug_all(&self, memory: &Memory) -> Result<Reply, Error> {
        let all = self.region;
        memory.change(Operation::Unplug, |arena| arena.lock(all)?.unplug(all).map(|()| all))?;
        Ok(self.unplugged(memory, self.region.size()))
    }

    fn unplugged(&self, memory: &Memory, size: ByteSize) -> Reply {
        let mut state = self.state.lock();
        self.tally.unplug_bytes.add(size.min(state.plugged).bytes());
        state.plugged = state.plugged.saturating_sub(size);
        if state.plugged <= state.requested {
            memory.space().reclaim_soon();
        }
        Reply::Done
    }

    fn state(memory: &Memory, range: PageRange) -> Result<Reply, Error> {
        Ok(Reply::State(match memory.arena().lock(range)?.plugged() {
            ByteSize::ZERO => Blocks::Unplugged,
            plugged if plugged == range.size() => Blocks::Plugged,
            _ => Blocks::Mixed,
        }))
    }
}

impl Job for Requests {
    fn step(&mut self, memory: &Memory, queues: &mut [Virtqueue]) -> Result<Progress, Fault> {
        let Some(request) = queues[0].pop(memory.arena())? else { return Ok(Progress::Idle(None)) };
        let written = self.serve(memory, &request).map(|()| REPLY_BYTES).unwrap_or_else(|flaw| {
            complain!("memory hotplug: failed a request: {flaw}");
            // A driver that does not look at the length must not take old bytes for a success.
            request.reply(memory.arena(), &Reply::Invalid.bytes()).map_or(0, |()| REPLY_BYTES)
        });
        queues[0].complete(memory.arena(), request, written)?;
        Ok(Progress::Busy)
    }

    fn step_briefly(&mut self, memory: &Memory, queues: &mut [Virtqueue]) -> Result<Progress, Fault> {
        self.step(memory, queues)
    }
}
